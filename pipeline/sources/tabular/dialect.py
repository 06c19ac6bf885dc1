"""How a text file holds its table, judged from its first rows: the delimiter, the header, and the numeric columns.

The csv module splits the rows, but its Sniffer cannot do this job: it cuts `1,5;2,5` at the commas, is misled by a
title, and takes a header of years for data. Here the question is narrower: which reading finds the numbers?
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.core.boxes import Array
from pipeline.core.location import Location
from pipeline.errors import InputError
from pipeline.sources.tabular.columns import Column, distinct
from pipeline.sources.tabular.rows import damaged, open_file

GAPS = ("", "NA", "N/A", "n/a", "na", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "\\N")
_GAPS = frozenset(GAPS)
_DELIMITERS = ("\t", ";", ",", "|", " ")
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_HEAD_BYTES, _LONGEST_HEAD, _FEWEST_LINES = 262_144, 16_000_000, 12
_DIGITS = r"(\d{1,3}([,.' \u00a0\u202f’]\d{3})+([.,]\d+)?|\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
# This also matches $1,200 and (5%). Such a column is meant as numbers: it must raise an error, not become a label.
_NUMBER = re.compile(rf"[-+−–(<>'$€£¥ ]*({_DIGITS}|(?i:inf|infinity))[-)%$€£¥ \u00a0]*")
_LIST = re.compile(r"\[[-+.,\deE\s]*\d[-+.,\deE\s]*\]")
_CODE = re.compile(r"0\d+")  # a postcode or an ID
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
_PLACEHOLDERS = frozenset((".", "..", "...", "-", "--", "–", "—", "?"))
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Dialect:
    location: Location
    delimiter: str
    decimal: str
    skipped_lines: int  # down to the header
    names: tuple[str, ...]
    columns: dict[str, Column]  # without those that have neither a name nor a value
    line_bytes: int  # of the longest line seen
    rows: int  # an estimate
    notes: tuple[str, ...]


@contextmanager
def opened(location: Location) -> Iterator[tuple[Any, Any]]:
    """The file as stored, and a stream of its uncompressed bytes."""
    with open_file(location, cache_type="readahead") as file:
        try:
            yield file, pa.input_stream(file, _COMPRESSIONS.get(location.suffix))
        except OSError as error:
            raise damaged(location, error) from None
        except UnicodeError:
            raise not_utf8(location) from None


def not_utf8(location: Location) -> InputError:
    return InputError(f"{location} is not in the encoding UTF-8 (perhaps UTF-16 or Latin-1). Save it as 'CSV UTF-8'.")


def _head(location: Location) -> tuple[str, float]:
    """Whole lines from the start of the file, and the share of the file that they are."""
    with opened(location) as (file, stream):
        reader = io.TextIOWrapper(stream, "utf-8-sig", newline="")
        lines = reader.readlines(_HEAD_BYTES)
        while len(lines) < _FEWEST_LINES and sum(map(len, lines)) < _LONGEST_HEAD and (line := reader.readline()):
            lines.append(line)
        share = file.tell() / location.fs.size(location.path) if reader.read(1) else 1.0
    if "\0" in (text := "".join(lines)):
        raise not_utf8(location)
    return text, share


def _split(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, each with the number of its last line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    return [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]


def _is_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _LIST.fullmatch(cell))


def _delimiter(text: str) -> str:
    """The delimiter under which the most characters lie in cells that are numbers."""

    def merit(delimiter: str) -> tuple[int, int]:
        try:
            rows = [cells for _, cells in _split(text[: _HEAD_BYTES // 4], delimiter)[-40:] if len(cells) > 1]
        except csv.Error:
            return -1, 0
        return sum(len(cell) for cells in rows for cell in cells if _is_numeric(cell)), len(rows)

    merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    return best if merits[best][0] or (merits[best][1] and best != " ") else ","


def _column(cells: Sequence[str]) -> Column:
    """What most of the cells are. A stray word then raises an error later, instead of making the column a label."""
    filled = [cell for cell in cells if cell not in _GAPS]
    if lengths := [len(cell[1:-1].replace(",", " ").split()) for cell in filled if _LIST.fullmatch(cell)]:
        width, count = Counter(lengths).most_common(1)[0]
        if 2 * count >= len(filled):
            return Column(width=width)
    numbers = [cell for cell in filled if _NUMBER.fullmatch(cell)]
    if numbers:  # beside numbers, dots and dashes mean gaps and are not text
        filled = [cell for cell in filled if cell not in _PLACEHOLDERS]
    codes = all(map(str.isdigit, numbers)) and any(map(_CODE.fullmatch, numbers))
    return Column(numeric=2 * len(numbers) >= len(filled) and not codes)


def _is_data(row: Sequence[str], following: Sequence[Sequence[str]]) -> bool:
    """Whether the first row is like those below it, and so no header."""
    if not following:
        return any(map(_is_numeric, row))
    kinds = [_column(cells) for cells in zip(*following[:20], strict=True)]
    cells = [cell for cell, kind in zip(row, kinds, strict=True) if (kind.numeric or kind.width) and cell not in _GAPS]
    if not cells or not all(map(_is_numeric, cells)) or (row[0] == "" and all(row[1:])):
        return False
    # Years, wavelengths and pandas' 0, 1, 2 are headings, though they are numbers.
    below = [[cell for cell, kind in zip(each, kinds, strict=True) if kind.numeric] for each in following[:20]]
    return not ((_is_axis(cells) and not _is_axis(below[0])) or _is_uneven_axis(cells, below))


def _steps(cells: Sequence[str]) -> Array:
    """The differences between neighbours, if the cells are numbers that only rise or only fall. Otherwise empty."""
    try:
        steps = np.diff([float(cell.replace(",", ".")) for cell in cells])
    except ValueError:
        return np.empty(0)
    return steps if (steps > 0).all() or (steps < 0).all() else np.empty(0)


def _is_uneven_axis(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether these are sorted years above other numbers, or nine or more sorted numbers above unsorted rows."""
    steps = len(_steps(cells))
    if steps and all(map(_YEAR.fullmatch, cells)):
        return 4 * sum(bool(_YEAR.fullmatch(cell)) for row in below for cell in row) < sum(map(len, below))
    return steps >= 8 and not any(len(_steps(row)) for row in below)


