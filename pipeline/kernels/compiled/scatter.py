"""AᵀA of float32 tiles: in full precision, or roughly and twice as fast in 16-bit integers."""

from typing import Any

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.buffers import buffer
from pipeline.kernels.compiled.operand import aligned_zeros
from pipeline.kernels.compiled.products import DEPTH, six_rows
from pipeline.kernels.compiled.sweeps import Strided, column_of, row_of, sum_of_squares
from pipeline.kernels.compiled.vectors import (
    FEATURES,
    LANES,
    add_to,
    compiled,
    converted,
    inlined,
    load,
    repeat,
)
from pipeline.kernels.device import STRIP

HAS_INTEGERS = "avx2" in FEATURES
ROUGH_ROWS = 2 * DEPTH
_NORM = 32_700  # of each column of so many rows, as integers: each fits in 16 bits, and their products' sums in 32
_DITHER = np.random.default_rng(0).random(2**14, np.float32)
_DITHER_RUN = len(_DITHER) // 2


class Triangle:
    """The lower half of a symmetric matrix in float32, as strips that each start at the diagonal."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.cells = aligned_zeros((STRIP * sum(range(size, 0, -STRIP)),), np.float32)
        self.diagonal = np.zeros(size)  # exact, as far as it is asked for
        self._strip = aligned_zeros((DEPTH, STRIP), np.float32)

    def add(self, rows: Array, with_diagonal: bool) -> None:
        for run in even_slices(len(rows), DEPTH):
            _add_scatter(Strided.of(rows[run].T), self._strip, None, self.cells)
        if with_diagonal:
            self.diagonal += sum_of_squares(rows)

    def add_roughly(self, rows: Array, random: np.random.Generator) -> None:
        """Values are rounded up or down at random. So even those below one step count, and no mode can be lost."""
        for run in even_slices(len(rows), ROUGH_ROWS):
            part, steps = Strided.of(rows[run]), np.zeros(self.size + STRIP, np.float32)
            pairs = -(-part.rows // 2)
            words = buffer("integers", (self.size * pairs,), np.int32)
            self.diagonal += (squares := sum_of_squares(rows[run]))
            steps[: self.size] = np.sqrt(squares) / _NORM
            per_step = np.divide(1, steps, out=np.zeros_like(steps), where=steps > 1e-37)
            starts = random.integers(0, _DITHER_RUN, max(self.size, 2 * pairs))
            if part.column_step == 1:
                _round_rows(part, _DITHER, starts, per_step, words)
                rounded = words.reshape(pairs, -1).T
            else:
                _round_columns(part, _DITHER, starts, per_step, words.view(np.int16))
                rounded = words.reshape(-1, pairs)
            _add_scatter(Strided.of(rounded), self._strip.view(np.int32), steps, self.cells)

    def empty_into(self, packed: Array, exact_diagonal: bool) -> Array:
        """Add it to a matrix in the format of `kernels.lapack`. Returns the diagonal that the products gave."""
        computed = np.zeros(self.size)
        _empty_into(self.cells, self.diagonal, exact_diagonal, computed, packed)
        return computed


@compiled
def _add_scatter(left: Strided, strip: Array, steps: Any, triangle: Array) -> None:
    """`triangle += left @ left.T`. Integers are multiplied by the `steps` of their row and column."""
    origin = 0
    for first in range(0, left.rows, STRIP):
        _copy_strip(left, first, strip)
        for lane in range(0, min(STRIP, left.rows - first), LANES):
            for row in range(first + lane, left.rows, 6):
                sums = six_rows(left, row, 0, left.columns, strip, lane)
                for i in range(min(6, left.rows - row)):
                    place = origin + (row + i - first) * STRIP + lane
                    if steps is None:
                        add_to(triangle, place, sums[i], LANES)
                    else:
                        scaled = converted(sums[i], steps) * repeat(steps, row + i, LANES)
                        add_to(triangle, place, scaled * load(steps, first + lane, LANES), LANES)
        origin += (left.rows - first) * STRIP


@inlined
def _copy_strip(left: Strided, first: int, strip: Array) -> None:
    """These rows, transposed. Lanes beyond the last row keep old values, whose products are never read."""
    count = min(STRIP, left.rows - first)
    if left.row_step == 1:
        for k in range(left.columns):
            values, target = column_of(left, k)[first:], strip[k]
            for i in range(count):
                target[i] = values[i]
    else:
        for i in range(count):
            values = row_of(left, first + i)
            for k in range(left.columns):
                strip[k, i] = values[k]


@inlined
def _rounded(value: Any, per_step: Any, dither: Any) -> Any:
    return np.int32(np.floor(value * per_step + dither))


@compiled
def _round_columns(rows: Strided, dither: Array, starts: Array, per_step: Array, out: Array) -> None:
    length = rows.rows + rows.rows % 2
    for j in range(rows.columns):
        values, target, noise, scale = column_of(rows, j), out[j * length :], dither[starts[j] :], per_step[j]
        target[length - 1] = 0
        for i in range(rows.rows):
            target[i] = _rounded(values[i], scale, noise[i])


@compiled
def _round_rows(rows: Strided, dither: Array, starts: Array, per_step: Array, out: Array) -> None:
    """Two rows share each word."""
    for i in range(rows.rows):
        for start in range(0, rows.columns, _DITHER_RUN):
            values, target = row_of(rows, i)[start : start + _DITHER_RUN], out[i // 2 * rows.columns + start :]
            noise, scales = dither[starts[i] :], per_step[start:]
            for j in range(len(values)):
                half = _rounded(values[j], scales[j], noise[j])
                target[j] = target[j] | half << 16 if i % 2 else half & 0xFFFF


@compiled
def _empty_into(triangle: Array, diagonal: Array, exact_diagonal: bool, computed: Array, packed: Array) -> None:
    size = len(diagonal)
    half, odd, origin = (size + 1) // 2, size % 2, 0
    height = size + 1 - odd
    for first in range(0, size, STRIP):
        for i in range(first, size):
            values = triangle[origin + (i - first) * STRIP :]
            for j in range(first, min(first + STRIP, i + 1)):
                value = np.float64(values[j - first])
                if i == j:
                    computed[i], value = value, diagonal[i] if exact_diagonal else value
                packed[j * height + i + 1 - odd if j < half else (i - half + odd) * height + j - half] += value
        origin += (size - first) * STRIP
    triangle[:], diagonal[:] = 0, 0
