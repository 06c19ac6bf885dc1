import numpy as np
import pytest
import xarray as xr

import pipeline
from tests.reference import low_rank, reference, sea, store


@pytest.fixture(scope="module")
def model():
    return pipeline.fit(sea(), n_components=4, weights="coslat")


def test_later_steps_get_their_own_dates(tmp_path):
    field = sea(steps=500)
    path = store(field, tmp_path / "in.zarr", {"time": 64})
    model = pipeline.fit(path, n_components=3, select={"time": {"stop": "2024-12"}})
    scores = model.transform(path, select={"time": {"start": "2025"}})
    assert scores.chunks is not None and scores.indexes["time"].equals(field.indexes["time"][300:])
    expected = np.nan_to_num((field[300:] - field[:300].mean("time")).values.reshape(200, -1))
    np.testing.assert_allclose(
        scores, expected @ np.nan_to_num(reference(field[:300].values, 3).components).T, atol=1e-8
    )
    assert model.transform(path).sizes["time"] == 500


@pytest.mark.parametrize(
    "changed",
    [
        lambda field: field.transpose("lon", "time", "lat"),
        lambda field: field.isel(lat=slice(None, None, -1)),
        lambda field: field.assign_coords(lon=(field.lon + 180) % 360 - 180).sortby("lon"),
        lambda field: field.assign_coords(lat=field.lat.astype(np.float32)).rename("tos").to_dataset(),
        lambda field: field.values,
    ],
)
@pytest.mark.mostly_slow(quick=2)
def test_the_same_data_stored_otherwise_gives_the_same_scores(model, changed, small_blocks):
    np.testing.assert_allclose(model.transform(changed(sea())), model.dataset.scores, atol=1e-9)


@pytest.mark.parametrize(
    "changed",
    [
        lambda field: field.assign_coords(lat=field.lat + 1),
        lambda field: field.isel(lon=slice(1, None)),
        lambda field: field.interp(lat=np.linspace(-60, 60, 13)),
        lambda field: field.drop_vars("lat").isel(lat=slice(1, None)),
    ],
)
@pytest.mark.mostly_slow(quick=1)
def test_another_grid_is_an_error(model, changed):
    with pytest.raises(pipeline.PipelineError, match="another grid"):
        model.transform(changed(sea()))


def test_other_units_draw_a_warning(model):
    with pytest.warns(pipeline.PipelineWarning, match="'degC'.*'K'"):
        model.transform(sea().assign_attrs(units="degC"))


def test_one_sample_and_an_ensemble(model):
    np.testing.assert_allclose(model.transform(sea()[7]), model.dataset.scores[7], atol=1e-9)
    ensemble = model.transform(sea().expand_dims(member=2))
    assert ensemble.dims == ("member", "time", "mode")
    np.testing.assert_allclose(ensemble[1], model.dataset.scores, atol=1e-9)


def test_the_selection_of_features_is_replayed():
    field = xr.concat([sea(seed=0), sea(seed=1)], xr.DataArray([850, 500], dims="level"))
    model = pipeline.fit(field, n_components=2, select={"level": 500, "lat": {"start": 45, "stop": -5}})
    assert dict(model.dataset.components.sizes) == {"mode": 2, "lat": 3, "lon": 12}
    np.testing.assert_allclose(model.transform(field), model.dataset.scores, atol=1e-9)


def test_gaps_in_new_data(model):
    field = sea()
    field[3, 0, 1] = field[8] = np.nan
    with pytest.raises(pipeline.PipelineError, match=r"time=2000-04-01, lat=-60.0, lon=30.0.*missing"):
        model.transform(field).compute()
    assert model.transform(field, missing="drop").isnull().all("mode").values.nonzero()[0].tolist() == [3, 8]
    np.testing.assert_allclose(
        model.transform(field, missing="mean")[3], model.transform(field.fillna(sea().mean("time")))[3]
    )
    field[3, 0, 1] = np.inf
    with pytest.raises(pipeline.PipelineError, match=r"infinity.*time=2000-04-01"):
        model.transform(field).compute()


@pytest.mark.parametrize("written", [False, True])
def test_given_anomalies_the_new_datas_own_climatology_is_used(written, tmp_path):
    model = pipeline.fit(sea(), n_components=3, anomalies="month")
    run = sea(seed=5) + 3 * np.cos(sea().time.dt.month)
    anomalies = (run.groupby("time.month") - run.groupby("time.month").mean()).fillna(0)
    expected = xr.dot(anomalies, model.dataset.components.fillna(0))
    np.testing.assert_allclose(
        model.transform(run, anomalies="month", output=tmp_path / "out" if written else None),
        expected,
        atol=1e-9,
    )


def test_a_month_that_the_fit_never_saw():
    model = pipeline.fit(sea(), n_components=2, anomalies="month", select={"time.month": [12, 1, 2]})
    with pytest.raises(pipeline.PipelineError, match="no climatology"):
        model.transform(sea())


def test_a_model_too_large_to_hold_is_read_in_slices(monkeypatch, tmp_path):
    from pipeline.linalg import stored

    monkeypatch.setattr(stored, "SLICE_BYTES", 500)
    model = pipeline.fit(sea(), n_components=3, output=tmp_path / "model")
    np.testing.assert_allclose(model.transform(sea()), model.dataset.scores, atol=1e-9)
    xr.testing.assert_allclose(model.reconstruct(), pipeline.fit(sea(), n_components=3).reconstruct())


def test_scores_are_float32_unless_the_input_is_float64():
    x = low_rank(30, 6)
    for dtype, expected in ((np.float64, np.float64), (np.float32, np.float32), (np.int64, np.float32)):
        model = pipeline.fit(x.astype(dtype), n_components=2)
        assert model.dataset.scores.dtype == model.transform(x.astype(dtype)).compute().dtype == expected


def test_another_level_than_the_selected_one_draws_a_warning():
    levels = xr.concat([sea(seed=0), sea(seed=1)], xr.DataArray([500, 850], dims="level", name="level"))
    model = pipeline.fit(levels, n_components=3, select={"level": 500})
    np.testing.assert_allclose(model.transform(levels.sel(level=500)), reference(sea().values, 3).scores, atol=1e-8)
    with pytest.warns(pipeline.PipelineWarning, match="level=850, but the fit selected 500"):
        model.transform(levels.sel(level=850))


@pytest.mark.parametrize("written", [False, True])
def test_samples_with_many_gaps_are_projected_by_the_values_that_they_have(written, tmp_path):
    x = low_rank(50, 200)
    model, thin = pipeline.fit(x, n_components=3), np.where(np.random.default_rng(1).random(x.shape) < 0.7, np.nan, x)
    with pytest.warns(pipeline.PipelineWarning, match="missing: project"):
        model.transform(thin, missing="mean", output=tmp_path / "a" if written else None).compute()
    found = model.transform(thin, missing="project", output=tmp_path / "b" if written else None)
    directions = reference(x, 3).components.T
    expected = [np.linalg.lstsq(directions[row == row], (row - x.mean(axis=0))[row == row])[0] for row in thin]
    np.testing.assert_allclose(found, expected, atol=1e-8)
    with pytest.raises(pipeline.PipelineError, match="project is for transform"):
        pipeline.fit(thin, missing="project")
