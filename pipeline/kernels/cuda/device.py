"""The kernels' totals, summed on the GPU. A fold hands them to the host in the form that the NumPy kernels use."""

from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy import cublas

from pipeline.core.boxes import Array
from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.matrix import CudaMatrix, add_product, in_library, multiply, on_card
from pipeline.kernels.cuda.sweeps import Whole
from pipeline.kernels.cuda.transfer import put
from pipeline.kernels.device import Device, Summing
from pipeline.kernels.totals import Kernel, Product, ProductSum, Scatter, ScatterSum, Squares, Total, Triangle

_DOUBLE = np.dtype(np.float64)


class _Squares(Summing[Array]):
    def __init__(self, kernel: Kernel[Any], size: int) -> None:
        self._squares = np.zeros(size)

    def add(self, rows: Any) -> None:
        self._squares += CudaMatrix(on_card(rows)).sum_of_squares()

    def finish(self) -> Array:
        return self._squares


class _Scatter(Summing[ScatterSum]):
    def __init__(self, kernel: Scatter, size: int, probes: bool = True) -> None:
        self._probes = probes
        self._matrix, self._probe = cupy.zeros((size, size), order="F"), np.zeros((2, size))

    def add(self, rows: Any) -> None:
        rows = on_card(rows)
        operation, matrix = ("T", rows) if rows.flags.f_contiguous else ("N", rows.T)
        in_library(lambda: cublas.syrk(operation, matrix, self._matrix, beta=1.0, lower=True))
        # cuBLAS sums in longer runs than the host does, so even float64 is measured.
        if self._probes and not self._probe.any():
            self._probe[:] = CudaMatrix(rows).sum_of_squares(), self._matrix.diagonal().get()

    def finish(self) -> ScatterSum:
        """In the packed format of `kernels.lapack`: the triangle's narrow end is turned into its empty corner."""
        size = len(self._matrix)
        half, odd = (size + 1) // 2, size % 2
        packed = cupy.empty((half, size + 1 - odd))
        sweeps.each(
            "count below = column - 1 + odd;"
            "entry = below >= row ? full[row * size + below] : full[(rows + column) * size + rows + row - odd];",
            packed,
            entry=packed,
            full=Whole(self._matrix.T),
            size=size,
            odd=odd,
        )
        return ScatterSum(packed.get().reshape(-1), self._probe)


class _Triangle(Summing[Array]):
    def __init__(self, kernel: Triangle, size: int) -> None:
        self._triangle = cupy.zeros((size, size))

    def add(self, rows: Any) -> None:
        stacked = cupy.concatenate([self._triangle, on_card(rows)])
        self._triangle = in_library(lambda: cupy.linalg.qr(stacked, mode="r"))

    def finish(self) -> Array:
        return np.asfortranarray(self._triangle.get())


class _Product(Summing[ProductSum]):
    def __init__(self, kernel: Product, size: int) -> None:
        self._block, self._image = put(kernel.block), cupy.zeros(kernel.block.shape)
        self._squares = _Squares(kernel, size) if kernel.with_squares else None

    def add(self, rows: Any) -> None:
        rows = on_card(rows)
        add_product(self._image, rows.T, multiply(rows, self._block))
        if self._squares:
            self._squares.add(CudaMatrix(rows))

    def finish(self) -> ProductSum:
        return ProductSum(self._image.get(), self._squares.finish() if self._squares else None)


_SUMMING: dict[type, Any] = {Squares: _Squares, Scatter: _Scatter, Triangle: _Triangle, Product: _Product}


class _Eigenproblem:
    def __init__(self, symmetric: Array) -> None:
        scale = float(symmetric.diagonal().max())
        values, self._vectors = in_library(lambda: cupy.linalg.eigh(put(symmetric) / scale))
        self._values: Array = values.get()[::-1] * scale

    def values(self) -> Array:
        return self._values

    def leading(self, count: int) -> tuple[Array, Array]:
        return self._values[:count].copy(), self._vectors[:, -count:].get()[:, ::-1].copy()


class CudaDevice(Device):
    def __init__(self, dtype: np.dtype[Any] = _DOUBLE) -> None:
        """Where a CPU began the attempt in float32, the GPU's far smaller rounding must not dilute what it measured."""
        self._summing: dict[type, Any] = _SUMMING | {Scatter: partial(_Scatter, probes=dtype == _DOUBLE)}

    def eigenproblem(self, symmetric: Array) -> _Eigenproblem:
        return _Eigenproblem(symmetric)

    def summing(self, kernel: Kernel[Total], size: int) -> Summing[Total]:
        summing: Summing[Total] = self._summing[type(kernel)](kernel, size)
        return summing

    def put(self, matrix: Array) -> CudaMatrix:
        return CudaMatrix(put(matrix))

    def zeros(self, shape: tuple[int, int]) -> CudaMatrix:
        return CudaMatrix(cupy.zeros(shape))

    def get(self, held: CudaMatrix) -> Array:
        return np.asarray(held.array.get())

    def multiply(self, held: CudaMatrix, other: Array) -> CudaMatrix:
        return CudaMatrix(multiply(held.array, put(other)))

    def add_product(self, total: CudaMatrix, operand: CudaMatrix, other: Array) -> None:
        add_product(total.array, operand.array, put(other))
