"""`model.plot`: checks what was asked, finds axes, and hands over to the module that draws it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipeline.core.names import MODE
from pipeline.errors import SettingsError, suggestion
from pipeline.plots import biplot, comparison, curves, features, rulers, scatter, scree, style
from pipeline.plots.cells import Cells
from pipeline.plots.colouring import Colouring, colouring_of
from pipeline.plots.genome import Genome
from pipeline.plots.projected import Projected
from pipeline.store.result import Result

_TRACED_TOGETHER = 10


class Plots:
    """Each plot draws on `ax`, or on a new pyplot figure, and returns the axes. Modes count from 1.

    `color` is the name of a label of the samples, such as "population" or "time.month", or an array with a
    value for each sample. A DataArray or Series that has labels is matched by them.
    """

    def __init__(self, result: Result) -> None:
        self._result = result
        self._named_colourings: dict[str, Colouring] = {}
        self._traces: dict[tuple[str, int], curves.Curves] = {}

    def scree(self, *, effective_samples: float | str | None = None, log: bool = False, ax: Axes | None = None) -> Axes:
        """Each mode's share of the variance with North's sampling error, and the cumulative share."""
        errors = scree.sampling_errors(self._result, effective_samples)
        scree.draw_scree(ax := _plain_axes(ax), self._result, errors, log)
        return ax

    def components(
        self,
        mode: int = 1,
        *,
        variable: str | None = None,
        at: Mapping[str, Any] | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """One mode's loadings as a map, an image, a curve or bars, as the labels of the features suggest.

        `at` picks a label of each further dimension, as in {"level": 500}. Without it, and without `variable`,
        the picture is the one that holds the mode's largest loading.
        """
        (row,) = self._rows(mode, 1)
        title = style.mode_title(self._result, row)
        if variable is None and not any(cells.dims for cells in self._loadings.values()):
            values = np.array([cells.read([row]).item() for cells in self._loadings.values()])
            features.draw_bars(ax := ax or _new_axes(), list(self._loadings), values)
            ax.set(xlabel="Loading", title=title)
            return ax
        variable = self._variable(variable, row)
        cells, where = features.sliced(self._loadings[variable], row, at)
        features.draw_loadings(ax := ax or _new_axes(), cells, row, self._result.dataset.attrs["kind"], self._genome)
        details = [variable] * (len(self._loadings) > 1) + [where] * bool(where)
        ax.set_title(f"{title}: {style.literal(', '.join(details))}" if details else title)
        return ax

    def series(self, modes: int | Sequence[int] = 1, *, along: str | None = None, ax: Axes | None = None) -> Axes:
        """Scores over time, or `along` another label or dimension. Very many are drawn as their mean and range."""
        rows, ruler = self._rows(modes), rulers.along_samples(self._scores, along)
        ax = _plain_axes(ax)
        for row in rows:
            # Reading one mode decodes them all, so neighbouring modes are traced in the same read and kept.
            first = row - row % _TRACED_TOGETHER
            if (ruler.name, first) not in self._traces:
                together = range(first, min(first + _TRACED_TOGETHER, self._scores.rows))
                self._traces[ruler.name, first] = curves.trace(self._scores, ruler, together)
            colour = style.BLUE if len(rows) == 1 else None
            self._traces[ruler.name, first].draw(ax, row - first, colour, style.mode_title(self._result, row))
        ruler.dress(ax.xaxis)
        style.zero_line(ax)
        ax.set_ylabel(style.with_units("Score", self._scores.field.attrs))
        if len(rows) == 1:
            ax.set_title(style.mode_title(self._result, rows[0]))
        else:
            ax.legend(loc="upper right", fontsize="small")
        return ax

    def scores(
        self,
        modes: int | Sequence[int] | None = None,
        *,
        color: Any = None,
        projected: Any = None,
        ax: Axes | None = None,
    ) -> Axes:
        """The samples along one, two or three modes, by default the first two. Very many are drawn as density.

        `projected` samples are drawn over them: the scores that `transform` returned, or the path that it wrote.
        """
        rows = self._rows((1, 2)[: self._result.dataset.sizes[MODE]] if modes is None else modes, 1, 2, 3)
        cells, colouring = self._scores, self._colouring(color)
        others = None if projected is None else Projected.of(projected, self._result)
        colouring = others.widened(colouring, color) if others else colouring
        ax = _plain_axes(ax, "3d" if len(rows) == 3 else None)
        if (ax.name == "3d") != (len(rows) == 3):
            raise SettingsError("Axes made with projection='3d' take three modes, and other axes one or two.")
        if len(rows) == 1:
            scatter.draw_distribution(ax, cells, rows[0], colouring)
        else:
            scatter.draw_cloud(ax, cells, rows, colouring)
        if others:
            others.draw(ax, rows, colouring, color, cells.size <= scatter.MOST_MARKERS)
        ax.set(**{f"{axis}label": style.score_title(self._result, row) for axis, row in zip("xyz", rows, strict=False)})
        return ax

    def biplot(
        self, modes: Sequence[int] = (1, 2), *, color: Any = None, arrows: int = 10, ax: Axes | None = None
    ) -> Axes:
        """The scores of two modes, with arrows for the features whose loadings on them are longest."""
        rows = self._rows(modes, 2)
        if not isinstance(arrows, int | np.integer) or arrows < 1:
            raise SettingsError(f"arrows must be a count of 1 or more, not {arrows!r}.")
        cells, colouring = self._scores, self._colouring(color)
        biplot.draw_arrows(ax := _plain_axes(ax), cells, self._loadings, rows, arrows)
        scatter.draw_cloud(ax, cells, rows, colouring)
        ax.set(xlabel=style.score_title(self._result, rows[0]), ylabel=style.score_title(self._result, rows[1]))
        return ax

    def reconstruction(
        self,
        data: Any,
        sample: int | Mapping[str, Any] = 0,
        *,
        modes: int | Sequence[int] | None = None,
        variable: str | None = None,
        at: Mapping[str, Any] | None = None,
        axes: Sequence[Axes] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> tuple[Axes, Axes]:
        """One sample of `data` beside what the modes make of it, on the same scale and in its own units.

        `data` is anything that `transform` takes. `sample` is a position, or labels as in {"time": "1998-01-01"}.
        `modes` is a count of leading modes, or a list of their numbers. Takes and returns two axes.
        """
        if axes is not None and np.shape(np.asarray(axes, object)) != (2,):
            raise SettingsError("axes must be two axes: one for the original, one for the reconstruction.")
        variable = None if variable is None else self._variable(variable, 0)
        pair = comparison.pair_of(self._result, data, sample, modes, variable, at, storage_options or {})
        if axes is None:
            axes = _new_figure(10, 4).subplots(1, 2)
        comparison.draw_pair(axes, pair, self._result.dataset.attrs["kind"])
        return axes[0], axes[1]

    @cached_property
    def _scores(self) -> Cells:
        return Cells.scores(self._result)

    @cached_property
    def _loadings(self) -> dict[str, Cells]:
        return {name: Cells.loadings(self._result, name) for name in self._result.variables}

    @cached_property
    def _genome(self) -> Genome | None:
        first, *others = self._loadings.values()
        return Genome.of(first) if self._result.dataset.attrs["kind"] == "genotypes" and not others else None

    def _colouring(self, color: Any) -> Colouring | None:
        if not isinstance(color, str):
            return None if color is None else colouring_of(self._scores, color)
        if color not in self._named_colourings:  # counting the categories takes a read of the label
            self._named_colourings[color] = colouring_of(self._scores, color)
        return self._named_colourings[color]

    def _rows(self, modes: Any, *counts: int) -> list[int]:
        numbers, last = np.atleast_1d(modes), self._result.dataset.sizes[MODE]
        if numbers.ndim > 1 or numbers.dtype.kind not in "iu" or not ((numbers >= 1) & (numbers <= last)).all():
            raise SettingsError(f"Cannot draw the modes {modes!r}. This result has those from 1 to {last}.")
        if counts and len(numbers) not in counts:
            raise SettingsError(f"This plot takes {' or '.join(map(str, counts))} of the modes, not {len(numbers)}.")
        return [int(number) - 1 for number in numbers]

    def _variable(self, name: str | None, row: int) -> str:
        loadings = self._loadings
        if name is None and len(loadings) > 1:
            return max(loadings, key=lambda each: np.abs(loadings[each].extremes[row].largest.values).max(initial=0))
        if name is not None and name not in loadings:
            raise SettingsError(f"There is no variable {name!r} in this result. {suggestion(name, loadings)}")
        return name or next(iter(loadings))


def _new_figure(width: float, height: float) -> Figure:
    from matplotlib import pyplot  # slow to import, and not needed where the caller brings the axes

    return pyplot.figure(figsize=(width, height), layout="constrained")


def _plain_axes(ax: Axes | None, projection: str | None = None) -> Axes:
    return style.unprojected(ax) if ax else _new_axes(projection)


def _new_axes(projection: str | None = None) -> Axes:
    return _new_figure(8, 4.8).add_subplot(projection=projection)
