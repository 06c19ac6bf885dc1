"""Where the samples of a text table begin, and what its columns are called."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.location import Location
from pipeline.errors import InputError
from pipeline.sources.tabular.cells import column_of, is_gap, is_numeric, is_word
from pipeline.sources.tabular.doubts import warn

_YEAR = re.compile(r"(1[89]|2[01])\d\d")
_ROWS_JUDGED, _COLUMNS_JUDGED = 20, 2_000


class Row(NamedTuple):
    line: int  # the number of its last line
    cells: list[str]


class Header(NamedTuple):
    headings: list[str]  # empty text where a column has none; an empty list if there is no header
    first: int  # the position among the rows at which the table starts, below any title
    body: int  # the position of the first sample
    note: str = ""


def ragged_remedy(delimiter: str, otherwise: str) -> str:
    if delimiter == " ":
        return "Each space ends a cell. For aligned columns, set delimiter: whitespace."
    return f"{otherwise} If the delimiter is not {delimiter!r}, set delimiter."


def guessed_header(rows: Sequence[Row], width: int, delimiter: str, location: Location) -> Header:
    first = _table_start(rows, width)
    if short := _short_header(rows, first, width):
        return Header(short, first - 1, first)
    cells, below = rows[first].cells, _below(rows, first + 1, width)
    numbers, others = _numbers_of(cells, below)
    if not numbers or (below and cells[0] == "" and all(cells[1:])):  # pandas gives its index no heading
        return Header(cells, first, first + 1)
    where = f"the first row of {location.name}"
    if below and _is_axis(numbers, others):  # years, wavelengths and pandas' 0, 1, 2 are headings
        if len(numbers) < 5 and not _stands_out(numbers, others):
            warn(f"The numbers in {where} are taken as headings. Set header: 0 if it is a sample, or else header: 1.")
        return Header(
            cells, first, first + 1, f"The numbers in {where} count as headings; header: 0 makes them a sample"
        )
    if first and sum(map(bool, (above := rows[first - 1]).cells)) > 1 and not above.cells[0].startswith("#"):
        raise InputError(
            f"{location}, row {above.line:,} has {len(above.cells):,} cells, and the rows below it {width:,}. "
            + ragged_remedy(delimiter, "Give each column one heading, or set header: 0 if that row is a title.")
        )
    if _stands_out(numbers, others, by_far=True):
        warn(f"The numbers in {where} are unlike the others. Set header: 1 if they are headings, or else header: 0.")
    return Header([], first, first, f"{location.name} has no header, so its first row counts as a sample; see header")


def stated_header(rows: Sequence[Row], width: int, count: int, location: Location) -> Header:
    """The user may have counted the title's lines among the header's, or not."""
    first = _table_start(rows, width)
    if not count:
        first = next((i for i in range(first, len(rows)) if not rows[i].cells[0].startswith("# ")), first)
        return Header([], first, first)
    short = _short_header(rows, first, width)
    first -= bool(short)
    below = _below(rows, first + count, width) or _below(rows, len(rows) - 1, width)
    body = first + 1
    while body < min(first + count, len(rows)) and not _numbers_of(rows[body].cells, below)[0]:
        body += 1
    body = max(body, sum(row.line <= count for row in rows))
    if first and body - first < count and len(above := rows[first - 1].cells) == width and above[0].startswith("#"):
        first -= 1  # names written as a comment, above the units
    numbers, others = _numbers_of(rows[body - 1].cells, below)
    last = rows[body - 1].line
    if 1 < body < len(rows) and numbers and not _is_axis(numbers, others) and not _stands_out(numbers, others):
        warn(f"Row {last:,} of {location.name} looks like a sample, but header: {count} leaves it out.")
    levels = [short] * bool(short) + [row.cells for row in rows[first:body] if len(row.cells) == width]
    note = f"The header of {location.name} ends at row {last:,}" if count > 1 else ""
    return Header(_headings(levels), first, body, note)


def _headings(levels: Sequence[list[str]]) -> list[str]:
    """The first row that tells the columns apart, be it above units or below groups. Without one, all rows joined."""
    columns = [[cell for cell in cells if cell] for cells in zip(*levels, strict=True)]
    for level in levels:
        own = [cell for cell, cells in zip(level, columns, strict=True) if cell or len(cells) > 1]
        if all(own) and len(set(own)) == len(own) and 2 * len(own) >= len(level):
            return [cell or "_".join(cells) for cell, cells in zip(level, columns, strict=True)]
    return ["_".join(cells) for cells in columns]


def _below(rows: Sequence[Row], start: int, width: int) -> list[list[str]]:
    return [row.cells for row in rows[start:] if len(row.cells) == width][:_ROWS_JUDGED]


def _table_start(rows: Sequence[Row], width: int) -> int:
    """A title fills few cells, even where a spreadsheet has padded it to the table's width."""
    starts = [
        number
        for number, (_, cells) in enumerate(rows)
        if len(cells) == width and (sum(map(bool, cells)) > 1 or cells[0] == "" or width == 1 or is_numeric(cells[0]))
    ]
    while _is_title([rows[number] for number in starts[: _ROWS_JUDGED + 2]]):
        del starts[0]
    return starts[0] if starts else 0


