"""The setting `weights`, as one variable for each field, over some of its feature dimensions."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pipeline.core.boxes import Array, Box
from pipeline.errors import SettingsError, listing, suggestion
from pipeline.labels.layout import Data, Layout, spread
from pipeline.labels.matching import match_labels
from pipeline.sources import cf
from pipeline.sources.source import Field

_HELD_CELLS = 1_000_000  # larger weights stay in their store, and each task reads its own


class Weights:
    """Reads the weights of any box of features."""

    def __init__(self, data: Data, setting: object, fitted: Sequence[xr.Variable] | None = None) -> None:
        self.coslat = not fitted and isinstance(setting, str) and setting == "coslat"
        self.dims = [data.layout.feature_dims(field) for field in data.layout.fields]
        self.sources = list(fitted or (_source(data, field, setting) for field in data.layout.fields))
        for part, source in enumerate(self.sources):
            if source.size <= _HELD_CELLS:
                self.sources[part] = source.compute()
                self._convert(self.sources[part].to_numpy().astype(float))  # to refuse bad weights before the long work

    def of(self, part: int, box: Box) -> Array:
        return self._convert(spread(self.sources[part], self.dims[part], box).astype(float))

    def _convert(self, values: Array) -> Array:
        if self.coslat:
            if (np.abs(values) > 90.001).any():
                raise SettingsError(f"weights: coslat needs latitudes in degrees, not {np.nanmax(np.abs(values)):g}.")
            # Exactly 0 at a pole: 8e-9 would turn rounding into data when reconstruct divides by it.
            return np.sqrt(np.where(np.abs(values) >= 90, 0, np.cos(np.deg2rad(values))))
        if (values < 0).any() or np.isinf(values).any():
            raise SettingsError("weights must be finite and not negative.")
        return values


def _source(data: Data, field: Field, setting: object) -> xr.Variable:
    if setting is None:
        return xr.Variable((), 1.0)
    if isinstance(setting, xr.DataArray | xr.Variable):
        _check_dims(data.layout, field, tuple(map(str, setting.dims)))
        return _aligned(data, field, xr.DataArray(setting))
    if setting == "coslat":
        return _latitude(data, field)
    known = [*data.source.coords, *data.source.fields]
    if setting not in known:
        raise SettingsError(
            f"weights names {setting!r}, which is no variable. {suggestion(setting, ['coslat', *known])}"
        )
    source = data.source.variable(str(setting))
    if source.dtype.kind not in "biuf":
        raise SettingsError(f"weights names {setting!r}, which holds no numbers.")
    _check_dims(data.layout, field, tuple(map(str, source.dims)))
    return source


def _check_dims(layout: Layout, field: Field, dims: tuple[str, ...]) -> None:
    if not set(dims) <= set(features := layout.feature_dims(field)):
        raise SettingsError(
            f"weights has the dimensions ({listing(dims)}), but may only have those of the features "
            f"of {field.name!r}: ({listing(features)})."
        )


def _aligned(data: Data, field: Field, weights: xr.DataArray) -> xr.Variable:
    for dim in map(str, weights.dims):
        if dim in weights.coords and dim in data.source.coords:
            positions = match_labels(dim, data.source.coords[dim], weights[dim].variable)
            if (positions < 0).any():
                raise SettingsError(f"weights lacks {(positions < 0).sum():,} of the data's labels along {dim!r}.")
            weights = weights.isel({dim: positions})
        elif weights.sizes[dim] != field.sizes[dim]:
            raise SettingsError(f"weights has {weights.sizes[dim]:,} entries along {dim!r}, not {field.sizes[dim]:,}.")
    return weights.variable.compute()


def _latitude(data: Data, field: Field) -> xr.Variable:
    features = set(data.layout.feature_dims(field))
    known = {name: data.source.variable(name) for name in (*data.source.coords, *data.source.fields)}
    found = [
        each
        for name, each in known.items()
        if set(each.dims) <= features
        and (cf.is_latitude(name, each) or each.attrs.get("standard_name") == "grid_latitude")
    ]
    if not found:
        raise SettingsError(
            f"weights: coslat needs a latitude among the features of {field.name!r}. Name a coordinate lat or "
            "latitude, or give it the units degrees_north."
        )
    # On a rotated grid, cell area follows the grid's own latitude.
    latitude = min(found, key=lambda each: (each.attrs.get("standard_name") != "grid_latitude", not each.dims))
    if str(latitude.attrs.get("units")).lower().startswith("rad"):
        raise SettingsError("weights: coslat needs latitudes in degrees, not radians.")
    return latitude
