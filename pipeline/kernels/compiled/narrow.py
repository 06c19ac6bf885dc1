"""Products of float64 tiles that have few columns. BLAS spends several times as long on copying these.

A run of rows is prepared into the first cache, with each row padded to whole vectors, and multiplied there.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.loops import compiled
from pipeline.kernels.compiled.machine_code import LANES
from pipeline.kernels.compiled.operand import aligned_zeros
from pipeline.kernels.compiled.sweeps import Raw, Strided, prepared
from pipeline.kernels.device import MOST_NARROW

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import (
        add_outer_product,
        add_to,
        converted,
        load,
        on_stack,
        prefetch,
        repeat,
        store,
        zeros,
    )

_FEWEST_ROWS = 4096
_LANES, _HEIGHT = 8, LANES // 4  # of the sums that stay in registers
_SUMS = _HEIGHT * _LANES
_DEPTH = 128
_RUN = _DEPTH * MOST_NARROW


def is_narrow(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return bool(dtype == np.float64 and shape[0] >= _FEWEST_ROWS and shape[1] <= MOST_NARROW)


def _padded(matrix: Array) -> Array:
    padded = aligned_zeros((len(matrix), -(-matrix.shape[1] // _LANES) * _LANES), np.float64)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def _arguments(raw: Raw) -> tuple[Strided, Any, Array, Array]:
    return raw._replace(affine=_padded(raw.affine)).for_loops()


def scatter_of(raw: Raw) -> Array:
    """`tile.T @ tile`."""
    size = raw.matrix.shape[1]
    total = _padded(np.zeros((MOST_NARROW, size)))
    _add_scatter(*_arguments(raw), total)
    return total[:size, :size]


def project(raw: Raw, other: Array, offset: Array, out: Array) -> None:
    """Set `out`, which is in C order, to `tile @ other + offset`."""
    _project(*_arguments(raw), _padded(np.vstack([other, offset])), out)


@compiled
def _prepare(rows: Strided, start: int, depth: int, factors: Any, affine: Array, lowest: Array, run: Array) -> None:
    """A vector reaches into the rows that follow, so the padding holds anything."""
    cells, width = rows.cells, affine.shape[1]
    for k in range(depth):
        place = (start + k) * rows.row_step
        prefetch(cells, place + _DEPTH * rows.row_step)
        if place + width > len(cells):
            for j in range(rows.columns):
                store(run, k * width + j, prepared(cells, place + j, factors, start + k, affine, j, lowest, 1))
            continue
        store(run, k * width, prepared(cells, place, factors, start + k, affine, 0, lowest, _LANES))
        if width > _LANES:
            vector = prepared(cells, place + _LANES, factors, start + k, affine, _LANES, lowest, _LANES)
            store(run, k * width + _LANES, vector)


@compiled
def _add_scatter(rows: Strided, factors: Any, affine: Array, lowest: Array, total: Array) -> None:
    width, run, held = affine.shape[1], on_stack(np.float64, _RUN), on_stack(np.float64, _SUMS)
    for start in range(0, rows.rows, _DEPTH):
        depth = min(_DEPTH, rows.rows - start)
        _prepare(rows, start, depth, factors, affine, lowest, run)
        for row in range(0, rows.columns, _HEIGHT):
            for lane in range(0, width, _LANES):
                sums = zeros(run, _SUMS)
                for k in range(depth):
                    sums = add_outer_product(sums, run, k * width + row, load(run, k * width + lane, _LANES))
                store(held, 0, sums)
                for i in range(_HEIGHT):
                    add_to(total, (row + i) * width + lane, load(held, i * _LANES, _LANES), _LANES)


@compiled
def _project(rows: Strided, factors: Any, affine: Array, lowest: Array, right: Array, out: Array) -> None:
    """The last row of `right` is the offset."""
    width, step, modes = affine.shape[1], right.shape[1], out.shape[1]
    run, held = on_stack(np.float64, _RUN), on_stack(out.dtype, _LANES)
    for start in range(0, rows.rows, _DEPTH):
        depth = min(_DEPTH, rows.rows - start)
        _prepare(rows, start, depth, factors, affine, lowest, run)
        for lane in range(step - _LANES, -1, -_LANES):  # the last vector spills into the next row, so it goes first
            for k in range(0, depth, 4):
                first = second = third = fourth = load(right, rows.columns * step + lane, _LANES)
                for j in range(rows.columns):
                    vector, place = load(right, j * step + lane, _LANES), k * width + j
                    first = first + repeat(run, place, _LANES) * vector
                    second = second + repeat(run, place + width, _LANES) * vector
                    third = third + repeat(run, place + 2 * width, _LANES) * vector
                    fourth = fourth + repeat(run, place + 3 * width, _LANES) * vector
                for i, sums in enumerate((first, second, third, fourth)):
                    place = (start + k + i) * modes + lane
                    if place + _LANES <= out.size and k + i < depth:
                        store(out, place, converted(sums, out))
                    elif k + i < depth:
                        store(held, 0, converted(sums, out))
                        for j in range(min(_LANES, modes - lane)):
                            out[start + k + i, lane + j] = held[j]
