"""The pass that writes a table. Tasks write numbered parts: Parquet keeps them, and text joins them."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pipeline.commands.tables.eigenvec import ID_BYTES, Eigenvec
from pipeline.commands.tables.sheets import Sheet
from pipeline.core.location import Location
from pipeline.core.memory import Footprint
from pipeline.core.progress import log
from pipeline.errors import require
from pipeline.runtime.jobs import Block, Job, Part, Scan
from pipeline.runtime.scheduling import Runtime
from pipeline.settings import TABLES
from pipeline.sources.arrays import NumpyReader
from pipeline.store.publish import PARTS_MARKER
from pipeline.store.spool import ScratchLostError
from pipeline.store.workspace import Workspace

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ARROW_BYTES = 50_000_000
_TEXT_PER_BYTE = 2.5  # a float64 takes up to 20 characters


def is_table(output: str | None) -> bool:
    return output is not None and Location.of(output).suffix in TABLES


def writing_footprint(sheets: Sequence[Sheet], client: int = 0) -> Footprint:
    if isinstance(sheets[0], Eigenvec):
        return replace(_WriteParts(sheets).footprint(client), shared=ID_BYTES * sheets[0].rows)
    require("pyarrow", "tables")  # before the long work
    return _WriteParts(sheets).footprint(client)


def disk_bytes(sheets: Sequence[Sheet], workspace: Workspace) -> tuple[int, int]:
    """Of scratch and of the output, roughly."""
    size = sum(sheet.values.nbytes + 8 * sheet.rows * len(sheet.labels) for sheet in sheets)
    return (int(size * _TEXT_PER_BYTE),) * 2 if _delimiter(sheets, workspace) else (0, size)


def write_table(sheets: Sequence[Sheet], workspace: Workspace, runtime: Runtime) -> None:
    """Leaves the table staged, for `workspace.publish`."""
    delimiter = _delimiter(sheets, workspace)
    job = _WriteParts(sheets).into(workspace.spools / "parts" if delimiter else workspace.staged, delimiter)
    if left_out := runtime.run_once(job, "Writing the table", "table"):
        log.info("Samples without scores get no line: %s of %s.", f"{left_out:,}", f"{sheets[0].rows:,}")
    parts = [job.file(number) for number in range(job.scan.count)]
    if lost := {part.name for part in parts} - set(job.folder.children()):
        raise ScratchLostError(f"The scratch file {job.folder / min(lost)} is missing. Run the same command again.")
    if delimiter:
        with workspace.staged.writing() as file:
            for part in parts:
                with part.fs.open(part.path, "rb") as text:
                    shutil.copyfileobj(text, file)
    else:
        for draft in set(job.folder.children()) - {part.name for part in parts}:  # of a task that was killed
            job.folder.fs.rm_file((job.folder / draft).path)
        (job.folder / PARTS_MARKER).write(b"")


def _delimiter(sheets: Sequence[Sheet], workspace: Workspace) -> str | None:
    assert workspace.output is not None
    return "\t" if isinstance(sheets[0], Eigenvec) else _DELIMITERS.get(workspace.output.suffix)


class _WriteParts(Job[int]):
    """Counts the rows that it leaves out."""

    shared_bytes = _ARROW_BYTES

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self.scan = Scan(tuple(Part(sheet.values, sheet.grid) for sheet in sheets))
        self.work_bytes = 5 * max(sheet.grid.cells // len(sheet.modes) * sheet.row_bytes for sheet in sheets)
        # The scan alone carries the readers, which may hold data.
        self.sheets = [replace(each, values=replace(each.values, reader=NumpyReader(np.empty(0)))) for each in sheets]

    def into(self, folder: Location, delimiter: str | None) -> "_WriteParts":
        self.folder, self.delimiter = folder, delimiter
        if not isinstance(self.sheets[0], Eigenvec):  # which needs no Arrow
            from pipeline.commands.tables import encoding

            self.schema = encoding.schema_of(self.sheets, as_text=bool(delimiter))
        return self

    def file(self, number: int) -> Location:
        digits = max(5, len(str(self.scan.count)))  # so that the names sort as the rows do
        return self.folder / f"part-{number:0{digits}}.{'txt' if self.delimiter else 'parquet'}"

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> int:
        return sum(self._write(number, block) for number, (block,) in reads)

    def _write(self, number: int, block: Block) -> int:
        sheet = self.sheets[block.part]
        if isinstance(sheet, Eigenvec):
            text, left_out = sheet.text(block.box, block.values, header=number == 0)
            self.file(number).write(text)
            return left_out
        from pipeline.commands.tables import encoding

        table = encoding.table_of(sheet.columns(block.box, block.values), self.schema)
        with self.file(number).writing() as file:
            if self.delimiter:
                encoding.write_delimited(table, file, self.delimiter, header=number == 0)
            else:
                encoding.write_parquet(table, file)
        return 0

    def merge(self, first: int, second: int) -> int:
        return first + second
