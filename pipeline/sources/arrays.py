"""Objects that the caller already holds: xarray, Dask and NumPy."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pipeline.core.boxes import Array, Axis, Grid, Index, Positions, even_slices, outer_index
from pipeline.errors import InputError
from pipeline.sources import cf, decoding
from pipeline.sources.packing import Packing
from pipeline.sources.source import Field, ReadCost, Reader, Source

UNNAMED = "data"
SHORTEST_RUN = 1024  # cells; a file without chunks is slow to read in shorter runs
_DENSE_BYTES = 16_000_000  # of a part of a sparse chunk


def bare_dims(ndim: int) -> tuple[str, ...]:
    features = ("feature",) if ndim == 2 else tuple(f"feature_{i}" for i in range(ndim - 1))
    return ("sample", *features)[:ndim]


class NumpyReader(Reader):
    cost = ReadCost(seconds_per_byte=1e-10)

    def __init__(self, array: Array) -> None:
        self.array = array

    def read(self, index: Index, out: Array) -> Array:
        block: Array = self.array[outer_index(index)]
        return block

    def selected(self, index: tuple[Positions | int, ...]) -> Reader:
        is_view = not any(isinstance(each, np.ndarray) for each in index)
        return NumpyReader(self.array[(*index, ...)]) if is_view else super().selected(index)

    def transposed(self, order: tuple[int, ...]) -> Reader:
        return NumpyReader(self.array.transpose(order))


class DaskReader(Reader):
    """The runtime joins this array's graph to its own, so that work shared by blocks runs once a pass."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.cost = ReadCost(work_bytes=2 * math.prod(array.chunksize) * array.dtype.itemsize, block_copies=1)

    def read(self, index: Index, out: Array) -> Array:
        return np.asarray(self.selected(index).array.compute())

    def selected(self, index: tuple[Positions | int, ...]) -> "DaskReader":
        return DaskReader(xr.Variable(bare_dims(self.array.ndim), self.array)[index].data)

    def transposed(self, order: tuple[int, ...]) -> Reader:
        return DaskReader(self.array.transpose(order))


class VariableReader(Reader):
    """Reads through one of xarray's lazy back ends, which also decodes packing and fill values."""

    def __init__(self, variable: xr.Variable, cost: ReadCost) -> None:
        self.variable, self.cost = variable, cost

    def read(self, index: Index, out: Array) -> Array:
        try:
            return self.variable[index].to_numpy()
        except (RuntimeError, ValueError) as error:
            name = self.variable.encoding.get("source", "the input")
            raise InputError(f"Cannot read {name}: {error}. Restore the damaged file.") from None


class _Unpacking(Reader):
    def __init__(self, stored: Field, packing: Packing) -> None:
        self.stored, self.packing = stored, packing
        self.cost = replace(stored.reader.cost, block_copies=stored.reader.cost.block_copies + 1)

    def read(self, index: Index, out: Array) -> Array:
        return self.packing.unpack_into(self.stored.read(index), out)


def field_of(name: str, variable: xr.Variable) -> Field:
    reader: Reader
    steps = [1] * variable.ndim
    if variable.chunks is not None:
        if any(math.isnan(size) for size in variable.shape):
            raise InputError("The Dask array's chunk sizes are unknown. Call .compute_chunk_sizes() first.")
        array = variable.data
        if isinstance(array._meta, np.ma.MaskedArray):
            array = array.map_blocks(_gaps_for_mask, meta=_gaps_for_mask(array._meta))
        elif hasattr(array._meta, "todense"):
            array = _dense(array)
        elif array.dtype.kind in "biuf":
            array = array.map_blocks(_as_declared, name, array.dtype, meta=array._meta)
        chunks = Grid(tuple(map(Axis.of_lengths, array.chunks)))
        return Field(name, tuple(map(str, variable.dims)), chunks, array.dtype, DaskReader(array), variable.attrs)
    if variable._in_memory:
        variable = variable.copy(deep=False, data=variable.to_numpy())  # a pandas array becomes a NumPy one
        reader = NumpyReader(variable.to_numpy())
    else:
        stored = variable.encoding.get("preferred_chunks") or dict.fromkeys(variable.dims[-1:], SHORTEST_RUN)
        steps = [stored.get(dim, 1) for dim in variable.dims]
        chunk_bytes = math.prod(map(min, steps, variable.shape)) * variable.dtype.itemsize
        cost = ReadCost(work_bytes=3 * chunk_bytes, block_copies=2.25, resident_bytes=80_000_000)
        reader = VariableReader(variable, cost)
    chunks = Grid.regular(variable.shape, steps)
    return Field(name, tuple(map(str, variable.dims)), chunks, variable.dtype, reader, variable.attrs)


