"""The two sweeps of a dense tile: one finds its gaps and sums, and the other writes it prepared."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.vectors import compiled, compiled_sums, inlined

_SHORTEST_LINE = 256  # of values that lie together; shorter rows are swept several at a time


class Strided(NamedTuple):
    """A matrix as its memory. One of the two steps is 1, so one compiled loop serves every view and both orders."""

    cells: Array
    rows: int
    columns: int
    row_step: int
    column_step: int

    @classmethod
    def of(cls, matrix: Array) -> "Strided":
        size, (rows, columns) = matrix.itemsize, matrix.shape
        if min(matrix.strides) != size or max(matrix.strides) % size or not matrix.flags.aligned:
            matrix = np.array(matrix, order="C")
        down, across = (each // size for each in matrix.strides)
        cells = as_strided(matrix, ((rows - 1) * down + (columns - 1) * across + 1,), (size,), writeable=False)
        return cls(cells, rows, columns, down, across)

    def folded(self) -> tuple[int, "Strided", "Strided"]:
        """Short rows joined into long ones: how many make one, those long ones, and the rows that are left."""
        cells, rows, columns, down, across = self
        fold = -(-_SHORTEST_LINE // columns) if (down, across) == (columns, 1) else 1
        joined = Strided(cells, rows // fold, columns * fold, down * fold, across)
        return fold, joined, self._replace(cells=cells[rows // fold * fold * down :], rows=rows % fold)


@inlined
def row_of(matrix: Strided, row: int) -> Array:
    return matrix.cells[row * matrix.row_step :][: matrix.columns]


@inlined
def column_of(matrix: Strided, column: int) -> Array:
    return matrix.cells[column * matrix.column_step :][: matrix.rows]


def survey(matrix: Array, shift: Array, lowest: float) -> Array:
    """Of each column's values less its shift: their count, their sum, and their sum of squares.

    NaN and anything below `lowest` is a gap.
    """
    fold, joined, rest = Strided.of(matrix).folded()
    sums, shift = np.zeros((3, joined.columns)), np.tile(shift, fold)
    for part in (joined, rest)[: 1 + bool(rest.rows)]:
        (_survey_rows if part.column_step == 1 else _survey_columns)(part, shift, lowest, sums)
    return sums if fold == 1 else sums.reshape(3, fold, -1).sum(axis=1)


def sum_of_squares(matrix: Array) -> Array:
    count, _, squares = survey(matrix, np.zeros(matrix.shape[1]), -np.inf)
    return np.where(count < len(matrix), np.nan, squares)


@inlined
def _departure(value: Any, shift: float, lowest: float) -> tuple[float, float]:
    present = np.float64(value) >= lowest
    return 1.0 if present else 0.0, np.float64(value) - shift if present else 0.0


@compiled
def _survey_rows(matrix: Strided, shift: Array, lowest: float, sums: Array) -> None:
    """Four rows at a time, since the sums would otherwise be loaded and stored for each value."""
    counts, totals, squares = sums[0], sums[1], sums[2]
    fours = matrix.rows // 4 * 4
    for row in range(0, fours, 4):
        first, second = row_of(matrix, row), row_of(matrix, row + 1)
        third, fourth = row_of(matrix, row + 2), row_of(matrix, row + 3)
        for j in range(matrix.columns):
            (k, a), (m, b) = _departure(first[j], shift[j], lowest), _departure(second[j], shift[j], lowest)
            (n, c), (p, d) = _departure(third[j], shift[j], lowest), _departure(fourth[j], shift[j], lowest)
            counts[j] += (k + m) + (n + p)
            totals[j] += (a + b) + (c + d)
            squares[j] += (a * a + b * b) + (c * c + d * d)
    for row in range(fours, matrix.rows):
        for j, value in enumerate(row_of(matrix, row)):
            k, a = _departure(value, shift[j], lowest)
            counts[j], totals[j], squares[j] = counts[j] + k, totals[j] + a, squares[j] + a * a


@compiled
def _departures(values: Array, shift: float, lowest: float, counts: Array, out: Array) -> None:
    for i in range(len(values)):
        counts[i], out[i] = _departure(values[i], shift, lowest)


@compiled_sums
def _sums(counts: Array, departures: Array) -> tuple[float, float, float]:
    count = total = squares = 0.0
    for i in range(len(departures)):
        count, total, squares = count + counts[i], total + departures[i], squares + departures[i] * departures[i]
    return count, total, squares


@compiled
def _survey_columns(matrix: Strided, shift: Array, lowest: float, sums: Array) -> None:
    """The shift is subtracted apart from the sums, or reordering them could move it and lose its digits."""
    counts, departures = np.empty(512), np.empty(512)
    for j in range(matrix.columns):
        column = column_of(matrix, j)
        for start in range(0, matrix.rows, 512):
            values = column[start : start + 512]
            _departures(values, shift[j], lowest, counts, departures)
            count, total, squares = _sums(counts, departures[: len(values)])
            sums[0, j], sums[1, j], sums[2, j] = sums[0, j] + count, sums[1, j] + total, sums[2, j] + squares


def write(matrix: Array, columns: Array, affine: Array, lowest: float, out: Array) -> None:
    """Set `out` to these columns, each value as `(value - shift) * factor + constant` and each gap as `filling`.

    `affine` has those four rows. `out` has the order that `order_of` gives.
    """
    cells, source = out.ravel(order="K"), Strided.of(matrix)
    if source.column_step != 1:
        _write_columns(source, columns, affine, lowest, cells)
    elif len(columns) < source.columns:  # columns to leave out, such as land, come in runs
        edges = np.flatnonzero(np.diff(columns, prepend=-2, append=-2) != 1)
        _write_rows(source, columns, edges, affine, lowest, cells)
    else:
        fold, joined, rest = source.folded()
        affine = np.tile(affine, fold)
        for part, target in ((joined, cells), (rest, cells[joined.rows * joined.columns :])):
            _write_rows(part, columns, np.array([0, part.columns]), affine, lowest, target)


def order_of(matrix: Array) -> str:
    return "C" if Strided.of(matrix).column_step == 1 else "F"


@compiled
def _write_rows(matrix: Strided, columns: Array, edges: Array, affine: Array, lowest: float, out: Array) -> None:
    for row in range(matrix.rows):
        for run in range(len(edges) - 1):
            start, stop = edges[run], edges[run + 1]
            values, target = row_of(matrix, row)[columns[start] :], out[row * edges[-1] + start :]
            shift, factor, constant, filling = (
                affine[0, start:],
                affine[1, start:],
                affine[2, start:],
                affine[3, start:],
            )
            for j in range(stop - start):
                value, gap = np.float64(values[j]), filling[j]
                prepared = (value - shift[j]) * factor[j] + constant[j]
                target[j] = prepared if value >= lowest else gap


@compiled
def _write_columns(matrix: Strided, columns: Array, affine: Array, lowest: float, out: Array) -> None:
    for j, column in enumerate(columns):
        values, target = column_of(matrix, column), out[j * matrix.rows :]
        shift, factor, constant, filling = affine[0, j], affine[1, j], affine[2, j], affine[3, j]
        for i in range(matrix.rows):
            value = np.float64(values[i])
            target[i] = (value - shift) * factor + constant if value >= lowest else filling
