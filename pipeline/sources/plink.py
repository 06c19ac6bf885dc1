"""PLINK 1 filesets: a .bed with its .bim and .fam. A genotype is the count of the .bim's first allele."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pipeline.core import ranges
from pipeline.core.boxes import Array, Axis, Grid, Index, Positions, compact, length
from pipeline.core.location import Location, together
from pipeline.core.ranges import RangedFile
from pipeline.errors import InputError, require
from pipeline.sources import genotypes
from pipeline.sources.packed_calls import DECODED_CALLS, PackedReader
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
        try:
            if isinstance(run := index[0], slice) and length(wanted) == width:  # mapping pages stalls other threads
                codes = np.fromfile(self.path, np.uint8, length(run) * width, offset=len(_MAGIC) + run.start * width)
                codes = codes.reshape(length(run), width)
            else:
                codes = self._picked(index[0], wanted, width)
        except ValueError as error:
            raise InputError(f"Cannot read {self.path}: {error}. Restore the file.") from None
        return PackedCalls(codes, (samples - 4 * wanted.start).astype(np.int32))

    def _picked(self, variants: Positions, wanted: slice, width: int) -> Array:
        codes = np.empty((length(variants), length(wanted)), np.uint8)
        windows = Axis.regular(self.shape[0], _MAPPED_BYTES // width)
        for number, within, places in windows.split(variants):
            run = windows.piece(number)
            rows = np.memmap(self.path, np.uint8, "r", len(_MAGIC) + run.start * width, (length(run), width))
            codes[places] = rows[within, wanted]
        return codes


class _RangedBedReader(PackedReader):
    """For a store, which the library cannot read by ranges."""

    fetched_bytes = 8_000_000

    def __init__(self, file: RangedFile, samples: int, dtype: np.dtype[Any]) -> None:
        self.file, self.width, self.dtype = file, -(-samples // 4), dtype
        work = 2 * self.fetched_bytes + ranges.ROWS_BYTES + (2 + 2 * dtype.itemsize) * DECODED_CALLS + 40 * samples
        self.cost = ReadCost(work, 0.1, ranges.PROCESS_BYTES, 2e-9 / dtype.itemsize, True, seconds_per_packed_call=1e-9)

    def _codes(self, variants: Array, wanted: slice) -> Array:
        return self.file.rows(len(_MAGIC) + variants.astype(np.int64) * self.width + wanted.start, length(wanted))


def open_source(locations: Sequence[Location], request: Request) -> Source:
    require("bed_reader", "genotypes")
    stems = dict.fromkeys(replace(each, url=each.url[: -len(".bed")]) for each in locations)
    dtype = np.dtype(np.int8 if request.scale == "binomial" else np.float32)
    return join_filesets([_fileset(stem, dtype) for stem in stems], request)


def join_filesets(filesets: Sequence[Source], request: Request) -> Source:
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
    places = [replace(stem, url=stem.url + ending) for ending in (".bed", ".bim", ".fam")]
    bed, bim, fam = files = list(together(_member, places))
    variants = _table(bim, {0: "category", 1: object, 3: np.int64, 4: "category", 5: "category"})
    families, names, fathers, mothers = _table(fam, dict.fromkeys(range(4), object)).values()
    shape = (len(variants[0]), len(names))
    _check_bed(bed, *shape)
    names, notes = genotypes.sample_names(families, names, fam.location)
    coords = genotypes.labels(
        names,
        variants[1],
        families,
        chromosome=variants[0],
        position=variants[3],
        counted_allele=variants[4],
        other_allele=variants[5],
    )
    coords |= genotypes.founders(fathers, mothers)
    reader = BedReader(bed.location.path, shape, dtype) if stem.is_local else _RangedBedReader(bed, shape[1], dtype)
    chunks = Grid.regular(shape, (1, _SAMPLES_A_READ if stem.is_local else shape[1]))  # there a seek is a request
    fields = {genotypes.NAME: Field(genotypes.NAME, (genotypes.VARIANT, genotypes.SAMPLE), chunks, dtype, reader)}
    return Source(str(bed.location), fields, coords, files=tuple(each.pinned for each in files), notes=notes)


def _member(file: Location) -> RangedFile:
    if not file.is_file():
        raise InputError(f"{file} does not exist. A PLINK fileset is a .bed, a .bim and a .fam of one name.")
    return RangedFile.at(file)


def _table(file: RangedFile, columns: dict[int, type | str]) -> dict[int, Array]:
    """These columns, by their number. IDs stay text, even 007 and NA."""
    try:
        with file.open() as stream:
            table = pd.read_csv(
                stream,
                sep=r"\s+",
                header=None,
                usecols=list(columns),
                dtype={number: kind for number, kind in columns.items() if kind is not object},
                # As objects, pandas would look for repeats among the IDs, which takes as long as all else.
                converters={number: str for number, kind in columns.items() if kind is object},
                na_filter=False,
                quoting=csv.QUOTE_NONE,
            )
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"Cannot read {file.location}: {error}. It must have PLINK's six columns, and no header."
        ) from None
    return {number: table[number].to_numpy() for number in columns}


def _check_bed(bed: RangedFile, variants: int, samples: int) -> None:
    if bed.read(0, len(_MAGIC)) != _MAGIC:
        raise InputError(f"{bed.location} is no variant-major PLINK .bed file. Write it again with plink2 --make-bed.")
    if bed.size != (expected := len(_MAGIC) + variants * -(-samples // 4)):
        raise InputError(
            f"{bed.location} has {bed.size:,} bytes, but {samples:,} samples and {variants:,} variants take "
            f"{expected:,}. It is cut short, or its .bim or .fam belongs to another file."
        )
