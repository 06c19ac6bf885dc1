"""A file at any location, read by ranges. A read gives the bytes of the file as it was opened, or an error."""

import asyncio
import gc
import io
import re
import threading
import uuid
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, cast

import numpy as np
from fsspec.asyn import get_loop, sync
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.core import retries
from pipeline.core.boxes import Array, even_slices
from pipeline.core.location import Location, storage_errors, version_of
from pipeline.errors import InputError, PipelineWarning

REQUEST_BYTES = 2_000_000  # a longer range is cut up, since one connection is slow
_AT_ONCE = 16  # requests of one read
_GAP_BYTES = 64_000  # are cheaper to fetch than to skip
_PAGE_BYTES, _PAGES = 131_072, 128  # small reads, as of a format's metadata, go through a cache of pages
# The memory of reading from a store: its libraries and the pages in each process, and buffers for each reading thread.
PROCESS_BYTES = 70_000_000 + _PAGE_BYTES * _PAGES
THREAD_BYTES = 500_000 * _AT_ONCE
ROWS_BYTES = THREAD_BYTES + 2 * REQUEST_BYTES * _AT_ONCE  # the same, with `rows`
AHEAD_BYTES = 8_000_000  # that an open file may hold
_pausing = threading.Lock()
_pauses: list[bool] = []  # one for each, saying whether the collector was on before the first
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")

Buffer = Any  # writable and contiguous, such as an array


class _Reply(NamedTuple):
    size: int  # of the whole file
    version: str
    body: Any


