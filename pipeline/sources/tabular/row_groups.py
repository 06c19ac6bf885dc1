"""The row groups of Parquet files, each read a page at a time."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pipeline.errors import InputError
from pipeline.grid import Axis
from pipeline.location import Location
from pipeline.sources.tabular.rows import Rows

BUFFER_BYTES = 65_536  # of each column; without a buffer, its whole chunk would be read at once
_latest = threading.local()  # a thread's last footer: one file's groups are mostly read in turn


class Footer(NamedTuple):
    location: Location
    metadata: Any


@contextmanager
def opened(location: Location, metadata: Any = None) -> Iterator[Any]:
    with pa.OSFile(location.path) if location.is_local else location.fs.open(location.path, cache_type="none") as file:
        try:
            yield pyarrow.parquet.ParquetFile(
                file,
                metadata=metadata,
                buffer_size=BUFFER_BYTES if location.is_local else 0,
                pre_buffer=not location.is_local,
                page_checksum_verification=True,
            )
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise  # the store's fault, not the file's
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"Cannot read {location} as Parquet: {cause} Restore or rewrite it.") from None


def footer_of(location: Location) -> Footer:
    with opened(location) as file:
        return Footer(location, file.metadata)


class ParquetRows(Rows):
    """Holds no footers, which can be large, so that it travels cheaply."""

    def __init__(self, footers: Sequence[Footer] = ()) -> None:
        self.files: list[Location] = []
        self._groups: list[tuple[int, int, int, int]] = []  # file, number in the file, first row in it, rows
        self._token = uuid.uuid4().hex
        for footer in footers:
            self.add(footer)
        self.close()

    def add(self, footer: Footer) -> None:
        start = 0
        for number in range(footer.metadata.num_row_groups):
            if rows := footer.metadata.row_group(number).num_rows:
                self._groups.append((len(self.files), number, start, rows))
                start += rows
        self.files.append(footer.location)

    def close(self) -> None:
        """After the last `add`."""
        self.groups = Axis.of_lengths(np.array([rows for *_, rows in self._groups], np.int64))

    def batches(self, group: int, columns: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        file, number, _, _ = self._groups[group]
        key = (self._token, file)
        with opened(self.files[file], _latest.metadata if getattr(_latest, "key", None) == key else None) as parquet:
            _latest.key, _latest.metadata = key, parquet.metadata
            for batch in parquet.iter_batches(size, [number], list(columns), use_threads=False):
                # Arrow takes a dot in a name for a path, and may add columns.
                yield batch if batch.schema.names == list(columns) else batch.select(columns)

    def place(self, row: int) -> str:
        group = int(self.groups.piece_of(row))
        file, _, start, _ = self._groups[group]
        return f"{self.files[file]}, row {start + row - self.groups.piece(group).start + 1:,}"
