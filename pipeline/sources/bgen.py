"""BGEN files. A genotype is the expected count of the alleles that are not the variant's first."""

import math
import sqlite3
import struct
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline.core.boxes import Array, Grid, Index
from pipeline.core.location import Location
from pipeline.errors import InputError, require
from pipeline.sources import finding, genotypes
from pipeline.sources.handles import handle_of
from pipeline.sources.source import Field, ReadCost, Reader, Request, Source

_START = struct.Struct("<4I4s")
_MAGIC = (b"bgen", bytes(4))
_LEAST_VARIANT_BYTES = 16
_FILTERS = threading.Lock()  # those of the warnings belong to the whole process


class _OpenFile:
    """Finds a variant by its offset, as unpickling one does.

    To find one by its number, the library would scan the whole file in each thread, and hold all of its labels.
    """

    def __init__(self, path: str) -> None:
        self.file = _open(path)
        with _FILTERS, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "pickling BgenVar")
            self.make, (self.stream, _, *self.form) = next(self.file).__reduce__()

    def variant(self, offset: int) -> Any:
        return self.make(self.stream, offset, *self.form)


class BgenReader(Reader):
    """Reads blocks of (variant, sample). A variant is compressed whole, so all of its samples are decoded."""

    def __init__(self, path: str, samples: int, offsets: Array, most_alleles: int) -> None:
        self.path, self.offsets = path, offsets
        chances = math.comb(most_alleles + 1, 2) + 1  # of one sample
        self.cost = ReadCost(1_000_000 + samples * (100 + 16 * chances), 0, 20_000_000, (8e-9 + 2e-5 / samples) / 4)

    def read(self, index: Index, out: Array) -> Array:
        with _errors(self.path):
            file = handle_of(self, lambda: _OpenFile(self.path))
            for row, offset in zip(out, self.offsets[index[0]].tolist(), strict=True):
                row[:] = self._dosages(file.variant(offset))[index[1]]
        return np.clip(out, 0, 2, out=out)  # rounding must not make a gap of 0, or too much of 2

    def _dosages(self, variant: Any) -> Any:
        ploidy, alleles = variant.ploidy, len(variant.alleles)
        fewest, most = int(ploidy.min()), int(ploidy.max())
        if fewest == most == alleles == 2 and not variant.is_phased:
            return variant.alt_dosage
        if most > 2:
            raise InputError(f"{self.path} has a ploidy of {most}. Only haploid and diploid calls can be read.")
        chances, dosages = variant.probabilities, np.full(len(ploidy), np.nan, np.float32)
        for copies in range(max(1, fewest), most + 1):
            counts = _counts(alleles, copies, variant.is_phased)
            np.copyto(dosages, chances[:, : len(counts)] @ counts, where=ploidy == copies)
        return dosages


def _counts(alleles: int, ploidy: int, phased: bool) -> Array:
    """What each of a sample's probabilities adds to its dosage. A haploid counts twice, as in PLINK."""
    if phased or ploidy == 1:  # of each allele, for one haplotype after another
        counts = [(allele > 0) * 2 / ploidy for allele in range(alleles)] * ploidy
    else:  # of each pair, in the order of a VCF's likelihoods
        counts = [(first > 0) + (second > 0) for second in range(alleles) for first in range(second + 1)]
    return np.array(counts, np.float32)


def _open(path: str) -> Any:
    try:
        return require("bgen", "genotypes").BgenReader(path, delay_parsing=True)
    except sqlite3.Error as error:
        raise InputError(f"Cannot read {path}.bgi: {error}. Remove it, since it is not needed.") from None


