"""Variables as a NetCDF file, a Zarr store or an xarray object holds them become a source's fields and labels."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from xarray.coding.times import decode_cf_datetime

from pipeline.core.boxes import Array, Grid, Index
from pipeline.errors import InputError, PipelineWarning, listing
from pipeline.sources import cf
from pipeline.sources.packing import ATTRIBUTES, FILLS, LIMITS, SCALING, Packing, unwritten
from pipeline.sources.source import Field, Reader, Source

# Only what was written as a time span is one. A count of frost days is a number.
TIMEDELTAS = xr.coders.CFTimedeltaCoder(decode_via_units=False, decode_via_dtype=True)
_SAMPLE_CELLS, _FEW_MARKS = 100_000, 5
_MANY_DATES = 100_000


def unpacked(stored: Field, reader: Callable[[Packing], Reader], defaults: Mapping[str, Any]) -> Field:
    """The field with its fill values, scale and offset applied. `defaults` stand in for attributes that it lacks."""
    packing = Packing(stored.dtype, {**defaults, **stored.attrs})
    attrs = {key: value for key, value in stored.attrs.items() if key not in (*ATTRIBUTES, "coordinates")}
    return replace(stored, dtype=packing.dtype, reader=reader(packing), attrs=attrs)


def source_of(name: str, fields: Mapping[str, Field], stored: Mapping[str, Field]) -> Source:
    """Whatever is stored and is not among the fields becomes a label, still unread."""
    coords = {key: _label(each, stored) for key, each in stored.items() if key not in fields}
    return Source(name, fields, coords)


def _label(field: Field, others: Mapping[str, Field]) -> xr.Variable:
    is_text = field.dtype.kind == "T"
    variable = (replace(field, dtype=np.dtype(object)) if is_text else field).variable()
    variable.attrs.pop("coordinates", None)
    if is_text:  # xarray would read all of it now, only to change its type
        variable.attrs.pop("_FillValue", None)
        return variable
    for each in others.values():
        if cf.counts_from_a_date(each) and field.name in cf.named_by(each, "bounds", "climatology"):
            variable.attrs = {k: each.attrs[k] for k in ("units", "calendar") if k in each.attrs} | variable.attrs
    # Single letters along a dimension that numbers share are labels of their own, not the letters of a word.
    spelt = not any(set(field.dims[-1:]) & set(each.dims) for each in others.values() if each.dtype != "S1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)  # dates beyond datetime64 become cftime
        try:
            decoded = xr.conventions.decode_cf_variable(
                field.name, variable, stack_char_dim=spelt, decode_timedelta=TIMEDELTAS
            )
        except (ValueError, OverflowError):  # such as months in a calendar whose months differ in length
            variable.attrs[cf.UNDECODED_UNITS] = variable.attrs.pop("units", "")
            return xr.conventions.decode_cf_variable(field.name, variable, decode_times=False, decode_timedelta=False)
    is_plain = field.dtype.kind == "i" and not variable.attrs.keys() & set(ATTRIBUTES)
    if is_plain and decoded.dtype == "M8[ns]" and decoded.size >= _MANY_DATES:
        reader = _CountedDates(field, variable.attrs["units"], variable.attrs.get("calendar"))
        dates = replace(field, dtype=decoded.dtype, reader=reader, attrs=decoded.attrs).variable()
        dates.encoding = decoded.encoding
        return dates
    return decoded


class _CountedDates(Reader):
    """Integers in one unit. xarray decodes only a block's extremes, since it takes ten times as long as a product."""

    def __init__(self, counts: Field, units: str, calendar: str | None) -> None:
        self.counts, self.units, self.calendar = counts, units, calendar

    def read(self, index: Index, out: Array) -> Array:
        room = out.view(np.int64) if self.counts.dtype == np.int64 else None
        counts = self.counts.read(index, room).astype(np.int64, copy=False)
        low, high = int(counts.min()), int(counts.max())
        try:
            ends = decode_cf_datetime(np.array([low, high]), self.units, self.calendar)
        except (ValueError, OverflowError):
            ends = np.array([low, high])
        if ends.dtype != out.dtype:
            raise InputError(
                f"{self.counts.name!r} holds counts from {low:,} to {high:,} {self.units}, which reach beyond the "
                "years 1678 to 2261. If one marks a gap, give it as the attribute missing_value."
            )
        first, last = ends.view(np.int64).tolist()
        step, rest = divmod(last - first, max(high - low, 1))
        if rest or max(-low, high) > 2**53:  # xarray may have rounded them, and NaT is the lowest integer
            return np.asarray(decode_cf_datetime(counts, self.units, self.calendar))
        nanoseconds = np.subtract(counts, low, out=out.view(np.int64))
        nanoseconds *= step
        nanoseconds += first
        return out


