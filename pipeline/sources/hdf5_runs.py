"""Uncompressed HDF5 vectors, read straight from the file. HDF5 itself lets only one thread read at a time."""

import io
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, Axis, Index, length
from pipeline.core.location import Location
from pipeline.errors import InputError
from pipeline.sources.source import ReadCost, Reader

_SMALLEST_BYTES = 1_000_000
_MOST_CHUNKS = 1_000_000
_HDF5_BYTES = 40_000_000  # the library is loaded all the same


class RunReader(Reader):
    cost = ReadCost(resident_bytes=_HDF5_BYTES, seconds_per_byte=6e-10)

    def __init__(self, path: str, chunks: Axis, offsets: Array) -> None:
        self.path, self.chunks, self.offsets = path, chunks, offsets

    @classmethod
    def of(cls, array: Any, location: Location) -> "RunReader | None":
        """None unless all of this h5py array lies in that file just as it does in memory."""
        is_plain = array.dtype.kind in "iuf" and array.dtype.isnative and not array.id.get_create_plist().get_nfilters()
        is_here = location.is_local and array.file.filename == location.path and not array.file.userblock_size
        if not (is_plain and is_here and array.ndim == 1 and array.nbytes >= _SMALLEST_BYTES):
            return None
        chunks = Axis.regular(len(array), array.chunks[0] if array.chunks else len(array))
        if chunks.count > _MOST_CHUNKS or (array.chunks and not hasattr(array.id, "chunk_iter")):  # before HDF5 1.12.3
            return None
        offsets = np.full(chunks.count, array.id.get_offset() or -1)
        if array.chunks:
            array.id.chunk_iter(lambda each: offsets.put(each.chunk_offset[0] // array.chunks[0], each.byte_offset))
        return cls(location.path, chunks, offsets) if offsets.min() >= 0 else None

    def read(self, index: Index, out: Array) -> Array:
        (run,) = index
        assert isinstance(run, slice) and out.flags.c_contiguous
        with io.BufferedReader(io.FileIO(self.path)) as file:
            for number, within, target in self.chunks.split(run):
                assert isinstance(within, slice)
                file.seek(self.offsets[number] + within.start * out.itemsize)
                if file.readinto(out[target].data) != length(within) * out.itemsize:
                    raise InputError(f"Cannot read {self.path} as HDF5: it is cut short. Restore the file.")
        return out
