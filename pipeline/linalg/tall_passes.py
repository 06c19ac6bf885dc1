"""The passes over panels of whole samples."""

import functools
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Generic, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, shape_of
from pipeline.core.buffers import buffer
from pipeline.core.moments import Census, Mean
from pipeline.core.names import WEIGHT
from pipeline.core.records import record
from pipeline.kernels.device import Summing
from pipeline.kernels.gaps import Gaps
from pipeline.kernels.tile import Tile, Window
from pipeline.kernels.totals import Kernel, Total
from pipeline.linalg.tiling import Tiling
from pipeline.prepare.regression import Regression, Sums
from pipeline.runtime.jobs import Block, Gathering, Job, Scan
from pipeline.store.sinks import Piece, Sink


def _panel(tiling: Tiling, blocks: list[Block]) -> tuple[Any, Window]:
    return tiling.panels.as_matrix(blocks), tiling.window(tiling.panels.long_box(blocks[0]))


def _tiles(tiling: Tiling, matrix: Any, window: Window, steps: int) -> Iterator[tuple[slice, Tile]]:
    """After so many steps of the recipe. Only features whose weight is not 0 decide whether a sample takes part."""
    recipe, ignored = tiling.recipe.first(steps), tiling.known[WEIGHT] == 0
    for run, tile in tiling.cut(matrix, window):
        live = ~tile.gaps.without_columns(ignored).empty_rows(len(tile.live))
        if recipe.missing == "drop" and tiling.live is not None:
            live &= ~tile.gaps.rows_with_holes(tiling.live, live)
        tile.keep_rows(live)
        recipe.apply(tile, tiling.known)
        yield run, tile


@record
class TallSum(NamedTuple):
    census: Census
    mean: Mean
    total: Any


class _CentredParts:
    """Runs of rows that are each centred on their own mean. One more row bridges each to the mean of those before."""

    def __init__(self, size: int) -> None:
        self.census, self.mean = Census.of_nothing(size), Mean.of_nothing(size)
        self._bridges: list[Array] = []

    def add(self, census: Census, *means: Mean) -> None:
        self.census = self.census.merge(census)
        for mean in means:
            self.mean, bridge = self.mean.merge(mean)
            self._bridges += [bridge] * bool(bridge.any())

    def bridge(self, total: Summing[Any], fewest: int) -> None:
        """Add those rows to the total, if so many are waiting."""
        if len(self._bridges) >= fewest:
            total.add(np.array(self._bridges))
            self._bridges.clear()


class SumPass(Job[TallSum], Generic[Total]):
    """A kernel's total over the tiles as the first `steps` leave them.

    If the pass `centres` them, it also finds their mean and their mask.
    """

    def __init__(self, scan: Scan, tiling: Tiling, steps: int, centres: bool, kernel: Kernel[Total]) -> None:
        self.scan, self.tiling, self.steps, self.centres, self.kernel = scan, tiling, steps, centres, kernel
        size = tiling.panels.short
        self._batch = max(1, min(64, tiling.lines() // 16))  # of bridges, since each `add` sweeps the total
        self._offers_panels = centres and not steps and tiling.is_plain  # to the total, before they are cut
        self.partial_bytes = kernel.total_bytes(size) + 48 * size
        self.shared_bytes = 16 * size * kernel.width
        self.work_bytes = tiling.work_bytes(kernel.width) + kernel.work_bytes(size, tiling.stays_sparse)
        self.work_bytes += 16 * size * self._batch

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> TallSum:
        tiling, size, ignored = self.tiling, self.tiling.panels.short, self.tiling.known[WEIGHT] == 0
        total, parts = tiling.device.summing(self.kernel, size), _CentredParts(size * self.centres)
        for _, blocks in reads:
            matrix, window = _panel(tiling, blocks)
            if self._offers_panels and (means := total.add_centring(matrix)):
                taken = int(sum(mean.samples[0] for mean in means))
                parts.add(Gaps(ignored, None).census(taken, True, window.row_numbers), *means)
                parts.bridge(total, self._batch)
                matrix, window = matrix[taken:], window.of_rows(slice(taken, None))
            for _, tile in _tiles(tiling, matrix, window, self.steps):
                if self.centres:
                    gaps = tile.gaps.without_columns(ignored)
                    parts.add(gaps.census(len(tile.live), True, tile.window.row_numbers), tile.centre())
                total.add(tile.operand(tiling.dtype))
                parts.bridge(total, self._batch)
        parts.bridge(total, 1)
        return TallSum(parts.census, parts.mean, total.finish())

    def merge(self, first: TallSum, second: TallSum) -> TallSum:
        return self.absorb(deepcopy(first), second)

    def absorb(self, total: TallSum, partial: TallSum) -> TallSum:
        mean, bridge = total.mean.merge(partial.mean)
        self.kernel.absorb(total.total, partial.total)
        if bridge.any():
            self.kernel.add(total.total, bridge[None])
        return TallSum(total.census.merge(partial.census), mean, total.total)


class RegressionPass(Job[Sums]):
    def __init__(self, scan: Scan, tiling: Tiling, steps: int, regression: Regression) -> None:
        self.scan, self.tiling, self.steps, self.regression = scan, tiling, steps, regression
        self.partial_bytes, self.work_bytes = regression.sums_bytes(tiling.panels.short), tiling.work_bytes()

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> Sums:
        panels = (_panel(self.tiling, blocks) for _, blocks in reads)
        tiles = (tile for panel in panels for _, tile in _tiles(self.tiling, *panel, self.steps))
        return functools.reduce(Sums.merge, map(self.regression.sums, tiles))

    def merge(self, first: Sums, second: Sums) -> Sums:
        return first.merge(second)


class ScorePass(Gathering):
    """The scores are `tile @ directions + offset`. Both already include the recipe's tail."""

    def __init__(self, scan: Scan, tiling: Tiling, directions: Array, offset: Array, sink: Sink) -> None:
        self.scan, self.tiling, self.directions, self.offset, self.sink = scan, tiling, directions, offset, sink
        panels, modes = tiling.panels, len(offset)
        self.shared_bytes, self.dtype = 16 * directions.size, panels.layout.score_dtype
        self.work_bytes = tiling.work_bytes(modes) + 4 * panels.lines * modes * self.dtype.itemsize

    def each(self, blocks: list[Block]) -> tuple[Piece, ...]:
        tiling, modes = self.tiling, len(self.offset)
        box = (*tiling.panels.long_box(blocks[0]), slice(0, modes))
        scores = buffer("scores", shape_of(box), self.dtype)
        for run, tile in _tiles(tiling, *_panel(tiling, blocks), len(tiling.recipe.head.steps)):
            part = scores.reshape(-1, modes)[run]
            tiling.device.project(tile.operand(tiling.dtype), self.directions, self.offset, part)
            if not tile.live.all():
                part[~tile.live] = np.nan
        # Joined panels hold several of the sink's boxes.
        return tuple(
            piece for place, _, own in self.sink.grid.split(box) for piece in self.sink.put(place, scores[own])
        )
