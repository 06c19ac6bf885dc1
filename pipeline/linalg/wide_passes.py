"""The passes over panels of whole features. Each tile holds all that its own preparation depends on."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, Generic, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, compact, shape_of, whole
from pipeline.core.buffers import buffer
from pipeline.core.moments import Census
from pipeline.core.names import MEAN, WEIGHT
from pipeline.core.records import record
from pipeline.kernels.tile import Tile
from pipeline.kernels.totals import Kernel, Total, peak_of
from pipeline.labels.weights import Weights
from pipeline.linalg.matrix import SPARE_SEED
from pipeline.linalg.tiling import Tiling
from pipeline.prepare.scaling import variances_by_variable
from pipeline.prepare.step import Known
from pipeline.runtime.jobs import Block, Job, Scan
from pipeline.store.schema import FeatureTable
from pipeline.store.sinks import Piece, Sink


class Prepared(NamedTuple):
    tile: Tile  # of the features that have values
    columns: Array  # their places in the panel
    known: Known
    census: Census | None  # until the samples have been counted


def _tiles(tiling: Tiling, weights: Weights, block: Block, reporting: bool) -> Iterator[Prepared]:
    """Only features whose weight is not 0 decide whether a sample takes part."""
    panels, recipe, live = tiling.panels, tiling.recipe, tiling.live
    box, samples = panels.long_box(block), panels.short
    window = tiling.window(whole(panels.layout.sample_shape), block.part, box)
    weight, kept = weights.of(block.part, box), weights.kept(block.part, box)
    for run, tile in tiling.cut(panels.as_matrix([block]), window):
        census = None
        if live is None:
            gaps = tile.gaps.without_columns(weight[run] == 0)
            census = gaps.census(samples, False, tile.window.column_numbers)
            tile.keep_rows(census.live if census.lines else tile.live)
        else:
            tile.keep_rows(live)
        if not len(columns := np.flatnonzero(~tile.gaps.columns & kept[run])):
            continue
        if len(columns) < run.stop - run.start:
            tile.keep_columns(columns)
        # Where gaps are filled, a sample without values here may have some elsewhere, so it counts for now.
        count = samples if live is None and recipe.fills_gaps else int(tile.live.sum())
        known = {**tiling.known, WEIGHT: weight[run][columns], "samples": count, "variable": block.part}
        recipe.learn_and_apply(tile, known, with_optional=reporting)
        yield Prepared(tile, columns + run.start, known, census)


@record
class WideSum(NamedTuple):
    census: Census
    tally: Array  # features with values, features that take part, and the squares of scaled means and of values
    total: Any


class SumPass(Job[WideSum], Generic[Total]):
    def __init__(
        self, scan: Scan, tiling: Tiling, weights: Weights, kernel: Kernel[Total], with_squares: bool = False
    ) -> None:
        self.scan, self.tiling, self.weights, self.kernel = scan, tiling, weights, kernel
        self.with_squares = with_squares
        size = tiling.panels.short
        self.partial_bytes = kernel.total_bytes(size) + 16 * size
        self.shared_bytes = 16 * size * kernel.width
        self.work_bytes = tiling.work_bytes(kernel.width) + kernel.work_bytes(size, tiling.stays_sparse)

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> WideSum:
        size = self.tiling.panels.short
        census, tally, total = Census.of_nothing(size), np.zeros(4), self.tiling.device.summing(self.kernel, size)
        for _, (block,) in reads:
            for tile, columns, known, counted in _tiles(self.tiling, self.weights, block, reporting=False):
                census, factor = census.merge(counted) if counted else census, self.tiling.recipe.factor(known)
                means, squares = np.sum((known[MEAN] * factor) ** 2), tile.squares().sum() if self.with_squares else 0
                tally += np.array([len(columns), np.count_nonzero(factor), means, squares])
                total.add(tile.operand(self.tiling.dtype).T)
        return WideSum(census, tally, total.finish())

    def merge(self, first: WideSum, second: WideSum) -> WideSum:
        return self.absorb(deepcopy(first), second)

    def absorb(self, total: WideSum, partial: WideSum) -> WideSum:
        self.kernel.absorb(total.total, partial.total)
        return WideSum(total.census.merge(partial.census), total.tally + partial.tally, total.total)


class VariancePass(Job[Array]):
    """Each variable's weighted variance, which `scale: variable` needs before any tile can be scaled."""

    def __init__(self, scan: Scan, tiling: Tiling, weights: Weights) -> None:
        self.scan, self.tiling, self.weights, self.work_bytes = scan, tiling, weights, tiling.work_bytes()

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> Array:
        variances = np.zeros(len(self.tiling.panels.layout.fields))
        for _, (block,) in reads:
            for prepared in _tiles(self.tiling, self.weights, block, reporting=True):
                variances += variances_by_variable(prepared.known, len(variances))
        return variances

    def merge(self, first: Array, second: Array) -> Array:
        return np.asarray(first + second)


