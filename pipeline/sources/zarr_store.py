"""Zarr stores of format 2 or 3: groups and bare arrays."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
import zarr

from pipeline.errors import InputError
from pipeline.location import Location
from pipeline.sources.arrays import UNNAMED, bare_dims, from_dataset
from pipeline.sources.base import Field, Request, Source
from pipeline.sources.packing import ATTRIBUTES, Packing
from pipeline.sources.zarr_chunks import ZarrReader

MARKERS = ("zarr.json", ".zgroup", ".zarray")


def open_source(locations: Sequence[Location], request: Request) -> Source:
    if len(locations) > 1:
        raise InputError(f"Cannot join {len(locations)} Zarr stores. Give one.")
    (location,) = locations
    try:
        node = zarr.open(location.zarr_store(), mode="r")
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"Cannot open {location} as a Zarr store: {error}") from None
    return replace(from_node(node, str(location)), files=(location,))


def from_node(node: zarr.Array[Any] | zarr.Group, name: str) -> Source:
    if isinstance(node, zarr.Array):
        return Source(name, {UNNAMED: _bare_field(UNNAMED, node, name)}, {})
    arrays = dict(node.arrays())
    unnamed = [key for key, array in arrays.items() if array.ndim and not _dimension_names(array)]
    fields = {key: _bare_field(key, arrays[key], f"{name}/{key}") for key in unnamed}
    if len(unnamed) == len(arrays):
        return Source(name, fields, {})
    dataset = open_group(node, drop_variables=unnamed, mask_and_scale=_masked(arrays))
    for key, variable in dataset.data_vars.variables.items():
        if variable.dtype.kind in "biuf":
            packing = {k: v for k, v in (variable.encoding | variable.attrs).items() if k in ATTRIBUTES}
            dims, array = tuple(map(str, variable.dims)), arrays[str(key)]
            fields[str(key)] = _field(str(key), array, dims, packing, variable.attrs, f"{name}/{key}")
    source = from_dataset(dataset, name, fields)
    return replace(source, fields={**source.fields, **{key: fields[key] for key in unnamed}})


def open_location(location: Location) -> xr.Dataset:
    return open_group(zarr.open_group(location.zarr_store(), mode="r"))


def open_group(group: zarr.Group, **options: Any) -> xr.Dataset:
    """Lazily and without indexes, since labels can outgrow memory."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)  # several fill values, all of them gaps
        dataset: xr.Dataset = xr.open_dataset(
            group.store,  # type: ignore[arg-type]
            engine="zarr",
            group=group.path or None,
            consolidated=group.metadata.consolidated_metadata is not None,
            zarr_format=group.metadata.zarr_format,
            create_default_indexes=False,
            decode_timedelta=False,
            cache=False,
            **options,
        )
    for variable in dataset.variables.values():
        variable.attrs = {k: v for k, v in variable.attrs.items() if not _is_storage_detail(k, v)}
    return dataset


def _is_storage_detail(key: str, value: Any) -> bool:
    return key.lower().startswith(("_nczarr", "_array_dim")) or (key == "_FillValue" and bool(np.all(value == 0)))


def _zero_is_default(array: zarr.Array[Any]) -> bool:
    """Format 2 cannot tell a fill value of 0 that marks gaps from zarr-python's default, which does not."""
    return array.metadata.zarr_format == 2 and array.dtype.kind in "biuf" and bool(array.fill_value == 0)


def _masked(arrays: Mapping[str, zarr.Array[Any]]) -> dict[str, bool]:
    return {key: False for key, array in arrays.items() if _zero_is_default(array)}


def _dimension_names(array: zarr.Array[Any]) -> tuple[str, ...] | None:
    names: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) else None


def _bare_field(key: str, array: zarr.Array[Any], name: str) -> Field:
    attrs: dict[str, Any] = {k: v for k, v in array.attrs.items() if not _is_storage_detail(k, v)}
    packing = {k: v for k, v in attrs.items() if k in ATTRIBUTES}
    if isinstance(packing.get("_FillValue"), str):  # as xarray writes it in format 3
        packing["_FillValue"] = xr.backends.zarr.FillValueCoder.decode(packing["_FillValue"], array.dtype)
    if array.metadata.zarr_format == 2 and array.fill_value is not None and not _zero_is_default(array):
        packing["_FillValue"] = array.fill_value
    return _field(key, array, _dimension_names(array) or bare_dims(array.ndim), packing, attrs, name)


def _field(
    key: str,
    array: zarr.Array[Any],
    dims: tuple[str, ...],
    packing: Mapping[str, Any],
    attrs: Mapping[str, Any],
    name: str,
) -> Field:
    reader = ZarrReader(array, Packing(array.dtype, packing), name)
    return Field(key, dims, reader.chunks, reader.dtype, reader, {k: attrs[k] for k in attrs if k not in ATTRIBUTES})
