"""What the genotype formats share: their labels, their missing calls, and the joining of chromosomes."""

import warnings
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.core.boxes import Array, Index
from pipeline.errors import InputError, PipelineWarning, listing
from pipeline.sources.joining import concatenate
from pipeline.sources.source import Field, Reader, Request, Source

NAME, SAMPLE, VARIANT, FAMILY = "genotype", "sample", "variant", "family"
FOUNDER = "founder"  # whether a sample has no parent listed; only where some have
CHROMOSOME, POSITION, COUNTED, OTHER = "chromosome", "position", "counted_allele", "other_allele"
JOINED = "in_sample_id"  # an attribute of the families: 1 if the samples are named FID_IID
_LABEL_BYTES = 250  # of a variant's or a sample's labels as Python objects, while they are parsed and joined
_NOT_AUTOSOMES = ("X", "Y", "MT")
_OTHER_NAMES = {"XY": "X", "PAR1": "X", "PAR2": "X", "M": "MT"}  # the regions that X shares with Y have X's positions
_PLINK_NUMBERS = {"23": "X", "24": "Y", "25": "X", "26": "MT"}


class _WithGaps(Reader):
    def __init__(self, field: Field) -> None:
        self.reader, self.stored = field.reader, field.dtype
        cost = field.reader.cost
        share = field.dtype.itemsize / 4
        self.cost = replace(cost, block_copies=(cost.block_copies + 1) * share + 0.25)

    def read(self, index: Index, out: Array) -> Array:
        calls = self.reader.read(index, np.empty(out.shape, self.stored))
        out[...] = calls
        np.copyto(out, np.nan, where=calls < 0)
        return out


def with_gaps(field: Field, request: Request) -> Field:
    """Only `scale: binomial` knows that a negative count is a missing call. For the others it must be NaN."""
    if request.scale == "binomial" or field.dtype.kind != "i":
        return field
    return replace(field, dtype=np.dtype(np.float32), reader=_WithGaps(field))


def beside(field: Field, label_bytes: int) -> Field:
    """Add the labels' memory to the field's cost: those of millions of variants take more than any block."""
    reader = copy(field.reader)
    reader.cost = replace(reader.cost, resident_bytes=reader.cost.resident_bytes + label_bytes)
    return replace(field, reader=reader)


def labels(
    samples: Array, variants: Array, families: Array | None = None, **about_variants: Array
) -> dict[str, xr.Variable]:
    columns = {VARIANT: variants, **about_variants}
    coords = {SAMPLE: xr.Variable(SAMPLE, samples)} | {key: xr.Variable(VARIANT, each) for key, each in columns.items()}
    return coords if families is None else coords | {FAMILY: xr.Variable(SAMPLE, families)}


def sample_names(families: Array | None, people: Array, file: object) -> tuple[Array, tuple[str, ...]]:
    """The samples' labels, and a note if they are not just the people's IDs."""
    if families is None or pd.Index(people).is_unique:
        return people, ()
    return families + "_" + people, (f"IDs repeat between the families of {file}, so the samples are named FID_IID.",)


def founders(fathers: Array, mothers: Array) -> dict[str, xr.Variable]:
    """A label that marks them, if some samples are not."""
    marks = (fathers == "0") & (mothers == "0")
    return {} if marks.all() else {FOUNDER: xr.Variable(SAMPLE, marks)}


def plain_chromosomes(chromosomes: Array) -> Array:
    """One spelling for each chromosome, so that chr1 is 1, and chrX and PLINK's 23 are X.

    A genome with more than 26 numbers, or with an X beside them, is not human: there 23 is an autosome.
    """
    codes, spellings = pd.factorize(chromosomes.astype(object))
    names = [str(each).upper().removeprefix("CHR") for each in spellings]
    is_human = "X" not in names and not any(each.isdecimal() and int(each) > 26 for each in names)
    aliases = _OTHER_NAMES | (_PLINK_NUMBERS if is_human else {})
    plain: Array = np.array([aliases.get(each, each) for each in names], object)[codes]
    return plain


