"""The tasks of a pass over panels of whole samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, Box, even_slices, shape_of
from pipeline.core.buffers import buffer
from pipeline.core.moments import Census, Mean
from pipeline.core.records import record
from pipeline.kernels import sparse
from pipeline.kernels.dense import BadValueError, Gaps, centre, find_gaps, subtract
from pipeline.kernels.totals import Kernel, Total
from pipeline.labels.design import Design, Rows
from pipeline.labels.layout import flat_positions
from pipeline.linalg.panels import Panels
from pipeline.prepare import regression
from pipeline.prepare.filling import LowRank
from pipeline.prepare.regression import Coefficients, Sums
from pipeline.runtime.jobs import Block, Job, Scan
from pipeline.store.sinks import Piece, Sink


@record
class Fill(NamedTuple):
    """The last round's model, from which `missing: iterate` fills the gaps."""

    modes: LowRank
    baseline: Array
    factor: Array
    coefficients: Coefficients | None

    def filled(self, raw: Array, gaps: Array, rows: Rows | None) -> Array:
        left = raw - self.baseline
        if rows and self.coefficients:
            regression.remove(rows, left, self.coefficients.level, self.coefficients.slope)
        lines = np.where(np.isnan(left) | gaps, 0, left) * self.factor
        self.modes.fill(lines, gaps)
        np.divide(lines, self.factor, out=lines, where=self.factor != 0)
        if rows and self.coefficients:
            regression.remove(rows, lines, -self.coefficients.level, -self.coefficients.slope)
        return np.where(gaps, lines + self.baseline, raw)


class Tile(NamedTuple):
    values: Any  # centred, but not scaled; 0 in the mask and in dropped rows
    padded: Array | None  # the same with one spare row at the end
    live: Array  # rows
    rows: Rows | None
    census: Census | None
    mean: Mean | None  # the tile's own, about which it was centred, while the matrix's is unknown


@dataclass(frozen=True)
class Tiles:
    """Cuts panels into tiles and prepares them with what is known so far."""

    panels: Panels
    length: int
    dtype: np.dtype[Any]
    genotypes: bool
    design: Design | None
    live: Array | None  # features, once counted
    drop: bool
    mean: Array | None
    coefficients: Coefficients | None
    fill: Fill | None

    def of(self, blocks: list[Block], takes_sparse: bool) -> Iterator[Tile]:
        panel, box = self.panels.as_matrix(blocks), self.panels.long_box(blocks[0])
        if takes_sparse and self.design is None and sparse.stays_sparse(panel, self.genotypes):
            yield self._sparse(panel)
            return
        panel = panel.tocsr() if hasattr(panel, "tocsr") else panel
        rows = self.design.rows(box) if self.design else None
        for run in even_slices(panel.shape[0], self.length):
            raw = panel[run].toarray() if hasattr(panel, "toarray") else panel[run]
            yield self._dense(raw, box, run, rows and rows.part(run))

    def _sparse(self, panel: Any) -> Tile:
        count, features = panel.shape
        own = sparse.mean_of(panel) if self.mean is None else None
        values = sparse.CentredSparse.of(panel, own.value if own else self.mean, self.dtype)  # type: ignore[arg-type]
        census = Census(count, np.full(features, count), np.full(features, -1))
        return Tile(values, None, np.ones(count, bool), None, own and census, own)

    def _dense(self, raw: Array, box: Box, run: slice, rows: Rows | None) -> Tile:
        def row_numbers(within: Array) -> Array:
            return flat_positions(box, self.panels.layout.sample_shape, within + run.start)

        try:
            gaps = find_gaps(raw, self.genotypes)
        except BadValueError as error:
            raise BadValueError(int(row_numbers(np.array(error.args[:1]))[0]), *error.args[1:]) from None
        live = ~gaps.empty_rows(len(raw))
        if self.live is not None and (self.drop or self.fill) and (holes := _holes(gaps, self.live, live)) is not None:
            if self.fill:
                raw = self.fill.filled(raw, holes, rows)
            else:
                live &= ~holes.any(axis=1)
            gaps = Gaps(~self.live, None).without_rows(~live)
        # The seasonal cycle can dwarf what it leaves, so the regression runs in float64.
        padded = buffer("tile", (len(raw) + 1, raw.shape[1]), self.dtype if rows is None else np.float64)
        values = padded[:-1]
        if self.mean is None:
            own = centre(raw, gaps, values)
            return Tile(values, padded, live, rows, gaps.census(len(raw), True, row_numbers), own)
        subtract(raw, self.mean, gaps, values)
        if rows and self.coefficients:
            regression.remove(rows, values, self.coefficients.level, self.coefficients.slope)
            values[~live] = 0
            values = values.astype(self.dtype, copy=False)
        return Tile(values, None, live, rows, None, None)


