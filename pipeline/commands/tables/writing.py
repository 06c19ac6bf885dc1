"""The pass that writes a table, and what it costs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import xarray as xr

from pipeline.commands.tables.eigenvec import ID_BYTES, Eigenvec
from pipeline.commands.tables.npy import NPY, Npy
from pipeline.commands.tables.parts import PARQUET, Parts, suffix_of
from pipeline.commands.tables.sheets import Sheet
from pipeline.core.boxes import Grid
from pipeline.core.location import Location
from pipeline.core.memory import Footprint
from pipeline.core.progress import log
from pipeline.errors import require
from pipeline.runtime.jobs import Block, Job, Part, Scan
from pipeline.runtime.scheduling import Runtime
from pipeline.settings import TABLES
from pipeline.sources.source import Field
from pipeline.store.workspace import Workspace

SUFFIXES = (*TABLES, NPY)
_ARROW_BYTES = 50_000_000
_TEXT_PER_BYTE = 2.5  # a float64 takes up to 20 characters


def is_table(output: str | None) -> bool:
    return output is not None and Location.of(output).suffix in SUFFIXES


def holds_vectors(output: str | None) -> bool:
    return output is not None and Location.of(output).suffix in (PARQUET, NPY)


def sheet_for(
    output: str | None,
    values: Field,
    coords: Mapping[str, xr.Variable],
    variable: str | None = None,
    vector: str | None = None,
) -> Sheet:
    sheet = (Npy if Location.of(output or "").suffix == NPY else Sheet).of(values, coords, variable, vector)
    return replace(sheet, labels={}, numbered=()) if isinstance(sheet, Npy) else sheet


def writing_footprint(sheets: Sequence[Sheet], client: int = 0) -> Footprint:
    if isinstance(sheets[0], Eigenvec):
        return replace(_WriteParts(sheets).footprint(client), shared=ID_BYTES * sheets[0].rows)
    if not isinstance(sheets[0], Npy):
        require("pyarrow", "tables")  # before the long work
    return _WriteParts(sheets).footprint(client)


def part_bytes(sheet: Sheet, grid: Grid) -> int:
    """The memory that it takes to encode one of these boxes."""
    return 5 * (grid.cells // len(sheet.modes)) * sheet.row_bytes


def disk_bytes(sheets: Sequence[Sheet], workspace: Workspace) -> tuple[int, int]:
    """Of scratch and of the output, roughly."""
    size = sum(sheet.values.nbytes + 8 * sheet.rows * len(sheet.labels) for sheet in sheets)
    suffix = suffix_of(workspace)
    return (0, size) if suffix == PARQUET else (int(size * (1 if suffix == NPY else _TEXT_PER_BYTE)),) * 2


def write_table(sheets: Sequence[Sheet], workspace: Workspace, runtime: Runtime) -> None:
    """Leaves the table staged, for `workspace.publish`."""
    job = _WriteParts(sheets)
    job.parts = Parts(sheets, job.scan.count, workspace)
    if left_out := runtime.run_once(job, "Writing the table", "table"):
        log.info("Samples without scores get no line: %s of %s.", f"{left_out:,}", f"{sheets[0].rows:,}")
    job.parts.finish()


class _WriteParts(Job[int]):
    """Counts the rows that it leaves out."""

    shared_bytes = _ARROW_BYTES
    parts: Parts

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self.scan = Scan(tuple(Part(sheet.values, sheet.grid) for sheet in sheets))
        self.work_bytes = max(part_bytes(sheet, sheet.grid) for sheet in sheets)

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> int:
        return sum(self.parts.write(number, block.part, block.box, block.values) for number, (block,) in reads)

    def merge(self, first: int, second: int) -> int:
        return first + second
