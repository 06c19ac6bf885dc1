"""The output of a transform that ends as a table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr
from numpy.typing import DTypeLike

from pipeline.core.boxes import Grid
from pipeline.exports.sheets import Sheet
from pipeline.exports.writing import write_table
from pipeline.runtime.datasets import StoreOutput
from pipeline.runtime.scheduling import Runtime
from pipeline.sources.arrays import field_of
from pipeline.store.sinks import Piece, Sink
from pipeline.store.spool import Spool
from pipeline.store.workspace import Workspace


class TableOutput(StoreOutput):
    """Scores come in the input's boxes, which may be tiny or no runs of rows. A spool cuts them into parts."""

    def __init__(self, workspace: Workspace, runtime: Runtime, sheet: Sheet) -> None:
        super().__init__(workspace, runtime)
        self.sheet = sheet

    def sink(self, name: str, dims: Sequence[str], grid: Grid, dtype: DTypeLike, attrs: Mapping[str, Any]) -> Sink:
        spool = Spool(self.workspace.spools / name, grid, self.sheet.grid, dtype)
        self.sheet = replace(self.sheet, values=spool.as_field(name, tuple(dims)))
        return spool

    def collect(self, name: str, pieces: Iterable[Piece]) -> None:
        write_table([self.sheet], self.workspace, self.runtime)

    def put(self, variables: Mapping[str, xr.Variable]) -> None:
        """The sheet has the labels already."""
        if "scores" in variables:
            self.sheet = replace(self.sheet, values=field_of("scores", variables["scores"]))
            self.collect("scores", ())

    def publish(self, attrs: Mapping[str, Any], labels: Mapping[str, xr.Variable], groups: Sequence[str] = ()) -> None:
        self.workspace.publish()
