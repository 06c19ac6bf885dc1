"""Rounding float32 to 16-bit integers, up or down at random. Each column is counted in a step of its own."""

from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.compiled.strips import PATCH
from pipeline.kernels.compiled.sweeps import Strided, add_squares, column_of, row_of, write_rows

_NORM = 32_700  # of each column, as integers: each fits in 16 bits, and their products' sums in 32
DITHER = np.random.default_rng(0).random(2**14, np.float32)
DITHER_RUN = len(DITHER) // 2


@inlined
def _rounded(value: Any, per_step: Any, dither: Any) -> Any:
    return np.int32(np.floor(value * per_step + dither))


@compiled
def set_steps(squares: Array, steps: Array, per_step: Array) -> None:
    for j in range(len(squares)):
        steps[j] = np.sqrt(squares[j]) / _NORM
        per_step[j] = 1 / steps[j] if steps[j] > 1e-37 else 0


@compiled
def round_raw(
    tile: Strided,
    factors: Any,
    firsts: Array,
    edges: Array,
    affine: Array,
    lowest: Array,
    room: Array,
    squares: Array,
    steps: Array,
    dither: Array,
    starts: Array,
    per_step: Array,
    out: Array,
) -> None:
    """A few of the tile's rows at a time go through the `room`, which stays in the first cache."""
    width, squares[:] = affine.shape[1], 0
    for first in range(0, tile.rows, PATCH):
        count = min(PATCH, tile.rows - first)
        rows = Strided(tile.cells[first * tile.row_step :], count, tile.columns, tile.row_step, 1)
        if factors is None:  # numba has no type for a choice of None and an array
            write_rows(rows, None, firsts, edges, affine, lowest, room)
        else:
            write_rows(rows, factors[first:], firsts, edges, affine, lowest, room)
        turned, own = Strided(room, width, count, 1, width), squares[first : first + count]
        add_squares(turned, own)
        set_steps(own, steps[first:], per_step[first:])
        round_columns(turned, dither, starts[first:], per_step[first:], out[first * (width + width % 2) :])


@compiled
def round_columns(rows: Strided, dither: Array, starts: Array, per_step: Array, out: Array) -> None:
    length = rows.rows + rows.rows % 2
    for j in range(rows.columns):
        values, target, noise, scale = column_of(rows, j), out[j * length :], dither[starts[j] :], per_step[j]
        target[length - 1] = 0
        for i in range(rows.rows):
            target[i] = _rounded(values[i], scale, noise[i])


@compiled
def round_rows(rows: Strided, dither: Array, starts: Array, per_step: Array, out: Array) -> None:
    """Two rows share each word."""
    for i in range(rows.rows):
        for start in range(0, rows.columns, DITHER_RUN):
            values, target = row_of(rows, i)[start : start + DITHER_RUN], out[i // 2 * rows.columns + start :]
            noise, scales = dither[starts[i] :], per_step[start:]
            for j in range(len(values)):
                half = _rounded(values[j], scales[j], noise[j])
                target[j] = target[j] | half << 16 if i % 2 else half & 0xFFFF
