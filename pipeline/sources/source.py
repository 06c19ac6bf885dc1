"""What every format provides: labels, a fingerprint, and picklable readers of blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from xarray.core import indexing

from pipeline.core.boxes import Array, Grid, Index, Positions, compact, compose, length, shape_of, whole
from pipeline.core.location import Location
from pipeline.core.records import digest
from pipeline.sources.fingerprint import fingerprints


@dataclass(frozen=True)
class ReadCost:
    """What a read needs beside the block that it returns. The planner adds these up to keep to the memory limit."""

    work_bytes: int = 0  # for each thread, whatever the block's size: room for a chunk, encoded and decoded
    block_copies: float = 0  # further arrays of the block's size
    resident_bytes: int = 0  # for each process: the format's library and its caches
    seconds_per_byte: float = 1.2e-9  # the time that one core takes for each byte of the block
    remote: bool = False  # if so, the next block is fetched while this one is used, so two are held
    edge_bytes: int = 0  # the part of `work_bytes` that only a partly read chunk needs, such as the array's last
    in_chunks: bool = False  # the field's chunks are stored apart, so each takes time however small it is
    seconds_per_packed_call: float = 5e-11  # of `read_packed`
    on_card: bool = False  # its blocks lie in a GPU's memory, and take none of the host's


class PackedCalls(NamedTuple):
    """A block of variants × samples in PLINK's own code, four calls to a byte."""

    codes: Array  # a row of bytes for each variant
    places: Array  # of each sample's call in those rows
    transposed: bool = False  # it stands for samples × variants

    @property
    def T(self) -> "PackedCalls":
        return self._replace(transposed=not self.transposed)

    def in_order(self) -> "PackedCalls":
        """Packed again, so that the first sample has the first place, and so on."""
        places = np.pad(self.places, (0, -len(self.places) % 4)).reshape(-1, 4).T
        fours = ((self.codes[:, each // 4] >> (2 * (each % 4)).astype(np.uint8)) & 3 for each in places)
        codes = np.bitwise_or.reduce([each << 2 * number for number, each in enumerate(fours)])
        return self._replace(codes=codes, places=np.arange(len(self.places), dtype=np.int32))


class Reader(ABC):
    cost = ReadCost()
    is_packed = False  # it has `read_packed`

    @abstractmethod
    def read(self, index: Index, out: Array) -> Any:
        """The decoded values at `index`, with NaN for gaps. Any thread of any process may call this.

        `out` has the block's shape and dtype. Fill and return it, or leave it untouched and return another
        array, which the caller never changes. A sparse reader gets an empty `out` and returns CSR or CSC.
        """

    def read_packed(self, index: Index) -> PackedCalls:
        """The block without decoding it, for kernels that compute on packed calls."""
        raise NotImplementedError

    def selected(self, index: tuple[Positions | int, ...]) -> "Reader":
        return _Selected(self, index)

    def transposed(self, order: tuple[int, ...]) -> "Reader":
        return _Transposed(self, order)


class _Transposed(Reader):
    def __init__(self, reader: Reader, order: tuple[int, ...]) -> None:
        self.reader, self.order, self.cost = reader, order, replace(reader.cost, edge_bytes=0)
        self.is_packed = reader.is_packed and order == (1, 0)

    def read_packed(self, index: Index) -> PackedCalls:
        return self.reader.read_packed(index[::-1]).T

    def read(self, index: Index, out: Array) -> Any:
        stored = tuple(index[self.order.index(dim)] for dim in range(len(index)))
        if out.size == 0:
            return self.reader.read(stored, out).T
        return self.reader.read(stored, out.reshape(shape_of(stored))).transpose(self.order)


class _Selected(Reader):
    def __init__(self, reader: Reader, index: tuple[Positions | int, ...]) -> None:
        self.reader, self.index, self.cost = reader, index, replace(reader.cost, edge_bytes=0)
        self.is_packed = reader.is_packed and not any(isinstance(each, int) for each in index)

    def read_packed(self, index: Index) -> PackedCalls:
        return self.reader.read_packed(tuple(map(compose, self.index, index)))  # type: ignore[arg-type]

    def read(self, index: Index, out: Array) -> Any:
        inner = iter(index)
        full = tuple(slice(i, i + 1) if isinstance(i, int) else compose(i, next(inner)) for i in self.index)
        if len(full) == len(index):
            return self.reader.read(full, out)
        return self.reader.read(full, out.reshape(shape_of(full))).reshape(shape_of(index))


@dataclass(frozen=True)
class Field:
    """One variable of the input, unread."""

    name: str
    dims: tuple[str, ...]
    chunks: Grid  # the smallest boxes that are cheap to read alone
    dtype: np.dtype[Any]  # after decoding
    reader: Reader
    attrs: Mapping[str, Any] = field(default_factory=dict)
    density: float | None = None  # of a sparse matrix: the share of its cells that are stored

    @property
    def shape(self) -> tuple[int, ...]:
        return self.chunks.shape

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))

    @property
    def cell_bytes(self) -> float:
        return self.dtype.itemsize if self.density is None else self.density * (self.dtype.itemsize + 4)

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.shape) * self.cell_bytes)

    def read_bytes(self, cells: int) -> int:
        """The memory that one thread needs to read a block of this many cells."""
        cost = self.reader.cost
        cells *= not cost.on_card
        return math.ceil(cells * self.cell_bytes * (1 + cost.block_copies + cost.remote)) + cost.work_bytes

    def read(self, index: Index | None = None, out: Array | None = None) -> Any:
        index = whole(self.shape) if index is None else index
        if out is None:
            out = np.empty(shape_of(index) if self.fills_out else 0, self.dtype)
        return self.reader.read(index, out)

    @property
    def fills_out(self) -> bool:
        """Whether its reader may use an array of the block's shape."""
        return self.density is None and not self.reader.cost.on_card

    def variable(self) -> xr.Variable:
        """The field as an xarray variable, which reads only the part that is used."""
        return xr.Variable(self.dims, indexing.LazilyIndexedArray(_Unread(self)), self.attrs)

    def isel(self, indexers: Mapping[str, Positions | int]) -> "Field":
        """A selection by position, still unread. An integer drops its dimension."""
        if not indexers.keys() & set(self.dims):
            return self
        index = tuple(indexers.get(dim, slice(0, size)) for dim, size in self.sizes.items())
        kept = [
            (dim, axis.take(positions) if dim in indexers else axis)
            for dim, axis, positions in zip(self.dims, self.chunks.axes, index, strict=True)
            if not isinstance(positions, int)
        ]
        dims, axes = tuple(dim for dim, _ in kept), tuple(axis for _, axis in kept)
        return replace(self, dims=dims, chunks=Grid(axes), reader=self.reader.selected(index))

    def transpose(self, dims: tuple[str, ...]) -> "Field":
        if dims == self.dims:
            return self
        order = tuple(map(self.dims.index, dims))
        chunks = Grid(tuple(self.chunks.axes[each] for each in order))
        return replace(self, dims=dims, chunks=chunks, reader=self.reader.transposed(order))


