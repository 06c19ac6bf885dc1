"""A table of labels, read as text so that 007 stays 007.

The reader of data tables cannot serve: it finds the delimiter and the header by the numbers, which this may lack.
"""

import csv
import re
import sys
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from pipeline.core.boxes import Array
from pipeline.core.location import Location, storage_errors
from pipeline.errors import InputError, require
from pipeline.labels.text_files import lines_of

UNNAMED = ""  # the heading of R's row names and of pandas' index
_GAPS = frozenset(("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "."))  # among numbers
# As a number, a code would lose its leading zeros or its last digits, or 12E3 its letter.
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)([eE][-+][0-9]+)?")


def read_table(table: Location | pd.DataFrame) -> pd.DataFrame:
    """Every cell is text, and a gap is empty."""
    name = name_of(table)
    if isinstance(table, Location) and table.suffix not in (".parquet", ".pq", ".parq"):
        headings, columns = _from_text(table)
    else:
        frame = _from_parquet(table) if isinstance(table, Location) else table
        parts = [frame.iloc[:, i] for i in range(frame.shape[1])]
        if not isinstance(frame.index, pd.RangeIndex) or frame.index.name:
            parts[:0] = (pd.Series(frame.index.get_level_values(i)) for i in range(frame.index.nlevels))
        headings = [UNNAMED if each.name is None else str(each.name) for each in parts]
        columns = [each.astype(object).map(str).where(each.notna(), "").tolist() for each in parts]
    if not columns or not columns[0]:
        raise InputError(f"There are no labels in {name}. It needs a header, and then a row for each sample.")
    used = [(heading, cells) for heading, cells in zip(headings, columns, strict=True) if heading or any(cells)]
    if again := [heading for heading, count in Counter(heading for heading, _ in used).items() if count > 1]:
        raise InputError(f"Several columns of {name} have the heading {again[0]!r}. Give each its own in a header.")
    return pd.DataFrame(dict(used), dtype=object)


def name_of(table: Location | pd.DataFrame) -> str:
    return str(table) if isinstance(table, Location) else "the data frame"


def typed(cells: Array) -> Array:
    """Numbers if all are numbers or gaps, and else the text as it was written."""
    codes, distinct = pd.factorize(cells)
    filled = [each for each in distinct if each not in _GAPS]
    if not filled or not all(map(_NUMBER.fullmatch, filled)):
        return cells
    numbers = np.array([np.nan if each in _GAPS else float(each) for each in distinct])
    is_whole = all(each.lstrip("+-").isdigit() for each in distinct)
    return np.asarray(numbers.astype(np.int64 if is_whole else float)[codes])


def _from_parquet(file: Location) -> pd.DataFrame:
    require("pyarrow", "tables")
    if not file.exists():
        raise InputError(f"Cannot read the labels in {file}: there is no such file.")
    try:
        with storage_errors():
            return pd.read_parquet(file.path, filesystem=file.fs)
    except ValueError as error:
        raise InputError(f"Cannot read the labels in {file}: {error}") from None


def _from_text(file: Location) -> tuple[list[str], list[list[str]]]:
    lines = lines_of(file, "the labels")
    start = next((i for i, line in enumerate(lines) if line.strip() and not line.startswith("##")), None)
    if start is None:
        return [], []
    header = lines[start]
    delimiter = "\t" if "\t" in header else max(" ,;|", key=lambda each: 0.5 if each == " " else header.count(each))
    try:
        return _columns(file, lines, start, delimiter)
    except InputError as error:
        if delimiter != "\t":
            raise
        try:  # typed by hand, with tabs here and spaces there
            return _columns(file, lines, start, " ")
        except InputError:
            raise error from None


def _columns(file: Location, lines: list[str], start: int, delimiter: str) -> tuple[list[str], list[list[str]]]:
    rows = _rows(file, lines, start, delimiter)
    _, headings = next(rows, (0, [UNNAMED]))
    headings = headings[1:] if headings[0] == "#" and delimiter == " " else headings
    headings = [each.removeprefix("#").strip() if not i else each for i, each in enumerate(headings)]
    columns: list[list[str]] = []
    for number, cells in rows:
        if not columns:
            # R gives its row names no heading. It quotes the header, which tells that from a stray cell.
            has_row_names = len(cells) == len(headings) + 1 and lines[start].startswith('"')
            headings = [UNNAMED] * has_row_names + headings
            columns = [[] for _ in headings]
        if len(cells) != len(headings):
            raise InputError(
                f"{file}, line {number:,} has {len(cells):,} cells, and the header has {len(headings):,}. Put quotes "
                "around a label that holds the delimiter, and NA for one that is missing."
            )
        for column, cell in zip(columns, cells, strict=True):
            column.append(sys.intern(cell))  # a label mostly repeats, and is then held once
    return headings, columns


def _rows(file: Location, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """With the number of each one's line. A space as the delimiter stands for any run of spaces and tabs."""
    texts = (line.strip().expandtabs(1) if delimiter == " " else line for line in lines[start:])
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield start + reader.line_num, stripped
    except csv.Error as error:
        raise InputError(f"Cannot read {file}, line {start + reader.line_num:,}: {error}. Check its quotes.") from None
