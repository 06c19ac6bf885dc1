"""From a block of samples × features to tiles."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.core.boxes import even_slices
from pipeline.kernels.dense import DenseTile
from pipeline.kernels.device import LONGEST_SUM, Device
from pipeline.kernels.sparse import stays_sparse
from pipeline.kernels.tile import Tile, Window

_TILE_BYTES = 16_000_000
_CACHED_BYTES = 8_000_000
_SHORTEST_BYTES = 4_000_000  # each tile costs some fixed time in Python
_NUMPY = Device()


def tile_length(size: int, itemsize: int, square: bool = False) -> int:
    """The lines in a tile, each of `size` values. Each tile costs a sweep over the total that it is added to, so
    tiles are kept long if that total is `square`."""
    longest = LONGEST_SUM if itemsize == 4 else max(LONGEST_SUM, _SHORTEST_BYTES // (size * itemsize))
    return min(longest, max(LONGEST_SUM * 4 // itemsize if square else 8, _TILE_BYTES // (size * itemsize)))


def cached_tile_length(size: int, square: bool) -> int:
    """For compiled float32 products. Such a tile stays in the cache from its first sweep to its last product."""
    cached = _TILE_BYTES if square else _CACHED_BYTES  # a square total's product takes its rows a few at a time
    return min(LONGEST_SUM, max(512 if square else 256, cached // (4 * size)), tile_length(size, 4, square))


def narrow_tile_length(size: int) -> int:
    """For compiled float64 products with a few columns, which read the block in place. A shorter tile would spend a
    tenth of its time in Python."""
    return _TILE_BYTES // (8 * size)


def has_compiled_type(block: Any, products: np.dtype[Any]) -> bool:
    is_common = block.dtype.isnative and (block.dtype.kind in "iu" or block.dtype.char in "fd")
    widens = block.dtype.itemsize <= products.itemsize  # a Dask array's chunks may be wider than it says
    return bool(is_common and widens)


def cut(
    block: Any,
    window: Window,
    dtype: np.dtype[Any],
    length: int,
    *,
    by_rows: bool,
    genotypes: bool,
    sparse: bool,
    device: Device = _NUMPY,
    whole: bool = False,
) -> Iterator[tuple[slice, Tile]]:
    """Each tile with its run of rows or of columns. Where `sparse` allows, a sparse block is one tile.

    A block that is known to be `whole` is not searched again for gaps and bad values.
    """
    size = block.shape[not by_rows]
    is_sparse = hasattr(block, "toarray")
    if sparse and is_sparse and (whole or stays_sparse(block, genotypes)):
        yield slice(0, size), device.sparse_tile(block, dtype, window)
        return
    block = block.asformat("csr" if by_rows else "csc") if is_sparse else block
    kind = device.dense_tile if has_compiled_type(block, dtype) else DenseTile
    for run in even_slices(size, length):
        raw = block[run] if by_rows else block[:, run]
        within = window.of_rows(run) if by_rows else window.of_columns(np.arange(run.start, run.stop))
        yield run, kind(raw.toarray() if is_sparse else raw, dtype, within, genotypes, whole=whole)
