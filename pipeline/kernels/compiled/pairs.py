"""AᵀA of a sparse tile, from the pairs of values that each row stores. The zeros cost nothing."""

from typing import TYPE_CHECKING

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.buffers import buffer
from pipeline.kernels import lapack
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.compiled.sparse import SparseOperand
from pipeline.kernels.totals import ScatterSum

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import prefetch

_VALUES_AT_ONCE = 200_000  # so that their rows stay in the cache while each column visits them


def add_sparse_scatter(rows: SparseOperand, total: ScatterSum) -> None:
    """Sums run in float64, straight into the packed total."""
    (block, left, right), size = rows.shifted, rows.shape[1]
    block, before = block.tocsr(), None if total.probe.any() else lapack.packed_diagonal(total.matrix, size)
    values, sums = np.ascontiguousarray(block.data), np.zeros(size)
    runs = buffer("pairs", (_VALUES_AT_ONCE + size, 4), block.indptr.dtype)
    _add_pairs(block.indptr, block.indices, values, left, sums, runs, np.empty(size + 1, np.int64), total.matrix)
    # (B - l rᵀ)ᵀ(B - l rᵀ) = BᵀB + u rᵀ + r uᵀ
    add_outer(right * (left @ left) / 2 - sums, right.astype(float), total.matrix)
    if before is not None:
        total.probe[:] = rows.sum_of_squares(), lapack.packed_diagonal(total.matrix, size) - before


@inlined
def _origin(column: int, size: int) -> int:
    """Where this column's entries lie in the packed matrix, less the number of the other column.

    A column of the first half holds its products with itself and all later ones. One of the second half holds those
    with the columns of that half up to itself.
    """
    half, odd = (size + 1) // 2, size % 2
    height = size + 1 - odd
    return column * height + 1 - odd if column < half else (column - half + odd) * height - half


@compiled
def _add_pairs(
    starts: Array, places: Array, values: Array, left: Array, sums: Array, runs: Array, ends: Array, out: Array
) -> None:
    """Values are sorted by column, each with the run of its partners, so that one short stretch of `out` is in use."""
    size, half, first = len(sums), (len(sums) + 1) // 2, 0
    while first < len(left):
        last = first + 1
        while last < len(left) and starts[last + 1] - starts[first] <= _VALUES_AT_ONCE:
            last += 1
        ends[:] = 0
        for i in range(starts[first], starts[last]):
            ends[places[i] + 1] += 1
        for column in range(size):
            ends[column + 1] += ends[column]
        for row in range(first, last):
            stop, middle = starts[row + 1], starts[row]
            for i in range(starts[row], stop):
                column = places[i]
                slot, is_early = ends[column], column < half
                runs[slot, 0], runs[slot, 1], runs[slot, 2] = i, i if is_early else middle, stop if is_early else i + 1
                middle += is_early
                ends[column] += 1
                sums[column] += left[row] * values[i]
        count, slot = ends[size - 1], 0
        for column in range(size):
            origin = _origin(column, size)
            while slot < ends[column]:
                ahead = runs[min(slot + 4, count - 1), 1]
                prefetch(places, ahead)
                prefetch(values, ahead)
                value = np.float64(values[runs[slot, 0]])
                for i in range(np.uint64(runs[slot, 1]), np.uint64(runs[slot, 2])):
                    out[np.uint64(origin + places[i])] += value * values[i]
                slot += 1
        first = last


@compiled
def add_outer(first: Array, second: Array, out: Array) -> None:
    """Add `first secondᵀ + second firstᵀ` to a packed matrix."""
    size = len(first)
    half = (size + 1) // 2
    for column in range(size):
        origin, one, other = _origin(column, size), first[column], second[column]
        start, stop = (column, size) if column < half else (half, column + 1)
        own, firsts, seconds = out[origin + start : origin + stop], first[start:stop], second[start:stop]
        for i in range(stop - start):
            own[i] += one * seconds[i] + other * firsts[i]
