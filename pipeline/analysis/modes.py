"""What the analyses share about a result's modes."""

from numbers import Integral

import numpy as np
import xarray as xr

from pipeline.core.boxes import Array
from pipeline.core.names import MODE
from pipeline.errors import SettingsError
from pipeline.store.result import Result


def require_principal(result: Result, work: str) -> None:
    if result.method:
        raise SettingsError(f"{work} needs the principal modes, and these are rotated. Use the model before rotation.")


def headline(result: Result) -> str:
    attrs, count = result.dataset.attrs, result.dataset.sizes[MODE]
    share = result.principal("explained_variance_ratio").sum()  # the shares of oblique modes do not add up
    kind = "rotated " if result.method else ""
    return (
        f"{count:,} {kind}{'mode holds' if count == 1 else 'modes hold'} {share:.1%} of the variance of "
        f"{attrs['n_samples']:,} samples × {attrs['n_features']:,} features"
    )


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if not isinstance(value, Integral) or int(value) < least or (most is not None and int(value) > most):
        span = f"of {least} or more" if most is None else f"from {least} to {most:,}"
        raise SettingsError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def leading_count(result: Result, modes: int | None) -> int:
    """A count of leading modes. Those beyond the rank have no variance, and their directions mean nothing."""
    real = int(np.count_nonzero(result.dataset["explained_variance"].to_numpy()))
    return real if modes is None else whole_number("modes", modes, 1, real)


def score_covariance(result: Result) -> Array:
    """Diagonal, except after an oblique rotation."""
    covariance, unmixing = np.diag(result.principal("explained_variance")), result.unmixing
    return covariance if unmixing is None else unmixing @ covariance @ unmixing.T


def combined(array: xr.DataArray, matrix: Array) -> xr.DataArray:
    """`array @ matrix` along the modes, lazy if the array is."""
    if array.chunks:
        array = array.chunk({MODE: -1})
    product: xr.DataArray = xr.apply_ufunc(
        lambda values: values @ matrix, array, input_core_dims=[[MODE]], output_core_dims=[[MODE]], dask="allowed"
    )
    return product.drop_attrs(deep=False).transpose(*array.dims)
