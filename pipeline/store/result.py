"""A result, in memory or in its store. docs/result.md describes the format."""

import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
import zarr

from pipeline.core.boxes import Array
from pipeline.core.location import Location, storage_errors, together
from pipeline.core.names import OVER_FEATURES, RESERVED, STATE
from pipeline.errors import InputError, listing
from pipeline.labels.layout import Data
from pipeline.labels.statement import Statement
from pipeline.settings import Mathematics
from pipeline.sources import arrays, zarr_store
from pipeline.sources.source import Field
from pipeline.store.group import check_name, is_plain_text
from pipeline.store.pinning import Pin
from pipeline.store.schema import NEWEST_FORMAT, suffixed

_LOADED_BYTES = 4_000_000  # of one variable; larger ones stay in the store
_LONGEST_INDEX = 1_000_000


def labels_of(data: Data, scores: bool) -> dict[str, xr.Variable]:
    """The input's coordinates that the result keeps."""
    layout = data.layout
    labels = data.labels(layout.sample_dims) if scores else {}
    for field in layout.fields:
        labels |= data.labels(layout.feature_dims(field))
    return labels


def check_names(data: Data) -> None:
    variables = data.layout.names
    taken = {
        *RESERVED,
        *(suffixed(name, variable, variables) for name in OVER_FEATURES for variable in variables),
    }
    labels = labels_of(data, scores=True)
    for name in (*labels, *(dim for field in data.layout.fields for dim in field.dims)):
        if name in taken:
            raise InputError(f"The input's name {name!r} clashes with one that the result uses. Rename it.")
    for name in (*labels, *variables):
        check_name(name)


def labelled(dataset: xr.Dataset, multi_indexes: Mapping[str, Iterable[str]]) -> xr.Dataset:
    """With an index on each dimension that is short enough to load."""
    for dim, size in dataset.sizes.items():
        levels = list(multi_indexes.get(str(dim), ()))
        if size > _LONGEST_INDEX or dim in dataset.xindexes:
            continue
        if levels and set(levels) <= set(dataset.coords):
            dataset = dataset.set_xindex(levels)
        elif dim in dataset.coords and dataset[dim].dims == (dim,):
            dataset = dataset.assign_coords({dim: dataset[dim].variable.compute()})
    return dataset


def _is_loaded(name: Hashable, variable: xr.Variable) -> bool:
    is_index = variable.dims == (name,) and variable.size <= _LONGEST_INDEX
    return bool(is_index or variable.nbytes + variable.size * variable.encoding.get("text_bytes", 0) <= _LOADED_BYTES)


def for_users(dataset: xr.Dataset, place: Location | None = None) -> xr.Dataset:
    """Small variables loaded, large ones as Dask arrays on the store's chunks. `place` is where it is stored."""

    def ready(name: Hashable) -> xr.Variable:
        variable = dataset.variables[name]
        if variable._in_memory or variable.chunks is not None:
            return variable
        if _is_loaded(name, variable):
            try:
                loaded = variable.compute()
            except RuntimeError as error:
                raise InputError(f"A chunk of {name!r} is damaged ({error}). Restore it, or run again.") from None
            return loaded.astype(object) if loaded.dtype.kind == "T" else loaded  # much of xarray fails on StringDType
        return variable.chunk(variable.encoding.get("preferred_chunks") or "auto")

    each_of = together if place and not place.is_local else map
    variables = dict(zip(dataset.variables, each_of(ready, dataset.variables), strict=True))
    coords = xr.Coordinates({name: variables.pop(name) for name in dataset.coords}, indexes={})
    return labelled(xr.Dataset(variables, coords, dataset.attrs), json.loads(dataset.attrs.get("multi_indexes", "{}")))