@contextmanager
def _errors(path: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(f"Cannot read {path}, which is cut short or damaged: {error}. Restore the file.") from None


def open_source(locations: Sequence[Location], request: Request) -> Source:
    return genotypes.join_variants([_file(each) for each in dict.fromkeys(locations)], request)


def _file(location: Location) -> Source:
    finding.check_local(location, "A .bgen file")
    _check_start(location)
    with _errors(location.path), _open(location.path) as file:
        shape = (file.header.nvariants, file.header.nsamples)
        own = np.array(file.samples, object) if file.header.has_sample_ids else None
        variants, end = _variants(file, shape[0])
    if (size := location.fs.size(location.path)) != end:
        problem = "is cut short" if size < end else "holds more than its header says"
        raise InputError(f"{location} {problem}: it has {size:,} bytes, but its {shape[0]:,} variants take {end:,}.")
    most_alleles = 2 + max(each.count(",") for each in set(variants["others"]))
    listed = replace(location, url=location.url[: -len(".bgen")] + ".sample")
    files, families, notes = [location], None, []
    if listed.exists():
        families, names = _listed_samples(listed, location, shape[1], own)
        files.append(listed)
    elif own is not None:
        names = own
    else:
        names = np.arange(1, shape[1] + 1).astype(str).astype(object)
        notes.append("The samples are numbered from 1, since a .bgen has no IDs, and no .sample of the same name.")
    names, renamed = genotypes.sample_names(families, names, listed)
    if most_alleles > 2:
        notes.append("At variants with more than two alleles, all but the first are counted together.")
    coords = genotypes.labels(
        names,
        variants["id"],
        families,
        chromosome=variants["chromosome"],
        position=variants["position"],
        counted_allele=variants["others"],
        other_allele=variants["first"],
    )
    dims, chunks = (genotypes.VARIANT, genotypes.SAMPLE), Grid.regular(shape, (1, shape[1]))
    reader = BgenReader(location.path, shape[1], variants["offset"], most_alleles)
    field = Field(genotypes.NAME, dims, chunks, np.dtype(np.float32), reader)
    return Source(str(location), {genotypes.NAME: field}, coords, files=tuple(files), notes=(*notes, *renamed))


def _check_start(location: Location) -> None:
    """The library would allocate whatever the header asks for."""
    start = location.fs.cat_file(location.path, 0, _START.size).ljust(_START.size)
    offset, _, variants, samples, magic = _START.unpack(start)
    if magic not in _MAGIC:
        raise InputError(f"{location} is no .bgen file. Write it again, as plink2 --export bgen-1.2 does.")
    if not variants or not samples:
        raise InputError(f"{location} holds no genotypes.")
    if location.fs.size(location.path) < offset + _LEAST_VARIANT_BYTES * variants:
        raise InputError(f"{location} is cut short: it is too small for its {variants:,} variants. Copy it again.")


def _variants(file: Any, count: int) -> tuple[dict[str, Array], int]:
    """Their labels and offsets, and where the last one ends."""
    ids, chromosomes, first, others = (np.empty(count, object) for _ in range(4))
    positions, offsets, end = np.empty(count, np.int64), np.empty(count, np.int64), 0
    for number, each in zip(range(count), file, strict=False):
        ids[number] = each.rsid if each.rsid not in ("", ".") else each.varid or "."
        one, *rest = each.alleles
        # Interned, so that a chromosome or an allele is in memory once.
        chromosomes[number], first[number], others[number] = map(sys.intern, (each.chrom, one, ",".join(rest) or "."))
        positions[number], offsets[number], end = each.pos, each.fileoffset, each.next_variant_offset
    labels = {"id": ids, "chromosome": chromosomes, "position": positions, "first": first, "others": others}
    return labels | {"offset": offsets}, end


def _listed_samples(file: Location, bgen: Location, count: int, own: Array | None) -> tuple[Array | None, Array]:
    """The families, if any, and the IDs in an Oxford .sample. `own` are the IDs in the .bgen."""
    try:
        with Path(file.path).open(encoding="utf-8-sig") as text:
            rows = [cells[:2] for cells in map(str.split, text) if cells]
    except UnicodeError as error:
        raise InputError(f"Cannot read {file}: {error}. Save it as UTF-8.") from None
    if len(rows) < 2 or rows[1][0] != "0" or rows[0][0] == "0":
        raise InputError(
            f"Cannot read {file}. It must start with two lines of header: the names, and the types, from 0."
        )
    if len(rows) - 2 != count:
        raise InputError(
            f"{file} lists {len(rows) - 2:,} samples, but {bgen} holds {count:,}. It is cut short, or belongs to "
            "another file."
        )
    first, second = (np.array([row[place] for row in rows[2:]], object) for place in (0, -1))
    families, names = (first, second) if rows[0][-1].upper() == "ID_2" else (None, first)
    for spelling in (names, first + "_" + second) if own is not None else ():
        if pd.Index(own).isin(spelling).all() and not np.array_equal(np.asarray(own), spelling):
            raise InputError(f"{file} lists the samples of {bgen} in another order. Restore it, or remove it.")
    return families, names