def _dense(array: Any) -> Any:
    """Of a Dask array of sparse chunks. They are cut into runs of rows first, since one may be huge when dense."""
    rows = max(1, _DENSE_BYTES // (math.prod(array.chunksize[1:]) * array.dtype.itemsize or 1))
    runs = tuple(run.stop - run.start for size in array.chunks[0] if size for run in even_slices(size, rows))
    if hasattr(array._meta, "toarray"):  # SciPy's other formats cannot be sliced
        array = array.map_blocks(lambda block: block.tocsr(), meta=array._meta.tocsr())
    meta = np.empty((0,) * array.ndim, array.dtype)
    return array.rechunk({0: runs}, method="tasks").map_blocks(lambda block: np.asarray(block.todense()), meta=meta)


def _as_declared(block: Any, name: str, dtype: np.dtype[Any]) -> Any:
    """Dask claims NumPy chunks where it cannot tell, as for `from_delayed` or SciPy's coo_matrix."""
    if hasattr(block, "toarray"):
        return block.toarray()
    if not np.ma.is_masked(block):
        return block
    if dtype.kind != "f":
        raise InputError(
            f"A chunk of {name!r} has masked values, but its Dask array says that it is plain {dtype}, which has no "
            "NaN. Declare it as floats, or give it a masked array as its meta."
        )
    return _gaps_for_mask(block)


def _gaps_for_mask(block: Any) -> Array:
    return np.ma.filled(block.astype(np.result_type(block.dtype, np.float32)), np.nan)


def from_dataset(dataset: xr.Dataset, name: str) -> Source:
    stacked: dict[Any, tuple[str, ...]] = {
        dim: tuple(index.names) for dim, index in dataset.indexes.items() if dim in dataset.dims and index.nlevels > 1
    }
    dataset = dataset.reset_index(list(stacked))
    labels, variables = {*dataset.coords, *cf.label_names(dataset.variables, {})}, dataset.variables.items()
    fields = {str(key): field_of(str(key), each) for key, each in variables if key not in labels}
    coords = {str(key): each.to_base_variable() for key, each in variables if key in labels}
    return Source(name, fields, coords, multi_indexes=stacked)


def from_object(data: Any) -> Source:
    if not isinstance(data, xr.DataArray | xr.Dataset):
        if not hasattr(data, "ndim"):
            raise InputError(
                f"Cannot analyse a {type(data).__name__}. Give a path, or an xarray, Dask, NumPy or Zarr array."
            )
        if isinstance(data, np.ma.MaskedArray):
            data = _gaps_for_mask(data)
        data = xr.DataArray(np.asarray(data) if isinstance(data, np.ndarray) else data, dims=bare_dims(data.ndim))
        data.name = None  # not the name of Dask's graph
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=UNNAMED if data.name is None or data.name in data.coords else data.name)
    source = from_dataset(data, "the input")
    encodings = {str(name): each.encoding for name, each in data.variables.items()}
    fields = {name: unpacked(each, encodings[name]) for name, each in source.fields.items()}
    return replace(source, fields=fields, coords={k: decoding.held_label(k, v) for k, v in source.coords.items()})


def unpacked(field: Field, encoding: Mapping[str, Any]) -> Field:
    """With whatever marks gaps in the variable's attributes applied, as it is to a file's."""

    def reader(packing: Packing) -> Reader:
        if not packing:
            return field.reader
        if isinstance(field.reader, DaskReader):
            meta = np.empty((0,) * len(field.dims), packing.dtype)
            return DaskReader(field.reader.array.map_blocks(packing.unpack, meta=meta))
        return _Unpacking(field, packing)

    if field.dtype.kind not in "iuf":
        return field
    decoded = decoding.unpacked(replace(field, attrs=decoding.left_to_apply(field, encoding)), reader, {})
    return replace(decoded, dtype=field.dtype) if decoded.reader is field.reader else decoded
