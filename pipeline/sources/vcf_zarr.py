"""VCF Zarr, as bio2zarr and sgkit write it. A genotype is the count of alleles that are not the reference.

A dosage is an estimate of that count, as imputation gives it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from pipeline.core.boxes import Array, Grid, Index, compose, outer_index, shape_of, whole
from pipeline.core.location import Location
from pipeline.errors import InputError, SettingsError, listing
from pipeline.sources import genotypes
from pipeline.sources.packing import Packing
from pipeline.sources.source import Field, Reader, Request, Source
from pipeline.sources.zarr_chunks import ZarrReader

CALLS = "call_genotype"
_ARRAYS = (CALLS, "call_dosage", "call_DS")  # the first that a store has is the default
VARIABLES = (genotypes.NAME, *_ARRAYS)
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


class _DosageReader(Reader):
    """A dosage that is NaN, negative or masked is a gap. Those of several alternative alleles are added."""

    def __init__(self, dosages: ZarrReader, mask: ZarrReader | None) -> None:
        self.dosages, self.mask, self.chunks = dosages, mask, Grid(dosages.chunks.axes[:2])
        self.alleles = whole(dosages.chunks.shape[2:])
        cell_bytes = 3 + dosages.dtype.itemsize * (3 + dosages.cost.block_copies)
        work = dosages.cost.work_bytes + int(self.chunks.cells * math.prod(shape_of(self.alleles)) * cell_bytes)
        self.cost = replace(dosages.cost, work_bytes=work + (mask.cost.work_bytes if mask else 0), block_copies=0)

    def read(self, index: Index, out: Array) -> Array:
        for _, _, target in self.chunks.split(index):
            own = (*map(compose, index, target), *self.alleles)
            values = self.dosages.read(own, np.empty(shape_of(own), self.dosages.dtype))
            known = values >= 0
            if self.mask:
                known &= ~self.mask.read(own, np.empty(shape_of(own), bool))
            if self.alleles:
                values, known = values.sum(axis=2, where=known), known[..., 0]
            out[outer_index(target)] = np.where(known, values, np.float32(np.nan))
        return out


def holds_calls(group: zarr.Group) -> bool:
    return "variant_allele" in group and any(each in group for each in _ARRAYS)


def from_groups(groups: Sequence[tuple[zarr.Group, str, tuple[Location, ...]]], request: Request) -> Source:
    """Each store comes with its name and its files."""
    variable, *others = request.variables or (genotypes.NAME,)
    if others:
        raise SettingsError(f"{listing([variable, *others])} hold the same genotypes. Name one of them in variables.")
    parts = [replace(_from_group(group, name, variable), files=files) for group, name, files in groups]
    source = genotypes.join_variants(parts, request)
    return replace(source, fields={variable: replace(source.fields[genotypes.NAME], name=variable)})


def _genotypes(arrays: dict[str, Any], key: str, name: str) -> Field:
    def reader_of(key: str) -> ZarrReader:
        return ZarrReader(arrays[key], Packing(arrays[key].dtype, {}), f"{name}/{key}")

    shape, dims = arrays[key].shape, (genotypes.VARIANT, genotypes.SAMPLE)
    if key == CALLS and (len(shape) != 3 or shape[2] > 2):
        raise InputError(f"{name}/{CALLS} has the shape {shape}. Only haploid and diploid calls can be read.")
    expected = (*arrays["variant_position"].shape, *arrays["sample_id"].shape)
    if shape[:2] != expected or len(shape) > 3:
        raise InputError(f"{name}/{key} has the shape {shape}, but the store's variants × samples are {expected}.")
    if key == CALLS:
        counts = _CountReader(reader_of(key))
        return Field(genotypes.NAME, dims, counts.chunks, np.dtype(np.int8), counts)
    dosages = _DosageReader(reader_of(key), reader_of(f"{key}_mask") if f"{key}_mask" in arrays else None)
    return Field(genotypes.NAME, dims, dosages.chunks, np.result_type(arrays[key].dtype, np.float32), dosages)


def _from_group(group: zarr.Group, name: str, variable: str) -> Source:
    """Over (variant, sample), for `genotypes.join_variants`."""
    arrays: dict[str, Any] = dict(group.arrays())
    for needed in ("sample_id", "variant_contig", "variant_position"):
        if needed not in arrays:
            raise InputError(f"The VCF Zarr store {name} lacks {needed}. Convert it again with vcf2zarr.")
    held = [each for each in _ARRAYS if each in arrays]
    key = held[0] if variable == genotypes.NAME else variable
    if key not in held:
        raise SettingsError(f"There is no {key} in {name}. Set variables to what it has: {listing(held)}.")
    field, notes = _genotypes(arrays, key, name), []
    if key != CALLS:
        notes.append(f"The genotypes are the dosages in {key}.")
    elif len(held) > 1 and variable == genotypes.NAME:
        notes.append(f"The genotypes are the calls in {CALLS}. To use {held[1]} instead, name it in variables.")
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
    return Source(name, {genotypes.NAME: field}, coords, notes=tuple(notes))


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
