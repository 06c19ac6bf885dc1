"""The pages of a Parquet column of lists of numbers, decoded one at a time.

Arrow can start only at the head of a row group, and rebuilds the lists number by number, which takes ten times as
long as the decompression. Where all lists are equally long, a page is just a run of the matrix. The layout is that of
https://parquet.apache.org/docs/file-format/data-pages/.
"""

import os
import zlib
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.core import thrift
from pipeline.core.boxes import Array
from pipeline.core.buffers import buffer

CODECS = {"UNCOMPRESSED": "", "SNAPPY": "snappy", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4_raw"}
ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "BYTE_STREAM_SPLIT", "RLE"}  # the last is for levels
_PLAIN, _SPLIT, _INDEXED = 0, 9, (2, 8)
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_DETAILS = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}  # the field of a page's header that describes its kind
_HEADER_BYTES = 1024


class Chunk(NamedTuple):
    """One column of one row group."""

    start: int
    stop: int
    size: int  # its count of numbers
    codec: str
    dtype: np.dtype[Any]  # as stored
    width: int
    filled: int  # the definition level of a number that is not null


class Page(NamedTuple):
    start: int  # of its body
    stored_bytes: int
    nbytes: int
    checksum: int | None
    first: int  # the place of its first number among the chunk's
    size: int
    encoding: int
    level_bytes: tuple[int, int] | None  # of repetition and definition; version 1 has them in the body
    is_compressed: bool

    @property
    def is_indexed(self) -> bool:
        return self.encoding in _INDEXED

    @property
    def work_bytes(self) -> int:
        return self.stored_bytes + self.nbytes + self.size * {_PLAIN: 4, _SPLIT: 12}.get(self.encoding, 28)


class Uneven(ValueError):
    """The list in the row `args[0]` of the group has another length."""


def pages_of(file: BinaryIO, chunk: Chunk) -> tuple[Page | None, list[Page]]:
    """The dictionary and the pages of data. Damage raises ValueError, LookupError or TypeError."""
    dictionary, pages, at, first = None, [], chunk.start, 0
    while first < chunk.size:
        file.seek(at)
        header, length = thrift.read(file.read(_HEADER_BYTES))
        kind, details = header[1], header[_DETAILS[header[1]]]
        encoding, levels = (details[4], (details[6], details[5])) if kind == _DATA_V2 else (details[2], None)
        is_compressed = bool(chunk.codec) and (kind != _DATA_V2 or details.get(7, True))
        page = Page(
            at + length, header[3], header[2], header.get(4), first, details[1], encoding, levels, is_compressed
        )
        at = page.start + page.stored_bytes
        if min(page.stored_bytes, page.nbytes, page.size) < 0 or at > chunk.stop or page.size > chunk.size:
            raise ValueError("a page lies outside its column")
        if kind == _DICTIONARY:
            dictionary = page
        elif page.size:
            pages.append(page)
            first += page.size
    return dictionary, pages


def dictionary_of(file: BinaryIO, chunk: Chunk, page: Page) -> Array:
    return np.frombuffer(_inflated(_stored(file, page), page.nbytes, chunk, page), chunk.dtype, page.size).copy()


def numbers_of(file: BinaryIO, chunk: Chunk, page: Page, dictionary: Array) -> Array:
    """With NaN for nulls. They are valid until this thread reads another page."""
    body, levels = _stored(file, page), []
    if page.level_bytes is None:
        body = _inflated(body, page.nbytes, chunk, page)
    for length in page.level_bytes or (None, None):
        size, body = (int.from_bytes(body[:4], "little"), body[4:]) if length is None else (length, body)
        levels.append(bytes(body[:size]))
        body = body[size:]
    if page.level_bytes is not None:
        body = _inflated(body, page.nbytes - sum(page.level_bytes), chunk, page)
    _check_even(levels[0], chunk, page)
    if _all_filled(levels[1], page.size, chunk.filled):
        return _decoded(body, page.size, page.encoding, chunk.dtype, dictionary)
    is_filled = _hybrid(levels[1], chunk.filled.bit_length(), page.size) == chunk.filled
    numbers = np.full(page.size, np.nan, np.result_type(chunk.dtype, np.float32))
    if count := int(is_filled.sum()):
        numbers[is_filled] = _decoded(body, count, page.encoding, chunk.dtype, dictionary)
    return numbers


