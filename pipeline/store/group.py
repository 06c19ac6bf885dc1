"""Writing a Zarr group that plain xarray opens. The root's metadata comes last, so a partial one does not open."""

import json
import warnings
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numcodecs
import numpy as np
import pandas as pd
import xarray as xr
import zarr
import zstandard
from numpy.typing import DTypeLike
from xarray.coding.times import encode_cf_datetime, encode_cf_timedelta
from zarr.codecs import BloscCodec, ZstdCodec
from zarr.core.buffer import Buffer
from zarr.core.metadata import ArrayV3Metadata
from zarr.storage import MemoryStore

from pipeline.core.boxes import Array, Grid, whole
from pipeline.core.location import Location, at_once
from pipeline.errors import InputError
from pipeline.sources.cf import are_dates
from pipeline.sources.source import as_text
from pipeline.store.sinks import Piece, Sink
from pipeline.store.write_behind import writing_behind

WRITER = {"written_by": "pca-pipeline"}  # marks what `overwrite` may replace
# Of floats, little compresses but runs of NaN, which a far faster level finds too.
_LEVEL, _FLOAT_LEVEL = -1, -100
_PIECE_BYTES = 2**20  # written at once; a whole compressed chunk would take fresh memory, which is slow
_TEXT = numcodecs.VLenUTF8()
# Dates and positions rise in steps. With their bytes shuffled they shrink many times over, and more quickly.
_SHUFFLE = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)


def as_json(value: Any) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biuf":
            return item.tolist()
        return item.decode(errors="replace") if isinstance(item, bytes) else str(item)

    return json.loads(json.dumps(value, default=plain))


def check_name(name: str) -> None:
    if "/" in name or "\\" in name or name.strip(".") == "" or name == "zarr.json":
        raise InputError(f"Zarr cannot store an array named {name!r}. Rename it in the input.")


def is_plain_text(values: Array) -> bool:
    """Whether they are stored as they are. The codec refuses even NumPy's subclass of `str`."""
    return values.dtype == object and set(map(type, values.flat)) == {str}


def _level(dtype: DTypeLike) -> int:
    return _FLOAT_LEVEL if np.dtype(dtype).kind == "f" else _LEVEL


@cache
def _template(dtype: Any, shuffled: bool) -> str:
    """The metadata of an array of this type. Zarr takes milliseconds to create one, and a result has dozens."""
    first = [BloscCodec(cname=_SHUFFLE.cname, clevel=_SHUFFLE.clevel, shuffle="shuffle")] * shuffled
    codecs = [*first, ZstdCodec(level=_level(dtype), checksum=True)]  # a damaged chunk becomes an error
    fill = np.nan if np.dtype(dtype).kind == "f" else None
    return json.dumps(
        zarr.create_array({}, shape=1, dtype=dtype, fill_value=fill, compressors=codecs).metadata.to_dict()
    )


class ZarrSink(Sink):
    def __init__(self, array: zarr.Array[Any], place: Location, grid: Grid, dates: tuple[str, str] | None) -> None:
        self.array, self.place, self.grid, self.dates = array, place, grid, dates
        self.remote = not place.is_local

    def put(self, place: tuple[int, ...], values: Array) -> tuple[Piece, ...]:
        values, array = self._encode(values), self.array
        is_text = array.dtype.kind in "OT"
        if not (self.place.is_local and array.ndim and (is_text or array.dtype.kind in "iuf")):
            array[self.grid.box_at(place)] = values
            return ()
        # zarr-python would copy a chunk three times, and run the writes of all threads on one.
        chunk: Any = values
        if values.shape != array.chunks:
            chunk = np.full(array.chunks, array.fill_value, values.dtype)
            chunk[whole(values.shape)] = values
        chunk = _TEXT.encode(chunk.ravel()) if is_text else np.ascontiguousarray(chunk, array.dtype.newbyteorder("<"))
        if isinstance(array.compressors[0], BloscCodec):
            chunk = _SHUFFLE.encode(chunk)
        with writing_behind(self.place / array.metadata.encode_chunk_key(place)) as file:
            compressor = zstandard.ZstdCompressor(_level(array.dtype), write_checksum=True)
            with compressor.stream_writer(file, memoryview(chunk).nbytes, _PIECE_BYTES, closefd=False) as stream:
                stream.write(chunk)
        return ()

    def _encode(self, values: Array) -> Array:
        if self.dates:
            if values.dtype == "M8[ns]" and self.dates[0] == "nanoseconds since 1970-01-01":
                return values.view(np.int64)
            return np.asarray(encode_cf_datetime(values, *self.dates, np.dtype(np.int64))[0])
        if values.dtype.kind == "m":
            return values.astype("m8[ns]").view(np.int64)
        if self.array.dtype.kind in "OT":
            if is_plain_text(values):
                return values
            text = as_text(values)
            return np.where(pd.isna(text), "", text.astype(object)).astype(np.dtypes.StringDType()).astype(object)
        return values


