"""New data, arranged as the fitted data was: the same variables, dimensions and features in the same order."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array, Positions, compact
from pipeline.errors import InputError, PipelineWarning, SettingsError, listing, suggestion
from pipeline.labels import variants
from pipeline.labels.layout import Data, Layout
from pipeline.labels.matching import match_labels
from pipeline.labels.selection import extent, label_text, select
from pipeline.settings import Settings
from pipeline.sources import open_input
from pipeline.sources.arrays import bare_dims
from pipeline.sources.genotypes import VARIANT, beside
from pipeline.sources.images import CHANNEL
from pipeline.sources.source import Field, Source

if TYPE_CHECKING:
    from pipeline.store.result import Result


@dataclass(frozen=True)
class Conformed:
    data: Data
    # Only genotypes may match in part. Both are along the fitted variants that are present.
    present: Mapping[str, Positions] | None = None
    flipped: Array | None = None  # the other allele is counted


def open_like(result: Result, settings: Settings) -> Source:
    columns = None
    if result.dataset.attrs["kind"] == "table" and "feature" in result.dataset.coords:
        columns = tuple(map(str, result.dataset["feature"].to_numpy()))
    return open_input(settings, result.settings, sample_dims=result.sample_dims, features=columns)


def conform(source: Source, result: Result, settings: Settings) -> Conformed:
    source = select(source, settings.select)
    source = _replay_selection(source, result, settings.select or {})
    _check_colour(source, result)
    _check_single_labels(source, result)
    names = _names(source, result, settings.variables)
    source = replace(source, fields={own: _renamed(source.fields[new], own, result) for own, new in names.items()})
    present, flipped = None, None
    for dim in dict.fromkeys(dim for variable in result.variables for dim in result.feature_dims(variable)):
        if dim == VARIANT and all(key in source.coords and key in result.dataset.coords for key in variants.LABELS):
            matches = variants.match_variants(result.dataset.coords.variables, source.coords, source.name)
            source = source.isel({dim: compact(matches.offered)})
            held = variants.WORK_BYTES * result.dataset.sizes[dim]
            source = replace(source, fields={name: beside(each, held) for name, each in source.fields.items()})
            present = {dim: compact(matches.fitted)} if len(matches.fitted) < result.dataset.sizes[dim] else None
            flipped = matches.flipped if matches.flipped.any() else None
        else:
            source = source.isel(_matched(source, result, dim))
    samples = _sample_dims(source, result)
    fields = []
    for name, field in source.fields.items():
        _check_units(field, result.variables[name]["attrs"])
        features = iter(result.feature_dims(name))
        fields.append(field.transpose(tuple(dim if dim in samples else next(features) for dim in field.dims)))
    layout = Layout(samples, tuple(fields))
    if layout.n_samples == 0:
        raise InputError(f"There are no samples in {source.name}.")
    return Conformed(Data(source, layout), present, flipped)


def _replay_selection(source: Source, result: Result, given: Mapping[str, Any]) -> Source:
    """Repeat the rules of the fit's `select` that matching by label cannot stand in for.

    These are the rules that picked a single label, and so removed a dimension, and those that cut a dimension
    without labels.
    """
    dims = {dim for field in source.fields.values() for dim in field.dims}
    fitted = {dim for variable in result.variables.values() for dim in variable["dims"]}
    unlabelled = {dim for dim in fitted - set(result.sample_dims) if dim not in result.dataset.coords}
    rules = {
        key: rule
        for key, rule in (result.settings.select or {}).items()
        if key not in given and (key in dims - fitted or _still_to_cut(key, source, result, unlabelled))
    }
    return select(source, rules)


def _still_to_cut(key: str, source: Source, result: Result, unlabelled: set[str]) -> bool:
    along = source.coords[key].dims if key in source.coords else (key,)
    sizes = {dim: size for field in source.fields.values() for dim, size in field.sizes.items()}
    return any(dim in unlabelled and sizes.get(str(dim), 0) > result.dataset.sizes[dim] for dim in along)


def _check_single_labels(source: Source, result: Result) -> None:
    """Warn of a file that holds only 850 hPa where the fit selected 500: their grids match all the same."""
    for key in result.settings.select or {}:
        old, new = result.dataset.coords.variables.get(key), source.coords.get(key)
        if old is None or new is None or old.ndim or new.ndim:
            continue
        if match_labels(key, old.set_dims([key]), new.set_dims([key]))[0] < 0:
            message = f"The new data has {key}={label_text(new)}, but the fit selected {label_text(old)}."
            warnings.warn(message, PipelineWarning, stacklevel=5)


def _check_colour(source: Source, result: Result) -> None:
    """Refuse colour images for a grey fit, whose channels would pass for samples, and the reverse."""
    if source.kind == "images" == result.dataset.attrs["kind"]:
        fitted = any(CHANNEL in each["dims"] for each in result.variables.values())
        if fitted != any(CHANNEL in each.dims for each in source.fields.values()):
            old, new = ("colour", "grey") if fitted else ("grey", "colour")
            raise InputError(f"The fit is of {old} images, and the new ones are {new}. Convert them to {old}.")


def _names(source: Source, result: Result, given: tuple[str, ...] | None) -> dict[str, str]:
    """Each fitted variable's name in the new data."""
    fitted = list(result.variables)
    if given and source.kind != "table":
        order = result.settings.variables or fitted
        if len(given) != len(fitted):
            raise SettingsError(f"The fit has the variables {listing(order)}. Give as many, in that order.")
        pairs = dict(zip(given if set(given) == set(fitted) else order, given, strict=True))
        names = {name: pairs[name] for name in fitted}
    elif len(fitted) == 1 and fitted[0] not in source.fields:
        rank = len(result.feature_dims(fitted[0]))
        candidates = [name for name, field in source.fields.items() if len(field.dims) > rank]
        candidates = candidates or list(source.fields)
        names = {fitted[0]: candidates[0] if len(candidates) == 1 else fitted[0]}
    else:
        names = {name: name for name in fitted}
    for name in names.values():
        if name not in source.fields:
            raise InputError(
                f"There is no variable {name!r} in {source.name}. {suggestion(name, source.fields)} "
                "The setting variables names the ones to use."
            )
        if source.fields[name].dtype.kind not in "biuf":
            raise InputError(f"The variable {name!r} holds {source.fields[name].dtype}, not real numbers.")
    return names