@dataclass(frozen=True)
class Result:
    """Variables are NumPy arrays or unread, and have no indexes."""

    dataset: xr.Dataset
    state: xr.Dataset
    pin: Pin | None = None  # of a stored result

    @property
    def location(self) -> Location | None:
        return self.pin.location if self.pin else None

    def holding(self, written: Mapping[str, xr.Variable]) -> "Result":
        """With the text labels that it was just written from, which take longer to read back than all its numbers."""
        held = {}
        for name, own in written.items():
            stored = self.dataset.variables[name]
            is_wanted = own._in_memory and own.ndim == 1 and not stored._in_memory and _is_loaded(name, stored)
            if is_wanted and is_plain_text(text := own.to_numpy()):
                held[name] = xr.Variable(own.dims, text.copy(), stored.attrs, stored.encoding, fastpath=True)
        return replace(self, dataset=self.dataset.assign_coords(xr.Coordinates(held, indexes={})))

    def info(self, name: str) -> Any:
        """One of the attributes that hold JSON."""
        return json.loads(self.dataset.attrs[name])

    @cached_property
    def settings(self) -> Mathematics:
        """As they are replayed: `normalize: total` has become the median that the fit found."""
        saved, median = self.info("settings"), self.dataset.attrs.get("median_total")
        saved |= {"normalize": median} if median else {}
        return Mathematics(**{k: v for k, v in saved.items() if k in Mathematics.model_fields})

    @cached_property
    def variables(self) -> dict[str, dict[str, Any]]:
        """The input's variables in name order, each with its `dims`, `dtype` and `attrs`."""
        variables: dict[str, dict[str, Any]] = self.info("variables")
        return variables

    @property
    def understood(self) -> Statement:
        """Of the input. Older results do not say, but their variables and dimensions do."""
        if "understood" in self.dataset.attrs:
            return list(map(tuple, self.info("understood")))
        return [("variables", listing(self.variables)), ("samples", " × ".join(self.sample_dims))]

    @property
    def method(self) -> dict[str, Any] | None:
        """The name and arguments of the method that mixed the principal modes into these, if one did."""
        return self.info("rotation") if "rotation" in self.dataset.attrs else None

    @cached_property
    def unmixing(self) -> Array | None:
        """U: the components @ U are the principal ones, and the principal scores @ U.T are this result's."""
        return np.linalg.inv(self.state["mixing"].to_numpy()) if self.method else None

    def principal(self, name: str) -> Array:
        """A variable over the modes as the fit gave it, before any method."""
        return (self.state if self.method else self.dataset)[name].to_numpy()

    @property
    def sample_dims(self) -> tuple[str, ...]:
        return tuple(self.info("sample_dims"))

    @property
    def dims(self) -> set[str]:
        """Those of the fitted variables."""
        return {dim for variable in self.variables.values() for dim in variable["dims"]}

    def feature_dims(self, variable: str) -> tuple[str, ...]:
        return tuple(dim for dim in self.variables[variable]["dims"] if dim not in self.sample_dims)

    def labels(self, dims: Iterable[str]) -> dict[str, xr.Variable]:
        """The coordinates that lie along these dimensions alone."""
        known = set(dims)
        return {str(name): each for name, each in self.dataset.coords.variables.items() if set(each.dims) <= known}

    @cached_property
    def _fields(self) -> dict[str, Field]:
        if self.pin is None:
            sources = [arrays.from_dataset(each, "the result") for each in (self.dataset, self.state)]
        else:
            self.pin.check()
            root = zarr.open_group(self.pin.location.zarr_store(), mode="r")
            sources = [zarr_store.from_node(each, str(self.location)) for each in (root, root[STATE])]
        fields = {**sources[0].fields, **{f"{STATE}/{name}": each for name, each in sources[1].fields.items()}}
        return {name: self.pin.field(each) for name, each in fields.items()} if self.pin else fields

    def holds(self, name: str, variable: str) -> bool:
        return suffixed(name, variable, self.variables) in self._fields

    def field(self, name: str, variable: str | None = None) -> Field:
        """A variable that tasks can read by boxes, such as `scores`, or `state/factor` of one input variable."""
        return self._fields[name if variable is None else suffixed(name, variable, self.variables)]


def open_result(location: Location) -> Result:
    with storage_errors():
        if not (location / "zarr.json").exists():
            unfinished = Location(f"{location.url}.partial", location.options).exists()
            hint = "Its run has not finished: run the same command again." if unfinished else "Check the path."
            raise InputError(f"There is no result at {location}. {hint}")
        try:
            pin = Pin.of(location)
            root = zarr.open_group(pin.store(), mode="r")
            _check_version(root.attrs.get("format_version"), location)
            _check_whole(root, location)
            dataset, state = zarr_store.open_group(root), zarr_store.open_group(root[STATE])  # type: ignore[arg-type]
        except InputError:
            raise
        except (ValueError, KeyError, RuntimeError) as error:
            raise InputError(f"{location} is no whole result of a fit ({error}).") from None
    dataset.attrs["converged"] = int(dataset.attrs["converged"])  # older results hold a boolean, which NetCDF cannot
    return Result(dataset.set_coords(json.loads(dataset.attrs["labels"])), state, pin)


def _check_version(version: object, location: Location) -> None:
    if not isinstance(version, int):
        raise InputError(f"{location} is a Zarr store, but no result of a fit.")
    if version > NEWEST_FORMAT:
        raise InputError(f"{location} has the format version {version}. Upgrade pca-pipeline to open it.")


def _check_whole(root: zarr.Group, location: Location) -> None:
    """Zarr would read a missing chunk as NaN. Every chunk of a result is written, so here it is damage."""
    if location.url.startswith("http"):  # cannot be listed
        return
    files = {path.removeprefix(f"{location.path}/") for path in location.fs.find(location.path)}
    labels = json.loads(str(root.attrs["labels"]))
    for name, array in root.members(max_depth=1):
        known = name in (*RESERVED, *labels) or name.startswith((STATE, *OVER_FEATURES))
        if isinstance(array, zarr.Array) and known:
            for place in np.ndindex(array.cdata_shape if array.ndim else ()):
                if (key := f"{name}/{array.metadata.encode_chunk_key(place)}") not in files:
                    raise InputError(f"The result {location} lacks its chunk {key}. Restore it, or fit again.")
