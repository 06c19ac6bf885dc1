"""The row groups of Parquet files, each read a page at a time."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pipeline.core.boxes import Axis
from pipeline.core.location import Location
from pipeline.errors import InputError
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


def range_index(metadata: Any) -> dict[str, range]:
    """pandas keeps an evenly spaced index, such as years, in the footer and not as a column."""
    schema = metadata.schema.to_arrow_schema()
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("kind") == "range":
            values, name = range(index["start"], index["stop"], index["step"]), index["name"]
            column = "__index_level_0__" if name is None else str(name)
            plain = name is None and values == range(len(values))
            # A tool that filters rows may copy the footer's entry unchanged.
            if not plain and len(values) == metadata.num_rows and column not in schema.names:
                return {column: values}
    return {}


class ParquetRows(Rows):
    """Holds no footers, which can be large, so that it travels cheaply."""

    def __init__(self, footers: Sequence[Footer] = ()) -> None:
        self.files: list[Location] = []
        self._groups: list[tuple[int, int, int, int]] = []  # file, number in the file, first row in it, rows
        self._ranges: list[dict[str, range]] = []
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
        self._ranges.append(range_index(footer.metadata))

    def close(self) -> None:
        """After the last `add`."""
        self.groups = Axis.of_lengths(np.array([rows for *_, rows in self._groups], np.int64))

    def batches(self, group: int, columns: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        file, number, start, rows = self._groups[group]
        ranges = {name: values for name, values in self._ranges[file].items() if name in columns}
        stored = [name for name in columns if name not in ranges]
        if not stored:
            for first in range(start, start + rows, size):
                yield pa.record_batch(_runs(ranges, first, min(first + size, start + rows)))
            return
        for batch in self._stored(file, number, stored, size):
            whole = batch
            for name, values in _runs(ranges, start, start + len(batch)).items():
                whole = whole.append_column(name, values).select(columns)
            start += len(batch)
            yield whole

    def _stored(self, file: int, number: int, columns: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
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


def _runs(ranges: dict[str, range], start: int, stop: int) -> dict[str, pa.Array]:
    return {name: pa.array(each.start + each.step * np.arange(start, stop)) for name, each in ranges.items()}
