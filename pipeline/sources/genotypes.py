"""What the genotype formats share: their labels, their missing calls, and the joining of chromosomes."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.core.boxes import Array, Index
from pipeline.errors import InputError, listing
from pipeline.sources.joining import concatenate
from pipeline.sources.source import Field, Reader, Request, Source

NAME, SAMPLE, VARIANT = "genotype", "sample", "variant"
CHROMOSOME, POSITION, COUNTED, OTHER = "chromosome", "position", "counted_allele", "other_allele"
_LABEL_BYTES = 250  # of a variant's or a sample's labels as Python objects, while they are parsed and joined
_NOT_AUTOSOMES = {"X", "Y", "XY", "M", "MT"}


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


def labels(samples: Array, variants: Array, **about_variants: Array) -> dict[str, xr.Variable]:
    columns = {VARIANT: variants, **about_variants}
    return {SAMPLE: xr.Variable(SAMPLE, samples)} | {name: xr.Variable(VARIANT, each) for name, each in columns.items()}


def join_variants(sources: Sequence[Source], request: Request) -> Source:
    """One source over (sample, variant). Its blocks are transposed views, as files hold a variant at a time."""
    first = sources[0]
    for each in sources[1:]:
        if not np.array_equal(each.coords[SAMPLE].values, first.coords[SAMPLE].values):
            raise InputError(
                f"{each.name} has other samples than {first.name}, or the same in another order. Files are joined "
                "along the variants, so merge or sort them with plink2 first."
            )
    _check_no_variant_twice(sources)
    joined = concatenate(sources, VARIANT)
    field = with_gaps(joined.fields[NAME], request)
    field = beside(field, _LABEL_BYTES * sum(field.shape))
    notes = joined.notes
    names = pd.unique(joined.coords[CHROMOSOME].values)
    if unusual := [name for name in names if name.upper().removeprefix("CHR") in _NOT_AUTOSOMES]:
        notes += (f"The input has variants on {listing(unusual)}. To leave them out, select by chromosome.",)
    fields = {NAME: field.transpose((SAMPLE, VARIANT))}
    return replace(joined, fields=fields, kind="genotypes", sample_dims=(SAMPLE,), notes=notes)


def _check_no_variant_twice(sources: Sequence[Source]) -> None:
    """A glob easily takes in the merged file beside its chromosomes."""
    chromosomes = [name for each in sources for name in pd.unique(each.coords[CHROMOSOME].values)]
    if len(set(chromosomes)) == len(chromosomes):
        return
    keys = (VARIANT, CHROMOSOME, POSITION, COUNTED, OTHER)
    tables = (pd.DataFrame({key: each.coords[key].values for key in keys}).drop_duplicates() for each in sources)
    table = pd.concat(tables, keys=range(len(sources)))
    if (again := table.duplicated()).any():
        variant = table[again].iloc[0]
        earlier, later = (sources[number].name for number, _ in table.index[(table == variant).all(axis=1)][:2])
        raise InputError(f"{earlier} and {later} overlap: both hold the variant {variant[VARIANT]}. Leave one out.")
