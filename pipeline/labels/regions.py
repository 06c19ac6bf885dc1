"""`exclude: {regions: FILE}`: the variants inside stretches of the genome, as plink2's `--exclude range` finds them."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pipeline.core.boxes import Array
from pipeline.core.location import Location
from pipeline.errors import PipelineWarning, SettingsError, listing
from pipeline.labels.text_files import lines_of
from pipeline.sources.genotypes import CHROMOSOME, POSITION
from pipeline.sources.source import Source, as_text

# Unlike in the matching of variants, XY, PAR1 and PAR2 are not X here, because they are not for plink2.
_PLINK_NUMBERS = {"23": "X", "24": "Y", "25": "XY", "26": "MT"}
_USUAL_NAME = re.compile(r"[0-9]+|X|Y|XY|MT|PAR[12]")
_POSITION = re.compile(r"[0-9]{1,15}|[0-9](\.[0-9]+)?[eE]\+?0?[0-9]")  # R writes 25000000 as 2.5e+07


def in_regions(source: Source, rule: Any) -> tuple[str, Array]:
    """The dimension of the variants, and whether each lies in a region."""
    path = rule["file"] if isinstance(rule, dict) and set(rule) == {"file"} else rule
    if not all(name in source.coords and source.coords[name].ndim == 1 for name in (CHROMOSOME, POSITION)):
        raise SettingsError(f"exclude takes regions only for genotypes, and {source.name} has no map of variants.")
    if not isinstance(path, str):
        raise SettingsError("exclude takes the path of a file for regions, as in '{regions: long-range-ld.txt}'.")
    codes, spellings = pd.factorize(as_text(source.coords[CHROMOSOME].to_numpy()).astype(object))
    names = [_plain(each) for each in spellings]
    aliases = _PLINK_NUMBERS if _is_human(names) else {}
    names = [aliases.get(each, each) for each in names]
    regions = defaultdict(list)
    listed = {}
    for spelling, first, last in _read(Location.of(path)):
        listed[spelling] = aliases.get(_plain(spelling), _plain(spelling))
        regions[listed[spelling]].append((first, last))
    _warn_of_other_names(listed, dict(zip(names, spellings, strict=True)), path)

    positions, inside = source.coords[POSITION].to_numpy(), np.zeros(len(codes), bool)
    for code, members in pd.Series(codes).groupby(codes).indices.items():
        if code >= 0 and names[code] in regions:
            firsts, lasts = np.sort(regions[names[code]], axis=0).T
            # More regions have begun than have ended. That holds however they overlap.
            inside[members] = firsts.searchsorted(positions[members], "right") > lasts.searchsorted(positions[members])
    return str(source.coords[POSITION].dims[0]), inside


def _plain(spelling: object) -> str:
    name = str(spelling).upper().removeprefix("CHR")
    return (name.lstrip("0") or "0") if name.isdecimal() else {"M": "MT"}.get(name, name)


def _is_human(names: Collection[str]) -> bool:
    """Otherwise 23 is an autosome."""
    return not {"23", "X"} <= set(names) and not any(each.isdecimal() and int(each) > 26 for each in names)


def _read(file: Location) -> list[tuple[str, int, int]]:
    stripped = enumerate(map(str.strip, lines_of(file, "the regions")), 1)
    lines = [(number, line) for number, line in stripped if line.strip(",;") and not line.startswith("#")]
    regions = []
    for number, line in lines:
        delimiter = r"\s*[,;]\s*" if re.match(r"[^\s,;]+\s*[,;]", line) else r"\s+"
        name, *ends = (cell.strip('"') for cell in re.split(delimiter, line)[:3])
        if number == lines[0][0] and len(ends) == 2 and all(each[:1].isalpha() for each in ends):  # a header
            continue
        if len(ends) < 2 or not all(_POSITION.fullmatch(each) and float(each).is_integer() for each in ends):
            raise SettingsError(
                f"{file}, line {number:,} is no region: {line[:60]!r}. Give a chromosome and the first and last "
                "position in base pairs, as in '6 25000000 35000000'."
            )
        first, last = (int(float(each)) for each in ends)
        if last < first:
            raise SettingsError(f"{file}, line {number:,}: the region ends at {last:,}, before its start at {first:,}.")
        regions.append((name, first, last))
    if not regions:
        raise SettingsError(f"{file} holds no regions.")
    return regions


def _warn_of_other_names(listed: Mapping[str, str], held: Mapping[str, str], path: str) -> None:
    """A file for the whole genome may well name chromosomes that the data lacks.

    `listed` has the plain name of each of the file's spellings, and `held` the data's spelling of each plain name.
    """
    absent = [each for each in listed if listed[each] not in held]
    if doubtful := [each for each in absent if len(absent) == len(listed) or not _USUAL_NAME.fullmatch(listed[each])]:
        message = (
            f"The regions on {listing(doubtful, 5)} in {path} remove nothing, since the data's chromosomes are "
            f"{listing(held.values(), 5)}."
        )
        warnings.warn(message, PipelineWarning, stacklevel=2)