def _is_axis(cells: Sequence[str]) -> bool:
    """Whether the cells are evenly spaced numbers; roughly so is enough for nine or more."""
    if len(steps := _steps(cells)) < 2:
        return cells == ["0", "1"]
    return bool(np.allclose(steps, steps[0], rtol=0.5 if len(steps) >= 8 else 1e-6, atol=0))


def _is_title(rows: Sequence[tuple[int, list[str]]]) -> bool:
    """Whether the first of these rows, though as wide as the table, stands above its header."""
    if len(rows) < 3:
        return False
    (line, cells), (next_line, header) = rows[:2]
    if not (cells[0].startswith("#") or next_line > line + 1 or (header[-1] and not cells[-1])):
        return False
    kinds = map(_column, zip(*(cells for _, cells in rows[2:22]), strict=True))
    headings = [cell for cell, kind in zip(header, kinds, strict=True) if kind.numeric and cell]
    words = {cell for cell in headings if cell not in _GAPS | _PLACEHOLDERS and not _is_numeric(cell)}
    return len(words) == len(headings) > 1


def ragged_remedy(delimiter: str, otherwise: str) -> str:
    return "Each space ends a cell, so save aligned columns with commas instead." if delimiter == " " else otherwise


def _decimal(cells: Sequence[str], delimiter: str, location: Location) -> str:
    marked = {mark: [cell for cell in cells if mark in cell and _NUMBER.fullmatch(cell)] for mark in ".,"}
    sure = {
        mark: sum(bool(re.search(rf"^[^{mark}]*[{mark}][^.,]*$", c)) and not _THOUSANDS.fullmatch(c) for c in found)
        for mark, found in marked.items()
    }
    if any(sure.values()):
        return max(sure, key=sure.__getitem__)
    usual, other = ",." if delimiter == ";" else ".,"
    if marked[other] and not marked[usual]:
        raise InputError(
            f"In {location}, {marked[other][0]!r} may hold a decimal mark or a thousands separator. Save the numbers "
            "without thousands separators, with decimal points, and with commas between the columns."
        )
    return usual


