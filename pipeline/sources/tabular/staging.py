"""A table without random access, copied once into scratch.

values     the features, row after row, as the solvers want them
labels     the other columns, as Parquet
complete   the number of rows and the labels' types; written last, so that a rerun can trust the rest
"""

import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pipeline.core.boxes import Array, Axis, Index
from pipeline.core.location import Location, storage_errors
from pipeline.core.memory import PROCESS_BYTES, format_bytes
from pipeline.core.progress import display, log
from pipeline.errors import InputError, ResourceError, StorageError
from pipeline.sources.annotations import lazy_labels
from pipeline.sources.source import ReadCost, Reader, Source
from pipeline.sources.tabular.columns import SAMPLE, Roles
from pipeline.sources.tabular.row_groups import ParquetRows, footer_of
from pipeline.sources.tabular.rows import ARROW_BYTES, BATCH_BYTES, labels_of, table_source

BASE_BYTES = PROCESS_BYTES + ARROW_BYTES
_LABEL_GROUP_ROWS, _LABEL_GROUP_BYTES = 65_536, 8_000_000
_STEPS = 100


class Batch(NamedTuple):
    values: Array
    labels: pa.Table


@dataclass(frozen=True)
class Staging:
    name: str
    files: tuple[Location, ...]
    roles: Roles
    rows: int  # an estimate
    # Yields the batches. It may change the labels' types as it goes, since text shows its type only at the end.
    read: Callable[[dict[str, np.dtype[Any]]], Iterator[Batch]]
    dtypes: Mapping[str, np.dtype[Any]]  # of the labels, as far as known
    work_bytes: int
    memory_bytes: int | None

    def source(self) -> Source:
        """Good for a plan, and nothing can be read from it."""
        labels = {name: lazy_labels(SAMPLE, _unread, self.rows, dtype) for name, dtype in self.dtypes.items()}
        reader = _Values(self.files[0], self.roles.width, self.roles.dtype)
        source = table_source(self.name, self.roles, Axis.regular(self.rows, 1), reader, labels, self.files)
        return replace(source, stage=self.stage)

    def stage(self, folder: Location) -> Source:
        with storage_errors():
            state = self._kept(folder)
            if state is None:
                self._check_room(folder)
                state = self._write(folder)
            else:
                log.info("Resuming with the copy of %s in scratch", self.name)
            dtypes = {name: np.dtype(each) for name, each in state["labels"].items()}
            labels = labels_of(ParquetRows([footer_of(folder / "labels")]), dtypes) if dtypes else {}
        reader = _Values(folder / "values", self.roles.width, self.roles.dtype)
        source = table_source(self.name, self.roles, Axis.regular(state["rows"], 1), reader, labels, [folder])
        # Checkpoints of the same Parquet file, read in place under another limit, are cut differently.
        return replace(source, origin=self.files, selection="staged")

    def _kept(self, folder: Location) -> dict[str, Any] | None:
        try:
            state: dict[str, Any] = json.loads((folder / "complete").read())
            whole = all(folder.fs.size((folder / name).path) == size for name, size in state["sizes"].items())
        except (FileNotFoundError, ValueError):
            return None
        return state if whole else None

    def _check_room(self, folder: Location) -> None:
        needed = math.ceil((BASE_BYTES + self.work_bytes) / 1e7) * 10**7
        if self.memory_bytes and needed > self.memory_bytes:
            raise ResourceError(
                f"Reading {self.name} needs a memory_limit of at least {format_bytes(needed)}, and the limit is "
                f"{format_bytes(self.memory_bytes)}. Raise memory_limit."
            )
        folder.remove()
        if folder.is_local:
            size = self.rows * self.roles.width * self.roles.dtype.itemsize
            free = shutil.disk_usage(next(each for each in Path(folder.path).parents if each.exists())).free
            if size > free:
                raise ResourceError(
                    f"A copy of {self.name} needs about {format_bytes(size)} of disk in scratch, and there are "
                    f"{format_bytes(free)} free. Free some, or move scratch."
                )

    def _write(self, folder: Location) -> dict[str, Any]:
        rows, steps, dtypes = 0, 0, dict(self.dtypes)
        with (
            display.get()("Reading the table", _STEPS) as advance,
            (folder / "values").writing() as values,
            (folder / "labels").writing() as label_file,
            _LabelWriter(label_file) as labels,
        ):
            for batch in self.read(dtypes):
                values.write(batch.values.reshape(-1).view(np.uint8).data)
                labels.add(batch.labels)
                rows += len(batch.values)
                while steps < min(_STEPS, _STEPS * rows // max(self.rows, 1)):
                    advance()
                    steps += 1
        pa.default_memory_pool().release_unused()
        if not rows:
            raise InputError(f"There are no samples in {self.name}.")
        sizes = {name: folder.fs.size((folder / name).path) for name in ("values", "labels")}
        state = {"rows": rows, "labels": {name: each.str for name, each in dtypes.items()}, "sizes": sizes}
        (folder / "complete").write(json.dumps(state).encode())
        return state


def _unread(start: int, stop: int) -> Array:
    raise InputError("The table's labels are unknown until it has been read, so a plan cannot use them.")


class _LabelWriter:
    """Gathers small batches into row groups, so that the footer stays small."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.writer: Any = None
        self.held: list[pa.Table] = []
        self.rows = self.bytes = 0

    def __enter__(self) -> "_LabelWriter":
        return self

    def add(self, labels: pa.Table) -> None:
        if labels.num_columns and len(labels):
            self.held.append(labels)
            self.rows, self.bytes = self.rows + len(labels), self.bytes + labels.nbytes + 500 * labels.num_columns
        if self.rows >= _LABEL_GROUP_ROWS or self.bytes >= _LABEL_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self.held:
            table = pa.concat_tables(self.held)
            self.writer = self.writer or pyarrow.parquet.ParquetWriter(self.file, table.schema, use_dictionary=False)
            self.writer.write_table(table)
            self.held, self.rows, self.bytes = [], 0, 0

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._flush()
        if self.writer is not None:
            self.writer.close()


class _Values(Reader):
    def __init__(self, file: Location, width: int, dtype: np.dtype[Any]) -> None:
        self.file, self.width, self.dtype = file, width, dtype
        self.row_bytes = width * dtype.itemsize
        remote = not file.is_local
        self.cost = ReadCost(
            3 * max(BATCH_BYTES, self.row_bytes), remote, ARROW_BYTES + 70_000_000 * remote, 2e-10, remote
        )

    def read(self, index: Index, out: Array) -> Array:
        rows, columns = index
        all_columns = isinstance(columns, slice) and columns == slice(0, self.width)
        if isinstance(rows, slice) and all_columns and out.flags.c_contiguous:
            return self._read_run(rows.start, out)
        # Whole rows are read, a few at a time, and cut down.
        runs = Axis.regular(2**62, BATCH_BYTES // self.row_bytes)
        for number, within, places in runs.split(rows):
            first, last = (within.start, within.stop - 1) if isinstance(within, slice) else (within.min(), within.max())
            run = self._read_run(runs.piece(number).start + first, np.empty((last + 1 - first, self.width), self.dtype))
            out[places] = (run if isinstance(within, slice) else run[within - first])[:, columns]
        return out

    def _read_run(self, row: int, out: Array) -> Array:
        target, start = out.reshape(-1).view(np.uint8), int(row) * self.row_bytes
        if self.file.is_local:
            with Path(self.file.path).open("rb") as file:
                file.seek(start)
                count = file.readinto(target.data)
        else:
            data = self.file.fs.cat_file(self.file.path, start, start + target.size)
            count = len(data)
            target[:count] = np.frombuffer(data, np.uint8)
        if count != target.size:
            raise StorageError(f"The scratch file {self.file} is cut short. Run the same command again.")
        return out
