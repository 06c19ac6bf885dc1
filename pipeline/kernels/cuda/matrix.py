"""A float64 matrix on the GPU, and its products."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cupy
from cupy import cublas

from pipeline.core.boxes import Array, even_slices
from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.card import using_card
from pipeline.kernels.cuda.sparse import SentSparse
from pipeline.kernels.cuda.transfer import put

_library_thread = ThreadPoolExecutor(1)


def in_library(call: Callable[[], Any]) -> Any:
    """CuPy starts cuBLAS and cuSOLVER anew for each thread that calls them, and each pass has new threads."""

    def queue() -> Any:
        with using_card():
            return call()

    return _library_thread.submit(queue).result()


def multiply(left: Any, right: Any) -> Any:
    product = cupy.empty((left.shape[0], right.shape[1]))
    return in_library(lambda: cublas.gemm("N", "N", left, right, product))


def add_product(total: Any, left: Any, right: Any) -> None:
    in_library(lambda: cublas.gemm("N", "N", left, right, total, beta=1.0))


def take_rows(matrix: Any, rows: Array) -> Any:
    """In the matrix's own order."""
    places = put(rows, "i8")
    return matrix.T.take(places, axis=1).T if sweeps.is_by_columns(matrix) else matrix.take(places, axis=0)


@dataclass(frozen=True)
class CudaMatrix:
    """A pass or a step multiplies it as it would a NumPy array, and gets the product on the host."""

    array: Any
    __array_ufunc__ = None  # so NumPy leaves `host @ self` to `__rmatmul__`

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape  # type: ignore[no-any-return]

    @property
    def T(self) -> "CudaMatrix":
        return CudaMatrix(self.array.T)

    def __getitem__(self, rows: slice | Array) -> "CudaMatrix":
        return CudaMatrix(self.array[rows] if isinstance(rows, slice) else take_rows(self.array, rows))

    def __matmul__(self, other: Any) -> Array:
        product: Array = multiply(self.array, on_card(other)).get()
        return product

    def __rmatmul__(self, weights: Any) -> Array:
        """Sparse weights are made dense in runs no larger than this matrix."""
        sent = SentSparse.of(weights.tocsr()) if hasattr(weights, "tocsr") else None
        product = cupy.zeros((weights.shape[0], self.shape[1]))
        for run in even_slices(len(product), self.shape[1]) if sent else [slice(None)]:
            add_product(product[run], sent.dense(run, 0, float) if sent else put(weights), self.array)
        sums: Array = product.get()
        return sums

    def sum_of_squares(self) -> Array:
        """Of each column."""
        squares: Array = sweeps.by_column(self.array, ["x * x"], x=self.array).get()[0]
        return squares


def on_card(matrix: Any) -> Any:
    return matrix.array if isinstance(matrix, CudaMatrix) else put(matrix)
