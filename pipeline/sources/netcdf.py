"""NetCDF files, one or many.

A file is open only during one read, under xarray's lock, since the library is not thread-safe. So neither
handles nor chunk caches pile up, and a reader pickles as a path. Unpacking happens outside the lock.
"""

import itertools
import math
import mmap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK
from xarray.core import indexing

from pipeline.core.boxes import Array, Axis, Grid, Index, Positions, compact, outer_index, shape_of
from pipeline.core.location import Location
from pipeline.errors import InputError, listing
from pipeline.sources import finding, netcdf3
from pipeline.sources.joining import UNDECODED_UNITS, join_samples
from pipeline.sources.packing import ATTRIBUTES, TIMEDELTAS, Packing
from pipeline.sources.source import Field, ReadCost, Reader, Request, Source

_SHORTEST_RUN = 1024  # cells; a variable without chunks is slow to read in shorter runs
_CALL_BYTES = 2_000_000  # asked of the library at once, unless a chunk is larger
_CALL_CHUNKS = 256  # HDF5 takes kilobytes for each chunk of a call
_LIBRARY_BYTES = 45_000_000  # netCDF, HDF5 and its cache of a file's metadata
_HELD_CELLS = 100_000  # longer labels stay in the file until they are needed


def open_source(locations: Sequence[Location], request: Request) -> Source:
    return join_samples(map(_describe, locations), request)


