"""Parquet, read in place by row groups. Groups too large for the memory are first copied into scratch."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.core.location import Location
from pipeline.errors import InputError, listing
from pipeline.sources.source import ReadCost, Request, Source
from pipeline.sources.tabular.batches import describe, fill, label_dtype
from pipeline.sources.tabular.columns import Roles, assign_roles, check_alike
from pipeline.sources.tabular.row_groups import BUFFER_BYTES, ParquetRows, opened, range_index
from pipeline.sources.tabular.rows import ARROW_BYTES, BATCH_BYTES, REMOTE_BYTES, RowReader, batch_rows, table_source
from pipeline.sources.tabular.staging import BASE_BYTES, Batch, Staging

_HEAD = 256  # rows that tell the length of lists
_USUAL_LIMIT = 4_000_000_000  # where the user set none
_ALWAYS_IN_PLACE = 32_000_000  # bytes of a decoded group
_GROUPS_IN_MEMORY = 4  # room for two threads, and for the solver
# A footer does not give the size of pages. These are the writers' own limits.
_PAGE_BYTES, _DUCKDB_PAGE_BYTES = 1_200_000, 105_000_000
_FOOTER_GROWTH = 10  # a parsed footer is this many times its stored size
_ROW_NUMBER_BYTES = 40  # to pick rows; this counts in a narrow table


def open_source(locations: Sequence[Location], request: Request) -> Source:
    name = listing(locations, 1)
    rows, roles, decoding, nullable = ParquetRows(), None, 0, set[str]()
    kinds = defaultdict(list)  # of each label, in each file that has it
    for location in locations:
        with opened(location) as file:
            footer = file.metadata
            if not footer.num_rows:  # Spark and Dask write empty parts, which do not show the length of lists
                continue
            schema = _schema(footer, location)
            columns = describe(schema, partial(_head, None if roles else file, schema), range_index(footer))
        rows.add(location, footer)
        roles = roles or assign_roles(columns, request, name)
        check_alike(roles, columns, request, (str(rows.files[0]), str(location)))
        if not all(columns[key].single for key in roles.features):
            roles = replace(roles, dtype=np.dtype(np.float64))
        decoding = max(decoding, _decoding_bytes(footer, roles, location.is_local))
        nullable.update(_with_nulls(footer, roles.labels))
        for column in roles.labels.keys() & columns.keys():
            kinds[column].append(schema.field(column).type)
    if roles is None:
        raise InputError(f"There are no samples in {name}.")
    if lacking := [key for key in roles.labels if len(kinds[key]) < len(rows.files)]:
        roles = roles.noting(f"Left out, since some files lack them: {', '.join(lacking)}")
    dtypes = {key: _common_dtype(kinds[key], key in nullable) for key in roles.labels if key not in lacking}

    work, row_bytes = decoding + 6 * max(BATCH_BYTES, 128 * roles.width), roles.width * roles.dtype.itemsize
    room = (request.memory_bytes or _USUAL_LIMIT) - BASE_BYTES - work
    if rows.groups.step * row_bytes > max(_ALWAYS_IN_PLACE, room // _GROUPS_IN_MEMORY):
        roles = roles.noting(
            f"Row groups of {rows.groups.step:,} rows are too large for the memory, so the table is copied to scratch"
        )
        read = partial(_all_batches, rows, roles)
        return Staging(name, locations, roles, rows.groups.size, read, dtypes, work, request.memory_bytes).source()
    remote = not all(location.is_local for location in locations)
    cost = ReadCost(work, _ROW_NUMBER_BYTES / row_bytes, ARROW_BYTES + REMOTE_BYTES * remote, 3e-9, remote)
    labels = {column: (partial(rows.labels, column, dtype), dtype) for column, dtype in dtypes.items()}
    return table_source(name, roles, rows.groups, RowReader(rows, roles, cost), labels, locations)


def _schema(footer: Any, location: Location) -> pa.Schema:
    schema = footer.schema.to_arrow_schema()
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise InputError(f"{location} has several columns named {repeated[0]!r}. Rename them.")
    return pa.schema([*schema, *((name, pa.int64()) for name in range_index(footer))], schema.metadata)


def _head(file: Any, schema: pa.Schema, name: str) -> pa.Array:
    """The column's first batch that is not all null. Without a file, nothing is read."""
    batches = file.iter_batches(_HEAD, columns=[name], use_threads=False) if file else ()
    filled = (batch[name] for batch in batches if batch[name].null_count < len(batch))
    return next(filled, pa.array([], schema.field(name).type))


def _with_nulls(footer: Any, columns: Collection[str]) -> Iterator[str]:
    """Those of the columns that the footer does not show to be free of nulls."""
    paths = {
        number: path for number in range(footer.num_columns) if (path := footer.schema.column(number).path) in columns
    }
    for group in map(footer.row_group, range(footer.num_row_groups)):
        yield from (path for i, path in paths.items() if getattr(group.column(i).statistics, "null_count", None) != 0)


def _common_dtype(kinds: Sequence[pa.DataType], has_nulls: bool) -> np.dtype[Any]:
    """One type for a label that has these in the several files. Text, if they disagree."""
    found = {label_dtype(kind, has_nulls) for kind in set(kinds) - {pa.null()}}
    alike = len({"f" if each.kind in "iu" else each.kind for each in found}) == 1
    return np.result_type(*found) if alike else np.dtype(object)


def _decoding_bytes(footer: Any, roles: Roles, local: bool) -> int:
    """What one thread holds: the footer, and for each column a page as stored, as decoded, and its dictionary."""
    group = max(map(footer.row_group, range(footer.num_row_groups)), key=lambda each: each.total_byte_size)
    page = _DUCKDB_PAGE_BYTES if "duckdb" in (footer.created_by or "").lower() else _PAGE_BYTES
    lists = tuple(f"{name}." for name, width in roles.features.items() if width)
    total: int = _FOOTER_GROWTH * footer.serialized_size
    for chunk in map(group.column, range(footer.num_columns)):
        if chunk.path_in_schema in roles.features or chunk.path_in_schema.startswith(lists):
            total += min(chunk.total_uncompressed_size, page) * (2 + chunk.has_dictionary_page)
            total += BUFFER_BYTES if local else chunk.total_compressed_size  # an object store sends it whole
    return total


def _all_batches(rows: ParquetRows, roles: Roles, dtypes: Mapping[str, np.dtype[Any]]) -> Iterator[Batch]:
    start = 0
    for group in range(rows.groups.count):
        for batch in rows.batches(group, [*roles.features, *dtypes], min(batch_rows(roles), 16_384)):
            values = np.empty((len(batch), roles.width), roles.dtype)
            fill(batch, roles.features, values, lambda row: rows.place(start + row))  # noqa: B023 - called at once
            yield values, batch
            start += len(batch)
