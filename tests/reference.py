"""The independent reference: a float64 SVD of the explicitly prepared matrix, and data to try it on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import xarray as xr

SOLVERS = ("covariance", "tsqr", "gram", "krylov")
SHARED = Path(__file__).parents[2] / "shared" / "data"


def shared(name):
    if not SHARED.exists():
        pytest.skip("the real data in ../shared/data is absent")
    return SHARED / name


class Reference(NamedTuple):
    variance: np.ndarray
    ratio: np.ndarray
    components: np.ndarray  # modes × features, NaN where missing throughout
    scores: np.ndarray


def reference(matrix, modes, center=True, scale=False, weights=1.0):
    """Rows and columns that are NaN throughout are left out."""
    matrix = np.asarray(matrix, np.longdouble).reshape(len(matrix), -1)
    rows, columns = ~np.isnan(matrix).all(axis=1), ~np.isnan(matrix).all(axis=0)
    x = matrix[np.ix_(rows, columns)]
    centred = x - x.mean(axis=0)
    centred -= centred.mean(axis=0)
    std = centred.std(axis=0, ddof=1)
    x = centred if center else x
    if scale:
        x = x / np.where(std > 0, std, np.inf)
    x = (x * np.broadcast_to(weights, len(columns))[columns]).astype(float)
    _, singular, right = np.linalg.svd(x, full_matrices=False)
    right = right[:modes]
    first = (np.abs(right) >= 0.99 * np.abs(right).max(axis=1, keepdims=True)).argmax(axis=1)
    right = right * np.sign(right[np.arange(len(right)), first])[:, None]
    components, scores = np.full((len(right), len(columns)), np.nan), np.full((len(rows), len(right)), np.nan)
    components[:, columns], scores[rows] = right, x @ right.T
    squares = singular**2
    return Reference(squares[:modes] / (len(x) - 1), squares[:modes] / squares.sum(), components, scores)


def assert_matches(model, expected, vectors=2e-3):
    """For one variable whose feature dimensions are in name order. Vectors are good to √(tolerance / gap)."""
    dataset, modes = model.dataset, len(expected.variance)
    assert dataset.attrs["converged"]
    np.testing.assert_allclose(dataset.explained_variance, expected.variance, rtol=1e-6)
    np.testing.assert_allclose(dataset.explained_variance_ratio, expected.ratio, rtol=1e-6)
    np.testing.assert_allclose(dataset.components.values.reshape(modes, -1), expected.components, atol=vectors)
    if "scores" in dataset:
        spread = np.sqrt(expected.variance)
        np.testing.assert_allclose(
            dataset.scores.values.reshape(-1, modes) / spread, expected.scores / spread, atol=10 * vectors
        )


def r2_of(one, other):
    both = ~np.isnan(one + other)
    varies = both.any() and np.ptp(one[both]) > 0 and np.ptp(other[both]) > 0
    return np.corrcoef(one[both], other[both])[0, 1] ** 2 if varies else 0


def passing(values, max_missing=None, min_maf=None, prune=None):
    """The features that the filters keep, as the docs define them. `prune` has a count for its window."""
    gaps = np.isnan(values)
    kept = gaps.mean(axis=0) <= (1 if max_missing is None else max_missing)
    if min_maf is not None:
        frequency = np.ma.masked_invalid(values).mean(axis=0).filled(1) / 2
        kept &= np.minimum(frequency, 1 - frequency) >= min_maf - 1e-12
    left = np.flatnonzero(kept)
    for place, column in enumerate(left if prune else ()):
        window = left[max(0, place - prune["window"] + 1) : place]
        kept[column] = all(r2_of(values[:, column], values[:, other]) <= prune["r2"] for other in window[kept[window]])
    return kept


def low_rank(samples, features, spreads=(9, 6, 4, 2.5, 1.5), noise=0.1, mean=280, seed=0):
    random = np.random.default_rng(seed)
    directions = np.linalg.qr(random.standard_normal((features, len(spreads))))[0]
    signal = (random.standard_normal((samples, len(spreads))) * spreads) @ directions.T
    return signal + noise * random.standard_normal((samples, features)) + mean


def with_singular_values(samples, singular, features=None, seed=0):
    """Centred, with exactly these singular values."""
    random = np.random.default_rng(seed)
    left = random.standard_normal((samples, len(singular)))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    right = np.linalg.qr(random.standard_normal((features or len(singular), len(singular))))[0]
    return (left * singular) @ right.T


def sea(steps=60, lats=7, lons=12, seed=0, land=True):
    """A monthly field with a land mask."""
    values = low_rank(steps, lats * lons, seed=seed).reshape(steps, lats, lons)
    if land:
        values[:, 2:4, 3:6] = np.nan
    coords = {
        "time": pd.date_range("2000-01-01", periods=steps, freq="MS"),
        "lat": ("lat", np.linspace(-60, 60, lats), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(lons) * 360 / lons, {"units": "degrees_east"}),
    }
    return xr.DataArray(values, coords, ("time", "lat", "lon"), name="sst", attrs={"units": "K"})


def coslat(field):
    return np.sqrt(np.cos(np.deg2rad(field.lat))).broadcast_like(field.isel(time=0)).values.ravel()


def store(data, path, chunks, **options):
    """A labelled Zarr store, or a bare one for a NumPy array."""
    if isinstance(data, np.ndarray):
        import zarr

        zarr.create_array(path, data=data, chunks=chunks, **options)
    else:
        dataset = data.to_dataset() if isinstance(data, xr.DataArray) else data
        dataset.chunk(chunks).to_zarr(path, consolidated=False, **options)
    return path
