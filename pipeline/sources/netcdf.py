"""NetCDF files."""

from collections.abc import Sequence
from dataclasses import replace

import xarray as xr

from pipeline.errors import InputError
from pipeline.location import Location
from pipeline.sources.arrays import from_dataset
from pipeline.sources.base import Request, Source


def open_source(locations: Sequence[Location], request: Request) -> Source:
    if len(locations) > 1:
        raise InputError(f"Cannot join {len(locations)} NetCDF files. Give one.")
    (location,) = locations
    try:
        dataset = xr.open_dataset(
            location.path, engine="netcdf4", cache=False, create_default_indexes=False, decode_timedelta=False
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot open {location} as NetCDF: {error}") from None
    return replace(from_dataset(dataset, str(location)), files=(location,))
