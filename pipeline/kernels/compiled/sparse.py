"""A sparse tile whose sums and products are one compiled loop each over its stored values."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.buffers import buffer
from pipeline.kernels.compiled.loops import compiled
from pipeline.kernels.compiled.operand import Operand
from pipeline.kernels.device import STRIP
from pipeline.kernels.sparse import Shifted, SparseTile

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import add_to, load, on_stack, prefetch, repeat, store, zeros

_LINES, _BAND = 4096, 2048


class CompiledSparseTile(SparseTile):
    _summed: tuple[Any, Array] | None = None  # a block, and its sums

    def _sums(self) -> Array:
        block = self.values.block
        if self._summed is None or self._summed[0] is not block:
            self._summed = block, np.zeros((block.shape[1], 2))
            _add_sums(block.indptr, block.indices, block.data, block.format == "csr", self._summed[1])
        return self._summed[1]

    def _column_sums(self) -> Array:
        return self._sums()[:, 0]

    def squares(self) -> Array:
        """Few digits cancel, since a column with a zero has a spread near its mean, and the others were shifted."""
        (_, left, right), (sums, squares) = self.values, self._sums().T
        return np.asarray(np.maximum(squares - right * (2 * sums - left.sum() * right), 0))

    def operand(self, dtype: np.dtype[Any]) -> Any:
        return SparseOperand(super().operand(dtype), self.squares)


class SparseOperand(Operand):
    def __init__(self, shifted: Shifted, squares: Callable[[], Array] | None = None) -> None:
        self.shifted, self.shape, self.dtype = shifted, shifted.block.shape, shifted.block.dtype
        self._squares = squares or shifted.sum_of_squares

    @property
    def T(self) -> "SparseOperand":
        return SparseOperand(self.shifted.T)

    def add_product(self, strip: Array, out: Array) -> None:
        block, left, right = self.shifted
        product = buffer("sparse product", (len(left), STRIP), self.dtype)
        product.fill(0)
        gathers, values = block.format == "csr", np.ascontiguousarray(block.data)  # the user's own may be a view
        _multiply(block.indptr, block.indices, values, gathers, *((product, strip) if gathers else (strip, product)))
        _add_shifted(product, left, right, strip, out)

    def sum_of_squares(self) -> Array:
        return self._squares()


@compiled
def _add_sums(starts: Array, places: Array, values: Array, by_rows: bool, sums: Array) -> None:
    """Of each column's values, and of their squares."""
    for line in range(len(starts) - 1):
        for i in range(np.uint64(starts[line]), np.uint64(starts[line + 1])):
            column, value = np.uint64(places[i] if by_rows else line), np.float64(values[i])
            sums[column, 0] += value
            sums[column, 1] += value * value


@compiled
def _multiply(starts: Array, places: Array, values: Array, gathers: bool, by_line: Array, by_place: Array) -> None:
    """`by_line += matrix @ by_place` if it `gathers`, or else `by_place += matrix.T @ by_line`.

    Places ascend within a line. They are taken in bands, whose rows of the thin matrix stay in the second cache.
    """
    done = on_stack(starts.dtype, _LINES)
    for first in range(0, len(starts) - 1, _LINES):
        stops = starts[first + 1 : first + 1 + _LINES]
        for line in range(len(stops)):
            done[line] = starts[first + line]
        for band in range(0, len(by_place), _BAND):
            limit = band + _BAND
            for line in range(len(stops)):
                i, stop, own = np.uint64(done[line]), np.uint64(stops[line]), (first + line) * STRIP
                ahead = done[min(line + 2, len(stops) - 1)]
                for step in range(0, 96, 16):
                    prefetch(places, ahead + step)
                    prefetch(values, ahead + step)
                row = load(by_line, own, STRIP)
                if gathers:
                    other, one = zeros(by_line, STRIP), np.uint64(1)  # two sums, so that neither waits for itself
                    while i + one < stop and places[i + one] < limit:
                        row = row + repeat(values, i, STRIP) * load(by_place, places[i] * STRIP, STRIP)
                        other = other + repeat(values, i + one, STRIP) * load(by_place, places[i + one] * STRIP, STRIP)
                        i += one + one
                    row = row + other
                    while i < stop and places[i] < limit:
                        row = row + repeat(values, i, STRIP) * load(by_place, places[i] * STRIP, STRIP)
                        i += np.uint64(1)
                    store(by_line, own, row)
                else:
                    while i < stop and places[i] < limit:
                        add_to(by_place, places[i] * STRIP, repeat(values, i, STRIP) * row, STRIP)
                        i += np.uint64(1)
                done[line] = i


@compiled
def _add_shifted(product: Array, left: Array, right: Array, strip: Array, out: Array) -> None:
    """`out += product - outer(left, right @ strip)`, in float64."""
    shift = on_stack(np.float64, STRIP)
    shift[:] = 0
    for i in range(len(right)):
        for j in range(STRIP):
            shift[j] += right[i] * strip[i, j]
    for i in range(len(left)):
        for j in range(STRIP):
            out[i, j] += product[i, j] - left[i] * shift[j]
