"""A field, kept in fewer bits and without loss. Fresh memory takes longer to get than these take to pack and unpack."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, Grid, even_slices, shape_of
from pipeline.core.buffers import buffer, pages
from pipeline.kernels.device import PATCH_COLUMNS, PATCH_ROWS
from pipeline.labels.layout import flat_positions
from pipeline.runtime.keeping import Kept
from pipeline.sources.source import Field, Reader

_FEWEST_ROWS = 6  # of a slab; the first row of each takes all its bits
_SMALLEST_SLAB = 20_000_000  # bytes; memory comes in pages of 2 MB, so a smaller one would spare too few of them
_FEWEST_COLUMNS = 128 * PATCH_COLUMNS


class KeptInBits(Kept):
    """Its rows are the first dimension. It is filled by slabs of whole rows, and read by runs of whole columns."""

    def __init__(self, field: Field, slabs: Grid) -> None:
        super().__init__()
        (rows, *self._features), self._slabs = field.shape, slabs.axes[0]
        self._dtype, self._columns = field.dtype, math.prod(self._features)
        self._patches = -(-self._columns // PATCH_COLUMNS)
        spare = 2 * PATCH_COLUMNS * rows * field.dtype.itemsize
        notes = 9 * self._patches * (self._slabs.count + rows // PATCH_ROWS)
        self.cost = replace(Kept.cost, work_bytes=spare, resident_bytes=spare + notes)

    @staticmethod
    def suits(field: Field, slabs: Grid) -> bool:
        is_large = slabs.steps[0] >= _FEWEST_ROWS and math.prod(field.shape[1:]) >= _FEWEST_COLUMNS
        is_large &= slabs.cells * field.dtype.itemsize >= _SMALLEST_SLAB
        return is_large and field.dtype.char in "fd" and slabs.count == slabs.counts[0]

    def allocate(self, field: Field) -> None:
        """Each slab has room for all its bits. The whole pages that it leaves untouched take no memory."""
        bands = (band for rows in self._slabs.lengths() for band in even_slices(rows, PATCH_ROWS))
        self._edges = np.cumsum([0, *(band.stop - band.start for band in bands)])
        self._places = np.empty((len(self._edges) - 1, self._patches), np.intp)
        self._sizes = np.empty(self._places.shape, np.uint8)
        size = (field.shape[0] * self._patches + 2) * PATCH_COLUMNS * self._dtype.itemsize
        self.array = pages(size)[:size].view(f"u{self._dtype.itemsize}")

    def fill(self, reader: Reader, index: Any, out: Array) -> None:
        from pipeline.kernels.compiled.bit_packing import pack

        if (values := reader.read(index, out)) is not out:
            out[...] = values
        slab, top = out.reshape(len(out), -1).view(self.array.dtype), index[0].start
        first, last = self._edges.searchsorted([top, top + len(slab)])
        start, room = top * self._patches * PATCH_COLUMNS, np.empty(PATCH_ROWS * PATCH_COLUMNS, slab.dtype)
        for band, (low, high) in enumerate(pairwise(self._edges[first : last + 1] - top), first):
            start = pack(slab[low:high], self.array, start, self._places[band], self._sizes[band], room)

    def read(self, index: Any, out: Array) -> Array:
        from pipeline.kernels.compiled.bit_packing import unpack

        shape = shape_of(index)
        count = math.prod(shape[1:])
        start, end = flat_positions(index[1:], self._features, np.array([0, count - 1])).tolist()
        stop = start + count
        assert shape[0] == self._edges[-1] and end == stop - 1
        first, last = start // PATCH_COLUMNS, -(-stop // PATCH_COLUMNS)
        panel = buffer("unpacked", (shape[0], (last - first) * PATCH_COLUMNS), self.array.dtype)
        left = unpack(self.array, self._places, self._sizes, self._edges, self._columns, first, last, panel)
        return panel[:, start - left : stop - left].view(self._dtype).reshape(shape)