class GroupWriter:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._metadata: dict[str, Buffer] = {}

    def declare(
        self,
        name: str,
        dims: Sequence[str],
        grid: Grid,
        dtype: DTypeLike,
        attrs: Mapping[str, Any],
        dates: tuple[str, str] | None = None,
    ) -> ZarrSink:
        """Writes nothing, so chunks from an interrupted run stay in place. The metadata waits for `finish`."""
        assert grid.is_regular
        own = {
            "shape": grid.shape,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": grid.steps}},
            "dimension_names": tuple(dims) or None,
            "attributes": as_json({k: v for k, v in attrs.items() if k not in ("coordinates", "_FillValue")}),
        }
        kind = str if np.dtype(dtype).kind in "OUST" else np.dtype(dtype).newbyteorder("=")
        template = _template(kind, shuffled=np.dtype(dtype) == np.int64 and grid.count > 1)
        described, place = ArrayV3Metadata.from_dict(json.loads(template) | own), self.location / name
        (metadata,) = described.to_buffer_dict(zarr.core.buffer.default_buffer_prototype()).values()
        self._metadata[f"{name}/zarr.json"] = metadata
        path = zarr.storage.StorePath(place.zarr_store(read_only=False))
        config = zarr.core.array_spec.ArrayConfig.from_dict({"write_empty_chunks": True})
        return ZarrSink(zarr.Array(zarr.AsyncArray(described, path, config)), place, grid, dates)

    def declare_like(self, name: str, variable: xr.Variable, grid: Grid) -> ZarrSink:
        """For labels of any kind, which are encoded as CF asks."""
        dims, attrs = tuple(map(str, variable.dims)), dict(variable.attrs)
        if are_dates(variable):
            dates = _date_encoding(variable, whole=grid.count == 1)
            attrs |= {"units": dates[0], "calendar": dates[1]}
            return self.declare(name, dims, grid, np.int64, attrs, dates)
        if variable.dtype.kind == "m":
            units = encode_cf_timedelta(np.zeros(1, "m8[ns]"), "nanoseconds")[1]
            return self.declare(name, dims, grid, np.int64, attrs | {"units": units, "dtype": "timedelta64[ns]"})
        dtype = variable.dtype if isinstance(variable.dtype, np.dtype) else variable[:1].to_numpy().dtype
        return self.declare(name, dims, grid, dtype, attrs)

    def subgroup(self, name: str) -> None:
        zarr.open_group(MemoryStore(self._metadata), path=name, mode="a", zarr_format=3)

    def finish(self, attrs: Mapping[str, Any], coords: Sequence[str]) -> None:
        store = MemoryStore(self._metadata)
        # CF separates these names by spaces, so it cannot list a name that holds one.
        listed = " ".join(name for name in coords if len(name.split()) == 1)
        root = zarr.open_group(store, mode="a", zarr_format=3, use_consolidated=False)
        root.attrs.put(as_json({**attrs, **WRITER} | ({"coordinates": listed} if listed else {})))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            zarr.consolidate_metadata(store)
        writes = {key: partial((self.location / key).write, each.to_bytes()) for key, each in self._metadata.items()}
        write_root = writes.pop("zarr.json")
        at_once(self.location, *writes.values())
        write_root()


def _date_encoding(variable: xr.Variable, whole: bool) -> tuple[str, str]:
    """Units in which every date is an integer. Labels that are written in parts get the finest, to be safe."""
    sample = (variable if whole else variable[(slice(1),) * variable.ndim]).to_numpy()
    _, units, calendar = encode_cf_datetime(sample, None, variable.encoding.get("calendar"))
    if not whole:
        units = f"{'nano' if variable.dtype == 'M8[ns]' else 'micro'}seconds since 1970-01-01"
    return units, calendar
