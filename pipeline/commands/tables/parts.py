"""A table's numbered parts, each a run of its rows. Tasks write them. Parquet keeps them, and the others join them."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.commands.tables.eigenvec import Eigenvec
from pipeline.commands.tables.npy import Npy, header
from pipeline.commands.tables.sheets import VECTOR, Sheet
from pipeline.core.boxes import Array, Box
from pipeline.core.location import Location
from pipeline.sources.arrays import NumpyReader
from pipeline.store.publish import PARTS_MARKER
from pipeline.store.spool import ScratchLostError
from pipeline.store.workspace import Workspace
from pipeline.store.write_behind import writing_behind

PARQUET = ".parquet"
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def suffix_of(workspace: Workspace) -> str:
    assert workspace.output is not None
    return workspace.output.suffix


class Parts:
    def __init__(self, sheets: Sequence[Sheet], count: int, workspace: Workspace) -> None:
        # Without the values' readers, which may hold data.
        self.sheets = [replace(each, values=replace(each.values, reader=NumpyReader(np.empty(0)))) for each in sheets]
        self.count, self.suffix, self.staged = count, suffix_of(workspace), workspace.staged
        self.folder = self.staged if self.suffix == PARQUET else workspace.spools / "parts"
        if not isinstance(sheets[0], Eigenvec | Npy):  # which need no Arrow
            from pipeline.commands.tables import encoding

            self.schema = encoding.schema_of(self.sheets, as_text=self.suffix in _DELIMITERS)

    def _file(self, number: int) -> Location:
        digits = max(5, len(str(self.count)))  # so that the names sort as the rows do
        return self.folder / f"part-{number:0{digits}}{self.suffix}"

    def write(self, number: int, sheet_number: int, box: Box, values: Array) -> int:
        """Returns the count of rows that it leaves out."""
        sheet, part = self.sheets[sheet_number], self._file(number)
        if isinstance(sheet, Eigenvec):
            text, left_out = sheet.text(box, values, header=number == 0)
            part.write(text)
            return left_out
        if isinstance(sheet, Npy):
            part.write(sheet.vectors(values).tobytes())
            return 0
        from pipeline.commands.tables import encoding

        table = encoding.table_of(sheet.columns(box, values), self.schema)
        if self.suffix == PARQUET:
            with writing_behind(part) as file:
                encoding.write_parquet(table, file, (VECTOR,) if sheet.vector else sheet.modes)
        else:
            with part.writing() as file:
                encoding.write_delimited(table, file, _DELIMITERS[self.suffix], header=number == 0)
        return 0

    def finish(self) -> None:
        """Leaves the table staged, for `workspace.publish`."""
        parts = [self._file(number) for number in range(self.count)]
        wanted, found = {part.name for part in parts}, set(self.folder.children())
        if lost := wanted - found:
            raise ScratchLostError(
                f"The scratch file {self.folder / min(lost)} is missing. Run the same command again."
            )
        if self.suffix != PARQUET:
            return self._join(parts)
        for draft in found - wanted:  # of a task that was killed
            self.folder.fs.rm_file((self.folder / draft).path)
        return (self.folder / PARTS_MARKER).write(b"")

    def _join(self, parts: list[Location]) -> None:
        with self.staged.writing() as file:
            if isinstance(first := self.sheets[0], Npy):  # the loadings of several variables follow each other
                rows = first.values.shape[:-1] if len(self.sheets) == 1 else (sum(each.rows for each in self.sheets),)
                file.write(header((*rows, len(first.modes)), first.dtype))
            for part in parts:
                with part.fs.open(part.path, "rb") as text:
                    shutil.copyfileobj(text, file)
