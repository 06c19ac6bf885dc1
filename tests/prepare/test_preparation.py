"""Every preparation, through every solver, against the explicitly prepared matrix."""

import numpy as np
import pytest
import xarray as xr

import pipeline
from tests.reference import SOLVERS, assert_matches, coslat, low_rank, reference, sea, store

pytestmark = [pytest.mark.parametrize("solver", SOLVERS), pytest.mark.usefixtures("small_blocks")]


def flat(field):
    return field.values.reshape(len(field), -1)


def seasonal(field):
    steps = xr.DataArray(np.arange(len(field)), dims="time")
    return field + 30 * np.sin(field.time.dt.month + field.lon) + steps * field.lat / 100


def with_gaps(field, share=0.05):
    return field.where(np.random.default_rng(1).random(field.shape) > share)


def residuals(matrix, design):
    rows, columns = ~np.isnan(matrix).all(axis=1), ~np.isnan(matrix).all(axis=0)
    left, cells = matrix.copy(), np.ix_(rows, columns)
    left[cells] -= design[rows] @ np.linalg.lstsq(design[rows], matrix[cells])[0]
    return left


def months(field):
    return (field.time.dt.month.values[:, None] == np.arange(1, 13)).astype(float)


def days(field):
    return (field.time - field.time[0]).dt.days.values[:, None] / 1000


def mean_filled(matrix):
    means = xr.DataArray(matrix).mean("dim_0").values
    return np.where(np.isnan(matrix) & ~np.isnan(matrix).all(axis=1, keepdims=True), means, matrix)


def assert_transform_repeats_scores(model, data):
    np.testing.assert_allclose(
        model.transform(data), model.dataset.scores, atol=1e-6 * float(model.dataset.singular_values[0])
    )


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("scale", ["none", "std"])
@pytest.mark.mostly_slow(quick=1)
def test_centre_scale_and_weights_with_a_mask_and_an_empty_sample(solver, center, scale, tmp_path):
    field = sea() - 278
    field[[0, 17]] = np.nan
    path = store(field, tmp_path / "in.zarr", {"time": 5})
    model = pipeline.fit(
        path,
        n_components=4,
        solver=solver,
        center=center,
        scale=scale,
        weights="coslat",
        output=tmp_path / "out",
    )
    assert_matches(model, reference(flat(field), 4, center, scale == "std", coslat(field)))
    assert (model.dataset.n_samples, model.dataset.n_features) == (58, 78)
    np.testing.assert_allclose(model.dataset.feature_mean, field.mean("time"), rtol=1e-12)
    np.testing.assert_allclose(
        model.dataset.feature_std,
        field.to_dataframe().sst.groupby(["lat", "lon"]).std().to_xarray(),
        rtol=1e-12,
    )
    assert_transform_repeats_scores(model, path)


@pytest.mark.parametrize("scale", ["none", "std"])
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.mostly_slow(quick=2)
def test_gaps_filled_with_the_mean(solver, scale, center):
    field = with_gaps(sea() - 278)
    field[9] = np.nan
    model = pipeline.fit(field, n_components=3, solver=solver, missing="mean", scale=scale, center=center)
    assert_matches(model, reference(mean_filled(flat(field)), 3, center, scale == "std"))
    assert_transform_repeats_scores(model, field)


@pytest.mark.mostly_slow(quick=1)
def test_samples_with_gaps_dropped(solver):
    field = sea()
    field[3, 0, 0] = field[40, 6, 11] = field[41] = np.nan
    kept = flat(field).copy()
    kept[[3, 40]] = np.nan
    model = pipeline.fit(field, n_components=3, solver=solver, missing="drop", scale="std")
    assert_matches(model, reference(kept, 3, scale=True))
    assert model.dataset.n_samples == 57
    assert_transform_repeats_scores(model, field)


