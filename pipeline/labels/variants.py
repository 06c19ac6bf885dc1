"""Finding the fitted variants in new genotypes, which may lack some or differ in counted allele or strand."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.core.boxes import Array
from pipeline.core.progress import log
from pipeline.errors import InputError, PipelineWarning
from pipeline.sources.genotypes import CHROMOSOME, COUNTED, OTHER, POSITION, VARIANT, plain_chromosomes

LABELS = (VARIANT, CHROMOSOME, POSITION, COUNTED, OTHER)
WORK_BYTES = 500  # for each fitted variant: its labels, and the tables that match it
_ENOUGH = 0.9  # of the fitted variants; fewer draw a warning
_NO_ID = (".", "")
_NO_ALLELE = ("0", ".", "")  # written where a file saw only the variant's other allele
_COMPLEMENTS = {"A": "T", "C": "G", "G": "C", "T": "A"}
_ONLY_A_SITE = r"[^:_]+[:_][0-9]+"  # an ID such as 1:12345, which every variant at that position shares
_AUTOSOMES = [str(number) for number in range(1, 23)]
_UNKNOWN, _NO_COMPLEMENT = -1, -2


class Matches(NamedTuple):
    fitted: Array  # positions, rising
    offered: Array
    flipped: Array  # whether the offered variant counts the other allele


class _Variants:
    """The fitted variants and then the offered ones, with numbers in place of their texts."""

    def __init__(self, fitted: Mapping[Any, xr.Variable], offered: Mapping[Any, xr.Variable]) -> None:
        def both(*keys: str) -> Array:
            return np.concatenate([side[key].to_numpy().astype(object) for key in keys for side in (fitted, offered)])

        self.count = fitted[VARIANT].size
        self.ids, self.id_texts = _numbered(both(VARIANT), _NO_ID)
        self.position = both(POSITION).astype(np.int64)
        chromosomes = [plain_chromosomes(side[CHROMOSOME].to_numpy()) for side in (fitted, offered)]
        self.chromosome, names = _numbered(np.concatenate(chromosomes), ())
        self.on_autosome = names.isin(_AUTOSOMES)[self.chromosome]

        codes, spellings = pd.factorize(both(COUNTED, OTHER))
        folded, alleles = _numbered(np.array([each.upper() for each in spellings], object), _NO_ALLELE)
        self.counted, self.other = folded[codes].reshape(2, -1)
        # Each table has a last entry, which the code of an unknown allele picks.
        opposite = alleles.get_indexer([_COMPLEMENTS.get(each) for each in alleles])
        self.complement = np.append(np.where(opposite < 0, _NO_COMPLEMENT, opposite), _UNKNOWN)
        lengths = np.array([0 if each == "-" else len(each) for each in alleles] + [0])
        is_base = np.append(alleles.isin(_COMPLEMENTS), False)
        self.is_complete = (self.counted >= 0) & (self.other >= 0)
        self.is_indel = self.is_complete & (lengths[self.counted] != lengths[self.other])
        self.is_snp = is_base[self.counted] & is_base[self.other]
        self.is_palindrome = self.is_snp & (self.complement[self.counted] == self.other)  # A/T or C/G

    def search_keys(self) -> list[list[Array]]:
        """What pairs of variants may be found by, the most telling first.

        The site tells apart variants that share an ID, and stands in where either file has none. The alleles' order
        tells an insertion from the deletion at the same site.
        """
        ids, site, ordered = self.ids, [self.chromosome, self.position], [self.counted, self.other]
        alleles = [np.minimum(*ordered), np.maximum(*ordered)]
        return [[ids, *alleles], [ids, *site, *alleles], [ids], [*site, *alleles], [*site, *ordered], site]

    def agree(self, old: Array, counted: Array, other: Array) -> Array:
        """Whether these variants have these alleles, in this order. One of the two may be unknown on either side."""
        a, b = self.counted[old], self.other[old]
        first, second = (a == counted) & (a >= 0), (b == other) & (b >= 0)
        first_unknown, second_unknown = (a == _UNKNOWN) | (counted == _UNKNOWN), (b == _UNKNOWN) | (other == _UNKNOWN)
        return np.asarray((first & (second | second_unknown)) | (second & first_unknown))

    def readings(self, old: Array, new: Array) -> Array:
        """Four masks over the pairs: the alleles agree as written, swapped, on the other strand, or swapped there."""
        written = self.counted[new], self.other[new]
        opposite = self.complement[written[0]], self.complement[written[1]]
        return np.array([self.agree(old, *each) for each in (written, written[::-1], opposite, opposite[::-1])])


def match_variants(
    fitted: Mapping[Any, xr.Variable], offered: Mapping[Any, xr.Variable], name: str, wanted: Array
) -> Matches:
    """A variant counts as absent unless it is certain which variant it is, and which of its alleles is counted.

    `wanted` masks the fitted variants to find. The others still help to tell variants and strands apart.
    """
    count = fitted[VARIANT].size
    if all(np.array_equal(fitted[key].to_numpy(), offered[key].to_numpy()) for key in LABELS):
        return Matches(np.flatnonzero(wanted), np.flatnonzero(wanted), np.zeros(wanted.sum(), bool))
    table = _Variants(fitted, offered)
    old, new = _partners(table)
    same, swapped, opposite_same, opposite_swapped = table.readings(old, new)
    as_written, opposite = same | swapped, opposite_same | opposite_swapped
    flipped = np.where(as_written, ~same, ~opposite_same)

    # A/G against T/C proves that the strands differ. A/T reads T/A there, so it cannot be told from a swap.
    is_snp = table.is_snp[old] & table.is_snp[new]
    strands_differ = (is_snp & ~as_written).any()
    both_incomplete = ~table.is_complete[old] & ~table.is_complete[new]
    ambiguous = strands_differ & ((as_written & opposite) | both_incomplete)

    # A/AT against AT/A may be an insertion and a deletion. It is a swap only where an ID names the variant, and
    # the SNPs show that a file does not keep the reference's order of alleles.
    other_indel = flipped & table.is_indel[old] & table.is_indel[new]
    if (flipped & is_snp & ~ambiguous).any():
        ids = table.ids[old[other_indel]]
        is_a_site = table.id_texts[ids].str.fullmatch(_ONLY_A_SITE)
        other_indel[other_indel] = (ids < 0) | (ids != table.ids[new[other_indel]]) | is_a_site

    ambiguous, other_indel = ambiguous & wanted[old], other_indel & wanted[old]
    used = (as_written | strands_differ) & ~ambiguous & ~other_indel & wanted[old]
    unexplained = np.where(wanted, table.ids[:count], _UNKNOWN)
    unexplained[old[used | ambiguous | other_indel]] = _UNKNOWN
    counts = {
        "count the other allele, and are used as 2 − count": flipped & used,
        "are on the other strand, and are turned": ~as_written & used,
        "are left out, since the strands differ and their alleles (such as A/T or C/G) do not show which": ambiguous,
        "are left out, since they may be an insertion in one file and a deletion in the other": other_indel,
        "are left out, since they have the ID but other alleles, another chromosome or a duplicate": (
            np.isin(unexplained[unexplained >= 0], table.ids[count:])
        ),
    }
    details = "".join(f" {each.sum():,} {text}." for text, each in counts.items() if each.any())
    _report(name, int(wanted.sum()), int(used.sum()), details, bool(ambiguous.any()))
    return Matches(old[used], new[used] - count, flipped[used])


def _numbered(texts: Array, unknown: tuple[str, ...]) -> tuple[Array, pd.Index]:
    """Equal numbers for equal texts, and the text of each number."""
    codes, names = pd.factorize(texts)
    index = pd.Index(names, object)
    return np.where(index.isin(unknown)[codes], _UNKNOWN, codes), index


def _partners(table: _Variants) -> tuple[Array, Array]:
    """The fitted and the offered variants that could be the same, under some reading of their alleles."""
    ids, partner = table.ids, np.full(len(table.ids), -1)
    for key in table.search_keys():
        has_key = ids >= 0 if key[0] is ids else table.position > 0
        old, new = _pairs(key, (partner < 0) & has_key, table.count)
        named_alike = (ids[old] == ids[new]) | (ids[old] < 0) | (ids[new] < 0)
        elsewhere = table.on_autosome[old] & table.on_autosome[new] & (table.chromosome[old] != table.chromosome[new])
        good = table.readings(old, new).any(axis=0) & named_alike & ~elsewhere
        partner[old[good]], partner[new[good]] = new[good], old[good]
    found = np.flatnonzero(partner[: table.count] >= 0)
    return found, partner[found]


def _pairs(key: list[Array], waiting: Array, count: int) -> tuple[Array, Array]:
    """The fitted and the offered variant for each value of the key that just one of either has."""
    table = pd.DataFrame({number: each[waiting] for number, each in enumerate(key)})
    columns, table["place"] = list(table.columns), np.flatnonzero(waiting)
    old, new = (table[(table["place"] < count) == side].drop_duplicates(columns, keep=False) for side in (True, False))
    pairs = old.merge(new, on=columns)
    return pairs["place_x"].to_numpy(), pairs["place_y"].to_numpy()


def _report(name: str, fitted: int, found: int, details: str, in_doubt: bool) -> None:
    if not found:
        raise InputError(
            f"{name} has none of the fit's {fitted:,} variants.{details} They are matched by ID and alleles, so give "
            "both the same IDs, as plink2 --set-all-var-ids does."
        )
    summary = f"{name} has {found:,} of the fit's {fitted:,} variants ({found / fitted:.1%}).{details}"
    if in_doubt or found < _ENOUGH * fitted:
        message = f"{summary} The scores rest on the variants that are used, and are less certain."
        warnings.warn(message, PipelineWarning, stacklevel=6)
    else:
        log.info("%s", summary)
