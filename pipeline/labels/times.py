"""The date of each sample, for anomalies, base periods and trends."""

import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from pipeline.core.boxes import Array
from pipeline.errors import PipelineWarning
from pipeline.sources import cf
from pipeline.sources.dates import STANDS_FOR, months_later

_YEAR_DAYS = {"360_day": 360, "noleap": 365, "all_leap": 366, "julian": 365.25}  # by cftime's own names
_SECONDS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def sample_dates(labels: Mapping[str, xr.Variable], as_stamped: bool = False) -> tuple[str, xr.Variable] | None:
    """From the samples' labels: the dates that they are valid for, and a name for those. None without dates.

    A forecast's dates lie along several dimensions. `as_stamped` gives the time coordinate as it is written,
    which is what results without a stored calendar were fitted on.
    """
    dates = {name: each for name, each in labels.items() if cf.are_dates(each)}
    plain = [name for name, each in dates.items() if each.ndim == 1 and STANDS_FOR not in each.attrs]
    plain.sort(key=lambda name: dates[name].dims != (name,))  # a dimension's own coordinate first
    if as_stamped:
        return (plain[0], dates[plain[0]].compute()) if plain else None
    valid = [name for name, each in dates.items() if each.ndim and cf.is_valid_time(name, each)]
    valid.sort(key=lambda name: (-dates[name].ndim, name == "time"))  # a forecast's `time` is often its start
    starts = [name for name, each in dates.items() if cf.is_start_time(name, each)]
    added = {each.attrs[STANDS_FOR]: name for name, each in dates.items() if STANDS_FOR in each.attrs}
    name = next(iter([*valid, *sorted(plain, key=starts.__contains__), *added.values(), *starts]), None)
    if name is None:
        return None
    name = added.get(name, name)
    found = dates[name].compute()
    lead = next((key for key, each in labels.items() if cf.is_lead_time(key, each)), None)
    # A lead along a dimension that the dates lack cannot be part of them yet.
    if lead and (not set(labels[lead].dims) <= set(found.dims) or (name in starts and name not in valid)):
        name, found = _after(name, found, lead, labels[lead].compute())
    return (name, found) if found.ndim else None


def _after(name: str, starts: xr.Variable, lead: str, leads: xr.Variable) -> tuple[str, xr.Variable]:
    unit = cf.units_of(leads).removesuffix("s")
    if leads.dtype.kind != "m" and unit not in (*_SECONDS, "month"):
        message = (
            f"{lead!r} has no units, so each forecast counts for the date on which it starts ({name!r}). Give it "
            "units such as days or months, or add a coordinate valid_time."
        )
        warnings.warn(message, PipelineWarning, stacklevel=2)
        return name, starts
    if leads.dtype.kind == "m":
        leads, unit = leads / np.timedelta64(1, "s"), "second"
    sizes = {**starts.sizes, **leads.sizes}
    first, counts = (each.set_dims(sizes).to_numpy() for each in (starts, leads))
    if first.dtype.kind == "M" and unit != "month":
        dates = first + (counts * float(_SECONDS[unit])).astype("m8[s]")
    else:

        def later(start: Any, count: float) -> Any:
            start = pd.Timestamp(start) if isinstance(start, np.datetime64) else start
            return months_later(start, count) if unit == "month" else start + timedelta(seconds=count * _SECONDS[unit])

        dates = np.array(list(map(later, first.flat, counts.astype(float).flat)), first.dtype).reshape(first.shape)
    return f"{name} + {lead}", xr.Variable(tuple(sizes), dates)


def years_since_1970(dates: xr.Variable) -> xr.Variable:
    values = dates.to_numpy()
    if values.dtype.kind == "M":
        return xr.Variable(dates.dims, (values - np.datetime64("1970-01-01")) / np.timedelta64(1, "D") / 365.2425)
    days = cftime.date2num(values, "days since 1970-01-01")
    return xr.Variable(dates.dims, days / _YEAR_DAYS.get(values.flat[0].calendar, 365.2425))


def day_of_year_in(calendar: str, dates: xr.Variable) -> Array:
    """For each date, the day of the year in another calendar that lies at the same point of the seasons."""
    parts, own = xr.DataArray(dates).dt, cf.calendar_of(dates)
    length = int(_YEAR_DAYS.get(calendar, 365))
    if "360_day" in (own, calendar):
        share = (parts.dayofyear.values - 0.5) / parts.days_in_year.values
        return np.asarray(share * length + 1, int)
    months = np.array([31, 28 + (length == 366), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
    month = parts.month.values - 1
    return np.asarray((months.cumsum() - months)[month] + np.minimum(parts.day.values, months[month]))
