"""Lazy results as Dask arrays, for the caller's own scheduler."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.boxes import Array, Grid
from pipeline.core.location import storage_errors
from pipeline.sources.arrays import DaskReader
from pipeline.sources.source import Field


def by_place(name: str, function: Callable[..., Array], grid: Grid, dtype: DTypeLike, *arrays: Any) -> Any:
    """The array whose box at `place` is `function(place, *blocks)`, the blocks being those of `arrays` there."""
    import dask.array as da

    def guarded(template: Array, *blocks: Any, block_id: Sequence[int] = ()) -> Array:
        with storage_errors(), np.errstate(all="ignore"):
            return function(tuple(block_id), *blocks)

    chunks = tuple(axis.lengths() for axis in grid.axes)
    meta = np.empty((0,) * len(chunks), dtype)
    template = da.empty(grid.counts, chunks=1, dtype=np.int8)  # gives the blocks their places
    return da.map_blocks(guarded, template, *arrays, chunks=chunks, meta=meta, name=f"{name}-{uuid.uuid4().hex}")


def as_dask(field: Field, grid: Grid) -> Any:
    if isinstance(field.reader, DaskReader):
        return field.reader.array.rechunk(tuple(axis.lengths() for axis in grid.axes))
    return by_place("read", lambda place: field.read(grid.box_at(place)), grid, field.dtype)