def held_label(name: str, labels: xr.Variable) -> xr.Variable:
    """A label of an xarray object, with anything decoded that the caller left packed. Times stay as they are."""
    if labels.dtype.kind not in "iuf":
        return labels
    if {*SCALING, *FILLS} & labels.attrs.keys():
        labels = xr.conventions.decode_cf_variable(name, labels, decode_times=False, decode_timedelta=False)
    if cf.counts_from_a_date(labels) and "units" in labels.attrs:  # a result with units of months would not open
        labels = labels.copy(deep=False)
        labels.attrs[cf.UNDECODED_UNITS] = labels.attrs.pop("units")
    return labels


def left_to_apply(field: Field, encoding: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of an xarray object's variable, with the marks of gaps that xarray left, in its own values."""
    attrs = {key: encoding[key] for key in cf.NAMING_OTHERS if key in encoding} | dict(field.attrs)
    limits = {key: attrs.pop(key) for key in LIMITS if key in attrs}
    if "dtype" not in encoding:  # it was made or computed in memory
        return attrs | (limits if limits and _limits_hold(replace(field, attrs=attrs), limits) else {})
    stored = np.dtype(encoding["dtype"])
    scaling = {key: encoding[key] for key in (*SCALING, "_Unsigned") if key in encoding}
    as_xarray_did = Packing(stored, scaling)
    if "original_shape" in encoding and (fill := unwritten(stored, {**encoding, **attrs}).get("_FillValue")):  # NetCDF
        attrs["_FillValue"] = as_xarray_did.unpack(np.full(1, fill, stored))[0]
    if not scaling or not (ranges := Packing(stored, scaling | limits).ranges):
        return attrs | limits
    # Half a step of slack, so that rounding cannot push a value at the limit outside.
    ends = np.array(ranges[-1]) + np.array([-0.5, 0.5]) * (stored.kind != "f")
    ends = ends * as_xarray_did.scaling.get("scale_factor", 1) + as_xarray_did.scaling.get("add_offset", 0)
    return attrs | {"valid_range": np.sort(ends)}


def _limits_hold(field: Field, limits: Mapping[str, Any]) -> bool:
    """xarray keeps attributes through arithmetic, so anomalies may still carry the limits of the temperatures.

    Then many different values lie outside. Marks of gaps, such as -999, are few.
    """
    if not math.prod(field.shape):
        return True
    sample = field.read(Grid.of_cells(field.shape, _SAMPLE_CELLS).box(0))
    outside = sample[np.isnan(Packing(sample.dtype, {**field.attrs, **limits}).unpack(sample)) & ~np.isnan(sample)]
    if len(np.unique(outside)) <= max(_FEW_MARKS, len(np.unique(sample)) / 10):
        return True
    message = (
        f"{outside.size / sample.size:.0%} of the first values of {field.name!r} lie outside its {listing(limits)}, "
        "so that is taken to be left from before a calculation, and ignored. Delete or correct the attribute."
    )
    warnings.warn(message, PipelineWarning, stacklevel=2)
    return False


def only_groups(name: str, lacking: str, groups: Sequence[str]) -> InputError:
    return InputError(
        f"{name} has no {lacking} of its own, but the groups {listing(groups)}. Add one to the path, as in "
        f"{name}/{groups[0]}."
    )
