"""What the cells of a text table hold: numbers, lists of numbers, gaps or words."""

import re
from collections import Counter
from collections.abc import Sequence

from pipeline.sources.tabular.columns import Column
from pipeline.sources.tabular.doubts import numbers_in_text

GAPS = ("", "NA", "N/A", "n/a", "na", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "\\N")
_GAPS = frozenset(GAPS)
_PLACEHOLDERS = frozenset((".", "..", "...", "-", "--", "–", "—", "?"))
_DIGITS = r"(\d{1,3}([,.' \u00a0\u202f’]\d{3})+([.,]\d+)?|\d+(\.\d*|,\d+)?|[.,]\d+)([eE][-+]?\d+)?"
# This also matches $1,200 and (5%). Such a column is meant as numbers: it must raise an error, not become a label.
NUMBER = re.compile(rf"[-+−–(<>'$€£¥ ]*({_DIGITS}|(?i:inf|infinity))[-)%$€£¥ \u00a0]*")
_PLAIN_NUMBERS = re.compile(r"(?:-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?\0)++")
_LIST = re.compile(r"\[(?=[^\d]*+\d)[-+.,\deE\s]*+\]")
_CODE = re.compile(r"0\d+")  # a postcode or an ID
_DECIMALS, _WHOLE_NUMBERS = Column(numeric=True), Column(numeric=True, whole=True)


def is_gap(cell: str) -> bool:
    return cell in _GAPS


def is_numeric(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or _LIST.fullmatch(cell))


def is_word(cell: str) -> bool:
    return cell not in _GAPS and cell not in _PLACEHOLDERS and not is_numeric(cell)


def column_of(cells: Sequence[str]) -> Column:
    """What most of the cells are. A stray word then raises an error later, instead of making the column a label."""
    if _PLAIN_NUMBERS.fullmatch(joined := "\0".join(cells) + "\0"):  # a short cut, for tables of many columns
        return _DECIMALS if "." in joined else _WHOLE_NUMBERS
    filled = [cell for cell in cells if cell not in _GAPS]
    if lengths := [len(cell[1:-1].replace(",", " ").split()) for cell in filled if _LIST.fullmatch(cell)]:
        width, count = Counter(lengths).most_common(1)[0]
        if 2 * count >= len(filled):
            return Column(width=width)
    numbers = [cell for cell in filled if NUMBER.fullmatch(cell)]
    if numbers:  # beside numbers, dots and dashes mean gaps and are not text
        filled = [cell for cell in filled if cell not in _PLACEHOLDERS]
    if 2 * len(numbers) < len(filled):
        return Column(doubt=numbers_in_text(filled))
    whole = all(map(str.isdigit, numbers))
    if whole and any(map(_CODE.fullmatch, numbers)):
        return Column(why="they hold codes with leading zeros")
    return _WHOLE_NUMBERS if whole else _DECIMALS
