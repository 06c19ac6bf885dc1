"""An output that ends as a table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr
from numpy.typing import DTypeLike

from pipeline.commands.tables.eigenvec import Eigenvec
from pipeline.commands.tables.parts import Parts
from pipeline.commands.tables.sheets import Sheet
from pipeline.commands.tables.writing import write_table
from pipeline.core.boxes import Array, Grid
from pipeline.core.location import Location
from pipeline.runtime.datasets import StoreOutput
from pipeline.runtime.scheduling import Runtime
from pipeline.sources.arrays import field_of
from pipeline.store.sinks import Piece, Sink
from pipeline.store.spool import Spool
from pipeline.store.workspace import Workspace

_SMALLEST_PART = 1 / 8  # of a usual one


def are_parts(grid: Grid, sheet: Sheet) -> bool:
    """Whether these boxes of the sheet's values are runs of rows, and neither too long nor too short for parts."""
    is_plain = len(grid.shape) == 2 and not isinstance(sheet, Eigenvec)
    return is_plain and grid.cells <= sheet.grid.cells and grid.count * _SMALLEST_PART <= sheet.grid.count


class TableOutput(StoreOutput):
    """A transform's scores replace the values of the first sheet.

    They come in the input's boxes. If `direct`, each is written as a part. Otherwise a spool cuts them anew.
    """

    def __init__(self, workspace: Workspace, runtime: Runtime, sheets: Sequence[Sheet], direct: bool = False) -> None:
        super().__init__(workspace, runtime)
        self.sheets, self.direct = list(sheets), direct
        self._parts: Parts | None = None

    def sink(self, name: str, dims: Sequence[str], grid: Grid, dtype: DTypeLike, attrs: Mapping[str, Any]) -> Sink:
        if self.direct:
            self._parts = Parts(self.sheets, grid.count, self.workspace)
            return _PartSink(self._parts, grid)
        spool = Spool(self.workspace.spools / name, grid, self.sheets[0].grid, dtype)
        self.sheets[0] = replace(self.sheets[0], values=spool.as_field(name, tuple(dims)))
        return spool

    def put(self, variables: Mapping[str, xr.Variable]) -> None:
        """The sheet has the labels already."""
        if "scores" in variables:
            self.sheets[0] = replace(self.sheets[0], values=field_of("scores", variables["scores"]))

    def describe(self, attrs: Mapping[str, Any], labels: Mapping[str, xr.Variable]) -> None:
        if self._parts:
            self._parts.finish()
        else:
            write_table(self.sheets, self.workspace, self.runtime)

    def publish(self) -> Location:
        return self.workspace.publish()


class _PartSink(Sink):
    def __init__(self, parts: Parts, grid: Grid) -> None:
        self.parts, self.grid = parts, grid

    def put(self, place: tuple[int, ...], values: Array) -> tuple[Piece, ...]:
        self.parts.write(place[0], 0, self.grid.box_at(place), values)
        return ()
