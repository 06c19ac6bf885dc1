"""Products of a dense float32 tile with a thin matrix.

BLAS first copies the tile into its own layout, which takes as long as the product. This reads it in place.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.compiled.machine_code import LANES
from pipeline.kernels.compiled.operand import Operand, aligned_zeros, in_strips
from pipeline.kernels.compiled.sweeps import Raw, Strided, prepared, sum_of_squares
from pipeline.kernels.device import STRIP

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import add_to, load, prefetch, repeat, store, zeros

_DEPTH = 256  # of the rows of a strip that stay in the first cache
_RUN, _LANES, _CACHED_VALUES = 24, 16, 200_000
_THIN = 8 * STRIP  # with more columns, BLAS's copy pays


class DenseOperand(Operand):
    def __init__(self, values: Array) -> None:
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    @property
    def T(self) -> "DenseOperand":
        return DenseOperand(self.values.T)

    def add_product(self, strip: Array, out: Array) -> None:
        _add_product(Strided.of(self.values), strip[None], out)

    def __matmul__(self, other: Array) -> Array:
        if other.shape[1] > _THIN:
            return np.asarray(self.values @ other.astype(self.dtype, copy=False))
        strips = in_strips(other, self.dtype)
        out = aligned_zeros((self.shape[0], len(strips) * STRIP), self.dtype)
        _add_product(Strided.of(self.values), strips, out)
        return out[:, : other.shape[1]]

    def sum_of_squares(self) -> Array:
        return sum_of_squares(self.values)

    def dense_rows(self, most: int) -> Iterator[Array]:
        yield self.values


def can_project(raw: Raw, other: Array) -> bool:
    """Whether `other` stays in the second cache, since `project` sweeps it for every few rows."""
    padded = -(-other.shape[1] // STRIP) * STRIP
    return raw.affine.dtype == np.float32 and len(other) * padded <= _CACHED_VALUES


def project(raw: Raw, other: Array, offset: Array, out: Array, adds: bool) -> None:
    """Set `out` to `tile @ other + offset`, or add that. Neither the tile nor the product is ever written whole."""
    strips = in_strips(other, raw.affine.dtype)
    run, sums = (aligned_zeros((_RUN, width), np.float32) for width in (len(other), len(strips) * STRIP))
    _project(*raw.for_loops(), Strided.of(run), run, strips, sums, offset, out, adds)


@compiled
def _project(
    rows: Strided,
    factors: Any,
    affine: Array,
    lowest: Array,
    left: Strided,
    run: Array,
    strips: Array,
    sums: Array,
    offset: Array,
    out: Array,
    adds: bool,
) -> None:
    """`left` is the `run`, which takes a few prepared rows at a time. `sums` is zeros, for their products."""
    size, whole, modes = rows.columns, rows.columns // _LANES * _LANES, out.shape[1]
    for start in range(0, rows.rows, _RUN):
        count = min(_RUN, rows.rows - start)
        for i in range(count):
            place = (start + i) * rows.row_step
            for j in range(0, whole, _LANES):
                prefetch(rows.cells, place + j + 2 * rows.row_step)
                store(run, i * size + j, prepared(rows.cells, place + j, factors, start + i, affine, j, lowest, _LANES))
            for j in range(whole, size):
                store(run, i * size + j, prepared(rows.cells, place + j, factors, start + i, affine, j, lowest, 1))
        _add_product(left, strips, sums)
        for i in range(count):
            for j in range(modes):
                out[start + i, j] = sums[i, j] + offset[j] + (out[start + i, j] if adds else 0)
        sums[:] = 0


@inlined
def _six_rows(left: Strided, row: int, start: int, stop: int, right: Array, offset: int) -> Any:
    """`left[row : row + 6, start:stop]` times `LANES` columns of `right`, as six vectors.

    Those columns begin at `offset`, and their rows are `STRIP` apart. Rows of `left` beyond the last repeat it.
    """
    cells, last, down = left.cells, left.rows - 1, left.row_step
    a, b, c = row * down, min(row + 1, last) * down, min(row + 2, last) * down
    d, e, f = min(row + 3, last) * down, min(row + 4, last) * down, min(row + 5, last) * down
    first = second = third = fourth = fifth = sixth = zeros(right, LANES)
    for k in range(stop - start):
        vector, place = load(right, offset + k * STRIP, LANES), (start + k) * left.column_step
        prefetch(cells, a + place + 32)  # the CPU cannot foresee a walk across rows
        first = first + repeat(cells, a + place, LANES) * vector
        second = second + repeat(cells, b + place, LANES) * vector
        third = third + repeat(cells, c + place, LANES) * vector
        fourth = fourth + repeat(cells, d + place, LANES) * vector
        fifth = fifth + repeat(cells, e + place, LANES) * vector
        sixth = sixth + repeat(cells, f + place, LANES) * vector
    return first, second, third, fourth, fifth, sixth


@compiled
def _add_product(left: Strided, strips: Array, out: Array) -> None:
    """`out` has the strips' products side by side."""
    depth, width = 4 * _DEPTH if left.column_step == 1 else _DEPTH, len(strips) * STRIP
    for start in range(0, left.columns, depth):
        stop = min(start + depth, left.columns)
        for row in range(0, left.rows, 6):
            for column in range(0, width, LANES):
                offset = (column // STRIP * left.columns + start) * STRIP + column % STRIP
                sums = _six_rows(left, row, start, stop, strips, offset)
                for i in range(min(6, left.rows - row)):
                    add_to(out, (row + i) * width + column, sums[i], LANES)
