"""Which tiles and totals a pass uses."""

from typing import Any, Generic

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.dense import DenseTile
from pipeline.kernels.sparse import SparseTile
from pipeline.kernels.tile import Tile, Window
from pipeline.kernels.totals import Kernel, Total

STRIP = 32  # compiled products take so many columns at once, so fewer cost no less
MOST_NARROW = 16  # columns of a float64 tile, up to which the compiled products beat BLAS
LONGEST_SUM = 4096  # float32 sums lose accuracy with length
COMPILER_BYTES = 190_000_000  # numba takes half as much, except while it compiles
PINNED_BYTES = 2**23  # of each thread that sends blocks to a GPU


class Summing(Generic[Total]):
    """A kernel's total, while one fold adds to it."""

    def __init__(self, kernel: Kernel[Total], size: int) -> None:
        self._kernel, self._total = kernel, kernel.start(size)

    def add(self, rows: Any) -> None:
        self._kernel.add(self._total, rows)

    def finish(self) -> Total:
        return self._total


class Device:
    """NumPy's. They are the reference for those in `kernels.compiled` and `kernels.cuda`."""

    dense_tile: type[DenseTile] = DenseTile
    sparse_tile: type[SparseTile] = SparseTile

    def packed_tile(self, block: Any, window: Window) -> Tile | None:
        """A block of genotypes with two bits a call, if this device computes on those."""
        return None

    def summing(self, kernel: Kernel[Total], size: int) -> Summing[Total]:
        return Summing(kernel, size)

    def put(self, matrix: Array) -> Any:
        """For a matrix that many tiles are multiplied by."""
        return matrix

    def zeros(self, shape: tuple[int, int]) -> Any:
        """A total for `add_product`, until `get` gives it as an array."""
        return np.zeros(shape)

    def add_product(self, total: Any, operand: Any, other: Array) -> None:
        total += operand @ other

    def get(self, matrix: Any) -> Array:
        return np.asarray(matrix)

    def project(self, operand: Any, other: Array, offset: Array, out: Array, adds: bool = False) -> None:
        """Set `out` to `operand @ other + offset`, or add that to it."""
        product = operand @ other
        product = product + offset if offset.any() else product
        if adds:
            out += product
        else:
            out[...] = product


def device_of(compiled: bool, lines: int = LONGEST_SUM) -> Device:
    if not compiled:
        return Device()
    from pipeline.kernels.compiled.device import CompiledDevice

    return CompiledDevice(lines)