@dataclass(frozen=True)
class RangedFile:
    """It holds no handle, so it can be pickled, and shared by threads."""

    location: Location
    size: int
    version: str  # such as an ETag. None is kept of a local file, whose time can differ between machines
    opening: str  # tells the cached pages of this file from those of an earlier one

    @classmethod
    def at(cls, location: Location) -> Self:
        """Takes one request."""
        with storage_errors(location):
            try:
                if location.is_local:
                    size, version = Path(location.path).stat().st_size, ""
                else:
                    size, version = sync(get_loop(), _identity, location, location.fs)
            except FileNotFoundError:
                raise InputError(f"The file {location} does not exist. Check the path.") from None
        if location.is_web and size and not version:
            message = f"The server of {location.parent} sends no ETag or date, so a file that changes goes unnoticed."
            warnings.warn(message, PipelineWarning, stacklevel=2)
        return cls(location, size, version, uuid.uuid4().hex)

    @property
    def pinned(self) -> Location:
        """For a source's `files`."""
        return replace(self.location, version=self.version and f"{self.size} {self.version}")

    def open(self) -> BinaryIO:
        """A seekable file for one thread, as h5py or pandas takes it. Opening it costs nothing."""
        return Path(self.location.path).open("rb") if self.location.is_local else cast(BinaryIO, _Stream(self))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """As a slice, it ends with the file."""
        data = bytearray(max(0, min(self.size, self.size if stop is None else stop) - start))
        self.fill([(start, data)])
        return bytes(data)

    def fill(self, pieces: Iterable[tuple[int, Buffer]]) -> None:
        """Fill each buffer with the bytes from its offset on. Many requests are in flight at once."""
        self._run(_cut_up(pieces))

    def start_fill(self, pieces: Iterable[tuple[int, Buffer]]) -> Future[None]:
        """`fill` for a caller that must not wait."""
        if self.location.is_local:
            return asyncio.run_coroutine_threadsafe(asyncio.to_thread(self.fill, pieces), get_loop())
        return asyncio.run_coroutine_threadsafe(self._fetch_all(self.location.fs, _cut_up(pieces)), get_loop())

    def rows(self, starts: Array, width: int, out: Array | None = None) -> Array:
        """So many bytes from each of these offsets, as rows of bytes. Those that lie close are fetched together."""
        rows = np.empty((len(starts), width), np.uint8) if out is None else out
        if not rows.size:
            return rows
        if (np.diff(starts) == width).all():
            self.fill([(starts[0], rows)])
            return rows
        if width >= REQUEST_BYTES:
            self.fill(zip(starts, rows, strict=True))
            return rows

        def spread(places: Array, first: int, fetched: Array) -> None:
            rows[places] = sliding_window_view(fetched, width)[starts[places] - first]

        def pieces() -> Iterator[_Piece]:
            order = np.argsort(starts, kind="stable")
            apart = (np.diff(starts[order]) > width + _GAP_BYTES) | (np.diff(starts[order] // REQUEST_BYTES) > 0)
            for places in np.split(order, np.flatnonzero(apart) + 1):
                first, last = int(starts[places[0]]), int(starts[places[-1]])
                fetched = np.empty(last + width - first, np.uint8)
                yield _Piece(first, len(fetched), fetched.data, partial(spread, places, first, fetched))

        self._run(pieces())
        return rows

    def _run(self, pieces: Iterator["_Piece"]) -> None:
        """The pieces are made only as their turn comes, so their memory is bounded."""
        if not self.location.is_local:
            sync(get_loop(), self._fetch_all, self.location.fs, pieces)
            return
        with storage_errors(self.location), self.open() as file:
            for piece in pieces:
                file.seek(piece.start)
                if cast(io.BufferedReader, file).readinto(piece.target) < piece.size:
                    raise self._cut_short(piece)
                piece.then()

    async def _fetch_all(self, fs: Any, pieces: Iterator["_Piece"]) -> None:
        with storage_errors(self.location):
            try:
                await _several_at_once(partial(self._fetch, fs), pieces)
            except FileNotFoundError:
                raise self._replaced() from None

    async def _fetch(self, fs: Any, piece: "_Piece") -> None:
        async def attempt() -> None:
            async with _reply(self.location, fs, piece.start, piece.start + piece.size) as reply:
                if (reply.size, reply.version) != (self.size, self.version):
                    raise self._replaced()
                filled = 0
                while data := await retries.of_body(reply.body.read(piece.size - filled or 1)):
                    if filled == piece.size:
                        raise retries.ignores_ranges(self.location)
                    piece.target[filled : filled + len(data)] = data
                    filled += len(data)
                if filled < piece.size:
                    raise retries.BrokenReplyError(f"{filled:,} of {piece.size:,} bytes")

        if piece.start + piece.size > self.size:
            raise self._cut_short(piece)
        await retries.retried(attempt)
        piece.then()

    def _cut_short(self, piece: "_Piece") -> InputError:
        return InputError(
            f"{self.location} is cut short: it ends before byte {piece.start + piece.size:,}. Restore the file."
        )

    def _replaced(self) -> InputError:
        return InputError(f"{self.location} changed while it was being read. Run again once it is complete.")


class _Piece(NamedTuple):
    start: int
    size: int
    target: Any
    then: Callable[[], None] = lambda: None


def _cut_up(pieces: Iterable[tuple[int, Buffer]]) -> Iterator[_Piece]:
    for start, buffer in pieces:
        if (view := memoryview(buffer)).nbytes:
            for part in even_slices(view.nbytes, REQUEST_BYTES):
                yield _Piece(int(start) + part.start, part.stop - part.start, view.cast("B")[part])


async def _several_at_once(fetch: Callable[[_Piece], Awaitable[None]], pieces: Iterator[_Piece]) -> None:
    async def lane() -> None:
        for piece in pieces:
            await fetch(piece)

    try:
        async with asyncio.TaskGroup() as group:  # after an error, none goes on to write into the buffers
            for _ in range(_AT_ONCE):
                group.create_task(lane())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def _identity(location: Location, fs: Any) -> tuple[int, str]:
    if location.is_web:  # a signed URL refuses HEAD, and only a GET shows whether the server knows ranges
        async with _reply(location, fs, 0, 1) as reply:
            return reply.size, reply.version
    info = await asyncio.to_thread(fs.info, location.path)
    return info["size"], version_of(info)


@asynccontextmanager
async def _reply(location: Location, fs: Any, start: int, stop: int) -> AsyncIterator[_Reply]:
    """S3 and HTTP say with each reply which version it is of. Other stores are asked after it."""
    span = f"bytes={start}-{stop - 1}"
    if location.is_web:
        async with fs.reply(location.url, span) as response:
            headers = response.headers
            version = headers.get("ETag") or headers.get("Last-Modified", "")
            is_empty = response.status == 416 or headers.get("Content-Length") == "0"
            size = 0 if is_empty else _size_in(headers.get("Content-Range"), start, location)
            yield _Reply(size, version, response.content)
    elif location.is_s3:
        bucket, key, version_id = fs.split_path(location.path)
        named = {"VersionId": version_id} if version_id else {}
        try:
            answer = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=span, **fs.req_kw, **named)
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "InvalidRange":
                raise FileNotFoundError from None  # a shorter file has taken its place
            raise
        with closing(answer["Body"]) as body:
            yield _Reply(_size_in(answer.get("ContentRange"), start, location), version_of(answer), body)
    else:
        body = asyncio.StreamReader()
        body.feed_data(await asyncio.to_thread(fs.cat_file, location.path, start=start, end=stop))
        body.feed_eof()
        yield _Reply(*await _identity(location, fs), body)


def _size_in(content_range: str | None, start: int, location: Location) -> int:
    found = _CONTENT_RANGE.fullmatch(content_range or "")
    if not found or int(found[1]) != start:
        raise retries.ignores_ranges(location)
    return int(found[2])


@lru_cache(_PAGES)
def _page(file: RangedFile, number: int) -> bytes:
    return file.read(number * _PAGE_BYTES, (number + 1) * _PAGE_BYTES)


class _Stream(io.RawIOBase):
    def __init__(self, file: RangedFile) -> None:
        self.file, self.position, self.name = file, 0, str(file.location)
        self.run = slice(0, 0)  # the bytes that the latest reads took one after another
        self.ahead_start, self.ahead = 0, b""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stream, (self.file,)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readall(self) -> bytes:
        return self.read(max(0, self.file.size - self.position))

    def readinto(self, buffer: Buffer) -> int:
        start = self.position
        target = memoryview(buffer).cast("B")[: max(0, self.file.size - start)]
        stop = start + len(target)
        read_so_far = max(0, start - self.run.start) if abs(start - self.run.stop) <= _GAP_BYTES else 0
        self.position, self.run = stop, slice(start - read_so_far, stop)
        if self.ahead_start <= start < self.ahead_start + len(self.ahead):
            held = memoryview(self.ahead)[start - self.ahead_start :][: len(target)]
            target[: len(held)] = held
            self._fetch(start + len(held), target[len(held) :], read_so_far)
        else:
            self._fetch(start, target, read_so_far)
        return len(target)

    def _fetch(self, start: int, target: memoryview, read_so_far: int) -> None:
        """A reader that goes straight through the file gets ever more of it ahead of time."""
        size, ahead = len(target), min(read_so_far, AHEAD_BYTES)
        if not size:
            return
        if ahead > _PAGE_BYTES:
            self.ahead = b""
            following = bytearray(min(ahead, self.file.size - start - size))
            self.file.fill([(start, target), (start + size, following)])
            self.ahead_start, self.ahead = start + size, cast(bytes, following)
        elif size > _PAGE_BYTES:
            self.file.fill([(start, target)])
        else:
            numbers = range(start // _PAGE_BYTES, (start + size - 1) // _PAGE_BYTES + 1)
            target[:] = memoryview(b"".join([_page(self.file, each) for each in numbers]))[start % _PAGE_BYTES :][:size]


@contextmanager
def collector_paused() -> Iterator[None]:
    """For h5py, which holds its lock while it waits for bytes. If the thread that fetches them collected garbage
    with an object of h5py's in it, that thread would wait for the lock, and both would wait forever."""
    with _pausing:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _pausing:
            if _pauses.pop() and not _pauses:
                gc.enable()
