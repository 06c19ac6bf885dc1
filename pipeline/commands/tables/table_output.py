"""An output that ends as a table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr
from numpy.typing import DTypeLike

from pipeline.commands.tables.sheets import Sheet
from pipeline.commands.tables.writing import write_table
from pipeline.core.boxes import Grid
from pipeline.core.location import Location
from pipeline.runtime.datasets import StoreOutput
from pipeline.runtime.scheduling import Runtime
from pipeline.sources.arrays import field_of
from pipeline.store.sinks import Sink
from pipeline.store.spool import Spool
from pipeline.store.workspace import Workspace


class TableOutput(StoreOutput):
    """A transform's scores replace the values of the first sheet.

    They come in the input's boxes, which may be tiny or no runs of rows, so a spool cuts them into parts.
    """

    def __init__(self, workspace: Workspace, runtime: Runtime, sheets: Sequence[Sheet]) -> None:
        super().__init__(workspace, runtime)
        self.sheets = list(sheets)

    def sink(self, name: str, dims: Sequence[str], grid: Grid, dtype: DTypeLike, attrs: Mapping[str, Any]) -> Sink:
        spool = Spool(self.workspace.spools / name, grid, self.sheets[0].grid, dtype)
        self.sheets[0] = replace(self.sheets[0], values=spool.as_field(name, tuple(dims)))
        return spool

    def put(self, variables: Mapping[str, xr.Variable]) -> None:
        """The sheet has the labels already."""
        if "scores" in variables:
            self.sheets[0] = replace(self.sheets[0], values=field_of("scores", variables["scores"]))

    def describe(self, attrs: Mapping[str, Any], labels: Mapping[str, xr.Variable]) -> None:
        write_table(self.sheets, self.workspace, self.runtime)

    def publish(self) -> Location:
        return self.workspace.publish()
