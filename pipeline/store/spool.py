"""An array in scratch that is written in one set of boxes and read in another.

Each written box is one uncompressed file, laid out so that the part wanted by each read box is one run of
bytes. So there are only as many files as written boxes, however finely the two grids cut each other.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.boxes import Array, Box, Grid, Index, length, shape_of
from pipeline.core.buffers import buffer
from pipeline.core.location import Location
from pipeline.errors import StorageError
from pipeline.sources.source import Field, ReadCost, Reader
from pipeline.store.sinks import Piece, Sink


class Spool(Sink, Reader):
    def __init__(self, folder: Location, written: Grid, read: Grid, dtype: DTypeLike) -> None:
        self.folder, self.grid, self.read_grid, self.dtype = folder, written, read, np.dtype(dtype)
        self.cost = self.read_cost(folder.is_local)

    @staticmethod
    def read_cost(local: bool) -> ReadCost:
        if local:
            return ReadCost(block_copies=0.5, seconds_per_byte=1.5e-10)
        return ReadCost(block_copies=2, resident_bytes=70_000_000, remote=True)

    def as_field(self, name: str, dims: tuple[str, ...], attrs: Mapping[str, Any] | None = None) -> Field:
        """Only the boxes of the field's chunks can be read."""
        return Field(name, dims, self.read_grid, self.dtype, self, attrs or {})

    def _file(self, place: tuple[int, ...]) -> Location:
        return self.folder / ".".join(map(str, (0, *place)))

    def put(self, place: tuple[int, ...], values: Array) -> tuple[Piece, ...]:
        with self._file(place).writing() as file:
            for _, _, part in self.read_grid.split(self.grid.box_at(place)):
                run = values[part]
                if not run.flags.c_contiguous or run.dtype != self.dtype:
                    run = buffer("spooled", run.shape, self.dtype)
                    run[...] = values[part]
                file.write(run.reshape(-1).view(np.uint8).data)
        return ()

    def read(self, index: Index, out: Array) -> Array:
        runs = [
            (self._file(place), self._start(self.grid.box_at(place), within), out[target])
            for place, within, target in self.grid.split(index)
        ]
        if self.folder.is_local:
            for file, start, part in runs:
                _read_run(file, start, part)
            return out
        ends = [start + part.nbytes for _, start, part in runs]
        paths, starts = [file.path for file, _, _ in runs], [start for _, start, _ in runs]
        fetched = self.folder.fs.cat_ranges(paths, starts, ends, on_error="return")
        for (file, _, part), data in zip(runs, fetched, strict=True):
            if isinstance(data, Exception) and not isinstance(data, FileNotFoundError):
                raise data
            if isinstance(data, FileNotFoundError) or len(data) != part.nbytes:
                raise _lost(file)
            part[...] = np.frombuffer(data, self.dtype).reshape(part.shape)
        return out

    def _start(self, written: Box, within: Any) -> int:
        """The offset of a part in its file. Parts are stored in C order, so each axis adds those before it there."""
        shape, part = shape_of(written), [length(run) for run in within]
        before = (math.prod(part[:i]) * run.start * math.prod(shape[i + 1 :]) for i, run in enumerate(within))
        return int(sum(before)) * self.dtype.itemsize


def _read_run(file: Location, start: int, part: Array) -> None:
    run = part if part.flags.c_contiguous else buffer("spooled", part.shape, part.dtype)
    try:
        with open(file.path, "rb") as opened:  # noqa: PTH123
            opened.seek(start)
            if opened.readinto(run.reshape(-1).view(np.uint8).data) != run.nbytes:
                raise _lost(file)
    except FileNotFoundError:
        raise _lost(file) from None
    if run is not part:
        part[...] = run


class ScratchLostError(StorageError):
    """Checkpoints record this data as written, so they have to be removed as well."""


def _lost(file: Location) -> ScratchLostError:
    return ScratchLostError(f"The scratch file {file} is missing or cut short. Run the same command again.")
