"""A pass as a value: which boxes it reads, how blocks fold into a partial result, and how partials merge."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from pipeline.core.boxes import Box, Grid, even_parts
from pipeline.core.memory import Footprint
from pipeline.sources.source import Field

Partial = TypeVar("Partial")

# Block and segment sizes follow from the data alone, never from the workers or the memory, so that a
# checkpoint suits any later run.
LARGEST_BLOCK = 32_000_000  # bytes, unless one chunk is larger
SMALLEST_BLOCK = 250_000
_BLOCKS_WANTED = 48
_FEWEST_SEGMENTS, _MOST_SEGMENTS = 16, 4096
_INPUT_PER_PARTIAL = 32  # bytes read for each byte checkpointed and merged


def block_bytes(total_bytes: float) -> float:
    return min(LARGEST_BLOCK, max(SMALLEST_BLOCK, total_bytes / _BLOCKS_WANTED))


class Part(NamedTuple):
    field: Field
    grid: Grid

    @property
    def edge_bytes(self) -> int:
        """Memory that only a partly read last chunk needs, so it counts once in a process."""
        edge = self.field.reader.cost.edge_bytes
        stacked = edge and self.grid.is_regular and self.grid.steps[1:] == self.field.chunks.steps[1:]
        return edge if stacked and self.grid.steps[0] % self.field.chunks.steps[0] == 0 else 0


class Block(NamedTuple):
    part: int
    place: tuple[int, ...]
    box: Box
    values: Any


@dataclass(frozen=True)
class Scan:
    """Numbered reads of whole variables, each cut by its grid.

    With `shared`, a read takes the same box of those dimensions from every variable. Without, the
    variables are read one after another.
    """

    parts: tuple[Part, ...]
    shared: tuple[tuple[str, ...], Grid] | None = None
    packed: bool = False  # its blocks are PackedCalls
    at_once: bool = False  # a pass is so quick that it is one segment, and is not checkpointed

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(part.grid.count for part in self.parts)]

    @property
    def count(self) -> int:
        return self.shared[1].count if self.shared else self._starts[-1]

    def places(self, number: int) -> list[tuple[int, tuple[int, ...]]]:
        if self.shared:
            by_dim = dict(zip(self.shared[0], self.shared[1].place(number), strict=True))
            return [(i, tuple(by_dim.get(dim, 0) for dim in part.field.dims)) for i, part in enumerate(self.parts)]
        part = bisect_right(self._starts, number) - 1
        return [(part, self.parts[part].grid.place(number - self._starts[part]))]

    @property
    def remote(self) -> bool:
        return any(part.field.reader.cost.remote for part in self.parts)

    @property
    def nbytes(self) -> int:
        return sum(part.field.nbytes for part in self.parts)

    @property
    def block_bytes(self) -> int:
        sizes = [math.ceil(grid.cells * field.cell_bytes) for field, grid in self.parts]
        return sum(sizes) if self.shared else max(sizes)

    @property
    def read_bytes(self) -> int:
        """The memory that one thread needs for a read."""
        work = [field.reader.cost.work_bytes for field, _ in self.parts]
        blocks = [field.read_bytes(grid.cells) - each for (field, grid), each in zip(self.parts, work, strict=True)]
        return (sum(blocks) if self.shared else max(blocks)) + max(
            each - part.edge_bytes for each, part in zip(work, self.parts, strict=True)
        )

    @property
    def resident_bytes(self) -> int:
        """The memory that each process needs for reading, whatever its threads."""
        return max(part.field.reader.cost.resident_bytes for part in self.parts) + sum(
            part.edge_bytes for part in self.parts
        )

    @property
    def read_seconds(self) -> float:
        if self.packed:
            return sum(math.prod(field.shape) * field.reader.cost.seconds_per_packed_call for field, _ in self.parts)
        return sum(field.nbytes * field.reader.cost.seconds_per_byte for field, _ in self.parts)

    def segment_count(self, partial_bytes: int) -> int:
        if self.at_once:
            return 1
        affordable = self.nbytes // (_INPUT_PER_PARTIAL * max(partial_bytes, 1))
        # A multiple of the fewest, so that the usual numbers of threads finish together.
        wanted = max(affordable // _FEWEST_SEGMENTS, 1) * _FEWEST_SEGMENTS
        return min(self.count if self.count < 2 * wanted else wanted, _MOST_SEGMENTS)

    def segments(self, partial_bytes: int) -> list[range]:
        return [range(run.start, run.stop) for run in even_parts(self.count, self.segment_count(partial_bytes))]


class Job(ABC, Generic[Partial]):
    """A pass. It is sent to every worker once. Partials are records, so that they can be checkpointed."""

    scan: Scan
    partial_bytes: int = 0
    work_bytes: int = 0  # that one fold needs beside its reads and its partial
    shared_bytes: int = 0  # of the job itself
    some: slice = slice(None)  # of the segments; the others are not read
    around: Callable[[], AbstractContextManager[Any]] = nullcontext  # each fold and its reads

    def segments(self) -> list[range]:
        return self.scan.segments(self.partial_bytes)[self.some]

    def footprint(self, client: int = 0) -> Footprint:
        """`client` is what the caller holds meanwhile."""
        task = self.scan.read_bytes + self.work_bytes
        if self.scan.at_once:
            shared = self.shared_bytes + task + 2 * self.partial_bytes
            return Footprint(shared=shared, client=client, resident=self.scan.resident_bytes)
        return Footprint(
            task, self.partial_bytes, self.shared_bytes, client, self.scan.resident_bytes, self.scan.remote
        )

    @abstractmethod
    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> Partial:
        """One segment's partial, from its numbered reads. A block's values last until the next read."""

    @abstractmethod
    def merge(self, first: Partial, second: Partial) -> Partial:
        """Must leave both unchanged, since a task may run twice."""

    def absorb(self, total: Partial, partial: Partial) -> Partial:
        """`merge` for a running total that nothing else holds. Changing that in place spares fresh memory."""
        return self.merge(total, partial)


class Gathering(Job[tuple[Any, ...]]):
    """A pass that treats each read on its own, and hands back a few things from each, in order."""

    @abstractmethod
    def each(self, blocks: list[Block]) -> Iterable[Any]: ...

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> tuple[Any, ...]:
        return tuple(thing for _, blocks in reads for thing in self.each(blocks))

    def merge(self, first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
        return first + second
