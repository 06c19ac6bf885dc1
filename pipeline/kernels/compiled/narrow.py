"""Products of float64 tiles that have few columns. BLAS spends several times as long on copying these."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.buffers import buffer
from pipeline.kernels.compiled.loops import compiled
from pipeline.kernels.compiled.products import six_rows
from pipeline.kernels.compiled.sweeps import Strided

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import add_to, store

_MOST_COLUMNS, _FEWEST_ROWS = 16, 4096
_LANES = 8
_DEPTH = 256  # of the rows that stay in the first cache


def is_narrow(tile: Any) -> bool:
    is_plain = isinstance(tile, np.ndarray) and tile.dtype == np.float64 and tile.flags.c_contiguous
    return is_plain and len(tile) >= _FEWEST_ROWS and tile.shape[1] <= _MOST_COLUMNS


def _padded(columns: int) -> int:
    return -(-columns // _LANES) * _LANES


def scatter_of(tile: Array) -> Array:
    """`tile.T @ tile`."""
    size, (most, last) = tile.shape[1], np.split(tile, [-_LANES])  # a vector reaches into the rows that follow
    total = np.zeros((size, _padded(size)))
    _add_scatter(Strided.of(most.T), tile, total)
    return np.asarray(total[:, :size] + last.T @ last)


def product_of(tile: Array, other: Array) -> Array:
    """`tile @ other`, which lasts until this thread's next one."""
    width = other.shape[1]
    right, out = np.zeros((len(other), _padded(width))), buffer("narrow", (len(tile), _padded(width)), np.float64)
    right[:, :width] = other
    _multiply(Strided.of(tile), right, out)
    return out[:, :width]


@compiled
def _add_scatter(left: Strided, right: Array, total: Array) -> None:
    size, width = total.shape
    for start in range(0, left.columns, _DEPTH):
        stop = min(start + _DEPTH, left.columns)
        for row in range(0, size, 6):
            for lane in range(0, width, _LANES):
                sums = six_rows(left, row, start, stop, right, start * size + lane, size, _LANES)
                for i in range(min(6, size - row)):
                    add_to(total, (row + i) * width + lane, sums[i], _LANES)


@compiled
def _multiply(left: Strided, right: Array, out: Array) -> None:
    width = right.shape[1]
    for row in range(0, left.rows, 6):
        for lane in range(0, width, _LANES):
            sums = six_rows(left, row, 0, left.columns, right, lane, width, _LANES)
            for i in range(6):
                store(out, min(row + i, left.rows - 1) * width + lane, sums[i])