def _holes(gaps: Gaps, live_columns: Array, live_rows: Array) -> Array | None:
    """The gaps that the mask does not explain."""
    missing = (gaps.columns if gaps.cells is None else gaps.cells) & live_columns
    return missing & live_rows[:, None] if missing.any() else None


@record
class TallSum(NamedTuple):
    census: Census
    mean: Mean
    total: Any


class SumPass(Job[TallSum], Generic[Total]):
    """A kernel's total, and in the same read the mask and the mean if they are still unknown."""

    def __init__(self, scan: Scan, tiles: Tiles, kernel: Kernel[Total]) -> None:
        self.scan, self.tiles, self.kernel = scan, tiles, kernel
        self.partial_bytes, self.repeats = kernel.total_bytes(tiles.panels.short), kernel.repeats

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> TallSum:
        size = self.tiles.panels.short
        census, mean, total = Census.of_nothing(size), Mean.of_nothing(size), self.kernel.start(size)
        for _, blocks in reads:
            for tile in self.tiles.of(blocks, self.kernel.takes_sparse):
                values = tile.values
                if tile.mean and tile.census:
                    census = census.merge(tile.census)
                    mean, bridge = mean.merge(tile.mean)
                    if tile.padded is None:
                        self.kernel.add(total, bridge[None])
                    else:
                        values = tile.padded
                        values[-1] = bridge
                self.kernel.add(total, values)
        if self.tiles.mean is not None:  # nothing was counted, so nothing need be saved
            census, mean = Census.of_nothing(0), Mean.of_nothing(0)
        return TallSum(census, mean, total)

    def merge(self, first: TallSum, second: TallSum) -> TallSum:
        mean, bridge = first.mean.merge(second.mean)
        total = self.kernel.merge(first.total, second.total)
        if bridge.any():
            self.kernel.add(total, bridge[None])
        return TallSum(first.census.merge(second.census), mean, total)


class RegressionPass(Job[Sums]):
    def __init__(self, scan: Scan, tiles: Tiles, groups: int) -> None:
        self.scan, self.tiles = scan, tiles
        self.partial_bytes = 8 * (2 * groups + 1) * tiles.panels.short

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> Sums:
        total = None
        for _, blocks in reads:
            for tile in self.tiles.of(blocks, takes_sparse=False):
                assert tile.rows is not None
                sums = regression.sums_of(tile.rows, tile.values, tile.live)
                total = sums if total is None else total.merge(sums)
        assert total is not None
        return total

    def merge(self, first: Sums, second: Sums) -> Sums:
        return first.merge(second)


class ScorePass(Job[tuple[Piece, ...]]):
    def __init__(self, scan: Scan, tiles: Tiles, directions: Array, offset: Array, sink: Sink) -> None:
        self.scan, self.tiles, self.sink = scan, tiles, sink
        self.directions, self.offset = directions.astype(tiles.dtype, order="C"), offset

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> tuple[Piece, ...]:
        pieces: list[Piece] = []
        panels = self.tiles.panels
        for _, blocks in reads:
            shape = shape_of(panels.long_box(blocks[0]))
            scores = buffer("scores", (*shape, len(self.offset)), self.tiles.dtype)
            lines, start = scores.reshape(-1, len(self.offset)), 0
            for tile in self.tiles.of(blocks, takes_sparse=True):
                part = lines[start : start + len(tile.live)]
                np.add(tile.values @ self.directions, self.offset, out=part, casting="same_kind")
                part[~tile.live] = np.nan
                start += len(part)
            pieces += self.sink.put((*panels.long_place(blocks[0]), 0), scores)
        return tuple(pieces)

    def merge(self, first: tuple[Piece, ...], second: tuple[Piece, ...]) -> tuple[Piece, ...]:
        return first + second