def with_sex_chromosomes_told(source: Source, selected_by: Collection[str]) -> Source:
    """Among autosomes, variants on X or Y can make a mode of sex that passes for ancestry.

    That draws a warning, unless the user chose the chromosomes.
    """
    if source.kind != "genotypes" or CHROMOSOME not in source.coords:
        return source
    counts = pd.Series(np.ravel(source.coords[CHROMOSOME])).value_counts(sort=False)
    names = plain_chromosomes(counts.index.to_numpy())
    unusual = np.isin(names, _NOT_AUTOSOMES)
    if not unusual.any():
        return source
    shown = (
        f"{own} ({name})" if str(own).isdecimal() else own
        for own, name in zip(counts.index[unusual], names[unusual], strict=True)
    )
    note = f"{counts[unusual].sum():,} variants are not on autosomes, but on the chromosomes {listing(shown)}."
    if CHROMOSOME not in selected_by and not unusual.all():
        remedy = "They take part, and can make a mode of sex. Keep or leave them out with select on chromosome."
        warnings.warn(f"{note} {remedy}", PipelineWarning, stacklevel=2)
    return replace(source, notes=(*source.notes, note))


def join_variants(sources: Sequence[Source], request: Request) -> Source:
    """One source over (sample, variant). Its blocks are transposed views, as files hold a variant at a time."""
    sources = [_in_order_of(sources[0], each) for each in sources]
    _check_no_variant_twice(sources)
    if any(each.fields[NAME].dtype.kind == "f" for each in sources):  # among dosages, only NaN is always a gap
        sources = [replace(each, fields={NAME: with_gaps(each.fields[NAME], Request())}) for each in sources]
    joined = concatenate(sources, VARIANT)
    field = with_gaps(joined.fields[NAME], request)
    field = beside(field, _LABEL_BYTES * sum(field.shape))
    notes = tuple(dict.fromkeys(note for each in sources for note in each.notes))
    fields = {NAME: field.transpose((SAMPLE, VARIANT))}
    coords = dict(joined.coords)
    if FAMILY in coords:  # a .eigenvec needs to know, and the IDs alone cannot tell
        attrs = {JOINED: int(any(note.endswith("FID_IID.") for note in notes)), **coords[FAMILY].attrs}
        coords[FAMILY] = xr.Variable(coords[FAMILY].dims, coords[FAMILY].data, attrs)
    return replace(joined, fields=fields, coords=coords, kind="genotypes", sample_dims=(SAMPLE,), notes=notes)


def _in_order_of(first: Source, other: Source) -> Source:
    """The other file, with its people in the order of the first."""
    wanted, offered = (pd.Index(each.coords[SAMPLE].to_numpy().astype(object)) for each in (first, other))
    if wanted.equals(offered):
        return other
    if len(unshared := wanted.symmetric_difference(offered)) or not (wanted.is_unique and offered.is_unique):
        which = f"only one has {listing(unshared, 3)}" if len(unshared) else "their IDs repeat, in another order"
        raise InputError(
            f"{other.name} has other samples than {first.name}: {which}. Files are joined along the variants, so "
            "merge them with plink2 first."
        )
    note = "The files list their samples in different orders, so they are matched by ID."
    return replace(other.isel({SAMPLE: offered.get_indexer(wanted)}), notes=(*other.notes, note))


def _check_no_variant_twice(sources: Sequence[Source]) -> None:
    """A glob easily takes in the merged file beside its chromosomes, perhaps with chr1 for 1 or the alleles swapped."""
    chromosomes = [
        name for each in sources for name in set(plain_chromosomes(pd.unique(each.coords[CHROMOSOME].values)))
    ]
    if len(set(chromosomes)) == len(chromosomes):
        return
    table = pd.concat([_identities(each).drop_duplicates() for each in sources], keys=range(len(sources)))
    if (again := table.duplicated()).any():
        variant = table[again].iloc[0]
        (earlier, row), (later, _) = table.index[(table == variant).all(axis=1)][:2]
        raise InputError(
            f"{sources[earlier].name} and {sources[later].name} overlap: both hold the variant "
            f"{sources[earlier].coords[VARIANT].values[row]}. Leave one out."
        )


def _identities(source: Source) -> pd.DataFrame:
    """A row for each variant, which is the same however a file spells it."""
    ids, chromosomes, counted, other = (
        source.coords[key].to_numpy().astype(object) for key in (VARIANT, CHROMOSOME, COUNTED, OTHER)
    )
    positions = source.coords[POSITION].to_numpy()
    # An insertion and a deletion differ only in the order of their alleles, so that order counts.
    swap = (counted > other) & (pd.Index(counted).str.len() == pd.Index(other).str.len())
    alleles = np.where(swap, [other, counted], [counted, other])
    return pd.DataFrame(dict(enumerate([ids, plain_chromosomes(chromosomes), positions, *alleles])))