def test_scattered_gaps_are_counted_and_located(solver):
    field = with_gaps(sea())
    count = int((field.isnull() & sea().notnull()).sum())
    with pytest.raises(pipeline.PipelineError, match=rf"{count} scattered gaps.*time=20.*lat=.*lon=.*missing"):
        pipeline.fit(field, solver=solver)


def test_a_single_gap_is_located_exactly(solver):
    field = sea()
    field[37, 5, 2] = np.nan
    with pytest.raises(
        pipeline.PipelineError,
        match=r"1 scattered gap, such as in 'sst' at time=2003-02-01, lat=40.0, lon=60.0",
    ):
        pipeline.fit(field, solver=solver)


@pytest.mark.mostly_slow(quick=1)
def test_a_mask_that_changes_between_chunks_is_gaps(solver, tmp_path):
    field = sea()
    field[30:, 0] = np.nan
    with pytest.raises(pipeline.PipelineError, match="360 scattered gaps"):
        pipeline.fit(store(field, tmp_path / "in.zarr", {"time": 10, "lat": 1}), solver=solver)


def test_an_infinity_is_named_by_its_labels(solver):
    field = sea()
    field[37, 5, 2] = -np.inf
    with pytest.raises(pipeline.PipelineError, match=r"infinity in 'sst' at time=2003-02-01, lat=40.0, lon=60.0"):
        pipeline.fit(field, solver=solver, missing="mean")


@pytest.mark.parametrize(("anomalies", "detrend"), [("month", False), (None, True), ("month", True)])
@pytest.mark.parametrize("scale", ["none", "std"])
@pytest.mark.mostly_slow(quick=2)
def test_anomalies_and_trend_are_one_regression(solver, anomalies, detrend, scale, tmp_path):
    field = seasonal(sea())
    field[20] = np.nan
    design = np.hstack([months(field) if anomalies else np.ones((60, 1)), days(field) * detrend])
    model = pipeline.fit(
        field,
        n_components=4,
        solver=solver,
        anomalies=anomalies,
        detrend=detrend,
        scale=scale,
        output=tmp_path / "out",
    )
    assert_matches(model, reference(residuals(flat(field), design), 4, scale=scale == "std"))
    assert_transform_repeats_scores(model, field)


@pytest.mark.mostly_slow(quick=2)
def test_preparation_is_undone_by_reconstruct(solver):
    field = seasonal(sea(lats=5, lons=6, land=False))
    model = pipeline.fit(
        field, n_components=30, solver=solver, anomalies="month", detrend=True, scale="std", weights="coslat"
    )
    xr.testing.assert_allclose(model.reconstruct(), field.drop_vars("month", errors="ignore"), atol=1e-7)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.mostly_slow(quick=1)
def test_a_base_period(solver, center):
    field = seasonal(sea())
    anomalies = field.groupby("time.month") - field.sel(time=slice("2001", "2002")).groupby("time.month").mean()
    model = pipeline.fit(
        field, n_components=3, solver=solver, anomalies="month", base_period=[2001, 2002], center=center
    )
    assert_matches(model, reference(flat(anomalies), 3, center))
    assert_transform_repeats_scores(model, field)


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("detrend", [False, True])
def test_a_gap_holds_the_mean_of_its_own_month_and_time(solver, detrend):
    field = with_gaps(seasonal(sea()))
    design = np.hstack([months(field), days(field) * detrend])
    left = np.hstack([residuals(column[:, None], design) for column in flat(field).T])
    model = pipeline.fit(field, n_components=3, solver=solver, anomalies="month", detrend=detrend, missing="mean")
    assert_matches(model, reference(mean_filled(left), 3))
    assert_transform_repeats_scores(model, field)


@pytest.mark.mostly_slow(quick=2)
def test_a_constant_feature_has_loading_zero_and_comes_back(solver):
    x = low_rank(50, 8)
    x[:, 3] = 0.1
    model = pipeline.fit(x, n_components=3, solver=solver, scale="std")
    assert_matches(model, reference(x, 3, scale=True))
    assert (model.dataset.components[:, 3] == 0).all()
    np.testing.assert_array_equal(model.reconstruct()[:, 3], 0.1)


