"""VCF Zarr, as bio2zarr and sgkit write it. A genotype is the count of alleles that are not the reference."""

from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from pipeline.core.boxes import Array, Grid, Index, compose, outer_index, shape_of
from pipeline.errors import InputError
from pipeline.sources import genotypes
from pipeline.sources.packing import Packing
from pipeline.sources.source import Field, Reader, Source
from pipeline.sources.zarr_chunks import ZarrReader

CALLS = "call_genotype"
_MISSING, _ABSENT = -1, -2  # an allele that was not called; the padding of a haploid call


class _CountReader(Reader):
    def __init__(self, calls: ZarrReader) -> None:
        self.calls, self.chunks, self.ploidy = calls, Grid(calls.chunks.axes[:2]), calls.chunks.shape[2]
        work = calls.cost.work_bytes + int(
            self.chunks.cells * (3 + 2 * calls.dtype.itemsize * (1 + calls.cost.block_copies))
        )
        self.cost = replace(calls.cost, work_bytes=work, block_copies=0, seconds_per_byte=4e-9)

    def read(self, index: Index, out: Array) -> Array:
        for _, _, target in self.chunks.split(index):
            own = (*map(compose, index, target), slice(0, self.ploidy))
            calls = self.calls.read(own, np.empty(shape_of(own), self.calls.dtype))
            first = calls[..., 0]
            second = np.where(calls[..., -1] == _ABSENT, first, calls[..., -1])  # haploid counts twice, as in PLINK
            counts = (first > 0).view(np.int8) + (second > 0).view(np.int8)
            np.copyto(counts, _MISSING, where=(first | second) < 0)
            out[outer_index(target)] = counts
        return out


def holds_calls(group: zarr.Group) -> bool:
    return CALLS in group and "variant_allele" in group


def from_group(group: zarr.Group, name: str) -> Source:
    """Over (variant, sample), for `genotypes.join_variants`."""
    arrays: dict[str, Any] = dict(group.arrays())
    for needed in ("sample_id", "variant_contig", "variant_position"):
        if needed not in arrays:
            raise InputError(f"The VCF Zarr store {name} lacks {needed}. Convert it again with vcf2zarr.")
    calls = arrays[CALLS]
    if calls.ndim != 3 or calls.shape[2] > 2:
        raise InputError(f"{name}/{CALLS} has the shape {calls.shape}. Only haploid and diploid calls can be read.")
    reader = _CountReader(ZarrReader(calls, Packing(calls.dtype, {}), f"{name}/{CALLS}"))
    dims = (genotypes.VARIANT, genotypes.SAMPLE)
    field = Field(genotypes.NAME, dims, reader.chunks, np.dtype(np.int8), reader)
    contig = arrays["variant_contig"][:]
    contigs = arrays["contig_id"][:] if "contig_id" in arrays else group.attrs.get("contigs", range(contig.max() + 1))
    reference, others = _alleles(arrays["variant_allele"])
    coords = genotypes.labels(
        _text(arrays["sample_id"][:]),
        _text(arrays["variant_id"][:]) if "variant_id" in arrays else np.full(len(contig), ".", object),
        chromosome=_text(np.asarray(contigs))[contig],
        position=arrays["variant_position"][:].astype(np.int64),
        counted_allele=others,
        other_allele=reference,
    )
    return Source(name, {genotypes.NAME: field}, coords)


def _text(values: Array) -> Array:
    decoded = np.frompyfunc(lambda each: each.decode() if isinstance(each, bytes) else str(each), 1, 1)
    return np.asarray(decoded(values.astype(object)))


def _alleles(array: zarr.Array[Any]) -> tuple[Array, Array]:
    """A chunk at a time, since every row is as wide as the site with the most alleles."""
    reference, others = np.empty(array.shape[0], object), np.empty(array.shape[0], object)
    for start in range(0, array.shape[0], array.chunks[0]):
        run = slice(start, start + array.chunks[0])
        rows = _text(np.asarray(array[run]))
        reference[run] = rows[:, 0]
        others[run] = [",".join(filter(None, row[1:])) or "." for row in rows]
    return reference, others
