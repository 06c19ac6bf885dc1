"""What a pass can sum over the tiles of A. Products run in the tile's precision and sums in float64."""

from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.buffers import buffer
from pipeline.core.records import record
from pipeline.kernels import lapack
from pipeline.kernels.dense import sum_of_squares

Total = TypeVar("Total")


class Kernel(ABC, Generic[Total]):
    """Sums something that depends on AᵀA alone, so A's rows may come in any order and any grouping."""

    title: str
    takes_sparse = False
    sparse_below = 0.0  # the density up to which its compiled twin takes sparse tiles all the same
    square = False  # each tile sweeps a total of size × size
    is_complete = False  # the total holds all of AᵀA, so an update can go on from it
    width = 0  # the columns of the block that A is multiplied by, in a step of an iteration

    @abstractmethod
    def total_bytes(self, size: int) -> int: ...

    def work_bytes(self, size: int, sparse: bool) -> int:
        """Of the temporaries of `add`."""
        return 0

    @abstractmethod
    def start(self, size: int) -> Total: ...

    @abstractmethod
    def add(self, total: Total, tile: Any) -> None:
        """Take in more rows of A."""

    @abstractmethod
    def absorb(self, total: Total, other: Total) -> None:
        """Take in the total of other rows, which stays unchanged."""

    def collect(self, total: Total) -> Total:
        """The last merge's total, in the form that solvers take. It can still be added to, and absorb another."""
        return total

    @abstractmethod
    def squares(self, total: Total) -> Array | None:
        """The sum of squares of each column of A, if the total holds it."""

    def for_scaled(self, factors: Array) -> "Kernel[Total]":
        """The kernel to run on A, so that `scale` can then make the total of A·diag(factors)."""
        return self

    @abstractmethod
    def scale(self, total: Total, factors: Array) -> None: ...

    def multiply(self, total: Total, gain: float) -> None:
        """Make it the total of √gain · A."""
        self.scale(total, np.sqrt([gain]))


class Squares(Kernel[Array]):
    title, takes_sparse = "Statistics", True

    def total_bytes(self, size: int) -> int:
        return 8 * size

    def start(self, size: int) -> Array:
        return np.zeros(size)

    def add(self, total: Array, tile: Any) -> None:
        total += sum_of_squares(tile)

    def absorb(self, total: Array, other: Array) -> None:
        total += other

    def squares(self, total: Array) -> Array:
        return total.copy()

    def scale(self, total: Array, factors: Array) -> None:
        total *= factors**2


@record
class ScatterSum(NamedTuple):
    matrix: Array  # packed until it is collected
    probe: Array  # the diagonal: exact, and as the products gave it

    def rounding(self) -> Array:
        """The measured relative error of each diagonal entry."""
        exact, computed = self.probe
        rounding: Array = np.abs(computed - exact) / np.maximum(exact, np.finfo(float).tiny)
        return rounding


class Scatter(Kernel[ScatterSum]):
    """AᵀA.

    Rounding in float32 depends on the data: features with few distinct values round the same way again
    and again, twenty times worse than others, and so do the values that follow an outlier. So it is measured, on the
    diagonal of every tile.
    """

    title, square, sparse_below = "Products", True, 0.12

    def __init__(self, rough: bool = False) -> None:
        """If it may be `rough`, it need have only three digits, but an exact diagonal, or for packed calls trace."""
        self.rough, self.is_complete = rough, not rough

    def total_bytes(self, size: int) -> int:
        return 8 * lapack.packed_size(size)

    def work_bytes(self, size: int, sparse: bool) -> int:
        return 4 * lapack.packed_size(size)

    def start(self, size: int) -> ScatterSum:
        return ScatterSum(np.zeros(lapack.packed_size(size)), np.zeros((2, size)))

    def add(self, total: ScatterSum, tile: Array) -> None:
        matrix, probe = total
        if matrix.ndim == 2:
            for run in even_slices(len(matrix), 256):  # without a second matrix of full size
                matrix[run] += tile[:, run].T @ tile
        elif tile.dtype == np.float64:
            lapack.packed_scatter(tile, matrix, add=True)
        else:
            product = buffer("product", matrix.shape, tile.dtype)
            lapack.packed_scatter(tile, product, add=False)
            matrix += product
            probe += sum_of_squares(tile), lapack.packed_diagonal(product, tile.shape[1])

    def collect(self, total: ScatterSum) -> ScatterSum:
        return total._replace(matrix=lapack.unpacked(total.matrix, total.probe.shape[1]))

    def absorb(self, total: ScatterSum, other: ScatterSum) -> None:
        for own, more in zip(total, other, strict=True):
            own += more

    def squares(self, total: ScatterSum) -> Array:
        return total.matrix.diagonal().copy()

    def scale(self, total: ScatterSum, factors: Array) -> None:
        matrix = total.matrix
        matrix *= factors
        matrix *= factors[:, None]


