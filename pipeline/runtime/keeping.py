"""The input, decoded once and kept in this process's memory for later passes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, Index, outer_index
from pipeline.core.buffers import pages
from pipeline.runtime.jobs import Block, Job, Part, Scan
from pipeline.sources.source import Field, ReadCost, Reader


class Kept(Reader):
    """Dense values can be read in any box, and sparse ones in the boxes that they came in.

    It is empty until `Keeping` has run.
    """

    cost = ReadCost(seconds_per_byte=0)

    def __init__(self) -> None:
        self.array: Array = np.empty(0)
        self.blocks: dict[tuple[int, ...], Any] = {}

    def allocate(self, field: Field) -> None:
        if field.density is None:
            self.array = pages(field.nbytes)[: field.nbytes].view(field.dtype).reshape(field.shape)

    def fill(self, reader: Reader, index: Index, out: Array) -> None:
        """Where it can, it reads straight into its array."""
        if not self.array.size:
            self.blocks[corner(index)] = reader.read(index, out)
            return
        place = self.array[index]
        if (values := reader.read(index, place if place.flags.c_contiguous else out)) is not place:
            place[...] = values

    def fill_packed(self, reader: Reader, index: Index) -> None:
        raise NotImplementedError

    def read(self, index: Index, out: Array) -> Any:
        return self.blocks[corner(index)] if self.blocks else self.array[outer_index(index)]


def corner(box: Any) -> tuple[int, ...]:
    return tuple(run.start for run in box)


class _Filling(Reader):
    def __init__(self, field: Field, kept: Kept) -> None:
        self.reader, self.kept, self.cost = field.reader, kept, field.reader.cost

    def read(self, index: Index, out: Array) -> Any:
        self.kept.fill(self.reader, index, out)

    def read_packed(self, index: Index) -> Any:
        self.kept.fill_packed(self.reader, index)


class Keeping(Job[None]):
    """Its reads fill the `Kept` fields, so they must run in this process, and without checkpoints."""

    def __init__(self, scan: Scan, kept: Iterable[Field]) -> None:
        self.readers = [field.reader for field in kept if isinstance(field.reader, Kept)]
        pairs = zip(scan.parts, self.readers, strict=True)
        parts = tuple(Part(replace(field, reader=_Filling(field, own)), grid) for (field, grid), own in pairs)
        self.scan = replace(scan, parts=parts)

    def allocate(self) -> "Keeping":
        with self.around():
            for (field, _), kept in zip(self.scan.parts, self.readers, strict=True):
                kept.allocate(field)
        return self

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> None:
        for _ in reads:
            pass

    def merge(self, first: None, second: None) -> None:
        pass
