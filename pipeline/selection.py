"""The setting `select`: labels in, positions out. Only labels are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.errors import SettingsError, listing, suggestion
from pipeline.grid import Array, Positions, compact
from pipeline.sources.base import Source

_LONGITUDE_NAMES = {"lon", "long", "longitude"}


def select(source: Source, rules: Mapping[str, Any] | None) -> Source:
    """Apply each rule in turn. A single label drops its dimension, as in xarray."""
    for key, rule in (rules or {}).items():
        labels = labels_for(source, key, "select")
        (dim,) = map(str, labels.dims)
        positions = positions_of(key, labels, rule)
        if not len(positions):
            raise SettingsError(f"select leaves nothing of {key!r}, which runs {extent(labels)}.")
        indexer: Positions | int = compact(positions)
        sparse = any(each.density is not None for each in source.fields.values())
        if key == dim and len(positions) == 1 and not isinstance(rule, dict | list) and not sparse:
            indexer = int(positions[0])
        source = source.isel({dim: indexer})
    return source


def labels_for(source: Source, key: str, setting: str) -> xr.Variable:
    """A coordinate along one dimension, or a part of its dates such as `time.month`."""
    sizes = {dim: size for each in source.fields.values() for dim, size in each.sizes.items()}
    name, _, part = key.rpartition(".")
    if key in source.coords:
        labels = source.coords[key]
    elif key in source.fields and len(source.fields[key].dims) == 1:
        labels = xr.Variable(source.fields[key].dims, source.fields[key].read())
    elif key in sizes:
        labels = xr.Variable(key, np.arange(sizes[key]))
    elif name in source.coords:
        try:
            labels = getattr(xr.DataArray(source.coords[name].compute()).dt, part).variable
        except (AttributeError, TypeError):
            raise SettingsError(
                f"{setting} names {key!r}, but {name!r} has no {part!r}. Dates have year, month, day, "
                "dayofyear, hour and season."
            ) from None
    else:
        known = dict.fromkeys([*sizes, *source.coords])
        raise SettingsError(f"{setting} names {key!r}, which is no coordinate. {suggestion(key, known)}")
    if labels.ndim != 1:
        raise SettingsError(f"{setting} needs a coordinate along one dimension, and {key!r} has {labels.ndim}.")
    return labels


def is_longitude(name: str, labels: xr.Variable) -> bool:
    units = str(labels.attrs.get("units", "")).lower()
    named = name.lower() in _LONGITUDE_NAMES or labels.attrs.get("standard_name") == "longitude"
    return labels.dtype.kind in "iuf" and (named or units in ("degrees_east", "degree_east", "degrees_e"))


def are_dates(labels: xr.Variable) -> bool:
    return labels.dtype.kind == "M" or (
        labels.dtype.kind == "O" and labels.size > 0 and hasattr(labels[(0,) * labels.ndim].values.item(), "calendar")
    )


def extent(labels: xr.Variable) -> str:
    return f"from {label_text(labels[0])} to {label_text(labels[-1])}"


def label_text(label: xr.Variable) -> str:
    value = label.to_numpy()[()]
    return str(pd.Timestamp(value) if label.dtype.kind == "M" else value).removesuffix(" 00:00:00")


def positions_of(key: str, labels: xr.Variable, rule: Any) -> Array:
    try:
        if isinstance(rule, dict) and set(rule) == {"file"}:
            return _among(key, labels, _read_ids(rule["file"]))
        if isinstance(rule, dict) and rule and set(rule) <= {"start", "stop"}:
            return _between(key, labels, rule.get("start"), rule.get("stop"))
        if isinstance(rule, dict):
            raise SettingsError(f"select takes start and stop, or file, for {key!r}; not {listing(rule)}.")
        return _among(key, labels, rule if isinstance(rule, list) else [rule])
    except SettingsError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise SettingsError(f"Cannot select from {key!r}, which runs {extent(labels)}: {error}") from None


def _read_ids(path: str) -> list[str]:
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot read the IDs in {path}: {error}. Save one a line, as UTF-8.") from None
    return [line.strip() for line in lines if line.strip()]


def _numbers(labels: xr.Variable, wanted: Any) -> tuple[Array, Array, float]:
    """Labels and wanted values as numbers, and the slack that makes a typed 0.1 equal a float32 one."""
    values = labels.to_numpy()
    if values.dtype.kind != "f":
        return values, pd.to_numeric(np.asarray(wanted, object)), 0
    slack = float(np.finfo(values.dtype).eps * 4 * np.nanmax(np.abs(values)))
    return values.astype(float), np.asarray(wanted, float), slack


def _between(key: str, labels: xr.Variable, start: Any, stop: Any) -> Array:
    if are_dates(labels):
        return _dates_between(labels, start, stop)
    if labels.dtype.kind not in "iuf":
        first = 0 if start is None else _among(key, labels, [start])[0]
        last = labels.size - 1 if stop is None else _among(key, labels, [stop])[-1]
        return np.arange(min(first, last), max(first, last) + 1)
    ends = [-np.inf if start is None else start, np.inf if stop is None else stop]
    values, (low, high), slack = _numbers(labels, ends)
    if is_longitude(key, labels) and start is not None and stop is not None:
        east = (values - low + slack) % 360
        inside = np.flatnonzero(east <= (360 if high - low >= 360 else (high - low) % 360) + 2 * slack)
        return inside[np.argsort(east[inside], kind="stable")]
    if low > high and key.endswith((".month", ".dayofyear", ".hour")):  # November to March
        return np.flatnonzero((values >= low) | (values <= high))
    return np.flatnonzero((values >= min(low, high) - slack) & (values <= max(low, high) + slack))


def _dates_between(labels: xr.Variable, start: Any, stop: Any) -> Array:
    """Both ends count in full, so that a stop of 2010 takes in all of that year."""
    order = np.argsort(labels.to_numpy(), kind="stable")
    index = xr.IndexVariable("time", labels.to_numpy()[order]).to_index()
    ends = [None if each is None else str(each) for each in (start, stop)]
    found = order[index.slice_indexer(*ends)]
    return np.sort(found if len(found) or None in ends else order[index.slice_indexer(*ends[::-1])])


def _among(key: str, labels: xr.Variable, wanted: list[Any]) -> Array:
    if are_dates(labels):
        matches = [_dates_between(labels, each, each) for each in wanted]
        absent = [each for each, match in zip(wanted, matches, strict=True) if not len(match)]
        positions = np.unique(np.concatenate(matches)) if matches else np.empty(0, int)
    else:
        if labels.dtype.kind in "iuf":
            values, asked, slack = _numbers(labels, wanted)
            if is_longitude(key, labels):
                values, asked = values % 360, asked % 360
            if slack and len(asked):
                known = pd.Index(np.unique(values[~np.isnan(values)]))
                nearest = known.get_indexer(asked, method="nearest", tolerance=slack)
                asked = np.where(nearest < 0, asked, known[nearest])
        else:
            values, asked = labels.to_numpy().astype(str), np.asarray(wanted, str)
        positions = np.flatnonzero(pd.Index(values).isin(asked))
        absent = [wanted[i] for i in np.flatnonzero(~pd.Index(asked).isin(values))]
    is_date_part = key not in labels.dims and "." in key
    if absent and not is_date_part:  # a record may lack a month, but a misspelt label must not pass
        raise SettingsError(f"select names {listing(absent, 5)}, which {key!r} lacks. It runs {extent(labels)}.")
    return positions
