"""The header of a .pgen, which says where each variant's record lies and what it holds.

pgenlib keeps this to itself, so it would not tell dosages from hard calls, nor a whole file from a cut one. The layout
is in pgen_spec.pdf of https://github.com/chrchang/plink-ng.
"""

import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.errors import InputError

# The bits of a record's type.
COMPRESSED, MULTIALLELIC, DOSAGES = 0x07, 0x08, 0x60
_MAGIC = b"\x6c\x1b"
_START = struct.Struct("<2sBIIB")
_INDEXED = (0x10, 0x11)
_FIXED_WIDTH = {0x02: (0, 0), 0x03: (0x40, 2), 0x04: (0xC0, 4)}  # mode -> record type, and bytes of dosage a sample
_BLOCK = 2**16  # variants


class Records(NamedTuple):
    samples: int
    types: Array
    starts: Array  # in the file


def read_index(path: str) -> Records:
    size = Path(path).stat().st_size
    with Path(path).open("rb") as file:
        magic, mode, variants, samples, control = _START.unpack(file.read(_START.size).ljust(_START.size))
        if magic != _MAGIC:
            raise InputError(f"{path} is no PLINK 2 .pgen file. Write it again with plink2 --make-pgen.")
        if size < _START.size or variants > size:
            raise _cut_short(path)
        if mode not in (*_INDEXED, *_FIXED_WIDTH) or control & 8:
            raise InputError(
                f"{path} has the storage mode {mode:#04x}, which cannot be read. Write it again with plink2 "
                "--make-pgen, or if it is a .bed, name it so."
            )
        if not variants or not samples:
            raise InputError(f"{path} holds no genotypes.")
        width, flag_bits = -(-samples // 4), control >> 6 == 3  # a bit a variant, for a provisional reference allele
        if mode in _FIXED_WIDTH:
            kind, dosage_bytes = _FIXED_WIDTH[mode]
            types, lengths = np.full(variants, kind, np.uint8), np.full(variants, width + dosage_bytes * samples)
            starts = _START.size + flag_bits * -(-variants // 8) + lengths.cumsum() - lengths
        else:
            offsets = _take(file, 8 * -(-variants // _BLOCK)).view("<i8")
            blocks = [
                _block(file, offset, min(_BLOCK, variants - number * _BLOCK), control, flag_bits)
                for number, offset in enumerate(offsets)
            ]
            types, starts, lengths = map(np.concatenate, zip(*blocks, strict=True))
        ends = starts + lengths
        is_ordered = starts[0] >= file.tell() and (starts[1:] >= ends[:-1]).all()
    if not is_ordered or (lengths[types & COMPRESSED == 0] < width).any():
        raise InputError(f"The header of {path} is damaged. Restore the file.")
    if size < ends[-1]:
        raise _cut_short(path, f"it has {size:,} bytes, but its {variants:,} variants take {ends[-1]:,}")
    return Records(samples, types, starts)


def _block(file: BinaryIO, offset: int, count: int, control: int, flag_bits: bool) -> tuple[Array, Array, Array]:
    """The types, starts and lengths of its records."""
    if control & 4:
        types = _take(file, count)
    else:
        pairs = _take(file, -(-count // 2))
        types = np.column_stack([pairs & 15, pairs >> 4]).ravel()[:count]
    digits = 1 + (control & 3)
    lengths = _take(file, count * digits).reshape(count, digits) @ 256 ** np.arange(digits)
    _take(file, count * (control >> 4 & 3) + flag_bits * -(-count // 8))  # counts of alleles, and flags
    return types, offset + lengths.cumsum() - lengths, lengths


def _take(file: BinaryIO, size: int) -> Array:
    if len(data := file.read(size)) < size:
        raise _cut_short(file.name)
    return np.frombuffer(data, np.uint8)


def _cut_short(path: str, how: str = "it ends within its header") -> InputError:
    return InputError(f"{path} is cut short: {how}. Copy or write it again.")
