"""The pass that copies variables into sinks."""

from collections.abc import Iterator, Sequence

from pipeline.core import memory
from pipeline.runtime.jobs import Block, Job, Part, Scan
from pipeline.runtime.scheduling import Runtime
from pipeline.sources.source import Field
from pipeline.store.sinks import Sink


class _Copy(Job[None]):
    def __init__(self, copies: Sequence[tuple[Field, Sink]]) -> None:
        self.scan = Scan(tuple(Part(field, sink.grid) for field, sink in copies))
        self.sinks = [sink for _, sink in copies]

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> None:
        for _, (block,) in reads:
            values = block.values
            self.sinks[block.part].put(block.place, values.toarray() if hasattr(values, "toarray") else values)

    def merge(self, first: None, second: None) -> None:
        return None


def copying(scan: Scan, client: int = 0) -> memory.Phase:
    """Reading blocks and writing them out, with an encoder's copies."""
    dense = max(grid.cells * max(field.dtype.itemsize, 4) for field, grid in scan.parts)
    return memory.Phase(task=scan.read_bytes + 3 * dense, shared=scan.resident_bytes, client=client)


def copy(runtime: Runtime, copies: Sequence[tuple[Field, Sink]], title: str, name: str) -> None:
    """Each field is read in the boxes of its sink."""
    if copies:
        runtime.once(name, lambda: runtime.run(_Copy(copies), title, name))