@record
class LoadingSum(NamedTuple):
    """Of the loadings L, which went to the sinks."""

    gram: Array  # LᵀL
    scores: Array  # the samples' projections on L
    pieces: tuple[tuple[int, Piece], ...]  # with the number of their variable
    peak: float  # the largest sum of squares of a row of L


class LoadingPass(Job[LoadingSum]):
    """Writes each variable's table. The loadings are `tile.T @ basis`.

    Modes beyond the rank have no direction of their own, and get a random one. It avoids the features that take no
    part, unless there are too few others.
    """

    def __init__(
        self, scan: Scan, tiling: Tiling, weights: Weights, basis: Array, table: FeatureTable, too_few: bool = False
    ) -> None:
        self.scan, self.tiling, self.weights, self.basis, self.table = scan, tiling, weights, basis, table
        self.too_few = too_few
        self.sinks: Sequence[Sink] = ()
        self.partial_bytes = self.shared_bytes = 8 * len(basis) * table.modes
        self.work_bytes = tiling.work_bytes(table.modes) + 16 * table.height * tiling.panels.lines + self.partial_bytes

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> LoadingSum:
        panels, recipe, modes = self.tiling.panels, self.tiling.recipe, self.table.modes
        device = self.tiling.device
        basis, gram, scores = device.put(self.basis), np.zeros((modes, modes)), device.zeros((len(self.basis), modes))
        pieces: list[tuple[int, Piece]] = []
        peak = 0.0
        for number, (block,) in reads:
            random = np.random.default_rng([SPARE_SEED, number])
            rows = buffer("table", (self.table.height, *shape_of(panels.long_box(block))), np.float64)
            rows.fill(np.nan)
            for tile, columns, known, _ in _tiles(self.tiling, self.weights, block, reporting=True):
                values = tile.operand(self.tiling.dtype)
                loadings = values.T @ basis
                if missing := modes - self.basis.shape[1]:
                    spare = random.standard_normal((len(columns), missing), self.basis.dtype)
                    loadings = np.hstack([loadings, spare * (self.too_few | (recipe.factor(known) != 0))[:, None]])
                device.add_product(scores, values, loadings)
                loadings = loadings.astype(float, copy=False)
                gram += loadings.T @ loadings
                peak = max(peak, peak_of(loadings))
                numbers = {"components": loadings.T, **recipe.to_store(known)}
                self.table.fill(rows.reshape(len(rows), -1), compact(columns), numbers)
            pieces += [
                (block.part, piece) for piece in self.sinks[block.part].put((0, *panels.long_place(block)), rows)
            ]
        return LoadingSum(gram, device.get(scores), tuple(pieces), peak)

    def merge(self, first: LoadingSum, second: LoadingSum) -> LoadingSum:
        peak = max(first.peak, second.peak)
        return LoadingSum(first.gram + second.gram, first.scores + second.scores, first.pieces + second.pieces, peak)
