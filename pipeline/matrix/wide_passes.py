"""The tasks of a pass over panels of whole features, each of which is prepared where it is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, even_slices, shape_of
from pipeline.core.buffers import buffer
from pipeline.core.moments import Census
from pipeline.core.records import record
from pipeline.kernels import sparse
from pipeline.kernels.dense import BadValueError, Gaps, centre, find_gaps, sum_of_squares
from pipeline.kernels.totals import Kernel, Total
from pipeline.labels.design import Rows
from pipeline.labels.layout import flat_positions
from pipeline.linalg.operator import Recipe
from pipeline.linalg.panels import Panels
from pipeline.matrix.features import Features, describe
from pipeline.prepare import regression
from pipeline.prepare.filling import LowRank
from pipeline.prepare.regression import Coefficients
from pipeline.runtime.jobs import Block, Job, Scan
from pipeline.store.sinks import Piece, Sink


class Tile(NamedTuple):
    values: Any  # samples × live features, fully prepared
    columns: Array  # their places in the panel
    features: Features
    census: Census | None


@dataclass(frozen=True)
class Tiles:
    panels: Panels
    length: int
    dtype: np.dtype[Any]
    recipe: Recipe
    rows: Rows | None
    live: Array | None  # samples, once counted
    fill: LowRank | None

    def of(self, block: Block, takes_sparse: bool, with_std: bool) -> Iterator[Tile]:
        panel = self.panels.as_matrix([block])
        weights = self.recipe.weights.of(block.part, self.panels.long_box(block))
        with_std = with_std or self.recipe.scale == "std"
        plain = self.rows is None and (self.live is None or self.live.all())
        if takes_sparse and plain and sparse.stays_sparse(panel, self.recipe.genotypes):
            yield self._sparse(panel, weights, with_std)
            return
        panel = panel.tocsc() if hasattr(panel, "tocsc") else panel
        for run in even_slices(panel.shape[1], self.length):
            raw = panel[:, run].toarray() if hasattr(panel, "toarray") else panel[:, run]
            if tile := self._dense(raw, block, run, weights[run], with_std):
                yield tile

    def _sparse(self, panel: Any, weights: Array, with_std: bool) -> Tile:
        samples, count = panel.shape
        mean = sparse.mean_of(panel).value
        values = sparse.CentredSparse.of(panel, mean, self.dtype)
        features = self._describe(mean, sum_of_squares(values) if with_std else None, weights, None)
        census = Census(count, np.full(samples, count), np.full(samples, -1))
        return Tile(values.shifted_and_scaled(features.restored, features.factor), np.arange(count), features, census)

    def _dense(self, raw: Array, block: Block, run: slice, weights: Array, with_std: bool) -> Tile | None:
        def column_numbers(within: Array) -> Array:
            layout = self.panels.layout
            shape = layout.feature_shape(layout.fields[block.part])
            first = layout.columns()[block.part].start
            return flat_positions(self.panels.long_box(block), shape, within + run.start) + int(first)

        try:
            gaps = find_gaps(raw, self.recipe.genotypes)
        except BadValueError as error:
            row, column, value = error.args
            raise BadValueError(row, int(column_numbers(np.array([column]))[0]), value) from None
        census = gaps.census(len(raw), False, column_numbers) if self.live is None else None
        live = ~gaps.empty_rows(len(raw)) if self.live is None else self.live
        gaps = gaps.without_rows(~live)
        columns = np.flatnonzero(~gaps.columns)
        if not len(columns):
            return None
        if len(columns) < raw.shape[1]:
            raw = _take_columns(raw, columns)
            gaps = Gaps(gaps.columns[columns], None if gaps.cells is None else gaps.cells[:, columns])

        # The seasonal cycle can dwarf what it leaves, so the regression runs in float64.
        values = _like(raw, "tile", self.dtype if self.rows is None else np.dtype(np.float64))
        mean = centre(raw, gaps, values).value
        if self.fill and gaps.cells is not None:
            mean = mean + self._fill(values, gaps.cells & live[:, None], live, mean)
        coefficients = self._regress(values, live)
        features = self._describe(mean, sum_of_squares(values) if with_std else None, weights[columns], coefficients)
        if not self.recipe.center:
            np.add(values, features.restored, out=values, where=live[:, None], casting="same_kind")
        if (features.factor != 1).any():
            values *= features.factor.astype(values.dtype)
        return Tile(values.astype(self.dtype, copy=False), columns + run.start, features, census)

    def _fill(self, values: Array, holes: Array, live: Array, mean: Array) -> Array:
        """Fill the holes, centre again, and return how far the mean moved."""
        assert self.fill is not None
        # Without centring, the modes describe the values themselves and not their departures.
        base = np.zeros_like(mean) if self.recipe.center else mean
        values += (live[:, None] & ~holes) * base
        self.fill.fill(values.T, holes.T)
        moved: Array = values.sum(axis=0) / live.sum()
        values -= live[:, None] * moved
        return moved - base

    def _regress(self, values: Array, live: Array) -> Coefficients | None:
        if self.rows is None or self.recipe.design is None:
            return None
        coefficients = regression.solve(self.recipe.design, regression.sums_of(self.rows, values, live))
        regression.remove(self.rows, values, coefficients.level, coefficients.slope)
        values[~live] = 0
        return coefficients

    def _describe(self, mean: Array, squares: Array | None, weights: Array, fit: Coefficients | None) -> Features:
        return describe(
            live=np.ones(len(mean), bool),
            mean=mean,
            squares=squares,
            samples=self.panels.short if self.live is None else int(self.live.sum()),
            weight=weights,
            coefficients=fit,
            scale=self.recipe.scale,
            center=self.recipe.center,
            anomalies=self.recipe.anomalies,
        )


def _like(raw: Array, name: str, dtype: np.dtype[Any], columns: int | None = None) -> Array:
    """A buffer in the input's own order, since a transposing copy is several times slower."""
    shape = (len(raw), raw.shape[1] if columns is None else columns)
    return buffer(name, shape[::-1], dtype).T if raw.strides[0] < raw.strides[1] else buffer(name, shape, dtype)


