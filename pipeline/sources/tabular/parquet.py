"""Parquet, read in place by row groups. Groups too large for the memory are first copied into scratch."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.core.location import Location
from pipeline.errors import InputError
from pipeline.sources.source import ReadCost, Request, Source
from pipeline.sources.tabular.batches import describe, fill, label_dtype
from pipeline.sources.tabular.columns import Column, Roles, assign_roles, check_alike
from pipeline.sources.tabular.frames import pandas_index
from pipeline.sources.tabular.row_groups import BUFFER_BYTES, Footer, ParquetRows, footer_of, opened, range_index
from pipeline.sources.tabular.rows import ARROW_BYTES, BATCH_BYTES, RowReader, batch_rows, labels_of, table_source
from pipeline.sources.tabular.staging import BASE_BYTES, Batch, Staging

_HEAD = 256  # rows that tell the length of lists
_USUAL_LIMIT = 4_000_000_000  # where the user set none
_ALWAYS_IN_PLACE = 32_000_000  # bytes of a decoded group
_GROUPS_IN_MEMORY = 4  # room for two threads, and for the solver
# A footer does not give the size of pages. These are the writers' own limits.
_PAGE_BYTES, _DUCKDB_PAGE_BYTES = 1_200_000, 105_000_000
_FOOTER_GROWTH = 10  # once parsed


@dataclass
class _Survey:
    """What the footers say, gathered one file at a time."""

    types: dict[str, set[pa.DataType]]  # of the labels that every file has
    nullable: set[str] = field(default_factory=set)
    decoding_bytes: int = 0  # of one thread: the footer, and each column's page and dictionary

    def add(self, footer: Footer, schema: pa.Schema, roles: Roles) -> None:
        metadata, present = footer.metadata, set(schema.names)
        self.types = {name: kinds | {schema.field(name).type} for name, kinds in self.types.items() if name in present}
        paths = [metadata.schema.column(i).path for i in range(metadata.num_columns)]
        lists = tuple(f"{name}." for name, width in roles.features.items() if width)
        features = [i for i, path in enumerate(paths) if path in roles.features or path.startswith(lists)]
        labels = {i: path for i, path in enumerate(paths) if path in self.types}
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        for group in groups:
            for i, name in labels.items():
                statistics = group.column(i).statistics
                if statistics is None or not statistics.has_null_count or statistics.null_count:
                    self.nullable.add(name)
        if groups:
            largest = max(groups, key=lambda group: group.total_byte_size)
            page = _DUCKDB_PAGE_BYTES if "duckdb" in (metadata.created_by or "").lower() else _PAGE_BYTES
            chunks = [largest.column(i) for i in features]
            pages = sum(_column_bytes(chunk, page, footer.location.is_local) for chunk in chunks)
            self.decoding_bytes = max(self.decoding_bytes, pages + _FOOTER_GROWTH * metadata.serialized_size)

    def dtypes(self) -> dict[str, np.dtype[Any]]:
        dtypes = {}
        for name, kinds in self.types.items():
            found = {label_dtype(kind, name in self.nullable) for kind in kinds if kind != pa.null()}
            alike = {each.kind for each in found} <= set("iuf") or len({each.kind for each in found}) == 1
            dtypes[name] = np.result_type(*found) if found and alike else np.dtype(object)
        return dtypes


def _column_bytes(chunk: Any, page: int, local: bool) -> int:
    """A page as stored and as decoded, and the dictionary. From an object store the chunk comes whole."""
    size = chunk.total_uncompressed_size
    dictionary = min(size, page) * chunk.has_dictionary_page
    return int(2 * min(size, page) + dictionary + (BUFFER_BYTES if local else chunk.total_compressed_size))


def open_files(locations: Sequence[Location], request: Request, name: str) -> Source:
    footer = footer_of(locations[0])
    # Spark and Dask write empty parts, which do not show the length of lists.
    for location in locations[1:]:
        footer = footer if footer.metadata.num_rows else footer_of(location)
    if not footer.metadata.num_rows:
        raise InputError(f"There are no samples in {name}.")
    first, roles = footer, assign_roles(_columns(footer, read_lists=True), request, name)
    rows, survey = ParquetRows(), _Survey({column: set() for column in roles.labels})
    for location in locations:
        footer = first if location == first.location else footer_of(location)
        if footer.metadata.num_rows:
            columns = _columns(footer, read_lists=False)
            check_alike(roles, columns, request, (str(first.location), str(location)))
            if not all(columns[key].single for key in roles.features):
                roles = replace(roles, dtype=np.dtype(np.float64))
            survey.add(footer, _schema(footer), roles)
            rows.add(footer)
    rows.close()
    if partial_labels := [column for column in roles.labels if column not in survey.types]:
        roles = replace(
            roles, notes=(*roles.notes, f"Left out, since some files lack them: {', '.join(partial_labels)}")
        )

    dtypes, work = survey.dtypes(), survey.decoding_bytes + 6 * max(BATCH_BYTES, 128 * roles.width)
    group_bytes = rows.groups.step * roles.width * roles.dtype.itemsize
    room = (request.memory_bytes or _USUAL_LIMIT) - BASE_BYTES - work
    if group_bytes > max(_ALWAYS_IN_PLACE, room // _GROUPS_IN_MEMORY):
        note = (
            f"Row groups of {rows.groups.step:,} rows are too large for the memory, so the table is copied to scratch"
        )
        roles = replace(roles, notes=(*roles.notes, note))
        read = partial(_all_batches, rows, roles)
        return Staging(
            name, tuple(locations), roles, rows.groups.size, read, dtypes, work, request.memory_bytes
        ).source()
    remote = not all(location.is_local for location in locations)
    # Row numbers take 40 bytes a row, which counts in a narrow table.
    cost = ReadCost(work, 40 / (roles.width * roles.dtype.itemsize), ARROW_BYTES + 70_000_000 * remote, 3e-9, remote)
    return table_source(name, roles, rows.groups, RowReader(rows, roles, cost), labels_of(rows, dtypes), locations)


def _schema(footer: Footer) -> pa.Schema:
    schema = footer.metadata.schema.to_arrow_schema()
    for name in range_index(footer.metadata):
        schema = schema.append(pa.field(name, pa.int64()))
    return schema


def _columns(footer: Footer, read_lists: bool) -> dict[str, Column]:
    schema = _schema(footer)
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise InputError(f"{footer.location} has several columns named {repeated[0]!r}. Rename them.")

    def head(name: str) -> pa.Array:
        if read_lists:
            with opened(footer.location, footer.metadata) as file:
                for batch in file.iter_batches(_HEAD, columns=[name], use_threads=False):
                    if batch[name].null_count < len(batch):
                        return batch[name]
        return pa.array([], schema.field(name).type)

    return describe(schema, head, [*pandas_index(schema), *range_index(footer.metadata)])


def _all_batches(rows: ParquetRows, roles: Roles, dtypes: Mapping[str, np.dtype[Any]]) -> Iterator[Batch]:
    types = {name: pa.string() if each.kind == "O" else pa.from_numpy_dtype(each) for name, each in dtypes.items()}
    start = 0
    for group in range(rows.groups.count):
        for batch in rows.batches(group, [*roles.features, *dtypes], min(batch_rows(roles), 16_384)):
            values = np.empty((len(batch), roles.width), roles.dtype)
            fill(batch, roles.features, values, lambda row: rows.place(start + row))  # noqa: B023 - called at once
            yield Batch(values, pa.table({name: batch[name].cast(kind) for name, kind in types.items()}))
            start += len(batch)
