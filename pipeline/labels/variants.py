"""Finding the fitted variants in new genotypes, whose file may lack some, or count the other allele."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.core.boxes import Array
from pipeline.core.progress import log
from pipeline.errors import InputError, PipelineWarning
from pipeline.sources.genotypes import CHROMOSOME, COUNTED, OTHER, POSITION, VARIANT

LABELS = (VARIANT, CHROMOSOME, POSITION, COUNTED, OTHER)
WORK_BYTES = 400  # for each fitted variant: its labels, and the tables that match it
_ENOUGH = 0.9
_NO_ID = (".", "")
_NO_ALLELE = ("0", ".", "")  # of a variant at which a file saw only the other one


class Matches(NamedTuple):
    fitted: Array  # positions, rising
    offered: Array
    flipped: Array


def match_variants(fitted: Mapping[Any, xr.Variable], offered: Mapping[Any, xr.Variable], name: str) -> Matches:
    """A variant that could be either of two counts as absent, and so does one with other alleles."""
    count = fitted[VARIANT].size
    if all(np.array_equal(fitted[key].to_numpy(), offered[key].to_numpy()) for key in LABELS):
        return Matches(np.arange(count), np.arange(count), np.zeros(count, bool))

    def both(*keys: str) -> Array:
        return np.concatenate([side[key].to_numpy().astype(object) for key in keys for side in (fitted, offered)])

    # Each array runs over the fitted variants and then the offered ones. -1 stands for unknown.
    ids = _codes(both(VARIANT), _NO_ID)
    counted, other = _codes(both(COUNTED, OTHER), _NO_ALLELE, fold=True).reshape(2, -1)
    alleles = [np.minimum(counted, other), np.maximum(counted, other)]
    site = [_codes(both(CHROMOSOME), (), fold=True), both(POSITION).astype(np.int64)]
    partner, flipped = np.full(len(ids), -1), np.zeros(count, bool)
    # The site tells apart variants that share an ID, and stands in where either file has none.
    for key in ([ids, *alleles], [ids, *site, *alleles], [ids], [*site, *alleles], site):
        old, new = _pairs(key, (partner < 0) & ((ids >= 0) if key[0] is ids else (site[1] > 0)), count)
        same = _agree(counted[old], counted[new], other[old], other[new])
        swapped = _agree(counted[old], other[new], other[old], counted[new])
        good = (same | swapped) & ((ids[old] == ids[new]) | (ids[old] < 0) | (ids[new] < 0))
        partner[old[good]], partner[new[good]], flipped[old[good]] = new[good], old[good], ~same[good]
    found = np.flatnonzero(partner[:count] >= 0)
    named = (partner[:count] < 0) & (ids[:count] >= 0) & np.isin(ids[:count], ids[count:])
    _report(name, count, len(found), int(flipped.sum()), int(named.sum()))
    return Matches(found, partner[found] - count, flipped[found])


def _codes(texts: Array, unknown: tuple[str, ...], fold: bool = False) -> Array:
    """Equal numbers for equal texts. With `fold`, a equals A and chr1 equals 1."""
    codes, names = pd.factorize(texts)
    renumbered = np.arange(len(names))
    if fold:
        renumbered = pd.factorize(np.array([each.upper().removeprefix("CHR") for each in names], object))[0]
    return np.asarray(np.where(pd.Index(names).isin(unknown), -1, renumbered)[codes])


def _pairs(key: list[Array], waiting: Array, count: int) -> tuple[Array, Array]:
    """The fitted and the offered variant for each key that just one of either has."""
    table = pd.DataFrame({number: each[waiting] for number, each in enumerate(key)})
    columns, table["place"] = list(table.columns), np.flatnonzero(waiting)
    old, new = (table[(table["place"] < count) == side].drop_duplicates(columns, keep=False) for side in (True, False))
    pairs = old.merge(new, on=columns)
    return pairs["place_x"].to_numpy(), pairs["place_y"].to_numpy()


def _agree(a: Array, b: Array, c: Array, d: Array) -> Array:
    """Whether a is b and c is d. One of the two pairs may be unknown."""
    first, second = (a == b) & (a >= 0), (c == d) & (c >= 0)
    return np.asarray((first & (second | (c < 0) | (d < 0))) | (second & ((a < 0) | (b < 0))))


def _report(name: str, fitted: int, found: int, flipped: int, unusable: int) -> None:
    reason = f" {unusable:,} more have the ID, but other alleles or a duplicate." if unusable else ""
    if not found:
        raise InputError(
            f"{name} has none of the fit's {fitted:,} variants.{reason} They are matched by ID and alleles, so give "
            "both the same IDs, as plink2 --set-all-var-ids does."
        )
    summary = f"{name} has {found:,} of the fit's {fitted:,} variants ({found / fitted:.1%}).{reason}"
    if found < _ENOUGH * fitted:
        warnings.warn(f"{summary} The scores rest on these alone, and are less certain.", PipelineWarning, stacklevel=6)
    else:
        log.info("%s", summary)
    if flipped:
        log.info("%s variants count the other allele, and are flipped.", f"{flipped:,}")
