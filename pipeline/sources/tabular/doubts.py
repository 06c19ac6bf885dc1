"""Signs that a table is not the matrix that its user has in mind. Each draws a warning."""

import itertools
import math
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.errors import PipelineWarning, listing

MOST_LONG_COLUMNS = 30  # a table with more columns is not checked for the long form
_MOST_KEYS, _FEWEST_ROWS = 8, 20
_DECIMAL = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_WITH_UNIT = re.compile(r"[-+−]?(?:0|[1-9]\d*)([.,]\d+)?(\s?)((?:[^\W\d_]|[°%‰℃℉])[^\d]{0,11}(?:-?[123])?)")
_TOTAL = re.compile(r"(grand |column )?(totals?|sum):?", re.IGNORECASE)
_CALLED_TOTAL = "The last row of {} is called a total, but counts as a sample. Remove it if it is none"


def warn(message: str) -> None:
    warnings.warn(message, PipelineWarning, stacklevel=3)


def numbers_in_text(cells: Sequence[str]) -> str:
    """Why a column of these texts may be meant as numbers, or else empty.

    Whole numbers alone do not count, since as text they are usually IDs. Nor do a few levels such as 0h, 6h and 24h.
    """
    if not (cells := [cell[:100].strip() for cell in cells[:1000]]):
        return ""
    if 5 * sum(bool(_DECIMAL.fullmatch(cell)) for cell in cells) >= len(cells):
        return "numbers stored as text"
    found = [match for match in map(_WITH_UNIT.fullmatch, cells) if match]
    if 2 * len(found) < len(cells):
        return ""
    units, varied = {match[3] for match in found}, len({match[0] for match in found}) >= min(8, len(found))
    decimals, spaced = (any(match[group] for match in found) for group in (1, 2))
    if len(units) <= (3 if decimals or spaced else 1) and (varied or (decimals and spaced)):
        return f"numbers with a unit, such as {found[0][0]!r},"
    return ""


def check_long_form(cells: Mapping[str, Sequence[Any]], features: Collection[str], name: str) -> None:
    """A long table has a row for each cell of a matrix: some columns say which cell, and others hold its value.

    `cells` are the first rows of each column.
    """
    rows = min(map(len, cells.values()), default=0)
    counts = {key: len(set(each[:rows])) for key, each in cells.items()}
    repeating = sorted((key for key in counts if 2 * counts[key] <= rows), key=lambda key: -counts[key])
    if len(features) == 1 and len(cells) > 2 and repeating:
        keys: Sequence[str] = [key for key in cells if key not in features]
    else:
        grids = _grids(cells, {key: counts[key] for key in repeating[-_MOST_KEYS:] if counts[key] > 1}, rows)
        keys = next((each for each in grids if set() < set(each) & set(features) < set(features)), ())
    if keys:
        warn(
            f"{name} looks like a long table, in which {listing(map(repr, keys))} say where each value belongs. "
            "Pivot it to one row for each sample, or name the features with variables."
        )


def _grids(cells: Mapping[str, Sequence[Any]], counts: Mapping[str, int], rows: int) -> Iterable[Sequence[str]]:
    """Sets of columns that run through nearly all combinations of their values, each once. Chance does not do that."""
    most = rows * (2 if rows >= 100 else 1.25) if rows >= _FEWEST_ROWS else 0
    for keys in itertools.chain.from_iterable(itertools.combinations(counts, size) for size in (2, 3, 4, 5)):
        combinations = zip(*(cells[key] for key in keys), strict=False)
        if rows <= math.prod(counts[key] for key in keys) <= most and len(set(combinations)) == rows:
            yield [key for key in cells if key in keys]


def check_last_labels(labels: Iterable[Any], name: str) -> None:
    """For a table that is read in place, whose sums are not at hand."""
    if _is_called_total(labels):
        warn(f"{_CALLED_TOTAL.format(name)}.")


def _is_called_total(labels: Iterable[Any]) -> bool:
    return any(isinstance(label, str) and _TOTAL.fullmatch(label.strip()) for label in labels)


def judge_last_row(last: Array, sums: Array, count: int, labels: Iterable[Any], name: str) -> tuple[bool, str]:
    """Whether to leave out the last row as the total of the `count` rows above it, and the warning, if any.

    It is left out only if both its label and its numbers say so.
    """
    filled = np.isfinite(last) & np.isfinite(sums) & (sums != 0)
    if _is_called_total(labels):
        # Spreadsheets round, and often average the columns of rates.
        if filled.any() and np.isclose(last[filled], sums[filled], rtol=1e-2, atol=0).mean() >= 0.5:
            return True, f"The last row of {name} holds the columns' totals, so it is left out"
        return False, _CALLED_TOTAL.format(name)
    if count >= 4 and filled.sum() > 1 and np.allclose(last[filled], sums[filled], rtol=1e-4, atol=0):
        return (
            False,
            f"The last row of {name} is the total of the others, but counts as a sample. Remove it if it is none",
        )
    return False, ""
