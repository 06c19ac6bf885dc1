"""Reading a Zarr array's chunks, which takes most of a fit's time beside the arithmetic.

The usual codecs decode straight into a reused block, which saves zarr-python's two copies.
Everything else (shards, filters) goes through zarr-python.
"""

import asyncio
import functools
import io
import itertools
import lzma
import math
import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from gzip import BadGzipFile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numcodecs
import numpy as np
import zarr
import zstandard
from numcodecs.compat import ensure_contiguous_ndarray
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import LocalStore, MemoryStore, WrapperStore, ZipStore

from pipeline.core import ranges
from pipeline.core.boxes import Array, Grid, Index, outer_index, shape_of, whole
from pipeline.core.buffers import buffer
from pipeline.core.location import together
from pipeline.errors import InputError
from pipeline.sources.compressed import decode_in_place, decoded_size, is_one_frame
from pipeline.sources.packing import Packing
from pipeline.sources.source import ReadCost, Reader

_FETCH_BYTES = 32_000_000  # of chunks requested at once from an object store
_MOST_REQUESTS = 64
_TEXT_CHUNKS = 5  # looked at to see how long labels are
# Of the Python objects that plan a read: ours for each chunk along one dimension, and zarr-python's for each chunk.
_PIECE_BYTES, _ZARR_PLAN_BYTES = 400, 3000
_DECODING_ERRORS = (RuntimeError, ValueError, EOFError, IndexError, zlib.error, lzma.LZMAError, BadGzipFile)
_DIRECT_CODECS = {"zstd": numcodecs.Zstd, "blosc": numcodecs.Blosc, "gzip": numcodecs.GZip}
# Tiny chunks are read by one thread at a time. Each takes less time than threads would take to hand over the GIL.
_TINY_BYTES, _tiny_reads = 16_000, threading.Lock()
_STREAM_BYTES = 2**20  # decoded at a time, of the part of a chunk that is not wanted
_TINY_BATCH = 64  # decoded in one call

_Part = tuple[tuple[str, Index, Index], Any]


class _Encoding(NamedTuple):
    codec: Any  # None: not compressed
    dtype: np.dtype[Any]
    fortran_order: bool


class _Chain(NamedTuple):
    """Filters and a compressor of format 2. Through zarr-python, only ten chunks would be fetched at once."""

    codecs: tuple[Any, ...]
    codec_id: str = "chain"

    def decode(self, data: Any) -> Any:
        for codec in reversed(self.codecs):
            data = codec.decode(data)
        return ensure_contiguous_ndarray(data)


def _is_remote(store: Any) -> bool:
    """Whether chunks are worth asking for several at once, as they are from Icechunk even on a disk."""
    if isinstance(store, WrapperStore):
        return _is_remote(store._store)
    return bool(getattr(store, "is_remote", not isinstance(store, LocalStore | MemoryStore | ZipStore)))


def _direct_encoding(array: zarr.Array[Any]) -> _Encoding | None:
    metadata: Any = array.metadata
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        return None
    if metadata.zarr_format == 2:
        if metadata.filters and not _is_remote(array.store):
            return None
        codec = _Chain((*array.filters, *array.compressors)) if metadata.filters else metadata.compressor
        return _Encoding(codec, array.dtype, metadata.order == "F")
    serializer, *compressors = (codec.to_dict() for codec in metadata.codecs)
    names = [each["name"] for each in compressors]
    if serializer["name"] != "bytes" or len(names) > 1 or not _DIRECT_CODECS.keys() >= set(names):
        return None
    order: Literal["<", ">"] = ">" if serializer.get("configuration", {}).get("endian") == "big" else "<"
    return _Encoding(_DIRECT_CODECS[names[0]]() if names else None, array.dtype.newbyteorder(order), False)


def _text_codecs(array: zarr.Array[Any]) -> list[Any] | None:
    """Those that decode a chunk of text as this package and xarray write it, in their order."""
    metadata: Any = array.metadata
    names = [codec.to_dict()["name"] for codec in metadata.codecs] if metadata.zarr_format == 3 else []
    return [numcodecs.Zstd(), numcodecs.VLenUTF8()] if names == ["vlen-utf8", "zstd"] and array.ndim else None


