"""North's rule of thumb: which modes stand apart from their neighbours."""

from numbers import Real

import numpy as np
import xarray as xr

from pipeline.core.boxes import Array
from pipeline.core.names import MODE
from pipeline.errors import SettingsError, listing
from pipeline.sources.cf import time_dim
from pipeline.store.result import Result, for_users


def north(result: Result, effective_samples: float | str | None = None) -> xr.Dataset:
    """The sampling error of each eigenvalue, λ √(2 / N) (North, Bell, Cahalan and Moeng, 1982).

    N is the number of samples, or `effective_samples`, or with "auto" each mode's own from its scores.
    The variances of rotated modes are no eigenvalues, so their errors are NaN.
    """
    variance, count = result.dataset["explained_variance"].to_numpy(), result.dataset.attrs["n_samples"]
    if effective_samples == "auto":
        # For the variance of red noise (Bretherton and others, 1999). That of its mean would have r for r².
        squared = np.where(variance > 0, _lag_one(result) ** 2, 0)
        samples = np.maximum(count * (1 - squared) / (1 + squared), 1)
    elif effective_samples is None or (isinstance(effective_samples, Real) and 1 <= float(effective_samples) <= count):
        samples = np.full(len(variance), float(effective_samples or count))
    else:
        raise SettingsError(
            f"effective_samples must be 'auto' or a number from 1 to {count:,}, not {effective_samples!r}."
        )
    error = variance * np.sqrt(2 / samples) * (np.nan if result.method else 1)
    # The next eigenvalue is unknown, but no larger than all the variance that is left.
    left = max(float(result.dataset["total_variance"]) - variance.sum(), 0)
    gaps = -np.diff(variance, prepend=np.inf, append=left)
    return xr.Dataset(
        {
            "explained_variance": (MODE, variance),
            "eigenvalue_error": (MODE, error),
            "effective_samples": (MODE, samples),
            "separated": (MODE, np.minimum(gaps[:-1], gaps[1:]) > error),
        },
        {MODE: result.dataset[MODE].to_numpy()},
    )


def _lag_one(result: Result) -> Array:
    """The correlation of each mode's scores with those one step later."""
    dims = result.sample_dims
    along = dims[0] if len(dims) == 1 else time_dim(dims, result.labels(dims))
    if "scores" not in result.dataset or along is None:
        raise SettingsError(
            f"effective_samples='auto' needs scores along time or along one dimension, not ({listing(dims)}). "
            "Give a number, or fit with scores: true."
        )
    scores = for_users(xr.Dataset({"scores": result.dataset["scores"].variable}))["scores"].astype(float)
    anomalies = scores - scores.mean(dims).compute()
    products = (anomalies * anomalies.shift({along: 1})).fillna(0)
    sums = xr.Dataset({"lagged": products.sum(dims), "squares": (anomalies**2).sum(dims)}).compute()
    correlation: Array = sums["lagged"].to_numpy() / np.maximum(sums["squares"].to_numpy(), np.finfo(float).tiny)
    return correlation
