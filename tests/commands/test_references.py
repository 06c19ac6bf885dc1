"""Published figures on real data."""

import iris_sample_data
import numpy as np
import pytest

import pipeline
from tests.reference import SOLVERS, shared

SST = [0.48986294, 0.12918750, 0.07131099]
SST_UNWEIGHTED = [0.46009969, 0.13172726, 0.07587733]


def assert_ratios(model, ratios):
    np.testing.assert_allclose(model.dataset.explained_variance_ratio, ratios, atol=1e-8, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "settings", "ratios"),
    [
        ("climate/sst_ndjfm_anom.nc", {"weights": "coslat"}, SST),
        ("climate/sst_ndjfm_anom.nc", {}, SST_UNWEIGHTED),
        ("climate/ERA5land_Rwanda_20160101.nc", {"variables": "t2m"}, [0.96266542, 0.01233550, 0.00818473]),
        ("zarr/sst_nczarr.zarr", {"weights": "coslat"}, SST),
    ],
)
@pytest.mark.mostly_slow(quick=1)
def test_ratios_and_signs_from_every_solver(name, settings, ratios, tmp_path):
    models = [
        pipeline.fit(shared(name), n_components=3, solver=each, output=tmp_path / each, **settings) for each in SOLVERS
    ]
    for model in models:
        assert_ratios(model, ratios)
        np.testing.assert_allclose(model.dataset.components, models[0].dataset.components, atol=1e-4)


def test_bare_arrays_from_tensorstore():
    paths = sorted(shared("zarr").glob("sst_tensorstore_*"))
    assert len(paths) == 2
    for path in paths:
        assert_ratios(pipeline.fit(path, n_components=3), SST_UNWEIGHTED)


@pytest.mark.parametrize("index_at", ["start", "end"])
def test_shards_from_zarr_java(index_at):
    dataset = pipeline.fit(shared(f"zarr/sharded_by_zarr_java/{index_at}")).dataset
    assert (dataset.attrs["rank"], dataset.sizes["mode"]) == (1, 1)
    np.testing.assert_allclose(dataset.explained_variance, np.arange(4096.0).reshape(16, -1).var(axis=0, ddof=1).sum())


def test_the_demos_sea_surface_temperatures():
    model = pipeline.fit(f"{iris_sample_data.path}/ostia_monthly.nc", n_components=3, weights="coslat")
    assert_ratios(model, [0.58064501, 0.21762832, 0.06952306])
