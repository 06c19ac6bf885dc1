"""What the samples' labels give the regression: each sample's group, its time, and whether it is in the base period."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cftime
import numpy as np
import xarray as xr

from pipeline.core.boxes import Array, Box
from pipeline.errors import InputError, SettingsError, listing, suggestion
from pipeline.labels.layout import Data, spread
from pipeline.labels.selection import extent, labels_for, positions_of
from pipeline.settings import Mathematics
from pipeline.sources.cf import are_dates

_DATE_PARTS = ("month", "dayofyear", "season", "hour", "dayofweek", "year")
_YEAR_DAYS = {"360_day": 360, "noleap": 365, "all_leap": 366, "julian": 365.25}  # by cftime's own names


class Rows(NamedTuple):
    """The design of some samples."""

    group: Array
    time: Array
    in_base: Array
    groups: int

    def part(self, run: slice) -> "Rows":
        return Rows(self.group[run], self.time[run], self.in_base[run], self.groups)


@dataclass(frozen=True)
class Design:
    sample_dims: tuple[str, ...]
    labels: tuple[Any, ...] = (None,)  # of the groups
    group: xr.Variable | None = None
    time: xr.Variable | None = None  # in years, or in the coordinate's own units, from `time_origin`
    time_origin: float = 0
    in_base: xr.Variable | None = None

    @property
    def groups(self) -> int:
        return len(self.labels)

    def rows(self, box: Box) -> Rows:
        def along(variable: xr.Variable | None, default: Any) -> Array:
            return spread(xr.Variable((), default) if variable is None else variable, self.sample_dims, box)

        return Rows(along(self.group, 0), along(self.time, 0.0), along(self.in_base, True), self.groups)

    def degrees_used(self) -> int:
        """How many degrees of freedom the regression takes from the samples, beside the one of the mean."""
        return 0 if self.in_base is not None else self.groups - 1 + (self.time is not None)


def design_for(data: Data, settings: Mathematics, like: dict[str, Any] | None = None) -> Design | None:
    """`like` is a fitted design's `saved` form, whose groups and origin of time then apply."""
    if not (settings.anomalies or settings.detrend):
        return None
    labels, group, time, origin, in_base = (None,), None, None, 0.0, None
    if settings.anomalies:
        group, labels = _groups(data, settings.anomalies, like["groups"] if like else None)
    if settings.base_period and like is None:
        name, dates = _dates(data, "base_period")
        inside = positions_of(name, dates, dict(zip(("start", "stop"), settings.base_period, strict=True)))
        if not len(inside):
            raise SettingsError(f"base_period holds no sample: {name!r} runs {extent(dates)}.")
        in_base = xr.Variable(dates.dims, np.isin(np.arange(dates.size), inside))
    if settings.detrend:
        time = _time(data)
        origin = like["time_origin"] if like else float(time.mean())
        time = time - origin
    return Design(data.layout.sample_dims, labels, group, time, origin, in_base)


def saved(design: Design | None) -> dict[str, Any] | None:
    return {"groups": design.labels, "time_origin": design.time_origin} if design else None


def _dates(data: Data, setting: str) -> tuple[str, xr.Variable]:
    dims = data.layout.sample_dims
    found = {name: each for name, each in data.labels(dims).items() if each.ndim == 1 and are_dates(each)}
    if not found:
        raise SettingsError(f"{setting} needs dates, and the samples ({listing(dims)}) have none.")
    name = min(found, key=lambda each: each not in dims)
    return name, found[name].compute()


def _groups(data: Data, key: str, known: list[Any] | None) -> tuple[xr.Variable, tuple[Any, ...]]:
    own = data.labels(data.layout.sample_dims)
    if key not in own and key in _DATE_PARTS:
        key = f"{_dates(data, f'anomalies: {key}')[0]}.{key}"
    elif key not in own and key.rpartition(".")[0] not in own:
        hint = suggestion(key, [*_DATE_PARTS, *own])
        raise SettingsError(f"anomalies names {key!r}, which is no part of a date or label of the samples. {hint}")
    labels = labels_for(data.source, key, "anomalies")
    values = labels.to_numpy()
    if (values != values).any():
        raise InputError(f"Some samples have no {key!r}, so they are in no group for anomalies.")
    present, numbers = np.unique(
        values if values.dtype.kind in "biuf" else values.astype(object).astype(str), return_inverse=True
    )
    if known is None:
        return xr.Variable(labels.dims, numbers), tuple(present.tolist())
    if new := [each for each in present.tolist() if each not in known]:
        raise InputError(
            f"The fit saw no sample with {key} = {listing(new)}, so it has no climatology for them. "
            "Give anomalies, to use the new data's own."
        )
    return xr.Variable(labels.dims, np.array([known.index(each) for each in present.tolist()])[numbers]), tuple(known)


def _time(data: Data) -> xr.Variable:
    dims = data.layout.sample_dims
    own = data.labels(dims)
    if any(each.ndim == 1 and are_dates(each) for each in own.values()):
        dates = _dates(data, "detrend")[1]
        values = dates.to_numpy()
        if values.dtype.kind == "M":
            years = (values - np.datetime64("1970-01-01")) / np.timedelta64(1, "D") / 365.2425
        else:
            days = cftime.date2num(values, "days since 1970-01-01")
            years = days / _YEAR_DAYS.get(values[0].calendar, 365.2425)
        time = xr.Variable(dates.dims, years)
    elif len(dims) > 1 and "time" not in dims:
        raise SettingsError(f"detrend needs dates or one sample dimension, not ({listing(dims)}).")
    else:
        dim = dims[0] if len(dims) == 1 else "time"
        numeric = dim in own and own[dim].dtype.kind in "iuf"
        size = data.layout.sample_shape[dims.index(dim)]
        time = xr.Variable(dim, own[dim].to_numpy().astype(float) if numeric else np.arange(float(size)))
    if not np.isfinite(time.values).all():
        raise InputError("Some samples have no time, so detrend cannot place them.")
    return time
