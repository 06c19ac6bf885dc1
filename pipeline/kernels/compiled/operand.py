"""A prepared tile as compiled products take it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.buffers import CACHE_LINE, aligned
from pipeline.kernels.device import STRIP


def in_strips(matrix: Array, dtype: np.dtype[Any]) -> Array:
    """As strips × rows × `STRIP`, padded with zeros, so that a row of a strip is one vector."""
    strips = new_strips(len(matrix), matrix.shape[1], dtype)
    for number, strip in enumerate(strips):
        columns = matrix[:, number * STRIP : (number + 1) * STRIP]
        strip[:, : columns.shape[1]] = columns
    return strips


def new_strips(rows: int, columns: int, dtype: Any) -> Array:
    return aligned_zeros((-(-columns // STRIP), rows, STRIP), dtype)


def from_strips(strips: Array, columns: int) -> Array:
    return np.ascontiguousarray(strips.transpose(1, 0, 2).reshape(strips.shape[1], -1)[:, :columns])


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, aligned(np.zeros(size + CACHE_LINE, np.uint8), size))


class Operand(ABC):
    shape: tuple[int, int]
    dtype: np.dtype[Any]  # of the products

    @property
    @abstractmethod
    def T(self) -> "Operand": ...

    @abstractmethod
    def add_product(self, strip: Array, out: Array) -> None:
        """`out += self @ strip`. Both are `STRIP` wide, and `out` may be float64."""

    @abstractmethod
    def sum_of_squares(self) -> Array:
        """Of each column."""

    def dense_rows(self, most: int) -> Iterator[Array]:
        """About so many at a time. Each array lasts until the next."""
        raise NotImplementedError("a sparse tile is made only for products")

    def __matmul__(self, other: Array) -> Array:
        out = new_strips(self.shape[0], other.shape[1], self.dtype)
        for strip, product in zip(in_strips(other, self.dtype), out, strict=True):
            self.add_product(strip, product)
        return out[0, :, : other.shape[1]] if len(out) == 1 else from_strips(out, other.shape[1])