def _take_columns(raw: Array, columns: Array) -> Array:
    """Land is left out of the products. It comes in runs, which copy faster than single columns."""
    taken = _like(raw, "live", raw.dtype, len(columns))
    starts = [0, *(np.flatnonzero(np.diff(columns) > 1) + 1).tolist(), len(columns)]
    for start, stop in pairwise(starts):
        taken[:, start:stop] = raw[:, columns[start] : columns[start] + stop - start]
    return taken


@record
class WideSum(NamedTuple):
    census: Census
    active: int
    removed_squares: float
    total: Any


class SumPass(Job[WideSum], Generic[Total]):
    def __init__(self, scan: Scan, tiles: Tiles, kernel: Kernel[Total]) -> None:
        self.scan, self.tiles, self.kernel = scan, tiles, kernel
        self.partial_bytes, self.repeats = kernel.total_bytes(tiles.panels.short), kernel.repeats

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> WideSum:
        size = self.tiles.panels.short
        census, active, removed, total = Census.of_nothing(size), 0, 0.0, self.kernel.start(size)
        for _, (block,) in reads:
            for tile in self.tiles.of(block, self.kernel.takes_sparse, with_std=False):
                census = census.merge(tile.census) if tile.census else census
                active += int(np.count_nonzero(tile.features.factor))
                removed += float(np.sum((tile.features.mean * tile.features.factor) ** 2))
                self.kernel.add(total, tile.values.T)
        return WideSum(census, active, removed, total)

    def merge(self, first: WideSum, second: WideSum) -> WideSum:
        return WideSum(
            first.census.merge(second.census),
            first.active + second.active,
            first.removed_squares + second.removed_squares,
            self.kernel.merge(first.total, second.total),
        )


@record
class Loadings(NamedTuple):
    """Of the loadings L, which went to the sinks."""

    gram: Array  # LᵀL
    scores: Array  # the samples' projections on L
    pieces: tuple[tuple[int, Piece], ...]  # with the number of their variable


class LoadingPass(Job[Loadings]):
    """Writes, for each feature, its loadings and then its statistics."""

    def __init__(
        self, scan: Scan, tiles: Tiles, basis: Array, modes: int, spare_anywhere: bool, sinks: Sequence[Sink]
    ) -> None:
        self.scan, self.tiles, self.sinks = scan, tiles, sinks
        self.basis, self.modes, self.spare_anywhere = (
            basis.astype(tiles.dtype, order="C"),
            modes,
            spare_anywhere,
        )
        self.partial_bytes = 8 * len(basis) * modes

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> Loadings:
        gram, scores = np.zeros((self.modes, self.modes)), np.zeros((len(self.basis), self.modes))
        pieces: list[tuple[int, Piece]] = []
        panels = self.tiles.panels
        for number, (block,) in reads:
            sink, random = self.sinks[block.part], np.random.default_rng(number)
            table = buffer("table", (sink.grid.shape[0], *shape_of(panels.long_box(block))), np.float64)
            table.fill(np.nan)
            rows = table.reshape(len(table), -1)
            for tile in self.tiles.of(block, takes_sparse=True, with_std=True):
                # Modes beyond the rank have no direction of their own, and get a random one.
                spare = random.standard_normal((len(tile.columns), self.modes - self.basis.shape[1]), self.basis.dtype)
                spare *= (self.spare_anywhere | (tile.features.factor != 0))[:, None]
                loadings = np.hstack([tile.values.T @ self.basis, spare])
                scores += tile.values @ loadings
                loadings = loadings.astype(float, copy=False)
                gram += loadings.T @ loadings
                rows[: self.modes, tile.columns] = loadings.T
                rows[self.modes :, tile.columns] = tile.features.table()
            pieces += [(block.part, piece) for piece in sink.put((0, *panels.long_place(block)), table)]
        return Loadings(gram, scores, tuple(pieces))

    def merge(self, first: Loadings, second: Loadings) -> Loadings:
        return Loadings(first.gram + second.gram, first.scores + second.scores, first.pieces + second.pieces)
