"""Arithmetic on one tile of samples × features: finding its gaps, and centring it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.moments import Census, Mean
from pipeline.kernels.sparse import CentredSparse

_TILE_BYTES = 16_000_000
_CACHED_BYTES = 400_000  # of rows that stay in a core's own cache between two sweeps
_LONGEST_TILE = 4096  # float32 sums lose accuracy with length, and BLAS gains no more speed


def tile_length(size: int, itemsize: int, square: bool = False) -> int:
    """Lines in a tile. A `square` total is swept once a tile, which only a long tile pays for."""
    return min(_LONGEST_TILE, max(_LONGEST_TILE * 4 // itemsize if square else 8, _TILE_BYTES // (size * itemsize)))


class BadValueError(Exception):
    """A cell that no setting can repair. The matrix turns its row and column into labels."""

    def __init__(self, row: int, column: int, value: float) -> None:
        super().__init__(row, column, value)


class Gaps(NamedTuple):
    """A tile's missing values. The mask of every cell is made only where whole columns do not explain them."""

    columns: Array  # missing throughout the tile
    cells: Array | None

    def empty_rows(self, rows: int) -> Array:
        return np.full(rows, self.columns.all() if self.cells is None else self.cells.all(axis=1))

    def without_rows(self, rows: Array) -> "Gaps":
        if not rows.any():
            return self
        cells = (self.columns if self.cells is None else self.cells) | rows[:, None]
        return Gaps(np.asarray(cells.all(axis=0)), cells)

    def clear(self, values: Array) -> None:
        if self.cells is not None:
            np.copyto(values, 0, where=self.cells)
        elif self.columns.any():
            np.copyto(values, 0, where=self.columns)

    def census(self, rows: int, lines_are_rows: bool, line_number: Callable[[Array], Array]) -> Census:
        """`line_number` turns the tile's lines into the matrix's."""
        if self.cells is None:
            lines = (0 if self.columns.all() else rows) if lines_are_rows else int((~self.columns).sum())
            if lines_are_rows and lines:
                return Census(lines, rows * ~self.columns, np.where(self.columns, line_number(np.zeros(1, int)), -1))
            size = len(self.columns) if lines_are_rows else rows
            return Census(lines, np.full(size, lines), np.full(size, -1))
        cells = self.cells if lines_are_rows else self.cells.T
        live = np.flatnonzero(~cells.all(axis=1))
        if not len(live):
            return Census.of_nothing(cells.shape[1])
        cells = cells if len(live) == len(cells) else cells[live]
        absent = _count(cells)
        return Census(len(live), len(live) - absent, np.where(absent, line_number(live[cells.argmax(axis=0)]), -1))


def _count(cells: Array) -> Array:
    counts: Array = cells.view(np.uint8).sum(axis=0, dtype=np.int32).astype(np.int64)
    return counts


def find_gaps(raw: Array, genotypes: bool) -> Gaps:
    """NaN is a gap, and so is a negative genotype. Raises BadValueError, with the cell's place in the tile."""
    columns, cells = np.zeros(raw.shape[1], bool), None
    if raw.dtype.kind == "f":
        suspect = ~np.isfinite(np.ones(len(raw), raw.dtype) @ raw if raw.itemsize > 2 else raw.sum(axis=0))
        if suspect.any():
            columns = np.isnan(np.fmax.reduce(raw, axis=0))
            if (suspect != columns).any():
                _refuse(raw, np.isinf(raw))
                cells = np.isnan(raw)
    if genotypes:
        if np.fmax.reduce(raw, axis=None) > 2:
            _refuse(raw, raw > 2)
        if np.fmin.reduce(raw, axis=None) < 0:
            cells = ~(raw >= 0)
            columns = np.asarray(cells.all(axis=0))
    return Gaps(columns, cells)


def _refuse(raw: Array, bad: Array) -> None:
    if bad.any():
        row, column = np.unravel_index(bad.argmax(), bad.shape)
        raise BadValueError(int(row), int(column), float(raw[row, column]))


def centre(raw: Array, gaps: Gaps, out: Array) -> Mean:
    """Fill `out` with the tile minus its own mean, and zero in the gaps.

    A value from the data goes first, which is exact for a constant and nearly so under a large mean.
    What is left has a small mean, which even float32 finds well.
    """
    first = raw[0] if gaps.cells is None else np.fmax.reduce(raw, axis=0)
    shift = np.where(gaps.columns, 0, first).astype(out.dtype)
    np.subtract(raw, shift, out=out, dtype=out.dtype)
    gaps.clear(out)
    samples = len(raw) * ~gaps.columns if gaps.cells is None else len(raw) - _count(gaps.cells)
    offset = (np.ones(len(out), out.dtype) @ out) / np.maximum(samples, 1)
    out -= offset.astype(out.dtype)
    if gaps.cells is not None:
        gaps.clear(out)
    return Mean(samples.astype(float), shift.astype(float), offset)


def subtract(raw: Array, mean: Array, gaps: Gaps, out: Array) -> None:
    """Fill `out` with the tile minus a float64 mean, and zero in the gaps."""
    high = mean.astype(out.dtype)
    low = (mean - high).astype(out.dtype)
    for run in even_slices(len(out), max(1, _CACHED_BYTES // out[0].nbytes)):
        np.subtract(raw[run], high, out=out[run], dtype=out.dtype)
        if out.dtype != mean.dtype:
            out[run] -= low
    gaps.clear(out)


def sum_of_squares(tile: Any) -> Array:
    if isinstance(tile, CentredSparse):
        return tile.sum_of_squares()
    squares: Array = np.einsum("ij,ij->j", tile, tile, dtype=np.float64)
    return squares
