"""A sparse tile that is centred without being filled in, so that its cost follows the non-zeros."""

from typing import Any, Self

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Mean


def stays_sparse(block: Any, genotypes: bool) -> bool:
    """Gaps and bad values are rare in sparse data, and take the dense path a tile at a time."""
    if not hasattr(block, "toarray"):
        return False
    values = block.data
    return bool(((values >= 0) & (values <= 2)).all() if genotypes else np.isfinite(values.sum(dtype=float)))


def mean_of(block: Any) -> Mean:
    rows, features = block.shape
    columns = _lines(block, axis=1)
    shift = np.bincount(columns, block.data, features) / rows
    # A second sweep repairs the first one's rounding, so that a constant is found to be one.
    left = np.bincount(columns, block.data - shift[columns], features)
    left = left - (rows - np.bincount(columns, minlength=features)) * shift
    return Mean(np.full(features, float(rows)), shift, left / rows)


def _lines(block: Any, axis: int) -> Array:
    """Each stored value's position along this axis."""
    if (block.format == "csr") == (axis == 1):
        return np.asarray(block.indices, np.intp)
    return np.repeat(np.arange(block.shape[axis]), np.diff(block.indptr))


class CentredSparse:
    """`block - outer(left, right)`, where one of the two vectors is all ones."""

    def __init__(self, block: Any, left: Array, right: Array) -> None:
        self.block, self.left, self.right = block, left, right

    @classmethod
    def of(cls, block: Any, mean: Array, dtype: np.dtype[Any]) -> Self:
        return cls(block.astype(dtype, copy=False), np.ones(block.shape[0]), mean)

    def __len__(self) -> int:
        return len(self.left)

    @property
    def T(self) -> "CentredSparse":
        return CentredSparse(self.block.T, self.right, self.left)

    def __matmul__(self, other: Array) -> Array:
        product: Array = self.block @ other
        product -= np.outer(self.left, self.right.astype(other.dtype) @ other)
        return product

    def shifted_and_scaled(self, shift: Array, factors: Array) -> "CentredSparse":
        data = self.block.data * factors.astype(self.block.dtype)[_lines(self.block, axis=1)]
        block = type(self.block)((data, self.block.indices, self.block.indptr), shape=self.block.shape)
        return CentredSparse(block, self.left, (self.right - shift) * factors)

    def sum_of_squares(self) -> Array:
        """Of each column: the stored cells as they are, and the rest as the mean alone."""
        columns, size = _lines(self.block, axis=1), len(self.right)
        if (self.left == 1).all():
            stored = self.block.data - self.right[columns]
            rest = len(self.left) - np.bincount(columns, minlength=size)
        else:
            left = self.left[_lines(self.block, axis=0)]
            stored = self.block.data - left
            rest = self.left @ self.left - np.bincount(columns, left**2, size)
        squares: Array = np.bincount(columns, np.square(stored, out=stored), size) + rest * self.right**2
        return squares
