"""CSV and TSV. Text has no random access, so PyArrow streams it once into scratch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.core.boxes import Array
from pipeline.core.location import Location
from pipeline.errors import InputError
from pipeline.sources.source import Request, Source
from pipeline.sources.tabular.batches import Place, casts, fill, not_a_number
from pipeline.sources.tabular.columns import Roles, assign_roles, check_alike
from pipeline.sources.tabular.dialect import GAPS, Dialect, not_utf8, opened, ragged_remedy, read_dialect
from pipeline.sources.tabular.staging import Batch, Staging

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1_000_000, 4_000_000  # bytes of text, unless a line is longer
_BLOCKS_HELD = 70  # Arrow reads 32 ahead, and one block of single digits grows twelvefold, in several copies
_COLUMN_BYTES = 5_000  # Arrow's converter and builder
_FILES_SAMPLED = 8  # for the estimate of the rows
_LABEL_TYPES: tuple[np.dtype[Any], ...] = (np.dtype(np.int64), np.dtype(np.float64), np.dtype("M8[us]"))
_CONVERSION = re.compile(r"column #(\d+): Row #(\d+): .*invalid value '(.*)'", re.DOTALL)
_RAGGED = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", re.DOTALL)


def open_files(locations: Sequence[Location], request: Request, name: str) -> Source:
    dialects = [read_dialect(location) for location in locations[:_FILES_SAMPLED]]
    first = dialects[0]
    roles = assign_roles(first.columns, request, name)
    roles = replace(roles, notes=(*first.notes, *roles.notes))
    for other in dialects[1:]:
        check_alike(roles, other.columns, request, (str(first.location), str(other.location)))
    rows = sum(each.rows for each in dialects)
    if len(locations) > len(dialects):
        sizes = [location.fs.size(location.path) for location in locations]
        rows = rows * sum(sizes) // sum(sizes[: len(dialects)])
    work = _BLOCKS_HELD * max(map(_block_bytes, dialects)) + _COLUMN_BYTES * len(first.names)
    read = partial(_all_batches, locations, dialects, roles, request)
    dtypes = dict.fromkeys(roles.labels, np.dtype(object))
    return Staging(name, tuple(locations), roles, rows, read, dtypes, work, request.memory_bytes).source()


def _block_bytes(dialect: Dialect) -> int:
    """Each block has a cost for every column, so a wide table takes larger ones."""
    return max(_SMALLEST_BLOCK, min(_LARGEST_BLOCK, 100 * dialect.line_bytes), 3 * dialect.line_bytes)


def _all_batches(
    locations: Sequence[Location],
    known: Sequence[Dialect],
    roles: Roles,
    request: Request,
    dtypes: dict[str, np.dtype[Any]],
) -> Iterator[Batch]:
    # A label is kept as text, and is read as the narrowest type that every one of its cells allows.
    possible = dict.fromkeys(roles.labels, _LABEL_TYPES)
    for number, location in enumerate(locations):
        dialect = known[number] if number < len(known) else read_dialect(location)
        check_alike(roles, dialect.columns, request, (str(locations[0]), str(location)))
        for batch in _batches(dialect, roles):
            for name, types in possible.items():
                possible[name] = tuple(dtype for dtype in types if _holds(dtype, batch.labels[name]))
            yield batch
    dtypes |= {name: types[0] for name, types in possible.items() if types}


def _holds(dtype: np.dtype[Any], text: Any) -> bool:
    if (dtype.kind == "i" and text.null_count) or not casts(text, pa.from_numpy_dtype(dtype)):
        return False
    # As a number, an ID would lose its leading zeros or its last digits, or 12E3 its letter.
    lossy = {"i": r"^0.", "f": r"^0\d|^\d{16,}$|^\d+[eE]\d+$|^[a-zA-Z]"}.get(dtype.kind)
    return not (lossy and pc.any(pc.match_substring_regex(text, lossy)).as_py())


def _batches(dialect: Dialect, roles: Roles) -> Iterator[Batch]:
    start = dialect.skipped_lines + 1
    spare = [name for name in dialect.names if name not in dialect.columns]
    swallowed = _swallowed_row(dialect, roles)
    for batch, rows in _parsed(dialect, roles, spare):
        place = partial(_place, dialect.location, rows + start)
        for name in spare:
            if (row := pc.index(pc.not_equal(batch[name], ""), True).as_py()) >= 0:
                raise InputError(f"{place(row)} has a value in a column without a heading. Give that column one.")
        labels = {name: _label(batch[name], swallowed, place) for name in roles.labels}
        for name, width in roles.features.items():
            if width:
                batch = batch.set_column(batch.schema.get_field_index(name), name, _lists(batch[name]))
        values = np.empty((len(batch), roles.width), roles.dtype)
        fill(batch, roles.features, values, place)
        table = pa.table(labels)
        if (blank := _blank_rows(values, table)).any():
            values, table = values[~blank], table.filter(~blank) if labels else table
        yield Batch(values, table)


def _place(location: Location, rows: Array, row: int) -> str:
    return f"{location}, row {rows[row]:,}"


def _parsed(dialect: Dialect, roles: Roles, spare: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, Array]]:
    """Batches, with their rows' numbers below the header."""
    passed_over: list[int] = []

    def odd_row(row: Any) -> str:
        if row.text.strip(f' \t\x1a"{dialect.delimiter}') and not row.text.startswith("#"):
            return "error"
        passed_over.append(row.number - dialect.skipped_lines - 1)
        return "skip"

    types = {name: pa.string() if width else pa.float64() for name, width in roles.features.items()}
    types |= dict.fromkeys([*roles.labels, *spare], pa.string())
    # Empty lines count as rows, so that a row's number is the one that a spreadsheet shows.
    parsing = pyarrow.csv.ParseOptions(
        delimiter=dialect.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=odd_row
    )
    reading = pyarrow.csv.ReadOptions(
        use_threads=False, block_size=_block_bytes(dialect), skip_rows=dialect.skipped_lines, column_names=dialect.names
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types=types,
        null_values=[*GAPS, *(f" {gap}" for gap in GAPS)],
        decimal_point=dialect.decimal,
        include_columns=list(types),
        include_missing_columns=True,
    )
    count = 0
    with opened(dialect.location) as (_, stream):
        try:
            for batch in pyarrow.csv.open_csv(stream, reading, parsing, converting):
                rows = np.arange(count, count + len(batch))
                before = np.array(passed_over, int) - np.arange(len(passed_over))
                yield batch, rows + before.searchsorted(rows, "right")
                count += len(batch)
        except pa.ArrowInvalid as error:
            raise _explained(str(error), dialect) from None
        except OSError as error:
            if error.errno or type(error) is not OSError:
                raise
            raise InputError(f"Cannot read {dialect.location}: {error}. Restore the file.") from None


