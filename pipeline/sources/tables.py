"""CSV, TSV, Parquet and data frames. The work is in `tabular`, which needs PyArrow."""

from collections.abc import Sequence
from typing import Any

from pipeline.core.location import Location
from pipeline.errors import InputError, require
from pipeline.sources.source import Request, Source

_PARQUET = (".parquet", ".pq")


def open_source(locations: Sequence[Location], request: Request) -> Source:
    require("pyarrow", "tables")
    from pipeline.sources.tabular import delimited, parquet

    kinds = {location.suffix in _PARQUET: location for location in locations}
    if len(kinds) > 1:
        raise InputError(f"The input mixes formats: {kinds[True]} and {kinds[False]}. Give one kind.")
    name = str(locations[0]) + (f" and {len(locations) - 1:,} more" if len(locations) > 1 else "")
    return (parquet.open_files if True in kinds else delimited.open_files)(locations, request, name)


def from_frame(data: Any, request: Request) -> Source:
    """A pandas DataFrame or a PyArrow Table."""
    require("pyarrow", "tables")
    from pipeline.sources.tabular import frames

    return frames.open_frame(data, request)