def _is_title(rows: Sequence[Row]) -> bool:
    """Whether the first of these rows, though as wide as the table, stands above its header."""
    if len(rows) < 3:
        return False
    (line, cells), (next_line, header) = rows[:2]
    if not (cells[0].startswith("#") or next_line > line + 1 or (header[-1] and not cells[-1])):
        return False
    kinds = map(column_of, zip(*(row.cells[:_COLUMNS_JUDGED] for row in rows[2:]), strict=True))
    headings = [cell for cell, kind in zip(header, kinds, strict=False) if kind.numeric and cell]
    return len(set(filter(is_word, headings))) == len(headings) > 1


def _short_header(rows: Sequence[Row], first: int, width: int) -> list[str]:
    """The row above `first`, if it is a header with one cell too few, padded. Otherwise empty."""
    above, cells = rows[first - 1].cells if first else [], rows[first].cells
    if not above or len(above) != width - 1 or not all(above) or above[0].startswith("#"):
        return []
    if not (any(map(is_numeric, cells)) if width > 2 else _numbers_of(cells, _below(rows, first + 1, width))[0]):
        return []
    # R's write.table gives its row names no heading. Loggers end all rows but the header with a delimiter.
    return ["", *above] if any(row.cells[-1] for row in rows[first:] if len(row.cells) == width) else [*above, ""]


def _numbers_of(row: Sequence[str], below: Sequence[Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """The row's cells in the columns of numbers, and those of the rows below. Empty unless the row could be data."""
    if not below:
        return list(filter(is_numeric, row)), []
    kinds = map(column_of, zip(*(cells[:_COLUMNS_JUDGED] for cells in below), strict=True))
    places = [i for i, kind in enumerate(kinds) if i < len(row) and (kind.numeric or kind.width) and not is_gap(row[i])]
    if not all(is_numeric(row[i]) for i in places):
        return [], []
    return [row[i] for i in places], [[cells[i] for i in places] for cells in below]


def _floats(cells: Sequence[str]) -> Array:
    """Empty unless all the cells are plain numbers."""
    try:
        return np.array([float(cell.replace(",", ".")) for cell in cells])
    except ValueError:
        return np.empty(0)


def _steps(cells: Sequence[str]) -> Array:
    """The differences between neighbours, if the cells are numbers that only rise or only fall. Otherwise empty."""
    with np.errstate(all="ignore"):
        steps = np.diff(_floats(cells))
    return steps if (steps > 0).all() or (steps < 0).all() else np.empty(0)


def _is_even(cells: Sequence[str]) -> bool:
    """Whether the cells are evenly spaced numbers; roughly so is enough for nine or more."""
    if len(steps := _steps(cells)) < 2:
        return cells == ["0", "1"]
    return bool(np.allclose(steps, steps[0], rtol=0.5 if len(steps) >= 8 else 1e-6, atol=0))


def _is_axis(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether the cells, unlike the rows below, are evenly spaced, sorted years, or nine or more sorted numbers."""
    if below and _is_even(cells) and not _is_even(below[0]):
        return True
    steps = len(_steps(cells))
    if steps and all(map(_YEAR.fullmatch, cells)):
        return 4 * sum(bool(_YEAR.fullmatch(cell)) for row in below for cell in row) < sum(map(len, below))
    return steps >= 8 and not any(len(_steps(row)) for row in below)


def _stands_out(cells: Sequence[str], below: Sequence[Sequence[str]], by_far: bool = False) -> bool:
    """Whether the cells are different whole numbers above fractions, or lie well outside their columns' ranges.

    One cell outside its range will do, unless `by_far` asks for all of them.
    """
    row, others = _floats(cells), np.array([each for each in map(_floats, below) if len(each)])
    if len(row) < 2 or len(others) < 4 or not (np.isfinite(row).all() and np.isfinite(others).all()):
        return False
    if len(set(row)) == len(row) > 1 + by_far and (row % 1 == 0).all() and (others % 1 != 0).mean() > 0.9:
        return True
    low, high = others.min(axis=0), others.max(axis=0)
    outside = (row < 2 * low - high) | (row > 2 * high - low)
    return bool(outside.all() if by_far else outside.any())