def read_in_place(file: BinaryIO, chunk: Chunk, page: Page, start: int, out: Array) -> bool:
    """Fill `out` from the page's number at `start` on, if they are stored just as it holds them."""
    is_plain = page.encoding == _PLAIN and not page.is_compressed and page.checksum is None and out.dtype == chunk.dtype
    if not (is_plain and page.level_bytes and sum(page.level_bytes) + page.size * out.itemsize == page.stored_bytes):
        return False
    file.seek(page.start)
    repetition, definition = map(file.read, page.level_bytes)
    _check_even(repetition, chunk, page)
    if not _all_filled(definition, page.size, chunk.filled):
        return False
    file.seek(start * out.itemsize, os.SEEK_CUR)
    return bool(file.readinto(out.view(np.uint8).data) == out.nbytes)  # type: ignore[attr-defined]


def _check_even(levels: bytes, chunk: Chunk, page: Page) -> None:
    if (odd := _first_odd_level(levels, page.size, page.first % chunk.width, chunk.width)) is not None:
        raise Uneven(max(0, page.first + odd - 1) // chunk.width)


def _stored(file: BinaryIO, page: Page) -> memoryview:
    body = buffer("parquet page", (page.stored_bytes,), np.uint8).data
    file.seek(page.start)
    if file.readinto(body) != len(body):  # type: ignore[attr-defined]
        raise ValueError("it is cut short")
    if page.checksum is not None and zlib.crc32(body) != page.checksum % 2**32:
        raise ValueError("a page fails its checksum")
    return body


def _inflated(body: memoryview, size: int, chunk: Chunk, page: Page) -> memoryview:
    return memoryview(pa.decompress(body, size, chunk.codec)).cast("B") if page.is_compressed and size else body


def _decoded(body: memoryview, count: int, encoding: int, dtype: np.dtype[Any], dictionary: Array) -> Array:
    if encoding in _INDEXED:
        return dictionary.take(_hybrid(bytes(body[1:]), body[0], count))
    if encoding == _PLAIN:
        return np.frombuffer(body, dtype, count)
    if encoding != _SPLIT:
        raise ValueError("a page has an unknown encoding")
    joined = np.empty((count, dtype.itemsize), np.uint8)
    for place, stream in enumerate(np.frombuffer(body, np.uint8).reshape(dtype.itemsize, count)):
        joined[:, place] = stream
    return joined.view(dtype).ravel()


# Most pages of a file have the very same levels, so each pattern is decoded once.
@lru_cache(maxsize=32)
def _first_odd_level(levels: bytes, count: int, phase: int, width: int) -> int | None:
    """The repetition level is 0 where a list starts, which must be at every `width`th number and nowhere else."""
    odd = _hybrid(levels, 1, count) == 0
    odd[-phase % width :: width] ^= True
    return int(odd.argmax()) if odd.any() else None


@lru_cache(maxsize=32)
def _all_filled(levels: bytes, count: int, filled: int) -> bool:
    return bool((_hybrid(levels, filled.bit_length(), count) == filled).all())


def _hybrid(data: bytes, bits: int, count: int) -> Array:
    """Small integers, stored as runs that either repeat one of them or pack eight into `bits` bytes."""
    packed, runs, at, total, size = [], [], 0, 0, (bits + 7) // 8
    while total < count:
        header, at = thrift.read_varint(data, at)
        if header & 1:
            length, stop = 8 * (header >> 1), at + bits * (header >> 1)
            packed.append(data[at:stop])
        else:
            length, stop = header >> 1, at + size
            runs.append((total, length, int.from_bytes(data[at:stop], "little")))
        at, total = stop, total + length
    unpacked = _unpacked(b"".join(packed), bits)
    if not runs and len(unpacked) >= count:
        return unpacked[:count]
    values, done, used = np.zeros(count, unpacked.dtype), 0, 0
    for start, length, value in (*runs, (count, 0, 0)) if bits else ():
        literal = max(0, start - done)
        values[done:start], values[start : start + length] = unpacked[used : used + literal], value
        done, used = start + length, used + literal
    return values


def _unpacked(data: bytes, bits: int) -> Array:
    groups = -(-len(data) // max(bits, 1))
    padded = data + bytes(bits + 8)  # each integer is cut from the eight bytes at which it starts
    values = np.empty((groups, 8), np.min_scalar_type(2**bits - 1))
    for place in range(8):
        words = np.ndarray((groups,), "<u8", padded, place * bits // 8, (bits,))
        values[:, place] = (words >> (place * bits % 8)) & (2**bits - 1)
    return values.ravel()
