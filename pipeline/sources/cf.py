"""What the CF conventions say of a variable. NetCDF files, Zarr stores and xarray objects all ask here."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from pipeline.sources.source import Field

Described = Field | xr.Variable  # either has dims, shape, dtype and attrs

_LATITUDE_NAMES = {"lat", "latitude", "lats", "nav_lat", "xlat"}
_LONGITUDE_NAMES = {"lon", "long", "longitude"}


def is_latitude(name: str, variable: Described) -> bool:
    units = str(variable.attrs.get("units")).lower()
    named = name.lower() in _LATITUDE_NAMES or variable.attrs.get("standard_name") == "latitude"
    return variable.dtype.kind in "iuf" and (named or units in ("degrees_north", "degree_north", "degrees_n"))


def is_longitude(name: str, variable: Described) -> bool:
    units = str(variable.attrs.get("units")).lower()
    named = name.lower() in _LONGITUDE_NAMES or variable.attrs.get("standard_name") == "longitude"
    return variable.dtype.kind in "iuf" and (named or units in ("degrees_east", "degree_east", "degrees_e"))


def calendar_of(labels: xr.Variable) -> str | None:
    """None unless the labels are dates. The two Gregorian calendars both count as `standard`."""
    if labels.dtype.kind != "O" or not labels.size:
        return "standard" if labels.dtype.kind == "M" else None
    name = getattr(labels[(0,) * labels.ndim].values.item(), "calendar", None)
    return "standard" if name == "proleptic_gregorian" else name


def are_dates(labels: xr.Variable) -> bool:
    return calendar_of(labels) is not None


def counts_from_a_date(variable: Described) -> bool:
    """Whether these are dates as a file holds them: numbers in units such as `days since 1850-01-01`."""
    return " since " in str(variable.attrs.get("units"))


def named_by(variable: Described, *keys: str) -> list[str]:
    """The variables that these attributes name. xarray moves some of the attributes to the encoding."""
    attrs = {**getattr(variable, "encoding", {}), **variable.attrs}
    return [name for key in keys for name in str(attrs.get(key) or "").split()]


def label_names(variables: Mapping[Any, Described], group_attrs: Mapping[str, Any]) -> set[str]:
    """The variables that describe the data: coordinates, their bounds, and one text or date for each sample."""
    names = {name for each in variables.values() for name in named_by(each, "coordinates", "bounds", "climatology")}
    names.update(str(group_attrs.get("coordinates", "")).split())
    for name, each in variables.items():
        is_time = counts_from_a_date(each) or str(each.attrs.get("dtype")).startswith("timedelta")
        rank = len(each.dims) - (each.dtype == "S1" and len(each.dims) > 1)  # NetCDF spells text along a dimension
        if name in each.dims or (rank <= 1 and (each.dtype.kind in "OUSTM" or is_time)):
            names.add(name)
    return names & variables.keys()
