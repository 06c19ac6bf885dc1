"""The pass that copies variables into sinks."""

from collections.abc import Sequence

from pipeline.core.boxes import Grid
from pipeline.core.memory import Footprint
from pipeline.runtime.jobs import Block, Gathering, Part, Scan
from pipeline.sources.source import Field
from pipeline.store.sinks import Gather, Piece, Sink


class Copy(Gathering):
    """Each field is read in the boxes of its sink. A sink that `encodes` makes copies of its own."""

    def __init__(self, copies: Sequence[tuple[Field, Sink]], encodes: bool = True) -> None:
        self.scan = Scan(tuple(Part(field, sink.grid) for field, sink in copies))
        self.sinks = [sink for _, sink in copies]
        dense = max(grid.cells * max(field.dtype.itemsize, 4) for field, grid in self.scan.parts)
        self.work_bytes = 3 * dense if encodes else self.scan.block_bytes

    def each(self, blocks: list[Block]) -> list[tuple[int, Piece]]:
        ((part, place, _, values),) = blocks
        pieces = self.sinks[part].put(place, values.toarray() if hasattr(values, "toarray") else values)
        return [(part, piece) for piece in pieces]


def copying(parts: Sequence[tuple[Field, Grid]], client: int = 0) -> Footprint:
    """For sinks that are yet to be made."""
    return Copy([(field, Gather(grid, field.dtype)) for field, grid in parts]).footprint(client)
