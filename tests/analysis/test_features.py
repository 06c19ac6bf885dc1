import numpy as np
import pytest
import xarray as xr

import pipeline
from pipeline.errors import InputError
from tests.cases import seasonal, two_variables
from tests.reference import low_rank, sea


def assert_close(found, expected):
    xr.testing.assert_allclose(found, expected.transpose(*found.dims), atol=1e-7)


@pytest.mark.slow
def test_agree_with_eofs(ostia_model, ostia_eofs):
    signs = np.sign(np.sum(ostia_model.dataset.scores.values * ostia_eofs.pcs(npcs=6), axis=0))[:, None, None]
    np.testing.assert_allclose(ostia_model.correlations() * signs, ostia_eofs.eofsAsCorrelation(6), atol=1e-6)
    np.testing.assert_allclose(ostia_model.patterns() * signs, ostia_eofs.eofsAsCovariance(6), atol=1e-6)
    assert ostia_model.patterns().units == "K"


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.mostly_slow(quick=1)
def test_correlations_of_several_variables(center, rotated):
    data = two_variables()
    model = pipeline.fit(data, n_components=4, scale="std", weights="coslat", center=center)
    model = model.rotate("promax", power=2) if rotated else model
    for name, found in model.correlations(None if center else data).items():
        assert_close(found, xr.corr(data[name], model.dataset.scores, "time"))


def test_anomalies_are_what_is_correlated():
    field = seasonal()
    model = pipeline.fit(field, n_components=3, anomalies="month", scale="std")
    anomalies = (field.groupby("time.month") - field.groupby("time.month").mean()).drop_vars("month")
    scores = model.dataset.scores
    assert_close(model.correlations(), xr.corr(anomalies, scores, "time"))
    assert_close(model.patterns(), xr.cov(anomalies, scores / scores.std("time", ddof=1), "time"))


def test_a_feature_without_weight_needs_the_data(small_blocks):
    field = sea(24).assign_coords(lat=np.linspace(-90, 90, 7))
    model = pipeline.fit(field, n_components=3, weights="coslat")
    assert model.correlations().sel(lat=90).isnull().all() and model.patterns().sel(lat=90).isnull().all()
    assert_close(model.correlations(field.chunk(lat=4, lon=5)), xr.corr(field, model.dataset.scores, "time"))


def test_constants_and_modes_beyond_the_rank_have_no_correlation():
    data = low_rank(40, 9, noise=0)
    data[:, 2] = 7
    model = pipeline.fit(data, n_components=7, scale="std")
    expected = np.zeros((7, 9), bool)
    expected[5:], expected[:, 2] = True, True
    np.testing.assert_array_equal(model.correlations().isnull(), expected)
    assert not model.patterns().values[expected].any()


@pytest.mark.slow
def test_large_results_stay_lazy(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.store.result._LOADED_BYTES", 100)
    model = pipeline.fit(sea(), n_components=3, output=tmp_path / "out.zarr")
    assert all(each.chunks for each in (model.patterns(), model.correlations(), model.hotelling_t2()))
    assert_close(model.correlations(), xr.corr(sea(), model.dataset.scores.compute(), "time"))
    np.testing.assert_allclose(
        model.north("auto").to_array(), pipeline.fit(sea(), n_components=3).north("auto").to_array()
    )


def test_data_in_another_order_or_of_other_dates_is_refused():
    field = sea(24)
    model = pipeline.fit(field, n_components=3)
    with pytest.raises(InputError, match="other values of 'lat'"):
        model.correlations(field[:, ::-1])
    with pytest.raises(InputError, match="other values of 'time'"):
        model.parallel_analysis(sea(48)[24:])
    assert_close(model.correlations(field.T), xr.corr(field, model.dataset.scores, "time"))


def test_another_field_on_the_same_grid_is_not_taken_for_the_fitted_one():
    model = pipeline.fit(sea(), n_components=2, scale="std")
    for other in (sea(seed=1), sea() * 3, sea() + 1):
        with pytest.raises(pipeline.PipelineError, match="other values than the data that was fitted"):
            model.correlations(other)