class Triangle(Kernel[Array]):
    """The R of A = QR, as in TSQR (Demmel, Grigori, Hoemmen and Langou, 2012). Q is never formed."""

    title, is_complete = "QR factors", True
    _ROWS = 512  # at a time, to stay in cache

    def total_bytes(self, size: int) -> int:
        return 8 * size * size

    def work_bytes(self, size: int, sparse: bool) -> int:
        return 8 * size * (size + 600)

    def start(self, size: int) -> Array:
        return np.zeros((size, size), order="F")

    def add(self, total: Array, tile: Array) -> None:
        for run in even_slices(len(tile), self._ROWS):
            rows = buffer("rows", tile[run].shape[::-1], np.float64).T
            rows[...] = tile[run]
            lapack.absorb_rows(total, rows)

    def absorb(self, total: Array, other: Array) -> None:
        lapack.absorb_rows(total, other.copy(order="F"), rows_are_triangular=True)

    def squares(self, total: Array) -> Array:
        return sum_of_squares(total)

    def scale(self, total: Array, factors: Array) -> None:
        total *= factors


@record
class ProductSum(NamedTuple):
    image: Array
    squares: Array | None
    # Sums of squares of AQ, from which the rounding of float32 products is judged. Those in float64 have none.
    peak: Array | None = None  # the largest of a row's
    lengths: Array | None = None  # each column's

    def note(self, product: Array, first: int = 0) -> None:
        """More rows of AQ, from this column on. They may be padded with zeros."""
        if self.peak is not None and self.lengths is not None:
            lengths = self.lengths[first : first + product.shape[1]]
            lengths += sum_of_squares(product)[: len(lengths)]
            if product.dtype == np.float32:
                np.maximum(self.peak, peak_of(product), out=self.peak)


def peak_of(rows: Array) -> float:
    return float(np.einsum("ij,ij->i", rows, rows).max(initial=0))


class Product(Kernel[ProductSum]):
    """Aᵀ(AQ), in one read."""

    title, takes_sparse = "Krylov step", True

    def __init__(self, block: Array, with_squares: bool) -> None:
        self.block, self.with_squares, self.width = block, with_squares, block.shape[1]

    def total_bytes(self, size: int) -> int:
        return 8 * self.block.size

    def work_bytes(self, size: int, sparse: bool) -> int:
        return 8 * self.block.size * (3 if sparse else 1)

    def start(self, size: int) -> ProductSum:
        checks = (np.zeros(1), np.zeros(self.width)) if self.block.dtype == np.float32 else ()
        return ProductSum(np.zeros(self.block.shape), np.zeros(size) if self.with_squares else None, *checks)

    def add(self, total: ProductSum, tile: Any) -> None:
        (image, squares, *_), product = total, tile @ self.block
        image += tile.T @ product
        total.note(product)
        if squares is not None:
            squares += sum_of_squares(tile)

    def absorb(self, total: ProductSum, other: ProductSum) -> None:
        for own, more, join in zip(total, other, (np.add, np.add, np.maximum, np.add), strict=True):
            if own is not None and more is not None:
                join(own, more, out=own)

    def squares(self, total: ProductSum) -> Array | None:
        return None if total.squares is None else total.squares.copy()

    def for_scaled(self, factors: Array) -> "Product":
        return Product((self.block * factors[:, None]).astype(self.block.dtype), self.with_squares)

    def scale(self, total: ProductSum, factors: Array) -> None:
        image = total.image
        image *= factors[:, None]

    def multiply(self, total: ProductSum, gain: float) -> None:
        self.scale(total, np.array([gain]))
        if total.lengths is not None:
            total.lengths[:] *= gain
