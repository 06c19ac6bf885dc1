"""Which tiles and totals a pass uses."""

from typing import Any, Generic

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.moments import Mean
from pipeline.kernels.dense import DenseTile
from pipeline.kernels.eigen import Eigenproblem, Tridiagonal
from pipeline.kernels.sparse import SparseTile
from pipeline.kernels.tile import Tile, Window
from pipeline.kernels.totals import Kernel, Total

STRIP = 32  # compiled products take so many columns at once, so fewer cost no less
MOST_NARROW = 16  # columns of a float64 tile, up to which the compiled products beat BLAS
PATCH_ROWS, PATCH_COLUMNS = 64, 16  # the most of a kept input that share one number of bits
LONGEST_SUM = 4096  # float32 sums lose accuracy with length
COMPILER_BYTES = 190_000_000  # numba takes half as much, except while it compiles
PINNED_BYTES = 2**22  # of each thread that sends blocks to a GPU
_ROWS_AT_ONCE = 4096  # of a product that is added to a total, so that its temporary stays in the cache


class Summing(Generic[Total]):
    """A kernel's total, while one fold adds to it."""

    def __init__(self, kernel: Kernel[Total], size: int) -> None:
        self._kernel, self._total = kernel, kernel.start(size)

    def add(self, rows: Any) -> None:
        self._kernel.add(self._total, rows)

    def add_centring(self, block: Array) -> list[Mean]:
        """Add a block's first tiles in float32, each centred on its own mean, and return those means.

        Only a total that needs no separate sweep for that takes any. It stops short of the first gap or infinity.
        """
        return []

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
        """As this device holds a large matrix, until `get`. Its `@` gives an array, as a tile's operand does."""
        return matrix

    def get(self, held: Any) -> Array:
        return np.asarray(held)

    def zeros(self, shape: tuple[int, int]) -> Any:
        return np.zeros(shape)

    def multiply(self, held: Any, other: Array) -> Any:
        """The product is held too."""
        return held @ other

    def add_product(self, total: Any, operand: Any, other: Array) -> None:
        if not isinstance(operand, np.ndarray):
            total += operand @ other
            return
        for run in even_slices(len(total), _ROWS_AT_ONCE):
            total[run] += operand[run] @ other

    def eigenproblem(self, symmetric: Array) -> Eigenproblem:
        return Tridiagonal(symmetric)

    def project(self, operand: Any, other: Array, offset: Array, out: Array, adds: bool = False) -> None:
        """Set `out` to `operand @ other + offset`, or add that to it."""
        product = operand @ other
        product = product + offset if offset.any() else product
        if adds:
            out += product
        else:
            out[...] = product


def cuda_device(dtype: np.dtype[Any]) -> Device:
    """For an attempt in this precision."""
    from pipeline.kernels.cuda.device import CudaDevice

    return CudaDevice(dtype)


def device_of(compiled: bool, lines: int = LONGEST_SUM) -> Device:
    if not compiled:
        return Device()
    from pipeline.kernels.compiled.device import CompiledDevice

    return CompiledDevice(lines)
