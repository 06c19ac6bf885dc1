"""The variables of a NetCDF or Zarr group, as they are stored, become a source's fields and labels."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

from pipeline.errors import InputError, listing
from pipeline.sources import cf
from pipeline.sources.packing import ATTRIBUTES, Packing
from pipeline.sources.source import Field, Reader, Source

# Only what was written as a time span is one. A count of frost days is a number.
TIMEDELTAS = xr.coders.CFTimedeltaCoder(decode_via_units=False, decode_via_dtype=True)
UNDECODED_UNITS = "time_units"  # the attribute that holds the units of times that stay numbers


def unpacked(stored: Field, reader: Callable[[Packing], Reader], defaults: Mapping[str, Any]) -> Field:
    """The field with its fill values, scale and offset applied. `defaults` stand in for attributes that it lacks."""
    packing = Packing(stored.dtype, {**defaults, **stored.attrs})
    attrs = {key: value for key, value in stored.attrs.items() if key not in (*ATTRIBUTES, "coordinates")}
    return replace(stored, dtype=packing.dtype, reader=reader(packing), attrs=attrs)


def source_of(name: str, fields: Mapping[str, Field], stored: Mapping[str, Field]) -> Source:
    """Whatever is stored and is not among the fields becomes a label, still unread."""
    coords = {key: _label(each, stored) for key, each in stored.items() if key not in fields}
    notes = tuple(
        f"{key!r} is in {each.attrs[UNDECODED_UNITS]!r}, which gives no dates, so it stays numbers."
        for key, each in coords.items()
        if UNDECODED_UNITS in each.attrs and each.ndim == 1
    )
    return Source(name, fields, coords, notes=notes)


def _label(field: Field, others: Mapping[str, Field]) -> xr.Variable:
    variable = field.variable()
    variable.attrs.pop("coordinates", None)
    for each in others.values():
        if cf.counts_from_a_date(each) and field.name in cf.named_by(each, "bounds", "climatology"):
            variable.attrs = {k: each.attrs[k] for k in ("units", "calendar") if k in each.attrs} | variable.attrs
    # Single letters along a dimension that numbers share are labels of their own, not the letters of a word.
    spelt = not any(set(field.dims[-1:]) & set(each.dims) for each in others.values() if each.dtype != "S1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)  # dates beyond datetime64 become cftime
        try:
            return xr.conventions.decode_cf_variable(
                field.name, variable, stack_char_dim=spelt, decode_timedelta=TIMEDELTAS
            )
        except (ValueError, OverflowError):  # such as months in a calendar whose months differ in length
            variable.attrs[UNDECODED_UNITS] = variable.attrs.pop("units", "")
            return xr.conventions.decode_cf_variable(field.name, variable, decode_times=False, decode_timedelta=False)


def only_groups(name: str, lacking: str, groups: Sequence[str]) -> InputError:
    return InputError(
        f"{name} has no {lacking} of its own, but the groups {listing(groups)}. Add one to the path, as in "
        f"{name}/{groups[0]}."
    )
