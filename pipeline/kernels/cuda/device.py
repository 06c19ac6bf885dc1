"""The kernels' totals, summed on the GPU. A fold hands them to the host in the form that the NumPy kernels use."""

from typing import Any

import cupy
import numpy as np
from cupy import cublas

from pipeline.core.boxes import Array
from pipeline.kernels.cuda.tile import sum_of_squares
from pipeline.kernels.cuda.transfer import put
from pipeline.kernels.device import Device, Summing
from pipeline.kernels.totals import Kernel, Product, ProductSum, Scatter, ScatterSum, Squares, Total, Triangle


class _Squares(Summing[Array]):
    def __init__(self, kernel: Squares, size: int) -> None:
        self.squares = cupy.zeros(size)

    def add(self, rows: Any) -> None:
        self.squares += sum_of_squares(rows)

    def on_host(self) -> Array:
        return np.asarray(self.squares.get())


class _Scatter(Summing[ScatterSum]):
    def __init__(self, kernel: Scatter, size: int) -> None:
        self.lower, self.probe = cupy.zeros((size, size), order="F"), None

    def add(self, rows: Any) -> None:
        operation, matrix = ("T", rows) if rows.flags.f_contiguous else ("N", rows.T)
        cublas.syrk(operation, matrix, self.lower, beta=1.0, lower=True)
        if self.probe is None:  # cuBLAS sums in longer runs than the host does, so even float64 is measured
            self.probe = cupy.stack([sum_of_squares(rows), self.lower.diagonal()])

    def on_host(self) -> ScatterSum:
        """In the packed format of `kernels.lapack`: the triangle's narrow end is turned into its empty corner."""
        size = len(self.lower)
        half, odd = (size + 1) // 2, size % 2
        packed = cupy.zeros((size + 1 - odd, half), order="F")
        packed[1 - odd :] = self.lower[:, :half]
        packed[: size - half, odd:] += self.lower[half:, half:].T
        probe = np.zeros((2, size)) if self.probe is None else self.probe.get()
        return ScatterSum(packed.T.get().reshape(-1), probe)


class _Triangle(Summing[Array]):
    def __init__(self, kernel: Triangle, size: int) -> None:
        self.triangle = cupy.zeros((size, size))

    def add(self, rows: Any) -> None:
        self.triangle = cupy.linalg.qr(cupy.concatenate([self.triangle, rows]), mode="r")

    def on_host(self) -> Array:
        return np.asfortranarray(self.triangle.get())


class _Product(Summing[ProductSum]):
    def __init__(self, kernel: Product, size: int) -> None:
        self.block, self.image = put(kernel.block), cupy.zeros(kernel.block.shape)
        self.squares = cupy.zeros(size) if kernel.with_squares else None

    def add(self, rows: Any) -> None:
        cublas.gemm("T", "N", rows, cublas.gemm("N", "N", rows, self.block), self.image, beta=1.0)
        if self.squares is not None:
            self.squares += sum_of_squares(rows)

    def on_host(self) -> ProductSum:
        return ProductSum(self.image.get(), None if self.squares is None else self.squares.get())


_SUMMING: dict[type, Any] = {Squares: _Squares, Scatter: _Scatter, Triangle: _Triangle, Product: _Product}


class CudaDevice(Device):
    def put(self, array: Array) -> Any:
        return put(array)

    def get(self, array: Any) -> Array:
        return np.asarray(array.get())

    def zeros(self, shape: tuple[int, ...]) -> Any:
        return cupy.zeros(shape)

    def summing(self, kernel: Kernel[Total], size: int) -> Summing[Total]:
        summing: Summing[Total] = _SUMMING[type(kernel)](kernel, size)
        return summing
