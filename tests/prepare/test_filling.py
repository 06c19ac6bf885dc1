import warnings

import numpy as np
import pytest
import xarray as xr

import pipeline
from tests.reference import SOLVERS, low_rank, sea


def hide(values, share, seed=2):
    return np.random.default_rng(seed).random(values.shape) < share


def plain_iteration(x, modes, scale=False, center=True, rounds=400):
    """Regularised iterative PCA as it is published: fill, take an SVD, and repeat."""
    gaps = np.isnan(x)
    filled = np.where(gaps, np.nanmean(x, axis=0), x)
    for _ in range(rounds):
        mean, std = filled.mean(axis=0) * center, filled.std(axis=0, ddof=1) if scale else 1
        left, singular, right = np.linalg.svd((filled - mean) / std, full_matrices=False)
        noise = np.mean(singular[modes : min(len(x) - center, x.shape[1])] ** 2)
        shrunk = singular[:modes] - noise / singular[:modes]
        filled = np.where(gaps, (left[:, :modes] * shrunk) @ right[:modes] * std + mean, x)
    return singular[:modes] ** 2 / (len(x) - 1)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("options", [{}, {"scale": "std"}, {"center": False}])
@pytest.mark.mostly_slow(quick=1)
def test_the_fill_is_the_fixed_point_of_the_plain_iteration(solver, options):
    x = low_rank(80, 40, (9, 6, 4), mean=280 * options.get("center", 0.001))
    x[hide(x, 0.2)] = np.nan
    model = pipeline.fit(x, n_components=3, missing="iterate", solver=solver, **options)
    expected = plain_iteration(x, 3, "scale" in options, options.get("center", True))
    np.testing.assert_allclose(model.dataset.explained_variance, expected, rtol=1e-6)
    np.testing.assert_allclose(model.transform(x), model.dataset.scores, atol=1e-3)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.slow
def test_hidden_values_come_back_five_times_better_than_with_the_mean(solver, small_blocks):
    truth = low_rank(120, 60, (9, 6, 4), noise=0.01)
    hidden = hide(truth, 0.2)

    def error(missing):
        model = pipeline.fit(np.where(hidden, np.nan, truth), n_components=3, missing=missing, solver=solver)
        return np.sqrt(np.mean((model.reconstruct().values - truth)[hidden] ** 2))

    assert error("iterate") < error("mean") / 5


@pytest.mark.slow
def test_both_orientations_agree_with_anomalies_a_mask_and_an_empty_sample():
    field = sea(steps=96)
    field = (field + 30 * np.sin(field.time.dt.month + field.lon)).where(~hide(field, 0.1))
    field[5] = np.nan
    settings = {
        "n_components": 5,
        "missing": "iterate",
        "anomalies": "month",
        "detrend": True,
        "weights": "coslat",
    }
    tall, wide = (pipeline.fit(field, solver=solver, **settings) for solver in ("covariance", "gram"))
    np.testing.assert_allclose(tall.dataset.explained_variance, wide.dataset.explained_variance, rtol=2e-6)
    xr.testing.assert_allclose(tall.reconstruct(), wide.reconstruct(), atol=1e-3)
    truth = sea(steps=96) + 30 * np.sin(field.time.dt.month + field.lon)
    assert float(np.abs(wide.reconstruct() - truth).mean()) < 0.15


def test_a_fraction_is_refused():
    with pytest.raises(pipeline.PipelineError, match="as a count"):
        pipeline.plan(low_rank(20, 8), n_components=0.9, missing="iterate")


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.parametrize("seed", range(6))
def test_a_slow_fill_does_not_claim_more_than_it_has_reached(solver, seed):
    x = low_rank(40, 24, (9, 6, 4), noise=0.3, mean=0, seed=seed)
    x[hide(x, 0.3, seed)] = x[:18, :11] = np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pipeline.AccuracyWarning)
        dataset = pipeline.fit(x, n_components=4, missing="iterate", solver=solver, tolerance=1e-2).dataset
    error = np.abs(dataset.explained_variance / plain_iteration(x, 4, rounds=5000) - 1)
    assert (error <= dataset.error_estimate).all()
