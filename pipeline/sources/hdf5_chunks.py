"""The chunks of an HDF5 dataset, fetched by their places in the file and decoded here.

HDF5 itself lets only one thread read or inflate at a time, and asks an object store for one chunk after another.
"""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numcodecs import Fletcher32

from pipeline.core import ranges
from pipeline.core.boxes import Array, Grid, Index, outer_index
from pipeline.core.ranges import RangedFile
from pipeline.errors import InputError
from pipeline.sources.source import ReadCost, Reader

_GZIP, _SHUFFLE, _CHECKSUM = 1, 2, 3  # HDF5's numbers for these filters
_MOST_CHUNKS = 1_000_000
_BATCH_BYTES, _REMOTE_BATCH_BYTES = 2_000_000, 24_000_000  # of stored chunks that are fetched together
_PLACE = np.dtype([("offset", np.int64), ("size", np.int64), ("skipped", np.uint32)])  # a bit for each filter

Part = tuple[Any, Index, Index]  # a chunk's place in the file, the cells wanted of it, and where they go


class ChunkReader(Reader):
    def __init__(self, file: RangedFile, dataset: Any, filters: list[int]) -> None:
        self.file, self.filters, self.stored, self.fill = file, filters, dataset.dtype, dataset.fillvalue
        self.steps, self.chunks = dataset.chunks, Grid.regular(dataset.shape, dataset.chunks)
        self.places = np.zeros(self.chunks.counts, _PLACE)  # a chunk that was never written has no size
        dataset.id.chunk_iter(self._note)
        remote = not file.location.is_local
        self.batch_bytes = _REMOTE_BATCH_BYTES if remote else _BATCH_BYTES
        work = self.batch_bytes + 4 * math.prod(self.steps) * self.stored.itemsize + ranges.THREAD_BYTES * remote
        speed = 4e-9 if _GZIP in filters else 6e-10 if filters or dataset.ndim > 1 else 2e-10
        self.cost = ReadCost(work, 0, self.places.nbytes + ranges.PROCESS_BYTES * remote, speed, remote, in_chunks=True)

    @classmethod
    def of(cls, file: RangedFile, dataset: Any) -> "ChunkReader | None":
        """None if only HDF5 can read this chunked dataset of h5py's."""
        layout = dataset.id.get_create_plist()
        filters = [layout.get_filter(number)[0] for number in range(layout.get_nfilters())]
        can_list = hasattr(dataset.id, "chunk_iter")  # since HDF5 1.12.3
        is_few = Grid.regular(dataset.shape, dataset.chunks).count <= _MOST_CHUNKS
        return (
            cls(file, dataset, filters) if can_list and is_few and {*filters} <= {_GZIP, _SHUFFLE, _CHECKSUM} else None
        )

    def _note(self, chunk: Any) -> None:
        place = tuple(start // step for start, step in zip(chunk.chunk_offset, self.steps, strict=True))
        self.places[place] = chunk.byte_offset, chunk.size, chunk.filter_mask

    def read(self, index: Index, out: Array) -> Array:
        if not out.size:
            return out
        if out.ndim == 1 and isinstance(index[0], slice) and not self.filters and self._read_run(index[0], out):
            return out
        parts = [(self.places[place], within, target) for place, within, target in self.chunks.split(index)]
        for _, _, target in (part for part in parts if not part[0]["size"]):
            out[outer_index(target)] = self.fill
        parts = [part for part in parts if part[0]["size"]]
        for batch in self._batches(parts):
            for (at, within, target), stored in zip(batch, self._fetched([at for at, _, _ in batch]), strict=True):
                out[outer_index(target)] = self._decoded(stored, int(at["skipped"]))[outer_index(within)]
        return out

    def _read_run(self, run: slice, out: Array) -> bool:
        """Straight into `out`, as the arrays of a sparse matrix mostly allow. False if it does not."""
        (step,) = self.steps
        numbers = np.arange(run.start // step, -(-run.stop // step))
        places, starts = self.places[numbers], np.maximum(numbers * step - run.start, 0)
        if out.dtype != self.stored or not out.flags.c_contiguous or not places["size"].all():
            return False
        offsets = places["offset"] + (run.start + starts - numbers * step) * out.itemsize
        self._fill(offsets, starts * out.itemsize, out.view(np.uint8))
        return True

    def _fill(self, offsets: Array, starts: Array, data: Array) -> None:
        """From each of the `starts` on. Chunks that follow one another in the file are asked for as one range."""
        heads = np.flatnonzero(np.diff(offsets - starts, prepend=offsets[0] - 1))
        self.file.fill(zip(offsets[heads], np.split(data, starts[heads[1:]]), strict=True))

    def _batches(self, parts: list[Part]) -> Iterator[list[Part]]:
        batch, size = [], 0
        for part in sorted(parts, key=lambda each: int(each[0]["offset"])):
            batch.append(part)
            if (size := size + int(part[0]["size"])) >= self.batch_bytes:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _fetched(self, places: list[Any]) -> list[Array]:
        offsets, sizes = (np.array([each[name] for each in places]) for name in ("offset", "size"))
        data, starts = np.empty(sizes.sum(), np.uint8), sizes.cumsum() - sizes
        self._fill(offsets, starts, data)
        return np.split(data, starts[1:])

    def _decoded(self, data: Any, skipped: int) -> Array:
        size = math.prod(self.steps) * self.stored.itemsize
        try:
            for number, kind in reversed(list(enumerate(self.filters))):
                if skipped >> number & 1:
                    continue
                if kind == _GZIP:
                    data = np.frombuffer(zlib.decompress(data, bufsize=size), np.uint8)
                elif kind == _SHUFFLE:
                    data = _unshuffled(data, self.stored.itemsize)
                else:
                    data = np.frombuffer(Fletcher32().decode(data), np.uint8)
            return np.frombuffer(data, self.stored).reshape(self.steps)
        except (zlib.error, RuntimeError, ValueError):
            raise InputError(
                f"Cannot read {self.file.location} as HDF5: a chunk is damaged. Restore the file."
            ) from None


def _unshuffled(data: Array, size: int) -> Array:
    """The filter stores the first bytes of all numbers, then the second, and so on. It leaves any remainder alone."""
    count, plain = len(data) // size, np.empty_like(data)
    for place in range(size):
        plain[place : count * size : size] = data[place * count : (place + 1) * count]
    plain[count * size :] = data[count * size :]
    return plain
