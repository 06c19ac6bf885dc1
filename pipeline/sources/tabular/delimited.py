"""CSV and TSV. Text has no random access, so PyArrow streams it once into scratch."""

import re
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.core.location import Location
from pipeline.errors import InputError, listing
from pipeline.sources.source import Request, Source
from pipeline.sources.tabular.batches import Place, casts, fill, not_a_number
from pipeline.sources.tabular.columns import Roles, assign_roles, check_alike
from pipeline.sources.tabular.dialect import GAPS, Dialect, not_utf8, opened, ragged_remedy, read_dialect
from pipeline.sources.tabular.staging import Batch, Staging

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1_000_000, 4_000_000  # bytes of text, unless a line is longer
_BLOCKS_HELD = 70  # Arrow reads 32 blocks ahead, and single digits grow twelvefold on their way to float64
_COLUMN_BYTES = 5_000  # what Arrow holds for each column while it parses
_FILES_SAMPLED = 8  # for the estimate of the rows
_LABEL_TYPES: tuple[np.dtype[Any], ...] = (np.dtype(np.int64), np.dtype(np.float64), np.dtype("M8[us]"))
_CONVERSION = re.compile(r"column #(\d+): Row #(\d+): .*invalid value '(.*)'", re.DOTALL)
_RAGGED = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", re.DOTALL)


def open_source(locations: Sequence[Location], request: Request) -> Source:
    dialects = [read_dialect(location) for location in locations[:_FILES_SAMPLED]]
    first, name = dialects[0], listing(locations, 1)
    roles = assign_roles(first.columns, request, name).noting(*first.notes)
    for other in dialects[1:]:
        check_alike(roles, other.columns, request, (str(first.location), str(other.location)))
    rows = sum(each.rows for each in dialects)
    if len(locations) > len(dialects):
        sizes = [location.fs.size(location.path) for location in locations]
        rows = rows * sum(sizes) // sum(sizes[: len(dialects)])
    work = _BLOCKS_HELD * max(map(_block_bytes, dialects)) + _COLUMN_BYTES * len(first.names)
    read = partial(_all_batches, locations, roles, request)
    dtypes = dict.fromkeys(roles.labels, np.dtype(object))
    return Staging(name, locations, roles, rows, read, dtypes, work, request.memory_bytes).source()


def _block_bytes(dialect: Dialect) -> int:
    """Each block has a cost for every column, so a wide table takes larger ones."""
    return max(_SMALLEST_BLOCK, min(_LARGEST_BLOCK, 100 * dialect.line_bytes), 3 * dialect.line_bytes)


def _all_batches(
    locations: Sequence[Location], roles: Roles, request: Request, dtypes: dict[str, np.dtype[Any]]
) -> Iterator[Batch]:
    # A label is stored as text, and is later read as the narrowest type that every one of its cells allows.
    possible = dict.fromkeys(roles.labels, _LABEL_TYPES)
    for location in locations:
        dialect = read_dialect(location)
        check_alike(roles, dialect.columns, request, (str(locations[0]), str(location)))
        for values, labels in _batches(dialect, roles):
            possible = {name: tuple(t for t in types if _holds(t, labels[name])) for name, types in possible.items()}
            yield values, labels
    dtypes |= {name: types[0] for name, types in possible.items() if types}


def _holds(dtype: np.dtype[Any], text: Any) -> bool:
    if (dtype.kind == "i" and text.null_count) or not casts(text, pa.from_numpy_dtype(dtype)):
        return False
    # As a number, an ID would lose its leading zeros or its last digits, or 12E3 its letter.
    lossy = {"i": r"^0.", "f": r"^0\d|^\d{16,}$|^\d+[eE]\d+$|^[a-zA-Z]"}.get(dtype.kind)
    return not (lossy and pc.any(pc.match_substring_regex(text, lossy)).as_py())


def _batches(dialect: Dialect, roles: Roles) -> Iterator[Batch]:
    spare = [name for name in dialect.names if name not in dialect.columns]
    swallowed = _swallowed_row(dialect, roles)
    for batch, place in _parsed(dialect, roles, spare):
        for name in spare:
            if (row := pc.index(pc.not_equal(batch[name], ""), True).as_py()) >= 0:
                raise InputError(f"{place(row)} has a value in a column without a heading. Give that column one.")
        labels = {name: _label(batch[name], swallowed, place) for name in roles.labels}
        for name, width in roles.features.items():
            if width:
                batch = batch.set_column(batch.schema.get_field_index(name), name, _lists(batch[name]))
        values = np.empty((len(batch), roles.width), roles.dtype)
        fill(batch, roles.features, values, place)
        if np.isnan(values[:, 0]).any():  # a row without any number or label is no sample
            kept = reduce(np.logical_or, (each.is_valid() for each in labels.values()), ~np.isnan(values).all(axis=1))
            values, labels = values[kept], {name: each.filter(kept) for name, each in labels.items()}
        yield values, labels


def _place(location: Location, passed_over: Sequence[int], first: int, row: int) -> str:
    number = first + row
    for skipped in passed_over:
        number += skipped <= number
    return f"{location}, row {number:,}"


def _parsed(dialect: Dialect, roles: Roles, spare: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, Place]]:
    passed_over: list[int] = []

    def odd_row(row: Any) -> str:
        if row.text.strip(f' \t\x1a"{dialect.delimiter}') and not row.text.startswith("#"):
            return "error"
        passed_over.append(row.number)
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
    first = dialect.skipped_lines + 1
    with opened(dialect.location) as (_, stream):
        try:
            for batch in pyarrow.csv.open_csv(stream, reading, parsing, converting):
                yield batch, partial(_place, dialect.location, passed_over, first)
                first += len(batch)
        except pa.ArrowInvalid as error:
            raise _explained(str(error), dialect) from None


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
    """A pattern that finds a whole row inside one cell. That happens when a quote is never closed."""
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
