"""The input, decoded once and kept in this process's memory for later passes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, Index, outer_index
from pipeline.core.buffers import pages
from pipeline.runtime.jobs import Block, Gathering, Scan
from pipeline.sources.source import Field, ReadCost, Reader


class Kept(Reader):
    """Dense values can be read in any box, and sparse ones in the boxes that they came in.

    It is empty until `Keeping` has run.
    """

    cost = ReadCost()

    def __init__(self) -> None:
        self.array: Array = np.empty(0)
        self.blocks: dict[tuple[int, ...], Any] = {}

    def read(self, index: Index, out: Array) -> Any:
        return self.blocks[_corner(index)] if self.blocks else self.array[outer_index(index)]


def _corner(box: Any) -> tuple[int, ...]:
    return tuple(run.start for run in box)


class Keeping(Gathering):
    """Its folds must run in this process, and without checkpoints."""

    def __init__(self, scan: Scan, kept: Iterable[Field]) -> None:
        self.scan, self.kept = scan, [field.reader for field in kept if isinstance(field.reader, Kept)]

    def allocate(self) -> "Keeping":
        for (field, _), kept in zip(self.scan.parts, self.kept, strict=True):
            if field.density is None:
                kept.array = pages(field.nbytes)[: field.nbytes].view(field.dtype).reshape(field.shape)
        return self

    def each(self, blocks: list[Block]) -> tuple[()]:
        for part, _, box, values in blocks:
            if self.scan.parts[part].field.density is None:
                self.kept[part].array[box] = values
            else:
                self.kept[part].blocks[_corner(box)] = values
        return ()
