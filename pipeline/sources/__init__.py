"""Finds the input's format and opens it. A format is a module with `open_source`, and a line here."""

import glob
import os
from dataclasses import replace
from importlib import import_module
from typing import Any

import zarr

from pipeline.errors import InputError, SettingsError, suggestion
from pipeline.location import Location
from pipeline.sources import arrays, sparse_matrices, zarr_store
from pipeline.sources.base import Request, Source

# Module -> the endings of its file names.
_FORMATS = {
    "zarr_store": (".zarr",),
    "netcdf": (".nc", ".nc3", ".nc4", ".cdf", ".netcdf"),
    "tables": (".csv", ".tsv", ".tab", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz", ".csv.zst", ".parquet", ".pq"),
    "anndata_files": (".h5ad",),
}


def open_source(data: Any, request: Request, storage_options: dict[str, Any] | None = None) -> Source:
    """Open a path, glob, URL, list of them, or an object. Only metadata is read."""
    if data is None:
        raise SettingsError("There is no input. Give a path, a glob or a URL as the setting 'input'.")
    if isinstance(data, zarr.Array | zarr.Group):
        return _from_zarr_object(data)
    if hasattr(data, "tocsr"):
        return sparse_matrices.from_matrix(data)
    paths = data if isinstance(data, list | tuple) and data else [data]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        return arrays.from_object(data)
    origin = tuple(Location.of(path, storage_options) for path in paths)
    locations = [match for each in origin for match in _matches(each)]
    formats = {_format_of(location): location for location in locations}
    if len(formats) > 1:
        raise InputError(f"The input mixes formats: {' and '.join(map(str, formats.values()))}. Give one kind.")
    source: Source = import_module(f"{__name__}.{next(iter(formats))}").open_source(locations, request)
    return replace(source, origin=origin)


def _from_zarr_object(node: zarr.Array[Any] | zarr.Group) -> Source:
    if not isinstance(node.store, zarr.storage.LocalStore):
        return zarr_store.from_node(node, "the input")
    location = Location.of(node.store.root / node.path)
    return replace(zarr_store.from_node(node, str(location)), files=(location,), origin=(location,))


def _matches(location: Location) -> list[Location]:
    if location.exists() or (not location.is_local and _is_zarr(location)):
        return [location]
    if glob.has_magic(location.url):
        start = location.url.removesuffix(location.path)
        if found := sorted(location.fs.glob(location.path)):
            return [replace(location, url=start + path) for path in found]
        raise InputError(f"No file matches {location}.")
    neighbours = location.parent.children() if location.is_local else []
    hint = suggestion(location.name, neighbours)
    raise InputError(f"The input {location} does not exist. {hint if hint.endswith('?') else 'Check the path.'}")


def _is_zarr(location: Location) -> bool:
    return any((location / marker).exists() for marker in zarr_store.MARKERS)


def _format_of(location: Location) -> str:
    for module, endings in _FORMATS.items():
        if location.name.lower().endswith(endings):
            return module
    if _is_zarr(location):
        return "zarr_store"
    known = ", ".join(ending for endings in _FORMATS.values() for ending in endings)
    raise InputError(f"Cannot tell the format of {location}. It is no Zarr store, and does not end in {known}.")
