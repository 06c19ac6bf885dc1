"""The two sweeps of a dense tile: one finds its gaps and sums, and the other writes it prepared."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.loops import compiled, compiled_sums, inlined

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import (
        add_to,
        converted,
        load,
        on_stack,
        prefetch,
        repeat,
        store,
        times_row,
        where_at_least,
        zeros,
    )

_SHORTEST_LINE = 256  # of values that lie together; shorter rows are swept several at a time
_LONG_ROW = 4096  # in shorter ones, the next rows are fetched ahead
_ROWS, _LANES = 8, 16  # of a patch, whose columns keep their own numbers in registers
_BOTH = 2 * _LANES  # counts and totals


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

    def folded(self, allowed: bool = True) -> tuple[int, "Strided", "Strided"]:
        """Short rows joined into long ones: how many make one, those long ones, and the rows that are left."""
        cells, rows, columns, down, across = self
        fold = -(-_SHORTEST_LINE // columns) if allowed and (down, across) == (columns, 1) else 1
        joined = Strided(cells, rows // fold, columns * fold, down * fold, across)
        return fold, joined, self._replace(cells=cells[rows // fold * fold * down :], rows=rows % fold)


class Raw(NamedTuple):
    """A tile in C order that is not written yet: what `write` would make it from."""

    matrix: Array
    factors: Array | None
    affine: Array
    lowest: float

    @classmethod
    def of_written(cls, matrix: Array) -> "Raw":
        return cls(matrix, None, np.outer([0, 1, 0, np.nan], np.ones(matrix.shape[1])), -np.inf)

    def for_loops(self) -> tuple[Strided, Array | None, Array, Array]:
        """The same four, as `prepared` takes them."""
        return Strided.of(self.matrix), self.factors, self.affine, np.array([self.lowest], self.affine.dtype)


@inlined
def row_of(matrix: Strided, row: int) -> Array:
    return matrix.cells[row * matrix.row_step :][: matrix.columns]


@inlined
def column_of(matrix: Strided, column: int) -> Array:
    return matrix.cells[column * matrix.column_step :][: matrix.rows]


def survey(matrix: Array, factors: Array | None, shift: Array, lowest: float) -> Array:
    """The count of each column's values, and their sum less its `shift`, in float64.

    NaN and anything below `lowest` is a gap. The rows of a matrix in C order can first be multiplied by `factors`,
    in the shift's precision.
    """
    fold, joined, rest = Strided.of(matrix).folded(factors is None)
    sums, numbers = np.zeros((2, joined.columns)), np.array([lowest, 1], shift.dtype)
    shift = np.tile(shift.astype(float), fold)
    for part in (joined, rest)[: 1 + bool(rest.rows)]:
        if part.column_step == 1:
            _survey_rows(part, factors, shift, numbers, sums)
        else:
            _survey_columns(part, shift, numbers, sums)
    return sums if fold == 1 else sums.reshape(2, fold, -1).sum(axis=1)


@inlined
def _departures(
    cells: Array, places: Any, ahead: int, shift: Any, numbers: Array, lanes: int, factors: Any, row: int
) -> Any:
    """The count and the sum of the vectors at these places, which take the `factors` from this `row` on."""
    lowest, one = repeat(numbers, 0, lanes), repeat(numbers, 1, lanes)
    wide = on_stack(np.float64, 1)
    count, total = zeros(numbers, lanes), zeros(wide, lanes)
    for place in places:
        prefetch(cells, place + ahead)
        value, row = times_row(converted(load(cells, place, lanes), numbers), factors, row), row + 1
        count = where_at_least(value, lowest, count + one, count)
        total = where_at_least(value, lowest, total + (converted(value, wide) - shift), total)
    return count, total


@compiled
def _survey_rows(matrix: Strided, factors: Any, shift: Array, numbers: Array, sums: Array) -> None:
    cells, rows, columns, down, _ = matrix
    whole, ahead = columns // _LANES * _LANES, _ROWS * down if columns < _LONG_ROW else 8 * _LANES
    for first in range(0, rows, _ROWS):
        start, stop = first * down, min(first + _ROWS, rows) * down
        for j in range(0, whole, _LANES):
            counts, totals = _departures(
                cells, range(start + j, stop + j, down), ahead, load(shift, j, _LANES), numbers, _LANES, factors, first
            )
            add_to(sums, j, counts, _LANES)
            add_to(sums, sums.shape[1] + j, totals, _LANES)
        for j in range(whole, columns):
            count, total = _departures(
                cells, range(start + j, stop + j, down), ahead, load(shift, j, 1), numbers, 1, factors, first
            )
            add_to(sums, j, count, 1)
            add_to(sums, sums.shape[1] + j, total, 1)


@compiled
def _survey_columns(matrix: Strided, shift: Array, numbers: Array, sums: Array) -> None:
    cells, rows, columns, _, across = matrix
    whole, lanes = rows // _LANES * _LANES, on_stack(np.float64, _BOTH)
    lanes[:] = 0
    for j in range(columns):
        start = j * across
        for first in range(start, start + whole, _ROWS * _LANES):
            places = range(first, min(first + _ROWS * _LANES, start + whole), _LANES)
            counts, totals = _departures(cells, places, 32 * _LANES, repeat(shift, j, _LANES), numbers, _LANES, None, 0)
            add_to(lanes, 0, counts, _LANES)
            add_to(lanes, _LANES, totals, _LANES)
        count, total = _departures(cells, range(start + whole, start + rows), 0, load(shift, j, 1), numbers, 1, None, 0)
        add_to(lanes, 0, count, 1)
        add_to(lanes, _LANES, total, 1)
        for lane in range(_LANES):
            sums[0, j], sums[1, j] = sums[0, j] + lanes[lane], sums[1, j] + lanes[_LANES + lane]
            lanes[lane] = lanes[_LANES + lane] = 0


def sum_of_squares(matrix: Array) -> Array:
    """Of each column, in float64."""
    fold, joined, rest = Strided.of(matrix).folded()
    squares = np.zeros(joined.columns)
    for part in (joined, rest)[: 1 + bool(rest.rows)]:
        add_squares(part, squares)
    return np.asarray(squares.reshape(fold, -1).sum(axis=0))


@compiled_sums
def add_squares(matrix: Strided, squares: Array) -> None:
    if matrix.column_step == 1:
        whole = matrix.columns // _LANES * _LANES
        for first in range(0, matrix.rows, _ROWS):
            rows = range(first, min(first + _ROWS, matrix.rows))
            for j in range(0, whole, _LANES):
                sums = zeros(squares, _LANES)
                for row in rows:
                    vector = converted(load(matrix.cells, row * matrix.row_step + j, _LANES), squares)
                    sums = sums + vector * vector
                add_to(squares, j, sums, _LANES)
            for j in range(whole, matrix.columns):
                for row in rows:
                    squares[j] += np.float64(matrix.cells[row * matrix.row_step + j]) ** 2
        return
    for j in range(matrix.columns):
        values, total = column_of(matrix, j), 0.0
        for i in range(matrix.rows):
            total += np.float64(values[i]) ** 2
        squares[j] += total


def write(matrix: Array, factors: Array | None, columns: Array, affine: Array, lowest: float, out: Array) -> None:
    """Set `out` to these columns, each value as `(value - shift) * factor + constant` and each gap as `filling`.

    `affine` has those four rows. `out` has the order that `order_of` gives. `factors` are those of `survey`.
    """
    cells, source, least = out.ravel(order="K"), Strided.of(matrix), np.array([lowest], out.dtype)
    if source.column_step != 1:
        _write_columns(source, columns, affine, least, cells)
        return
    if len(columns) < source.columns:
        write_rows(source, factors, *runs_of(columns), affine, least, cells)
        return
    fold, joined, rest = source.folded(factors is None)
    tiled = affine if fold == 1 else np.tile(affine, fold)
    for part, own, target in ((joined, tiled, cells), (rest, affine, cells[joined.rows * joined.columns :])):
        write_rows(part, factors, np.zeros(1, np.intp), np.array([0, part.columns]), own, least, target)


def runs_of(columns: Array) -> tuple[Array, Array]:
    """As `write_rows` takes them. Columns to leave out, such as land, come in runs."""
    edges = np.flatnonzero(np.diff(columns, prepend=-2, append=-2) != 1)
    return columns[edges[:-1]], edges


def order_of(matrix: Array) -> str:
    return "C" if Strided.of(matrix).column_step == 1 else "F"


@inlined
def prepared(cells: Array, place: int, factors: Any, row: int, affine: Array, j: int, lowest: Array, lanes: int) -> Any:
    """The vector at this place, as `write` sets it. It is of this `row`, and of the columns of `affine` from `j` on."""
    width, value = affine.shape[1], times_row(converted(load(cells, place, lanes), affine), factors, row)
    changed = (value - load(affine, j, lanes)) * load(affine, width + j, lanes) + load(affine, 2 * width + j, lanes)
    return where_at_least(value, repeat(lowest, 0, lanes), changed, load(affine, 3 * width + j, lanes))


@inlined
def _write_patch(
    matrix: Strided, factors: Any, rows: Any, column: int, j: int, affine: Array, lowest: Array, out: Array, lanes: int
) -> None:
    for row in rows:
        place = row * matrix.row_step + column
        prefetch(matrix.cells, place + 8 * _LANES)
        store(out, row * affine.shape[1] + j, prepared(matrix.cells, place, factors, row, affine, j, lowest, lanes))


@compiled
def write_rows(
    matrix: Strided, factors: Any, firsts: Array, edges: Array, affine: Array, lowest: Array, out: Array
) -> None:
    """Each run of columns begins at one of the `firsts`, and goes between two of the `edges`."""
    for first in range(0, matrix.rows, _ROWS):
        rows = range(first, min(first + _ROWS, matrix.rows))
        for run in range(len(edges) - 1):
            start, stop, shift = edges[run], edges[run + 1], firsts[run] - edges[run]
            if stop - start < _LANES:
                for j in range(start, stop):
                    _write_patch(matrix, factors, rows, j + shift, j, affine, lowest, out, 1)
                continue
            for step in range(start, stop, _LANES):
                j = min(step, stop - _LANES)  # the last patch overlaps the one before
                _write_patch(matrix, factors, rows, j + shift, j, affine, lowest, out, _LANES)


@compiled
def _write_columns(matrix: Strided, columns: Array, affine: Array, lowest: Array, out: Array) -> None:
    for j, column in enumerate(columns):
        values, target, least = column_of(matrix, column), out[j * matrix.rows :], lowest[0]
        shift, factor, constant, filling = affine[0, j], affine[1, j], affine[2, j], affine[3, j]
        for i in range(matrix.rows):
            value = out.dtype.type(values[i])
            target[i] = (value - shift) * factor + constant if value >= least else filling