@contextmanager
def _opened(location: Location, for_strings: bool = False) -> Iterator[Any]:
    """HDF5 shares one state among a process's handles on a file. Once strings were read through a handle that is
    closed while the caller's stays open, the next open crashes. A file opened from a memory map shares nothing.
    """
    try:
        with NETCDF4_PYTHON_LOCK, ExitStack() as stack:
            image = None
            if for_strings:
                file = stack.enter_context(Path(location.path).open("rb"))
                image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            dataset = stack.enter_context(netCDF4.Dataset(location.path, memory=image))
            dataset.set_auto_maskandscale(False)
            dataset.set_auto_chartostring(False)
            yield dataset
    except (OSError, RuntimeError, IndexError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {location} as NetCDF ({cause}). Check that the file is whole.") from None


@dataclass(frozen=True)
class _Stored:
    """A variable as the file holds it."""

    location: Location
    path: str  # within the file
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    steps: tuple[int, ...] | None  # of its chunks

    @property
    def chunks(self) -> Grid:
        return Grid.regular(self.shape, self.steps or [*[1] * (len(self.shape) - 1), _SHORTEST_RUN])

    @property
    def calls(self) -> Grid:
        cells = _CALL_BYTES / self.dtype.itemsize
        return self.chunks.coalesced(min(cells, _CALL_CHUNKS * self.chunks.cells) if self.steps else cells)

    def read(self, index: Index, out: Array) -> Array:
        # Without chunks there is nothing to decode, so small gaps in a selection are cheaper to read than to skip.
        units = self.chunks if self.steps else self.chunks.coalesced(8 * _SHORTEST_RUN)
        runs = [list(_runs(*each)) for each in zip(self.calls.axes, units.axes, index, strict=True)]
        with _opened(self.location, self.dtype.kind == "O") as dataset:
            variable = dataset[self.path]
            if self.steps:
                variable.set_var_chunk_cache(size=0)  # a call takes all that it needs of a chunk
            for parts in itertools.product(*runs):
                box, within, target = (tuple(part[i] for part in parts) for i in range(3))
                out[outer_index(target)] = np.asarray(variable[box or ...])[outer_index(within)]
        return out


def _runs(calls: Axis, chunks: Axis, positions: Positions) -> Iterator[tuple[slice, Positions, Positions]]:
    """Slices that cover the positions and no chunk beside theirs: each with its positions, and where they go.

    Given a list of positions, the library would read them one at a time.
    """
    for number, within, places in calls.split(positions):
        start = calls.piece(number).start
        if isinstance(within, slice):
            yield slice(start + within.start, start + within.stop), slice(0, within.stop - within.start), places
            continue
        order = np.argsort(within, kind="stable")
        own, targets = start + within[order], (np.r_[places] if isinstance(places, slice) else places)[order]
        breaks = np.flatnonzero(np.diff(chunks.piece_of(own)) > 1) + 1
        for some, where in zip(np.split(own, breaks), np.split(targets, breaks), strict=True):
            yield slice(int(some[0]), int(some[-1]) + 1), compact(some - some[0]), compact(where)


class NetcdfReader(Reader):
    def __init__(self, stored: _Stored, packing: Packing) -> None:
        self.stored, self.packing = stored, packing
        size = stored.dtype.itemsize
        chunk_bytes = math.prod(stored.steps or ()) * size
        self.cost = ReadCost(
            work_bytes=3 * stored.calls.cells * size,
            block_copies=size / packing.dtype.itemsize * (stored.dtype != packing.dtype),
            # Chunks are decoded under the lock: compressed, inflated (into a buffer that doubles) and unshuffled.
            resident_bytes=_LIBRARY_BYTES + 4 * chunk_bytes,
            seconds_per_byte=4e-9 if stored.steps else 1.5e-9,
        )

    def read(self, index: Index, out: Array) -> Array:
        room = out if self.stored.dtype == out.dtype else np.empty(out.shape, self.stored.dtype)
        return self.packing.unpack_into(self.stored.read(index, room), out)


class _UnreadLabels(xr.backends.BackendArray):
    def __init__(self, stored: _Stored) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape, stored.dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        def positions(each: Any, size: int) -> Positions:
            if not isinstance(each, slice):
                return compact(np.atleast_1d(each))
            run = range(size)[each]
            return slice(run.start, run.stop) if run.step == 1 else np.asarray(run)

        index = tuple(map(positions, key, self.shape))
        out = np.empty(shape_of(index), self.dtype)
        values = self.stored.read(index, out) if out.size else out
        return values.squeeze(tuple(axis for axis, each in enumerate(key) if isinstance(each, int | np.integer)))


def _describe(location: Location) -> Source:
    finding.check_local(location, "NetCDF")
    file, group = finding.container_of(location)
    fields, raw = {}, {}
    with _opened(file) as root:
        if root.data_model.startswith("NETCDF3"):
            netcdf3.check_whole(file)
        dataset = root[group] if group else root
        if dataset.groups and dataset.variables.keys() <= dataset.dimensions.keys():
            raise InputError(
                f"{location} has no data of its own, but the groups {listing(dataset.groups)}. Add one to the "
                f"path, as in {location}/{next(iter(dataset.groups))}."
            )
        variables = _visible(dataset)
        attrs = {name: dict(each.__dict__) for name, each in variables.items()}
        named = _named_as_labels([dataset.__dict__, *attrs.values()])
        for name, each in variables.items():
            dtype = np.dtype(object if isinstance(each.datatype, netCDF4.VLType) else each.dtype).newbyteorder("=")
            steps = tuple(chunking) if isinstance(chunking := each.chunking(), list) else None
            stored = _Stored(file, f"{each.group().path}/{name}", each.shape, dtype, steps)
            describes = each.dtype is str or dtype.kind == "S" or " since " in str(attrs[name].get("units"))
            if name in named or name in each.dimensions or (describes and each.ndim <= 1 + (dtype.kind == "S")):
                later = each.size > _HELD_CELLS or dtype.kind == "O"
                values = indexing.LazilyIndexedArray(_UnreadLabels(stored)) if later else np.asarray(each[...], dtype)
                raw[name] = xr.Variable(each.dimensions, values, attrs[name])
            else:
                fields[name] = _field(name, stored, each.dimensions, attrs[name])
    coords = {name: _decoded(name, each, raw) for name, each in raw.items()}
    notes = tuple(
        f"{name!r} is in {each.attrs[UNDECODED_UNITS]!r}, which gives no dates, so it stays numbers."
        for name, each in coords.items()
        if UNDECODED_UNITS in each.attrs and each.ndim == 1
    )
    return Source(str(location), fields, coords, files=(file,), notes=notes)


def _visible(group: Any) -> dict[str, Any]:
    """A group's variables, and the coordinates that it inherits."""
    variables, above = dict(group.variables), group.parent
    dims = {dim for each in variables.values() for dim in each.dimensions} - group.dimensions.keys()
    while above is not None:
        variables = {dim: above.variables[dim] for dim in dims & above.variables.keys()} | variables
        dims, above = dims - above.dimensions.keys(), above.parent
    return variables


def _named_as_labels(attrs: Sequence[dict[str, Any]]) -> set[str]:
    keys = ("coordinates", "bounds", "climatology")
    return {name for each in attrs for key in keys for name in str(each.get(key, "")).split()}


def _field(name: str, stored: _Stored, dims: tuple[str, ...], attrs: dict[str, Any]) -> Field:
    # Cells that were never written hold the library's default, which no attribute announces.
    default = {"_FillValue": netCDF4.default_fillvals["f8"]} if stored.dtype.kind == "f" else {}
    packing = Packing(stored.dtype, default | attrs)
    kept = {key: value for key, value in attrs.items() if key not in (*ATTRIBUTES, "coordinates")}
    return Field(name, dims, stored.chunks, packing.dtype, NetcdfReader(stored, packing), kept)


def _decoded(name: str, variable: xr.Variable, labels: dict[str, xr.Variable]) -> xr.Variable:
    attrs = {key: value for key, value in variable.attrs.items() if key != "coordinates"}
    for each in labels.values():
        if name in (each.attrs.get("bounds"), each.attrs.get("climatology")) and " since " in str(
            each.attrs.get("units")
        ):
            attrs = {key: each.attrs[key] for key in ("units", "calendar") if key in each.attrs} | attrs
    variable = variable.copy(deep=False)
    variable.attrs = attrs
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)  # dates beyond datetime64 become cftime
        try:
            decoded = xr.conventions.decode_cf_variable(name, variable, decode_timedelta=TIMEDELTAS)
        except (ValueError, OverflowError):  # such as months in a calendar whose months differ in length
            variable.attrs[UNDECODED_UNITS] = variable.attrs.pop("units", "")
            decoded = xr.conventions.decode_cf_variable(name, variable, decode_times=False, decode_timedelta=False)
        if decoded.size > _HELD_CELLS:
            return decoded
        decoded = decoded.compute()
    if decoded.dtype.kind == "S":
        return xr.Variable(decoded.dims, np.char.decode(decoded.values, errors="replace"), decoded.attrs)
    return decoded
