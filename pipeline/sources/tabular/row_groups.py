"""The row groups of Parquet files, each read a page at a time."""

import copy
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pipeline.core.boxes import Array, Axis
from pipeline.core.location import Location
from pipeline.sources.handles import handle_of
from pipeline.sources.tabular.batches import as_labels
from pipeline.sources.tabular.rows import Rows, damaged, open_file

BUFFER_BYTES = 65_536  # of each column; without a buffer, its whole chunk would be read at once
_LONG_GROUP, _MOST_PAUSED = 30_000, 3  # rows; columns
_latest = threading.local()  # each thread keeps the last footer that it read, since it mostly stays in one file


class _Paused(NamedTuple):
    group: int
    start: int  # the row of the group at which `labels` begin
    labels: pa.Array
    rest: Iterator[pa.RecordBatch]


@contextmanager
def opened(location: Location, metadata: Any = None) -> Iterator[Any]:
    with open_file(location) as file:
        try:
            yield pyarrow.parquet.ParquetFile(
                file,
                metadata=metadata,
                buffer_size=BUFFER_BYTES if location.is_local else 0,
                pre_buffer=not location.is_local,
                page_checksum_verification=True,
            )
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            raise damaged(f"{location} as Parquet", error) from None


def range_index(metadata: Any) -> dict[str, range]:
    return range_index_of(metadata.schema.to_arrow_schema(), metadata.num_rows)


def range_index_of(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas keeps an evenly spaced index, such as years, in the schema and not as a column."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("kind") == "range":
            values, name = range(index["start"], index["stop"], index["step"]), index["name"]
            column = "__index_level_0__" if name is None else str(name)
            plain = name is None and values == range(len(values))
            # A tool that filters rows may copy the footer's entry unchanged.
            if not plain and len(values) == rows and column not in schema.names:
                return {column: values}
    return {}


class ParquetRows(Rows):
    """Holds no footers, which can be large, so that it is cheap to send to a worker."""

    def __init__(self) -> None:
        self.files: list[Location] = []
        self._groups: list[tuple[int, int, int, int]] = []  # file, number in the file, first row in it, rows
        self._ranges: list[dict[str, range]] = []
        self._token = uuid.uuid4().hex

    def add(self, location: Location, footer: Any) -> None:
        start = 0
        for number in range(footer.num_row_groups):
            if rows := footer.row_group(number).num_rows:
                self._groups.append((len(self.files), number, start, rows))
                start += rows
        self.files.append(location)
        self._ranges.append(range_index(footer))

    @cached_property
    def groups(self) -> Axis:  # type: ignore[override]
        return Axis.of_lengths([rows for *_, rows in self._groups])

    def batches(self, group: int, columns: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        file, number, start, _ = self._groups[group]
        ranges, key = self._ranges[file], (self._token, file)
        wanted = [name for name in columns if name not in ranges]
        with opened(self.files[file], _latest.footer if getattr(_latest, "key", None) == key else None) as parquet:
            _latest.key, _latest.footer = key, parquet.metadata
            for stored in parquet.iter_batches(size, [number], wanted, use_threads=False):
                batch = stored
                for name, index in ranges.items():
                    batch = batch.append_column(name, pa.array(index[start : start + len(stored)], pa.int64()))
                start += len(batch)
                # Arrow takes a dot in a name for a path into a nested column, and may return more than was asked for.
                yield batch if batch.schema.names == list(columns) else batch.select(columns)

    def _read_labels(self, column: str, dtype: np.dtype[Any], size: int, start: int, stop: int) -> Array:
        """Arrow can start only at the head of a group. So in a long one, each thread goes on from where it stopped."""
        paused: dict[str, _Paused] = handle_of(self, dict) if self.groups.step > _LONG_GROUP else {}
        values = []
        for group, within, _ in self.groups.split(slice(start, stop)):
            assert isinstance(within, slice)
            held = paused.pop(column, None)
            if held is None or held.group != group or held.start > within.start:
                # Through a copy, since what the thread holds must not keep `self` alive.
                held = _Paused(group, 0, pa.nulls(0), copy.copy(self).batches(group, [column], size))
            while True:
                if len(part := held.labels[max(0, within.start - held.start) : within.stop - held.start]):
                    values.append(as_labels(part, dtype))
                if (end := held.start + len(held.labels)) >= within.stop:
                    break
                held = held._replace(start=end, labels=next(held.rest)[column])
            if len(paused) < _MOST_PAUSED:
                paused[column] = held
        return np.concatenate(values)

    def place(self, row: int) -> str:
        group = int(self.groups.piece_of(row))
        file, _, start, _ = self._groups[group]
        return f"{self.files[file]}, row {start + row - self.groups.piece(group).start + 1:,}"