def _explained(message: str, dialect: Dialect) -> InputError:
    location = dialect.location
    if "UTF8" in message:
        return not_utf8(location)
    if found := _CONVERSION.search(message):
        return not_a_number(f"{location}, row {int(found[2]):,}", dialect.names[int(found[1])], found[3])
    if found := _RAGGED.search(message):
        return InputError(
            f"{location}, row {int(found[1]):,} has {found[3]} cells instead of {found[2]}: {found[4][:60]!r}. "
            + ragged_remedy(dialect.delimiter, "Mend or remove that row, and quote any text that holds the delimiter.")
        )
    return InputError(f"Cannot read {location}: {message[:200]}. Check for a quote that is never closed.")


def _swallowed_row(dialect: Dialect, roles: Roles) -> str:
    """A pattern for a row of the table inside a cell, where a quote that was never closed has put it."""
    delimiter = re.escape(dialect.delimiter)
    cells = [
        r"[-+]?\.?\d[-+.,\deE]*" if name in roles.features else rf"[^{delimiter}\n]*" for name in dialect.names[:8]
    ]
    return rf"[\n\r]{delimiter.join(cells)}({delimiter}|[\n\r]|$)"


def _label(text: pa.Array, swallowed: str, place: Place) -> pa.Array:
    if (row := pc.index(pc.match_substring_regex(text, swallowed), True).as_py()) >= 0:
        raise InputError(f"{place(row)} opens a quote that takes in the rows below it. Close or remove that quote.")
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.equal(text, ""), None, text)


def _lists(text: pa.Array) -> pa.Array:
    """Cells such as `[0.1, 0.2]`, as lists of their numbers' text."""
    text = pc.if_else(pc.is_in(text, pa.array(GAPS)), None, text)
    return pc.ascii_split_whitespace(pc.ascii_trim(pc.replace_substring(text, ",", " "), "[] \r\n"))


def _blank_rows(values: Array, labels: pa.Table) -> Array:
    blank: Array = np.isnan(values[:, 0])
    if blank.any():
        empty = (column.is_null().to_numpy() for column in labels.columns)
        blank = reduce(np.logical_and, empty, np.asarray(np.isnan(values).all(axis=1)))
    return blank