@pytest.mark.mostly_slow(quick=1)
def test_missing_genotype_calls_are_gaps(solver):
    random = np.random.default_rng(0)
    frequencies = random.uniform(0.1, 0.9, (3, 300))[np.arange(60) % 3]
    calls = random.binomial(2, frequencies).astype(np.int8)
    calls[:, 7], calls[:, 8] = 0, 2
    calls[random.random(calls.shape) < 0.03] = -1
    x = mean_filled(np.where(calls < 0, np.nan, calls))
    p = x.mean(axis=0) / 2
    weights = np.divide(1, np.sqrt(2 * p * (1 - p)), out=np.zeros(300), where=(p > 0) & (p < 1))
    model = pipeline.fit(calls, n_components=2, solver=solver, scale="binomial", missing="mean")
    assert_matches(model, reference(x, 2, weights=weights))
    np.testing.assert_allclose(model.transform(calls), model.dataset.scores, atol=1e-4)
    with pytest.raises(pipeline.PipelineError, match="scattered gaps"):
        pipeline.fit(calls, solver=solver, scale="binomial")
    calls[5, 9] = 3
    with pytest.raises(pipeline.PipelineError, match=r"from 0 to 2.*sample=5, feature=9"):
        pipeline.fit(calls, solver=solver, scale="binomial", missing="mean")


@pytest.mark.mostly_slow(quick=1)
def test_poles_in_float32(solver):
    field = sea(land=False).assign_coords(lat=np.linspace(-90, 90, 7, dtype=np.float32))
    model = pipeline.fit(field, n_components=3, solver=solver, weights="coslat")
    assert np.isfinite(model.dataset.components).all()
    np.testing.assert_allclose(
        model.reconstruct()[:, [0, -1]], field.mean("time")[[0, -1]].broadcast_like(field[:, [0, -1]])
    )


@pytest.mark.mostly_slow(quick=1)
def test_sparse_input_matches_dense(solver):
    from scipy.sparse import random_array

    x = random_array((200, 90), density=0.1, rng=0, format="csr")
    x.data *= 1 + x.indices % 7
    for options in ({}, {"scale": "std"}, {"center": False}):
        model = pipeline.fit(x, n_components=3, solver=solver, **options)
        assert_matches(model, reference(x.toarray(), 3, options.get("center", True), "scale" in options))
        assert_transform_repeats_scores(model, x)


@pytest.mark.parametrize("missing", ["error", "drop"])
def test_gaps_where_the_weight_is_0_are_no_gaps(solver, missing):
    field = sea()
    field[::3, 0, 0] = np.nan
    weights = (field.lat > -60).astype(float)
    model = pipeline.fit(field, n_components=3, solver=solver, weights=weights, missing=missing)
    assert_matches(model, reference(flat(sea()), 3, weights=np.repeat(weights.values, 12)))
    assert_transform_repeats_scores(model, field)


@pytest.mark.filterwarnings("ignore:.*nearly all")
@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize(("dtype", "mean"), [("f4", 1e6), ("f8", 1.7e9)])
def test_a_sparse_column_with_a_large_mean(solver, form, dtype, mean, single_first):
    from scipy.sparse import csr_array, random_array

    x = random_array((120, 90), density=0.1, rng=0).toarray() * (1 + np.arange(90) % 7)
    x[:, 5] = mean + 3 * np.random.default_rng(0).standard_normal(120)
    x = x.astype(dtype)
    model = pipeline.fit(csr_array(x).asformat(form), n_components=3, solver=solver)
    assert_matches(model, reference(x, 3))
    np.testing.assert_allclose(model.dataset.scores[:, 0], reference(x, 3).scores[:, 0], atol=1e-3)
    assert_transform_repeats_scores(model, csr_array(x).asformat(form))