class ZarrReader(Reader):
    def __init__(self, array: zarr.Array[Any], packing: Packing, name: str) -> None:
        self.array, self.packing, self.name = array, packing, name
        self.chunks = Grid.regular(array.shape, array.chunks)
        self.dtype = packing.dtype
        self.encoding = _direct_encoding(array)
        self.chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
        unpacking = 2 * math.prod(array.chunks) * self.dtype.itemsize if packing else 0
        remote = _is_remote(array.store)
        resident = ranges.PROCESS_BYTES * remote
        if self.encoding is None:
            copies = 3 + bool(packing) + _ZARR_PLAN_BYTES / max(self.chunk_bytes, 1)
            self.cost = ReadCost(4 * self.chunk_bytes, copies, resident, 2.5e-9, remote, in_chunks=True)
        else:
            fetched = 2 * max(self.chunk_bytes, _FETCH_BYTES) if remote else self.chunk_bytes
            # Other codecs cannot decode into our buffer, and make two copies on the way.
            streamed = self.encoding.codec is not None and self.encoding.codec.codec_id not in ("zstd", "blosc")
            in_place = self._decodes_as_stored and array.chunks[1:] == array.shape[1:]
            work = fetched + self.chunk_bytes * (1 + 2 * streamed) + unpacking
            work += _TINY_BATCH * (3 * self.chunk_bytes + unpacking) * (self.chunk_bytes < _TINY_BYTES)
            copies = _PIECE_BYTES * max(self.chunks.counts) / max(self.chunks.count * self.chunk_bytes, 1)
            seconds = 1.2e-9 + 1e-4 / self.chunk_bytes
            self.cost = ReadCost(work, copies, resident, seconds, remote, self.chunk_bytes * in_place, in_chunks=True)

    @property
    def _decodes_as_stored(self) -> bool:
        encoding = self.encoding
        return bool(encoding and not self.packing and not encoding.fortran_order and encoding.dtype == self.dtype)

    @property
    def _is_large_zstd(self) -> bool:
        """Whether a chunk is Zstandard, and large enough to be worth decoding without a second buffer."""
        is_zstd = self.encoding is not None and isinstance(self.encoding.codec, numcodecs.Zstd)
        return is_zstd and self.chunk_bytes > _STREAM_BYTES

    def read(self, index: Index, out: Array) -> Array:
        if out.dtype == object and (codecs := _text_codecs(self.array)):
            return self._read_text(index, out, codecs)
        if self.encoding is None:
            return self._read_through_zarr(index)
        if (path := self._file_of(index)) and decode_in_place(path, out):
            return out
        is_tiny = self.chunk_bytes < _TINY_BYTES
        fill = self._fill_in_batches if is_tiny and isinstance(self.encoding.codec, numcodecs.Zstd) else self._fill
        with _tiny_reads if is_tiny and not self.cost.remote else nullcontext():
            fill(out, self._stored_parts(index), self.encoding)
        return out

    def _file_of(self, index: Index) -> Path | None:
        """If the block is just one large chunk of Zstandard, on a disk, and is wanted as it is stored."""
        array, store = self.array, self.array.store
        is_box = all(isinstance(each, slice) for each in index) and shape_of(index) == array.chunks
        if not (is_box and self._is_large_zstd and self._decodes_as_stored and isinstance(store, LocalStore)):
            return None
        (place, _, _), *others = self.chunks.split(index)
        return None if others else store.root / array.store_path.path / array.metadata.encode_chunk_key(place)

    def _stored_parts(self, index: Index) -> Iterator[_Part]:
        """Each chunk's key, the cells wanted of it and their places in the block, with its stored bytes."""
        # Never a list, since a block may have millions of tiny chunks. Only the fetching runs a little ahead.
        key_of = self.array.metadata.encode_chunk_key
        parts, ahead = itertools.tee((key_of(place), inner, outer) for place, inner, outer in self.chunks.split(index))
        return zip(parts, self._fetch(key for key, _, _ in ahead), strict=True)

    def _read_text(self, index: Index, out: Array, codecs: list[Any]) -> Array:
        """zarr-python would turn the strings into NumPy's own, and turning them back takes as long again."""
        for (key, within, target), stored in self._stored_parts(index):
            if stored is None:
                out[outer_index(target)] = self.array.fill_value
                continue
            try:
                chunk = functools.reduce(lambda data, codec: codec.decode(data), codecs, stored)
                out[outer_index(target)] = chunk.reshape(self.array.chunks)[outer_index(within)]
            except _DECODING_ERRORS as error:
                raise self._damaged(key, error) from None
        return out

    def _fill(self, out: Array, parts: Iterable[_Part], encoding: _Encoding) -> None:
        for (key, within, target), stored in parts:
            if stored is None:  # a store omits chunks that hold only the fill value
                out[outer_index(target)] = self.packing.unpack(np.full(1, self.array.fill_value or 0, self.array.dtype))
            elif (place := self._place_in(out, within, target, stored)) is not None:
                if place.nbytes == self.chunk_bytes:
                    self._decode(key, stored, place, encoding)
                else:
                    self._decode_start(key, stored, place)
            else:
                shape, order = self.array.chunks, encoding.fortran_order
                chunk = buffer("chunk", shape[::-1] if order else shape, encoding.dtype)
                self._decode(key, stored, chunk, encoding)
                out[outer_index(target)] = self.packing.unpack((chunk.T if order else chunk)[outer_index(within)])

    def _fill_in_batches(self, out: Array, parts: Iterable[_Part], encoding: _Encoding) -> None:
        """Setting Zstandard up takes five times as long as decoding a tiny chunk, and its frames can be joined."""
        held = ((where, None if stored is None else stored.copy()) for where, stored in parts)
        while batch := list(itertools.islice(held, _TINY_BATCH)):
            chunks = self._decoded_together([stored for _, stored in batch], encoding)
            if chunks is None:  # one at a time, an absent chunk is filled in and a damaged one is named
                self._fill(out, batch, encoding)
                continue
            for ((_, within, target), _), chunk in zip(batch, self.packing.unpack(chunks), strict=True):
                out[outer_index(target)] = chunk[outer_index(within)]

    def _decoded_together(self, frames: list[Any], encoding: _Encoding) -> Array | None:
        """The chunks, along a new first dimension. None unless each is there, whole and of the right size."""
        if any(each is None or decoded_size("zstd", each) != self.chunk_bytes for each in frames):
            return None
        try:
            values = np.frombuffer(encoding.codec.decode(np.concatenate(frames)), encoding.dtype)
            if encoding.fortran_order:
                return np.moveaxis(values.reshape((*self.array.chunks, len(frames)), order="F"), -1, 0)
            return values.reshape(len(frames), *self.array.chunks)
        except _DECODING_ERRORS:
            return None

    def text_bytes(self) -> int:
        """For an array of text: the mean size of one entry, in the fullest of a few chunks."""
        if self.dtype.kind in "SU" or not self.chunks.count:
            return int(self.dtype.itemsize)
        numbers = np.unique(np.linspace(0, self.chunks.count - 1, _TEXT_CHUNKS).astype(int)).tolist()
        return max(self._decoded_bytes(each) // math.prod(shape_of(self.chunks.box(each))) for each in numbers)

    def _decoded_bytes(self, number: int) -> int:
        """From the chunk's header if that tells, since decoding it might already pass the memory limit."""
        metadata: Any = self.array.metadata
        compressors: Any = self.array.compressors
        if not self.array.shards:
            codecs = [c.codec_id if metadata.zarr_format == 2 else c.to_dict()["name"] for c in compressors]
            stored = next(self._fetch(iter([metadata.encode_chunk_key(self.chunks.place(number))])))
            if stored is None or not codecs:
                return 0 if stored is None else int(stored.size)
            with suppress(ValueError):  # reading it will name the damage
                if size := decoded_size(codecs[-1], stored):
                    return size
        return sum(map(len, self._read_through_zarr(self.chunks.box(number)).flat))

    def _place_in(self, out: Array, within: Index, target: Index, stored: Array) -> Array | None:
        """The part of the block that is laid out exactly like the stored chunk or its start, if there is one."""
        if not (self._decodes_as_stored and all(isinstance(each, slice) for each in (*within, *target))):
            return None
        shape, chunk = shape_of(within), self.array.chunks
        fits = shape == chunk or (
            self._is_large_zstd and within == whole((shape[0], *chunk[1:])) and is_one_frame(stored)
        )
        return out[target] if fits and out[target].flags.c_contiguous else None

    def _fetch(self, keys: Iterator[str]) -> Iterator[Any]:
        store, folder = self.array.store, self.array.store_path
        if isinstance(store, LocalStore):
            root = str(store.root / folder.path)
            yield from (_read_file(f"{root}/{key}") for key in keys)
            return

        async def together(batch: tuple[str, ...]) -> list[Any]:
            return await asyncio.gather(*((folder / key).get(default_buffer_prototype()) for key in batch))

        at_once = min(_MOST_REQUESTS, max(1, _FETCH_BYTES // self.chunk_bytes))
        while batch := tuple(itertools.islice(keys, at_once)):
            yield from (None if each is None else each.as_numpy_array() for each in sync(together(batch)))

    def _decode(self, key: str, stored: Array, out: Array, encoding: _Encoding) -> None:
        target, codec = out.reshape(-1).view(np.uint8), encoding.codec
        try:
            if codec is not None and decoded_size(codec.codec_id, stored) == target.size:
                codec.decode(stored, target)
                return
            decoded = stored if codec is None else np.frombuffer(codec.decode(stored), np.uint8)
            if decoded.size != target.size:
                raise ValueError(f"it holds {decoded.size:,} bytes instead of {target.size:,}")
            target[:] = decoded
        except Exception as error:  # each codec has its own kinds
            raise self._damaged(key, error) from None

    def _decode_start(self, key: str, stored: Array, out: Array) -> None:
        """Spares the array's last chunk a buffer of its own. The rest is decoded too, to check its size and sum."""
        decoder, rest = (
            zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX),
            bytearray(_STREAM_BYTES),
        )
        try:
            with decoder.stream_reader(stored.data) as stream:
                size = stream.readinto(out.reshape(-1).view(np.uint8).data)
                while count := stream.readinto(rest):
                    size += count
            if size != self.chunk_bytes:
                raise ValueError(f"it holds {size:,} bytes instead of {self.chunk_bytes:,}")
        except (zstandard.ZstdError, ValueError) as error:
            raise self._damaged(key, error) from None

    def _read_through_zarr(self, index: Index) -> Array:
        files = Grid.regular(self.array.shape, self.array.shards or self.array.chunks)
        keys = {place: self.array.metadata.encode_chunk_key(place) for place, _, _ in files.split(index)}
        shards = list(keys.values()) if self.array.shards else []
        for key, is_empty in zip(shards, (together if self.cost.remote else map)(self._is_empty, shards), strict=True):
            if is_empty:  # zarr-python takes such a shard for an absent one
                raise self._damaged(key, ValueError("it is empty"))
        try:
            return self.packing.unpack(np.asarray(self.array.oindex[index] if index else self.array[...]))
        except InputError:
            raise
        except _DECODING_ERRORS:  # zarr-python does not name the chunk, so each is tried alone
            for place, key in keys.items():
                try:
                    for inner, _, _ in self.chunks.split(files.box_at(place)):
                        self.array[self.chunks.box_at(inner)]
                except _DECODING_ERRORS as error:
                    raise self._damaged(key, error) from None
            raise

    def _is_empty(self, key: str) -> bool:
        try:
            return bool(sync(self.array.store.getsize((self.array.store_path / key).path)) == 0)
        except FileNotFoundError:
            return False

    def _damaged(self, key: str, error: Exception) -> InputError:
        return InputError(f"The chunk {self.name}/{key} is damaged ({error}). Restore or rewrite it.")


def _read_file(path: str) -> Array | None:
    try:
        with io.FileIO(path) as file:
            stored = buffer("encoded", (os.fstat(file.fileno()).st_size,), np.uint8)
            filled = 0
            while filled < stored.size and (count := file.readinto(stored[filled:].data)):
                filled += count
            return stored[:filled]
    except FileNotFoundError:
        return None
