"""Reading a file of IDs as PLINK's --keep does: each line is a family, and then a person in it."""

import xarray as xr

from pipeline.sources.genotypes import FAMILY, SAMPLE
from pipeline.sources.source import Source


def families_for(source: Source, key: str) -> xr.Variable | None:
    """Each person's family, or an empty name where the format has none. None unless `key` picks genotyped people."""
    if source.kind != "genotypes" or key != SAMPLE:
        return None
    return source.coords.get(FAMILY, xr.Variable((), ""))


def as_people(
    names: xr.Variable, families: xr.Variable | None, readings: list[list[str]]
) -> tuple[xr.Variable, list[list[str]]]:
    """The labels to look in, and the readings of the file that remain possible.

    `readings` are its lines, its first two columns joined, and then each column. Families and people are often both
    numbered from 1, so the column that matches the most IDs may well be the families.
    """
    if families is None or len(readings) < 4:
        return names, readings
    _, pairs, first, second, *_ = readings
    people = names.to_numpy().astype(object)
    joined = families.to_numpy().astype(object) + "_" + people
    listed = set(people).intersection(second)
    if not listed:
        return names, readings
    # Distinct IDs and then values that repeat are more likely people with their group or trait.
    people_first = len(set(second)) < len(set(first)) == len(set(pairs))
    found = set(joined).intersection(pairs)
    if 2 * len(found) > len(set(pairs) if people_first else listed):
        return xr.Variable(names.dims, joined), [pairs]
    # The file names the families otherwise, or not at all.
    return names, [first if people_first else second]
