"""PLINK 1 filesets: a .bed with its .bim and .fam. A genotype is the count of the .bim's first allele."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.core.boxes import Array, Axis, Grid, Index, compact, length
from pipeline.core.location import Location
from pipeline.errors import InputError, require
from pipeline.sources import finding, genotypes
from pipeline.sources.source import Field, PackedCalls, ReadCost, Reader, Request, Source

_MAGIC = b"\x6c\x1b\x01"  # the last byte says that each variant's calls lie together
_SAMPLES_A_READ = 4096  # a variant's calls lie together, so a read of fewer samples would mostly seek
_MAPPED_BYTES = 4_000_000  # of the file at a time, since mapped pages count as the process's memory


class BedReader(Reader):
    """Reads blocks of (variant, sample), which is the file's own order."""

    is_packed = True

    def __init__(self, path: str, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype
        self.cost = ReadCost(4_000_000 + 40 * shape[1], 0.1, 20_000_000, 2e-9 / dtype.itemsize)

    def read(self, index: Index, out: Array) -> Array:
        library = require("bed_reader", "genotypes")
        variants, samples = (np.r_[each].astype(np.intp) for each in index)
        # open_bed.read would allocate a block, and an index of every variant in the file, for each read.
        decode = library.read_i8 if self.dtype == np.int8 else library.read_f32
        try:
            decode(
                self.path,
                {},
                iid_count=self.shape[1],
                sid_count=self.shape[0],
                is_a1_counted=True,
                iid_index=samples,
                sid_index=variants,
                val=out.T,
                num_threads=1,
            )
        except ValueError as error:
            raise InputError(f"Cannot read {self.path}: {error}. Restore the file.") from None
        return out

    def read_packed(self, index: Index) -> PackedCalls:
        samples, width = np.r_[index[1]], -(-self.shape[1] // 4)
        wanted = slice(samples.min() // 4, samples.max() // 4 + 1)
        codes = np.empty((length(index[0]), length(wanted)), np.uint8)
        windows = Axis.regular(self.shape[0], _MAPPED_BYTES // width)
        try:
            for number, within, places in windows.split(index[0]):
                run = windows.piece(number)
                rows = np.memmap(self.path, np.uint8, "r", len(_MAGIC) + run.start * width, (length(run), width))
                codes[places] = rows[within, wanted]
        except ValueError as error:
            raise InputError(f"Cannot read {self.path}: {error}. Restore the file.") from None
        return PackedCalls(codes, (samples - 4 * wanted.start).astype(np.int32))


def open_source(locations: Sequence[Location], request: Request) -> Source:
    require("bed_reader", "genotypes")
    stems = dict.fromkeys(replace(each, url=each.url[: -len(".bed")]) for each in locations)
    dtype = np.dtype(np.int8 if request.scale == "binomial" else np.float32)
    filesets = [_fileset(stem, dtype) for stem in stems]
    placed = [each.coords[genotypes.POSITION].to_numpy() >= 0 for each in filesets]
    parts = [
        each if kept.all() else each.isel({genotypes.VARIANT: compact(np.flatnonzero(kept))})
        for each, kept in zip(filesets, placed, strict=True)
        if kept.any()
    ]
    reason = "a negative position, which tells PLINK to leave a variant out"
    if not parts:
        raise InputError(f"Every variant of {filesets[0].name} has {reason}.")
    source = genotypes.join_variants(parts, request)
    if not (left_out := sum(int((~kept).sum()) for kept in placed)):
        return source
    files = tuple(file for each in filesets for file in each.files)
    return replace(source, files=files, notes=(*source.notes, f"Left out {left_out:,} variants with {reason}."))


def _fileset(stem: Location, dtype: np.dtype[Any]) -> Source:
    finding.check_local(stem, "A PLINK fileset")
    bed, bim, fam = files = tuple(replace(stem, url=stem.url + ending) for ending in (".bed", ".bim", ".fam"))
    for file in files:
        if not file.exists():
            raise InputError(f"{file} does not exist. A PLINK fileset is a .bed, a .bim and a .fam of one name.")
    variants = _table(bim, {0: object, 1: object, 3: np.int64, 4: object, 5: object})
    families, names = _table(fam, {0: object, 1: object}).values()
    shape, notes = (len(variants[0]), len(names)), []
    _check_bed(bed, *shape)
    if not pd.Index(names).is_unique:
        names = families + "_" + names
        notes.append(f"IDs repeat between the families of {fam}, so the samples are named FID_IID.")
    coords = genotypes.labels(
        names,
        variants[1],
        chromosome=variants[0],
        position=variants[3],
        counted_allele=variants[4],
        other_allele=variants[5],
    )
    coords[genotypes.FAMILY] = xr.Variable(genotypes.SAMPLE, families)
    dims, chunks = (genotypes.VARIANT, genotypes.SAMPLE), Grid.regular(shape, (1, _SAMPLES_A_READ))
    field = Field(genotypes.NAME, dims, chunks, dtype, BedReader(bed.path, shape, dtype))
    return Source(str(bed), {genotypes.NAME: field}, coords, files=files, notes=tuple(notes))


def _table(file: Location, columns: dict[int, type]) -> dict[int, Array]:
    """These columns, by their number. IDs stay text, even 007 and NA."""
    try:
        table = pd.read_csv(
            file.path,
            sep=r"\s+",
            header=None,
            usecols=list(columns),
            dtype=columns,
            na_filter=False,
            quoting=csv.QUOTE_NONE,
        )
    except ValueError as error:
        raise InputError(f"Cannot read {file}: {error}. It must have PLINK's six columns, and no header.") from None
    return {number: table[number].to_numpy() for number in columns}


def _check_bed(bed: Location, variants: int, samples: int) -> None:
    if bed.fs.cat_file(bed.path, 0, len(_MAGIC)) != _MAGIC:
        raise InputError(f"{bed} is no variant-major PLINK .bed file. Write it again with plink2 --make-bed.")
    size, expected = bed.fs.size(bed.path), len(_MAGIC) + variants * -(-samples // 4)
    if size != expected:
        raise InputError(
            f"{bed} has {size:,} bytes, but {samples:,} samples and {variants:,} variants take {expected:,}. "
            "It is cut short, or its .bim or .fam belongs to another file."
        )
