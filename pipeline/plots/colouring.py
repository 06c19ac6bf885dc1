"""A label of the samples as colours: a palette for categories, a scale for quantities."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgb
from matplotlib.lines import Line2D

from pipeline.core.boxes import Array, Box
from pipeline.errors import SettingsError, listing
from pipeline.labels.sample_labels import FROM_TABLE
from pipeline.labels.selection import labels_for
from pipeline.plots.cells import Cells, is_quantity, label_blocks, texts
from pipeline.plots.rulers import Ruler
from pipeline.plots.style import GAP, SEQUENTIAL, colour_bar, literal
from pipeline.sources.source import Source

MOST_CATEGORIES = 40
MOST_CODES = 12  # whole numbers with more values than this are a quantity
_MOST_COUNTED = 10_000
_MOST_HELD = 100_000_000
_MARKERS = "o^sD"
# No grey, which means "other".
_PALETTE = [f"tab:{name}" for name in ("blue", "orange", "green", "red", "purple", "brown", "pink", "olive", "cyan")]
_PALETTE += ["#222222", "#ffd92f", "#1a237e"]


@dataclass(frozen=True)
class Categories:
    """The commonest values, in order. All others, and gaps, get the code after theirs."""

    name: str
    label: xr.Variable
    values: pd.Index  # as `label` holds them
    shown: list[Any]
    has_others: bool

    def at(self, cells: Cells, box: Box) -> Array:
        codes, seen = pd.factorize(cells.spread(self.label, box))
        known = np.append(self.values.get_indexer(seen), -1)
        return np.asarray(np.where(known < 0, len(self.values), known)[codes])

    def palette(self, markers: bool) -> Array:
        """With markers, the colours repeat under a new marker. Without, each category needs its own colour."""
        count = len(self.values)
        if markers or count <= len(_PALETTE):
            colours = [to_rgb(_PALETTE[code % len(_PALETTE)]) for code in range(count)]
        else:
            colours = mpl.colormaps["turbo"](np.linspace(0, 1, count))[:, :3].tolist()
        return np.array([*colours, to_rgb(GAP)])

    def marker(self, code: int) -> str:
        return _MARKERS[code // len(_PALETTE) % len(_MARKERS)] if code < len(self.values) else "o"

    def explain(self, ax: Axes, markers: bool) -> None:
        names = [literal(each, 24) for each in texts(np.array(self.shown, object))] + ["(other)"] * self.has_others
        handles = [
            Line2D([], [], color=colour, marker=self.marker(code) if markers else "s", linestyle="", markersize=5)
            for code, colour in enumerate(self.palette(markers)[: len(names)].tolist())
        ]
        legend = ax.legend(
            handles,
            [" "] * len(names),
            title=literal(self.name, 24),
            loc="upper left",
            bbox_to_anchor=(1.12 if ax.name == "3d" or ax.child_axes else 1.01, 1),
            ncols=-(-len(names) // 21),
            fontsize="small",
            frameon=False,
            labelspacing=0.3,
            handletextpad=0.1,
            columnspacing=0.5,
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)  # afterwards, since some versions drop a label that starts with an underscore


@dataclass(frozen=True)
class Scale:
    ruler: Ruler
    colours: ScalarMappable

    def at(self, cells: Cells, box: Box) -> Array:
        return self.ruler.at(cells, box)

    def rgb(self, values: Array) -> Array:
        return np.where(np.isfinite(values)[..., None], self.colours.to_rgba(values)[..., :3], to_rgb(GAP))

    def explain(self, ax: Axes, markers: bool) -> None:
        self.ruler.dress(colour_bar(ax, self.colours, literal(self.ruler.name)).ax.yaxis)


Colouring = Categories | Scale


def colouring_of(cells: Cells, color: Any) -> Colouring:
    name, label = _label(cells, color)
    if not is_quantity(label) or label.dtype.kind in "iuf":
        counts, codes = _census(label, MOST_CODES if is_quantity(label) else None)
        floats = label.dtype.kind == "f"  # whole numbers are stored as floats where one may be missing
        if counts is not None and (not floats or (counts and all(each.is_integer() for each in counts))):
            common = sorted((value for value, _ in counts.most_common(MOST_CATEGORIES)), key=_naturally)
            has_others = sum(counts[each] for each in common) < label.size
            shown = list(map(int, common)) if floats else common
            if codes is None:
                return Categories(name, label, pd.Index(common), shown, has_others)
            numbers = [list(counts).index(each) for each in common]
            return Categories(name, xr.Variable(label.dims, codes), pd.Index(numbers), shown, has_others)
    ruler = Ruler(name, label)
    return Scale(ruler, ScalarMappable(Normalize(*ruler.span(cells)), SEQUENTIAL))


def natural_color(cells: Cells) -> str | None:
    """The label that most likely tells groups of samples apart, judging by its start; or else their dates."""
    if joined := _joined_groups(cells):
        return joined
    candidates = []
    for name, label in cells.labels.items():
        if label.ndim and not is_quantity(label):
            _, start = next(label_blocks(label))
            if 1 < (count := len(pd.unique(start))) <= min(MOST_CATEGORIES, cells.size // 2):
                candidates.append((count, name))
    dated = (name for name, label in cells.labels.items() if label.ndim and Ruler(name, label).is_time)
    return max(candidates)[1] if candidates else next(dated, None)


def _joined_groups(cells: Cells) -> str | None:
    """Of the columns of the setting `labels`, the one that best divides the samples into groups.

    Words go before numbers. A column of fathers or families is mostly groups of one or two, so it does not count.
    """
    candidates = []
    for name, label in cells.labels.items():
        if label.ndim and FROM_TABLE in label.attrs:
            sizes = pd.Series(next(label_blocks(label))[1]).value_counts().drop("", errors="ignore")
            if 1 < len(sizes) <= (MOST_CODES if is_quantity(label) else MOST_CATEGORIES) and sizes.median() > 3:
                candidates.append((not is_quantity(label), len(sizes), name))
    return max(candidates)[2] if candidates else None


def _census(label: xr.Variable, most: int | None) -> tuple[Counter[Any] | None, Array | None]:
    """How often each value occurs; None once there are more than `most`. Rare identifiers are forgotten.

    Decoding text is slow. So if there are few values, each sample's value is also returned as a one-byte code.
    """
    counts: Counter[Any] = Counter()
    held = np.empty(label.shape, np.int8) if label.size <= _MOST_HELD else None
    for box, values in label_blocks(label):
        codes, seen = pd.factorize(values)
        tally = np.bincount(codes[codes >= 0], minlength=len(seen))
        commonest = np.argsort(-tally, kind="stable")[:_MOST_COUNTED]
        counts.update(dict(zip(seen[commonest].tolist(), tally[commonest].tolist(), strict=True)))
        counts.pop("", None)  # how a store holds a gap in text
        if most and len(counts) > most:
            return None, None
        if len(counts) > np.iinfo(np.int8).max:
            counts, held = Counter(dict(counts.most_common(_MOST_COUNTED))), None
        if held is not None:
            held[box] = np.append(pd.Index(list(counts)).get_indexer(seen), -1)[codes].reshape(held[box].shape)
    return counts, held


def _naturally(value: Any) -> tuple[str, float, str]:
    """So that s2 comes before s10."""
    if isinstance(value, int | float):
        return "", value, ""
    text = str(value)
    stem = text.rstrip("0123456789")
    return stem, float(text[len(stem) :] or -1), text


def _label(cells: Cells, color: Any) -> tuple[str, xr.Variable]:
    if isinstance(color, str):
        varying = {name: each for name, each in cells.labels.items() if each.ndim}
        return color, varying[color] if color in varying else labels_for(Source("", {}, varying), color, "color")
    if isinstance(color, xr.Dataset | pd.DataFrame):
        raise SettingsError(f"color takes one variable. Choose from: {listing(color)}.")
    name = str(getattr(color, "name", None) or "")
    if (
        isinstance(color, pd.Series)
        and len(cells.dims) == 1
        and not isinstance(color.index, pd.RangeIndex | pd.MultiIndex)
    ):
        color = xr.DataArray(color.to_numpy(), {cells.dims[0]: color.index.to_numpy()}, cells.dims)
    if not isinstance(color, xr.DataArray):
        values = color if hasattr(color, "dask") else np.asarray(color)
        if values.shape not in (cells.shape, (cells.size,)):
            raise SettingsError(f"color has the shape {values.shape}, but the samples have {cells.shape}.")
        return "" if hasattr(color, "dask") else name, xr.Variable(cells.dims, values.reshape(cells.shape))
    if not color.dims or not set(color.dims) <= set(cells.dims):
        raise SettingsError(f"color must lie along the samples ({listing(cells.dims)}), not ({listing(color.dims)}).")
    for dim in map(str, color.dims):
        if dim in color.indexes:
            color = _aligned(color, dim, _identifiers(cells, dim, color.indexes[dim]))
        elif color.sizes[dim] != cells.field.sizes[dim]:
            raise SettingsError(
                f"color has {color.sizes[dim]:,} entries along {dim!r}, not {cells.field.sizes[dim]:,}."
            )
    return name, color.variable


def _identifiers(cells: Cells, dim: str, given: pd.Index) -> pd.Index:
    """What names the samples: their coordinate, or in a table the column or row numbers most like `given`."""
    labels = cells.along(dim)
    if dim in labels:
        return pd.Index(labels[dim].to_numpy())
    if isinstance(given, pd.MultiIndex) and set(given.names) <= set(labels):
        return pd.MultiIndex.from_arrays([labels[name].to_numpy() for name in given.names])
    candidates = [pd.RangeIndex(cells.field.sizes[dim]), *(pd.Index(each.to_numpy()) for each in labels.values())]
    return max(candidates, key=lambda each: each.isin(given).sum())


def _aligned(color: xr.DataArray, dim: str, wanted: pd.Index) -> xr.DataArray:
    """In the order of the samples, which a table of populations seldom has."""
    index = color.indexes[dim]
    if index.equals(wanted):
        return color
    if not index.is_unique:
        raise SettingsError(f"color repeats labels of {dim!r}, so it cannot be matched to the samples.")
    places = index.get_indexer(wanted)
    if (places < 0).all():
        raise SettingsError(
            f"color shares no label of {dim!r} with the samples. To go by position, give a plain array."
        )
    taken = (color if is_quantity(color.variable) else color.astype(object)).isel({dim: places})
    return taken.where(xr.Variable(dim, places >= 0)) if (places < 0).any() else taken