class _Unread(xr.backends.BackendArray):
    def __init__(self, field: Field) -> None:
        self.field, self.shape, self.dtype = field, field.shape, field.dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        index = tuple(map(_positions, key, self.shape))
        shape = [length(each) for each, own in zip(index, key, strict=True) if isinstance(own, slice) or np.ndim(own)]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        return np.asarray(self.field.read(index), self.dtype).reshape(shape)


def _positions(key: Any, size: int) -> Positions:
    if isinstance(key, slice) and (run := range(size)[key]).step == 1:
        return slice(run.start, run.start + len(run))
    return compact(np.arange(*key.indices(size)) if isinstance(key, slice) else np.ravel(key))


@dataclass(frozen=True)
class Request:
    """What a format may need to know in order to open its files."""

    variables: tuple[str, ...] | None = None
    sample_dims: tuple[str, ...] | None = None
    features: tuple[str, ...] | None = None  # of the fitted table, when its columns are wanted again
    scale: str = "none"  # under "binomial" a negative genotype is a gap, so calls can stay int8
    memory_bytes: int | None = None  # the user's limit, which staging must keep to
    # How a table is written. In a transform these are the fit's, but for those that `stated` names.
    header: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    transpose: bool = False
    engine: str | None = None  # the xarray back end, where the files' names do not decide
    stated: tuple[str, ...] = ()
    log1p: bool = False  # a format may know that its values are logarithms already
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)  # for files that the input points to


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    fields: Mapping[str, Field]
    coords: Mapping[str, xr.Variable]  # labels; lazy and picklable where they may be long
    kind: Literal["array", "table", "genotypes", "images"] = "array"
    files: tuple[Location, ...] = ()  # files and folders that hold the data; none for data in memory
    origin: tuple[Location, ...] = ()  # the input as the user named it
    sample_dims: tuple[str, ...] | None = None  # the format's own, if it has any
    multi_indexes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # dimension -> its levels
    selection: str = ""  # a digest of the positions that were selected
    notes: tuple[str, ...] = ()  # what was left out or assumed, as short sentences for the user
    # For a format without random access: copies the data into a scratch folder and opens the copy.
    # Until then the number of samples is an estimate, and nothing can be read.
    stage: Callable[[Location], "Source"] | None = None
    reading: str = ""  # the settings that say how a table is written; they are part of the fingerprint
    attrs: Mapping[str, Any] = field(default_factory=dict)  # of the whole file; they tell an ensemble's members apart

    @property
    def sizes(self) -> dict[str, int]:
        return {dim: size for each in self.fields.values() for dim, size in each.sizes.items()}

    def variable(self, name: str) -> xr.Variable:
        """A label or a field, unread."""
        return self.coords[name] if name in self.coords else self.fields[name].variable()

    def isel(self, indexers: Mapping[str, Positions | int]) -> "Source":
        if not indexers:
            return self
        chosen = [each if isinstance(each, np.ndarray) else str(each) for pair in indexers.items() for each in pair]
        return replace(
            self,
            selection=digest([self.selection, *chosen]),
            fields={name: each.isel(indexers) for name, each in self.fields.items()},
            coords={name: each.isel(indexers, missing_dims="ignore") for name, each in self.coords.items()},
            multi_indexes={d: v for d, v in self.multi_indexes.items() if not isinstance(indexers.get(d), int)},
        )

    def fingerprint(self) -> str | None:
        """Names this input in this state. None if that cannot be told, as for data in memory."""
        return next(self.fingerprints(), None)

    def fingerprints(self) -> Iterator[str]:
        """That one, then any other by which an older result knows the input. Each takes a listing of its files."""
        return fingerprints(self.files, repr([str(each) for each in (*self.origin, *self.files, self.reading)]))

    def has_fingerprint(self, stored: str) -> bool:
        """Whether a result that stored this fingerprint read this input. Older results hold only the first part."""
        return any(stored in (each, each.partition("-")[0]) for each in self.fingerprints())


def as_text(labels: Array) -> Array:
    """Labels that a file holds as bytes, decoded. Others are left as they are."""
    return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
