"""Which columns of a table are features and which are labels."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import InputError, PipelineWarning, SettingsError, listing, suggestion
from pipeline.sources.annotations import label_names
from pipeline.sources.source import Request

SAMPLE, FEATURE = "sample", "feature"
# What R, pandas and Dask call the column that holds their row names.
_ROW_NAMES = re.compile(r"|Unnamed: 0(\.\d+)?|\.\.\.1|__index_level_0__|__null_dask_index__")
_MOST_SPARE_NUMBERS = 100  # more numeric labels than this are left out, since each becomes an array of the result


class Column(NamedTuple):
    numeric: bool = False  # a feature unless `variables` says otherwise
    width: int | None = None  # of its lists of numbers
    single: bool = False  # stored as float32 or narrower
    nested: bool = False  # holds neither a feature nor a label
    numbers_as_text: bool = False


@dataclass(frozen=True)
class Roles:
    features: Mapping[str, int | None]  # column -> the length of its lists
    labels: Mapping[str, str]  # column -> coordinate
    dtype: np.dtype[Any]
    notes: tuple[str, ...]

    def noting(self, *notes: str) -> "Roles":
        return replace(self, notes=(*self.notes, *notes))

    @property
    def width(self) -> int:
        return sum(width or 1 for width in self.features.values())

    @property
    def feature_names(self) -> list[str]:
        return [name for column, width in self.features.items() for name in _spread(column, width)]


def _spread(column: str, width: int | None) -> list[str]:
    return [column] if width is None else [f"{column}[{i}]" for i in range(width)]


def is_row_names(name: str) -> bool:
    return bool(_ROW_NAMES.fullmatch(name))


def distinct(names: Iterable[str]) -> list[str]:
    """A repeated heading gets a number, as in `x`, `x_2`."""
    given = list(names)
    headings, used = set(given), dict[str, None]()
    for heading in given:
        name, number = heading, 1
        while name in used or (number > 1 and name in headings):
            number += 1
            name = f"{heading}_{number}"
        used[name] = None
    return list(used)


def assign_roles(columns: Mapping[str, Column], request: Request, name: str) -> Roles:
    if request.features:
        chosen = _fitted(columns, request.features, name)
    elif request.variables:
        chosen = _named(columns, request.variables, name)
    else:
        chosen = [key for key, each in columns.items() if each.width]
        chosen = chosen or _numeric(columns, name)
    if not chosen:
        raise InputError(f"There is no column of numbers in {name}. Its columns are {listing(map(repr, columns), 6)}.")
    features = {key: columns[key].width for key in chosen}
    rest = [key for key in columns if key not in features]
    labels = [key for key in rest if not (columns[key].nested or columns[key].width)]
    if sum(columns[key].numeric for key in labels) > _MOST_SPARE_NUMBERS:
        labels = [key for key in labels if not columns[key].numeric or is_row_names(key)]
    names = label_names(labels)
    for key in filter(is_row_names, labels):
        names[key] = next((each for each in (SAMPLE, "row_name") if each not in names.values()), names[key])
    shown = (f"{key} ({width:,} numbers)" if width else key for key, width in features.items())
    notes = [f"Features: {listing(shown)}"]
    if names:
        notes.append(f"Labels: {listing(key if key == new else f'{key!r} as {new}' for key, new in names.items())}")
    if unused := [key for key in rest if key not in names]:
        notes.append(f"Left out: {listing(unused)}")
    dtype = np.dtype(np.float32 if all(columns[key].single for key in chosen) else np.float64)
    return Roles(features, names, dtype, tuple(notes))


def _numeric(columns: Mapping[str, Column], name: str) -> list[str]:
    # One stray word makes pandas read a whole column as text. Codes such as 250.01 are text on purpose, so only warn.
    if doubtful := [key for key, each in columns.items() if each.numbers_as_text and not each.numeric]:
        message = (
            f"{listing(map(repr, doubtful), 5)} in {name}: numbers stored as text are labels, not features. "
            "Convert them, or name the features with variables."
        )
        warnings.warn(message, PipelineWarning, stacklevel=2)
    return [key for key, each in columns.items() if each.numeric and not is_row_names(key)]


def _named(columns: Mapping[str, Column], variables: Sequence[str], name: str) -> list[str]:
    for variable in variables:
        if variable not in columns:
            raise SettingsError(f"There is no column {variable!r} in {name}. {suggestion(variable, columns)}")
        if columns[variable].nested:
            raise InputError(f"The column {variable!r} of {name} holds neither numbers nor lists of one length.")
    return list(variables)


def _fitted(columns: Mapping[str, Column], features: Sequence[str], name: str) -> list[str]:
    """The columns that hold the fit's features, in the fit's order."""
    owners = {feature: key for key, each in columns.items() for feature in _spread(key, each.width)}
    wanted = set(features)
    chosen = list(dict.fromkeys(owners[feature] for feature in features if feature in owners))
    lacking = [feature for feature in features if feature not in owners]
    for key in chosen:
        if any(feature.startswith(f"{key}[") for feature in lacking):
            raise InputError(f"The lists in {key!r} of {name} hold {columns[key].width:,} numbers, and the fit's more.")
    if lacking:
        spare = [key for key in columns if key not in wanted]
        hint = suggestion(lacking[0], spare)
        raise InputError(
            f"{name} lacks the fit's column {listing(map(repr, lacking), 5)}. "
            f"{hint if hint.endswith('?') else 'Columns are matched by name.'}"
        )
    return chosen


def check_alike(first: Roles, other: Mapping[str, Column], request: Request, names: tuple[str, str]) -> None:
    """Files are joined by their columns' names, so each needs the first one's features, and no others."""
    if lacking := [key for key in first.features if key not in other]:
        raise InputError(f"{names[1]} lacks the column {lacking[0]!r}, which {names[0]} has. Choose with variables.")
    if request.variables or request.features or any(first.features.values()):
        return
    known = {*first.features, *first.labels}
    if extra := [key for key, each in other.items() if each.numeric and key not in known and not is_row_names(key)]:
        raise InputError(f"{names[0]} lacks the column {extra[0]!r}, which {names[1]} has. Choose with variables.")