def _renamed(field: Field, name: str, result: Result) -> Field:
    """An array without names takes the fitted ones, by position."""
    fitted = tuple(result.variables[name]["dims"])
    takes_names = field.dims == bare_dims(len(fitted)) and not set(result.feature_dims(name)) <= set(field.dims)
    field = replace(field, name=name, dims=fitted if takes_names else field.dims)
    if lacking := [dim for dim in result.feature_dims(name) if dim not in field.dims]:
        remedy = "Rename it to match."
        if field.dims == bare_dims(len(field.dims)):
            remedy = f"An array without labels needs all of the fit's axes ({listing(fitted)}), even for one sample."
        raise InputError(
            f"The fit's {name!r} has the dimension {lacking[0]!r}, but the new data has ({listing(field.dims)}). "
            + remedy
        )
    return field


def _matched(source: Source, result: Result, dim: str) -> dict[str, Positions]:
    size = next(field.sizes[dim] for field in source.fields.values() if dim in field.dims)
    fitted = result.dataset.sizes[dim]
    levels = result.info("multi_indexes").get(dim, ())
    if dim not in source.coords or dim not in result.dataset.coords:
        differs = [
            name
            for name in levels
            if name in source.coords and not source.coords[name].equals(result.dataset[name].variable)
        ]
        if size != fitted or differs or _auxiliary_grid_differs(source, result, dim):
            how = "other labels" if size == fitted else f"{size:,} entries, and the fit has {fitted:,}"
            raise InputError(f"The new data is on another grid: {dim!r} has {how}. Regrid it.")
        return {}
    wanted, offered = result.dataset[dim].variable, source.coords[dim]
    positions = match_labels(dim, wanted, offered)
    if (positions < 0).any():
        raise InputError(
            f"The new data is on another grid: it lacks {(positions < 0).sum():,} of the fit's {fitted:,} labels along "
            f"{dim!r}, such as {label_text(wanted[int(positions.argmin())])}. It runs {extent(offered)}. "
            "Regrid it to the fit's."
        )
    keys = result.settings.select or {}
    was_cut = any(dim == key or dim in getattr(source.coords.get(key), "dims", ()) for key in keys)
    if size > fitted and not was_cut and source.kind != "table":
        raise InputError(
            f"The new data is on another grid: {dim!r} has {size:,} labels, and the fit has {fitted:,}. "
            "Regrid it, or cut it with select."
        )
    run = compact(positions)
    return {} if isinstance(run, slice) and size == fitted else {dim: run}


def _auxiliary_grid_differs(source: Source, result: Result, dim: str) -> bool:
    """A curvilinear or unstructured grid is told only by its latitudes and longitudes."""
    for name, fitted in result.dataset.coords.variables.items():
        new = source.coords.get(str(name))
        if dim in fitted.dims and fitted.dtype.kind == "f" and new is not None and new.sizes == fitted.sizes:
            gap = np.abs(new.transpose(*fitted.dims).to_numpy() - fitted.to_numpy())
            if (np.minimum(gap, np.abs(gap - 360)) > 1e-5 * np.nanmax(np.abs(fitted.to_numpy()))).any():
                return True
    return False


def _sample_dims(source: Source, result: Result) -> tuple[str, ...]:
    """Every dimension that is no feature, so that an ensemble can be projected on one member's modes."""
    found = {
        name: [dim for dim in field.dims if dim not in result.feature_dims(name)]
        for name, field in source.fields.items()
    }
    first = next(iter(found.values()))
    if any(set(dims) != set(first) for dims in found.values()):
        raise InputError(f"The variables have different sample dimensions: {found}.")
    return result.sample_dims if set(first) == set(result.sample_dims) else tuple(first)


def _check_units(field: Field, fitted: Mapping[str, Any]) -> None:
    new, old = field.attrs.get("units"), fitted.get("units")
    if new is not None and old is not None and str(new).strip() != str(old).strip():
        message = f"{field.name!r} is in {new!r}, but the fit was in {old!r}. Nothing is converted."
        warnings.warn(message, PipelineWarning, stacklevel=5)
