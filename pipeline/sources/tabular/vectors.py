"""Embeddings in local Parquet files, read by pages. The size of a row group then costs neither memory nor time."""

import uuid
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from pipeline.core.boxes import Array, Axis, Index
from pipeline.core.location import Location
from pipeline.errors import InputError
from pipeline.sources.source import ReadCost, Reader
from pipeline.sources.tabular import pages
from pipeline.sources.tabular.pages import Chunk, Page
from pipeline.sources.tabular.row_groups import ParquetRows
from pipeline.sources.tabular.rows import ARROW_BYTES, BATCH_BYTES, damaged, read_rows

# The type of a list's numbers -> how Parquet stores them.
_STORED = {
    pa.float16(): "<f2",
    pa.float32(): "<f4",
    pa.float64(): "<f8",
    **dict.fromkeys((pa.int8(), pa.uint8(), pa.int16(), pa.uint16(), pa.int32()), "<i4"),
}
_PAGE_ENTRY_BYTES, _CHUNKS_HELD = 400, 8
_ALLOCATOR_BYTES = 16_000_000  # of pages that Arrow keeps for a thread after they are freed

Group = tuple[Location, tuple[Chunk, ...]]  # with a chunk for each column of features


def groups_of(location: Location, footer: Any, features: Mapping[str, int | None]) -> list[Group] | None:
    """The file's row groups that hold rows. None unless all its features are lists, and no row lacks its list."""
    if not (location.is_local and all(features.values())):
        return None
    schema, columns = footer.schema.to_arrow_schema(), []
    leaves = [footer.schema.column(number) for number in range(footer.num_columns)]
    for name, width in features.items():
        kind = schema.field(name).type
        code = _STORED.get(getattr(getattr(kind, "storage_type", kind), "value_type", None))
        found = [number for number, leaf in enumerate(leaves) if leaf.path.startswith(f"{name}.")]
        if code is None or len(found) != 1 or leaves[found[0]].max_repetition_level != 1:
            return None
        columns.append((found[0], np.dtype(code), width or 0, leaves[found[0]].max_definition_level))
    groups = []
    for group in filter(lambda each: each.num_rows, map(footer.row_group, range(footer.num_row_groups))):
        chunks = []
        for number, dtype, width, filled in columns:
            stored = group.column(number)
            is_known = stored.compression in pages.CODECS and set(stored.encodings) <= pages.ENCODINGS
            if not is_known or stored.num_values != group.num_rows * width:
                return None
            start = min(stored.data_page_offset, stored.dictionary_page_offset or stored.data_page_offset)
            stop, codec = start + stored.total_compressed_size, pages.CODECS[stored.compression]
            chunks.append(Chunk(start, stop, stored.num_values, codec, dtype, width, filled))
        groups.append((location, tuple(chunks)))
    return groups


@contextmanager
def _opened(location: Location) -> Iterator[BinaryIO]:
    with Path(location.path).open("rb") as file:
        try:
            yield file
        except InputError:
            raise
        except (LookupError, TypeError, OverflowError, RecursionError):
            raise damaged(f"{location} as Parquet", ValueError("a page is damaged")) from None
        except (ValueError, OSError) as error:
            raise damaged(f"{location} as Parquet", error) from None


@lru_cache(maxsize=_CHUNKS_HELD)
def _pages(location: Location, chunk: Chunk, token: str) -> tuple[Page | None, list[Page]]:
    """`token` tells this opening of the input from an earlier one, since when the file may have changed."""
    with _opened(location) as file:
        return pages.pages_of(file, chunk)


class VectorReader(Reader):
    def __init__(
        self, rows: ParquetRows, groups: list[Group], features: Mapping[str, int | None], page_bytes: int
    ) -> None:
        """`page_bytes` is the most that the files' writers put in a page."""
        self.rows, self.groups, self.names, self.token = rows, groups, list(features), uuid.uuid4().hex
        self.width = sum(chunk.width for chunk in groups[0][1])
        # To find all pages would take a seek for each megabyte, so those of the largest chunk stand for the others.
        chunks = ((location, chunk) for location, own in groups for chunk in own)
        location, largest = max(chunks, key=lambda each: each[1].size)
        dictionary, found = _pages(location, largest, self.token)
        step = max(page.size for page in found) // largest.width
        self.chunks = Axis.regular(rows.groups.size, step)
        work = max(3 * page_bytes, *(page.work_bytes for page in found)) + 2 * (dictionary.nbytes if dictionary else 0)
        resident = ARROW_BYTES + _CHUNKS_HELD * _PAGE_ENTRY_BYTES * len(found)
        self.cost = ReadCost(work + _ALLOCATOR_BYTES + 3 * BATCH_BYTES, 0, resident, 4e-10)

    def read(self, index: Index, out: Array) -> Array:
        return read_rows(self._read_run, (self.chunks.size, self.width), index, out)

    def _read_run(self, row: int, out: Array) -> None:
        for number, within, places in self.rows.groups.split(slice(row, row + len(out))):
            assert isinstance(within, slice)
            (location, chunks), column = self.groups[number], 0
            for name, chunk in zip(self.names, chunks, strict=True):
                part = out[places, column : (column := column + chunk.width)]
                room = part if part.flags.c_contiguous else np.empty(part.shape, part.dtype)
                with _opened(location) as file:
                    try:
                        self._fill(file, location, chunk, within.start * chunk.width, room.reshape(-1))
                    except pages.Uneven as error:
                        place = self.rows.place(self.rows.groups.piece(number).start + error.args[0])
                        raise InputError(
                            f"{place}: the list in {name!r} does not hold {chunk.width:,} numbers, as the others do. "
                            "Mend that row, or choose other columns with variables."
                        ) from None
                if room is not part:
                    part[...] = room

    def _fill(self, file: BinaryIO, location: Location, chunk: Chunk, start: int, out: Array) -> None:
        """With the chunk's numbers from the one at `start`."""
        stored, found = _pages(location, chunk, self.token)
        first, last = (bisect_right(found, at, key=lambda page: page.first) for at in (start, start + len(out) - 1))
        wanted, dictionary = found[first - 1 : last], np.empty(0, chunk.dtype)
        if stored and any(page.is_indexed for page in wanted):
            dictionary = pages.dictionary_of(file, chunk, stored).astype(out.dtype, copy=False)
        for page in wanted:
            low, high = max(start, page.first), min(start + len(out), page.first + page.size)
            part = out[low - start : high - start]
            if not pages.read_in_place(file, chunk, page, low - page.first, part):
                part[:] = pages.numbers_of(file, chunk, page, dictionary)[low - page.first : high - page.first]