def read_dialect(location: Location) -> Dialect:
    text, share = _head(location)
    delimiter = _delimiter(text)
    try:
        rows = _split(text, delimiter)
    except csv.Error as error:
        raise InputError(
            f"Cannot read {location} as a table: {error}. Check for a quote that is never closed."
        ) from None
    if not rows:
        raise InputError(f"There are no samples in {location}.")
    lengths = Counter(len(cells) for _, cells in rows if any(map(_is_numeric, cells))) or Counter([len(rows[-1][1])])
    width = max(lengths, key=lambda length: (lengths[length], length))

    def starts_table(cells: list[str]) -> bool:
        """A title fills few cells, even where a spreadsheet has padded it to the table's width."""
        return len(cells) == width and (
            sum(map(bool, cells)) > 1 or cells[0] == "" or width == 1 or _is_numeric(cells[0])
        )

    starts = [number for number, (_, cells) in enumerate(rows) if starts_table(cells)]
    while _is_title([rows[number] for number in starts[:22]]):
        del starts[0]
    first = starts[0] if starts else 0
    (line, header), body = rows[first], [cells for _, cells in rows[first + 1 :] if len(cells) == width]
    above = rows[first - 1] if first else (0, [])
    notes, nameless, row_names = [], [not cell for cell in header], 0
    if _is_data(header, body) or (len(above[1]) == width - 1 > 1 and any(map(_is_numeric, header))):
        body, line = [header, *body], line - 1
        if len(above[1]) == width - 1 and all(above[1]) and not above[1][0].startswith("#"):
            # R's write.table gives its row names no heading. Loggers end all rows but the header with a delimiter.
            header = ["", *above[1]] if any(cells[-1] for cells in body) else [*above[1], ""]
            first, nameless = first - 1, [not cell for cell in header]
        elif sum(map(bool, above[1])) > 1 and not above[1][0].startswith("#"):
            raise InputError(
                f"{location}, row {above[0]:,} has {len(above[1]):,} cells, and the rows below it {width:,}. "
                + ragged_remedy(delimiter, "Give each column one heading, and quote any cell that holds the delimiter.")
            )
        else:
            header = [f"column{number}" for number in range(1, width + 1)]
            notes.append(f"{location.name} has no header, so its first row counts as a sample")
    elif not all(nameless):
        row_names = nameless.index(False)  # pandas leaves a heading empty for each level of its index
    if first:
        notes.append(
            f"Skipped above the table in {location.name}: {delimiter.join(rows[0][1]).strip(delimiter)[:60]!r}"
        )
    if not body and share == 1:
        raise InputError(f"There are no samples in {location}.")

    header = [header[0].removeprefix("# "), *(cell or f"column{i}" for i, cell in enumerate(header[1:], 2))]
    names = distinct(header)
    columns, numbers = {}, list[str]()
    for name, unnamed, cells in zip(names, nameless, zip(*body, strict=True), strict=False):
        if any(cells) or not unnamed:
            columns[name] = Column() if name in names[1:row_names] else _column(cells)
            numbers += cells[:200] if columns[name].numeric else ()
    longest = max(map(len, text.encode().splitlines()))
    decimal = _decimal(numbers, delimiter, location)
    count = max(1, round(len(body) / share))
    return Dialect(location, delimiter, decimal, line, tuple(names), columns, longest, count, tuple(notes))
