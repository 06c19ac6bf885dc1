"""The scores that `transform` gave to other samples, drawn over the fitted ones."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from pipeline.core.boxes import Array, whole
from pipeline.core.location import Location, storage_errors
from pipeline.core.names import MODE
from pipeline.errors import InputError, SettingsError
from pipeline.labels.label_table import read_table, typed
from pipeline.labels.selection import labels_for
from pipeline.plots.cells import Cells, is_quantity, texts
from pipeline.plots.colouring import MOST_CATEGORIES, Categories, Colouring, Scale
from pipeline.plots.rulers import numbers
from pipeline.plots.scatter import MOST_MARKERS
from pipeline.plots.style import RED
from pipeline.settings import TABLES
from pipeline.sources.arrays import field_of
from pipeline.sources.source import Source
from pipeline.sources.zarr_store import open_location
from pipeline.store.result import Result

_EIGENVEC = ".eigenvec"
_EDGE = "#111111"


@dataclass(frozen=True)
class Projected:
    cells: Cells  # in memory, with the samples along one dimension
    count: int  # of all the samples; of very many, only some are held

    @classmethod
    def of(cls, given: Any, result: Result) -> "Projected":
        """From what `transform` returned, or the path of what it wrote."""
        if isinstance(given, Projected):
            return given
        if isinstance(given, str | os.PathLike):
            given = Location.of(given, result.location.options if result.location else None)
        scores = _opened(given, result) if isinstance(given, Location) else given
        if not isinstance(scores, xr.DataArray) or MODE not in scores.coords or MODE not in scores.dims:
            raise SettingsError("projected takes the scores that transform returned, or the path of those it wrote.")
        modes = scores[MODE].to_numpy()
        if not np.array_equal(modes, np.arange(1, len(modes) + 1)) or len(modes) > result.dataset.sizes[MODE]:
            raise InputError("The projected scores do not have this result's leading modes. Transform again.")
        dims = [dim for dim in scores.dims if dim != MODE]
        if not (count := scores.size // len(modes)):
            raise InputError("The projected scores hold no samples.")
        picked = np.arange(0, count, math.ceil(count / MOST_MARKERS))
        places = np.unravel_index(picked, [scores.sizes[dim] for dim in dims]) if dims else ()
        index = {dim: xr.Variable("_", each) for dim, each in zip(dims, places, strict=True)}

        def held(variable: xr.Variable) -> xr.Variable:
            with storage_errors():
                return variable.to_base_variable().isel(index, missing_dims="ignore").compute()

        own = {str(name): each for name, each in scores.coords.variables.items() if MODE not in each.dims}
        labels = {name: held(each).set_dims({"_": len(picked)}) for name, each in own.items()}
        values = held(scores.variable).set_dims({MODE: len(modes), "_": len(picked)})
        return cls(Cells(field_of("scores", values), labels), count)

    def label(self, color: Any) -> xr.Variable | None:
        """Only a name says what the colours mean for these samples too."""
        try:
            return labels_for(Source("", {}, self.cells.labels), color, "color") if isinstance(color, str) else None
        except SettingsError:
            return None

    def widened(self, colouring: Colouring | None, color: Any) -> Colouring | None:
        """With a colour for each group that only the projected samples have."""
        if not isinstance(colouring, Categories) or (label := self.label(color)) is None:
            return colouring
        known = {"", "nan", "None", *_names(colouring)}
        new = sorted(set(texts(label.to_numpy())) - known)[: MOST_CATEGORIES - len(colouring.shown)]
        unmatched = pd.Index([object() for _ in new], object)
        return replace(colouring, values=colouring.values.astype(object).append(unmatched), shown=colouring.shown + new)

    def draw(self, ax: Axes, rows: Sequence[int], colouring: Colouring | None, color: Any, few: bool) -> None:
        """`few` says that the fitted samples have markers. What the axes hold is paled, so that these stand out."""
        if max(rows) >= self.cells.rows:
            raise SettingsError(f"The projected scores have {self.cells.rows} modes, and so no mode {max(rows) + 1}.")
        points = self.cells.read(rows)
        known = ~np.isnan(points).any(axis=0)
        colours, markers = self._looks(colouring, color, few and len(rows) > 1)
        for each in ax.collections if few else ():
            each.set_alpha(0.4)
        size = float(np.clip(700 / math.sqrt(self.cells.size), 3, 30))
        style: dict[str, Any] = {"s": size, "edgecolors": _EDGE, "linewidths": size / 45, "zorder": 3}
        style["rasterized"] = self.cells.size > 2000
        if len(rows) == 1:  # a row of markers above the histogram
            points = np.vstack([points, np.full(self.cells.size, ax.get_ylim()[1])])
        for marker in pd.unique(markers):
            own = known & (markers == marker)
            ax.scatter(*points[:, own], color=colours[own], marker=marker, **style)
        self._explain(ax, "white" if colouring and self.label(color) is not None else colours[0])

    def _looks(self, colouring: Colouring | None, color: Any, markers: bool) -> tuple[Array, Array]:
        label, size = self.label(color), self.cells.size
        if label is not None and isinstance(colouring, Categories):
            codes = pd.Index(_names(colouring)).get_indexer_for(texts(label.to_numpy()))
            codes = np.where(codes < 0, len(colouring.shown), codes)
            shapes = np.array([colouring.marker(code) if markers else "o" for code in range(len(colouring.shown) + 1)])
            return colouring.palette(markers)[codes], shapes[codes]
        if label is not None and isinstance(colouring, Scale) and is_quantity(label):
            return colouring.rgb(numbers(self.cells.spread(label, whole(self.cells.shape)))), np.full(size, "o")
        return np.tile(to_rgb("white" if colouring else RED), (size, 1)), np.full(size, "o")

    def _explain(self, ax: Axes, colour: Any) -> None:
        shown = f"{self.cells.size:,} of " * (self.cells.size < self.count)
        handle = Line2D([], [], marker="o", linestyle="", markersize=5, markerfacecolor=colour, markeredgecolor=_EDGE)
        name = f"Projected ({shown}{self.count:,})"
        place: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderpad": 0, "handletextpad": 0.1}
        legend = Legend(ax, [handle], [name], fontsize="small", frameon=False, **place)
        ax.add_artist(legend).set_clip_on(False)  # beside the legend of the colours, which ax.legend would replace


def _names(colouring: Categories) -> list[str]:
    return texts(np.array(colouring.shown, object))


def _opened(place: Location, result: Result) -> xr.DataArray:
    with storage_errors():
        if not place.exists():
            raise InputError(f"There are no projected scores at {place}. Check the path.")
        if place.suffix in (*TABLES, _EIGENVEC):
            return _from_table(place, result)
        dataset = open_location(place) if (place / "zarr.json").exists() else xr.Dataset()
    if "scores" not in dataset or "format_version" in dataset.attrs:
        raise InputError(f"{place} holds no projected scores. Give the output of transform.")
    return dataset.set_coords(json.loads(dataset.attrs.get("labels", "[]")))["scores"]


def _from_table(place: Location, result: Result) -> xr.DataArray:
    table = read_table(place)
    count = next(number for number in range(len(table.columns) + 1) if f"PC{number + 1}" not in table)
    modes = [f"PC{number + 1}" for number in range(count)]
    try:
        values = table[modes].to_numpy()
        values = np.where(values == "", "nan", values).astype(float)
    except ValueError as error:
        raise InputError(f"The scores in {place} are not all numbers: {error}.") from None
    if not modes or count > result.dataset.sizes[MODE]:
        raise InputError(f"{place} does not have this result's modes as PC1, PC2 and so on. Give what transform wrote.")
    if place.suffix == _EIGENVEC:  # whose columns have unit length over the fitted samples
        values = values * result.dataset["singular_values"].to_numpy()[:count]
    labels = {name: ("_", typed(table[name].to_numpy())) for name in table if name not in (*modes, MODE)}
    return xr.DataArray(values, {MODE: np.arange(1, count + 1), **labels}, ("_", MODE))
