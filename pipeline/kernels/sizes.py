"""Each sample's size, which `normalize` divides by: the sum of its values, or of their squares."""

from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.tile import Window

NEGATIVE = (
    "normalize to a total needs counts, but there is {value:g} in {where}. Give the raw counts, or leave normalize "
    "out if the data is prepared already."
)
_NO_SIZE = "normalize cannot sum the sample with {value:g} in {where}. Replace that value, or make it NaN."
_SINGLE_RANGE = 1e-25, 1e35  # of a sum that float32 holds with all its digits


def sizes_of(block: Any, squared: bool, window: Window, single: bool = False) -> Array:
    """Of the rows of a dense or sparse block, without its gaps. If `single`, float32 may sum them."""
    is_dense = isinstance(block, np.ndarray)
    values = block if is_dense else block.data
    if not squared and values.size and np.fmin.reduce(values, axis=None) < 0:
        raise _bad_value(block, np.nanargmin(values), window, NEGATIVE)
    with np.errstate(all="ignore"):
        sizes = _dense_sizes(block, squared, single) if is_dense else _sparse_sizes(block, squared)
    if np.isinf(sizes).any():
        raise _bad_value(block, np.nanargmax(np.abs(values)), window, _NO_SIZE)
    return sizes


def _dense_sizes(block: Array, squared: bool, single: bool) -> Array:
    def summed(rows: Array, dtype: Any) -> Array:
        sums = np.einsum("ij,ij->i", rows, rows, dtype=dtype) if squared else rows.sum(axis=1, dtype=dtype)
        return np.asarray(sums, float)

    if single and squared and block.dtype == np.float32:
        sizes, doubtful = _single_squares(block)
    else:
        doubtful = np.isnan(sizes := summed(block, float))
    for row in np.flatnonzero(doubtful):
        sizes[row] = summed(block[row][~np.isnan(block[row])][None], float)[0]
    return sizes


def _single_squares(block: Array) -> tuple[Array, Array]:
    """Each row's sum of squares in float32, and whether that is in doubt."""
    sizes = np.asarray(np.vecdot(block, block), float)
    return sizes, ~((sizes > _SINGLE_RANGE[0]) & (sizes < _SINGLE_RANGE[1]))


def squares_if_whole(block: Any) -> Array | None:
    """Of the rows of a dense float32 block, if these sums show that it has neither a gap nor an infinity."""
    if not isinstance(block, np.ndarray) or block.dtype != np.float32:
        return None
    with np.errstate(all="ignore"):
        sizes, doubtful = _single_squares(block)
    return None if doubtful.any() else sizes


def _sparse_sizes(block: Any, squared: bool) -> Array:
    values = np.square(block.data, dtype=float) if squared else block.data.astype(float)
    values[np.isnan(values)] = 0
    return np.asarray(type(block)((values, block.indices, block.indptr), shape=block.shape).sum(axis=1)).ravel()


def _bad_value(block: Any, place: Any, window: Window, message: str) -> Exception:
    if isinstance(block, np.ndarray):
        row, column = np.unravel_index(place, block.shape)
        return window.bad_value(row, column, block[row, column], message)
    cells = block.tocoo()
    return window.bad_value(cells.row[place], cells.col[place], cells.data[place], message)
