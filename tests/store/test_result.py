import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import pipeline
from pipeline.runtime import datasets as outputs
from tests.reference import coslat, low_rank, reference, sea, store

FIXTURES = Path(__file__).parents[1] / "fixtures"


def plainly_opened(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return xr.open_zarr(path).load()


@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.mostly_slow(quick=1)
def test_plain_xarray_opens_it(solver, tmp_path):
    field = sea().astype(np.float32).assign_coords(ship=("time", [f"Ægir {i}" for i in range(60)]))
    model = pipeline.fit(field, n_components=3, solver=solver, output=tmp_path / "out")
    opened = plainly_opened(tmp_path / "out")
    assert {name: (each.dims, each.dtype) for name, each in opened.data_vars.items()} == {
        "components": (("mode", "lat", "lon"), "f8"),
        "scores": (("time", "mode"), "f4"),
        "total_variance": ((), "f8"),
        **dict.fromkeys(["feature_mean", "feature_std", "feature_scale", "feature_weight"], (("lat", "lon"), "f8")),
        **dict.fromkeys(["explained_variance", "explained_variance_ratio", "singular_values"], (("mode",), "f8")),
        **dict.fromkeys(["error_estimate", "residual"], (("mode",), "f8")),
    }
    assert opened["mode"].values.tolist() == [1, 2, 3] and opened.ship.values.tolist() == field.ship.values.tolist()
    assert opened.indexes["time"].equals(field.indexes["time"]) and opened.lat.units == "degrees_north"
    assert (opened.format_version, opened.solver, opened.converged, opened.feature_mean.units) == (1, solver, True, "K")
    assert json.loads(opened.settings)["n_components"] == 3
    root = json.loads((tmp_path / "out/zarr.json").read_text())
    assert root["zarr_format"] == 3 and root["consolidated_metadata"]["metadata"]["ship"]["data_type"] == "string"
    xr.testing.assert_equal(model.dataset, pipeline.fit(field, n_components=3, solver=solver).dataset)


LABELS = {
    "none": lambda field: field.drop_vars(["time", "lat", "lon"]),
    "stacked": lambda field: field.stack(cell=["lat", "lon"]),
    "360-day": lambda field: field.assign_coords(time=xr.date_range("2000-02-30", periods=60, calendar="360_day")),
    "lead times": lambda field: field.assign_coords(time=pd.to_timedelta(np.arange(60), "h")),
    "categories": lambda field: field.assign_coords(kind=("time", pd.Categorical(list("ab") * 30))),
    "flags and spaces": lambda field: field.assign_coords({"is wet": ("time", np.arange(60) % 2 == 0), "depth": 5.0}),
    "curvilinear": lambda field: field.rename(lat="y", lon="x").assign_coords(lat=(("y", "x"), np.ones((7, 12)))),
    "some dates missing": lambda field: field.assign_coords(seen=field.time.where(field.time.dt.month > 1)),
}


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("chunk_bytes", [8_000_000, 300])
@pytest.mark.mostly_slow(quick=1)
def test_labels_survive_fit_save_and_load(kind, chunk_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(outputs, "CHUNK_BYTES", chunk_bytes)
    field = LABELS[kind](sea())
    pipeline.fit(field, n_components=3).save(tmp_path / "saved").save(tmp_path / "copy")
    plainly_opened(tmp_path / "copy")
    model = pipeline.load(tmp_path / "copy")
    for name, labels in field.coords.items():
        assert pd.Index(model.dataset[name].values.ravel()).equals(pd.Index(labels.values.ravel())), name
    np.testing.assert_allclose(model.transform(field), reference(sea().values, 3).scores, atol=1e-8)
    assert model.reconstruct().dims == field.dims and set(model.reconstruct().coords) == set(field.coords)


def test_labels_from_a_format_2_store(tmp_path):
    path = store(sea().assign_coords(lat=np.arange(7)), tmp_path / "in.zarr", {"time": 10}, zarr_format=2)
    pipeline.fit(path, output=tmp_path / "out")
    assert plainly_opened(tmp_path / "out").lat.values.tolist() == list(range(7))


def test_format_version_1_opens_whole():
    model, field = pipeline.load(FIXTURES / "format-1.zarr"), sea(steps=40, lats=5, lons=6)
    expected = reference(field[:24].values, 3, scale=True, weights=coslat(field))
    np.testing.assert_allclose(model.dataset.components.values.reshape(3, -1), expected.components, atol=1e-10)
    np.testing.assert_allclose(model.dataset.scores, expected.scores, atol=1e-10)
    np.testing.assert_allclose(model.transform(field[:24]), expected.scores, atol=1e-10)
    np.testing.assert_allclose(model.reconstruct().mean("time"), field[:24].mean("time"))
    everything = reference(field.values, 3, scale=True, weights=coslat(field))
    np.testing.assert_allclose(model.update(field[24:]).dataset.explained_variance, everything.variance)
    with pytest.raises(pipeline.PipelineError, match="already seen"):
        model.update(field[20:])


def test_a_result_without_the_mean_of_its_anomalies_is_analysed(tmp_path):
    field = sea(steps=48, land=False)
    settings = {"anomalies": "month", "base_period": [2000, 2001], "center": False, "n_components": 2}
    pipeline.fit(field, output=tmp_path / "out", **settings)
    del zarr.open_group(tmp_path / "out", use_consolidated=False)["state/anomaly_mean"]  # as the first release wrote it
    zarr.consolidate_metadata(tmp_path / "out")
    model = pipeline.load(tmp_path / "out")
    anomalies = field.groupby("time.month") - field[:24].groupby("time.month").mean()
    expected = xr.corr(model.dataset.scores, anomalies, "time")
    np.testing.assert_allclose(model.correlations(field), expected, atol=1e-6)


def test_format_version_2_opens_whole():
    """It is a fit of the first 24 months, with log1p, scale: std, clip: 1.5 and weights: coslat."""
    model = pipeline.load(FIXTURES / "format-2.zarr")
    field = np.exp(sea(steps=40, lats=5, lons=6) - 279).rename("rain").assign_attrs(units="mm")
    logs, weights = np.log1p(field.values).reshape(40, -1), coslat(field)
    mean, std = logs[:24].mean(axis=0), logs[:24].std(axis=0, ddof=1)
    clipped = ((logs - mean) / std).clip(-1.5, 1.5)
    shift, expected = clipped[:24].mean(axis=0), reference(clipped[:24], 3, weights=weights)
    assert plainly_opened(FIXTURES / "format-2.zarr").format_version == 2
    np.testing.assert_allclose(model.dataset.components.values.reshape(3, -1), expected.components, atol=1e-10)
    np.testing.assert_allclose(model.dataset.scores, expected.scores, atol=1e-10)

    state = xr.open_zarr(FIXTURES / "format-2.zarr", group="state", consolidated=False)
    stored = {"baseline": mean, "recentred_mean": shift, "recentred_std": clipped[:24].std(axis=0, ddof=1)}
    for name, values in stored.items():
        np.testing.assert_allclose(state[name].values.ravel(), values, atol=1e-12, err_msg=name)

    scores = np.nan_to_num((clipped - shift) * weights) @ np.nan_to_num(expected.components).T
    np.testing.assert_allclose(model.transform(field), scores, atol=1e-10)
    rebuilt = np.expm1((expected.scores @ expected.components / weights + shift) * std + mean)
    np.testing.assert_allclose(model.reconstruct().values.reshape(24, -1), rebuilt, atol=1e-9)


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(FIXTURES / "format-1.zarr", tmp_path / "result"))


def test_additions_are_ignored_and_a_newer_format_is_refused(copy):
    root = json.loads((copy / "zarr.json").read_text())
    root["attributes"]["settings"] = root["attributes"]["settings"].replace("{", '{"future": 1, ', 1)
    (copy / "zarr.json").write_text(json.dumps(root))
    assert pipeline.load(copy).reconstruct().shape == (24, 5, 6)
    zarr.open_group(copy).attrs["format_version"] = 3
    with pytest.raises(pipeline.PipelineError, match="Upgrade"):
        pipeline.load(copy)


def test_a_missing_or_damaged_chunk_of_a_result(copy):
    chunk = copy / "components/c/0/0/0"
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(pipeline.PipelineError, match="components"):
        pipeline.load(copy).dataset.load()
    chunk.unlink()
    with pytest.raises(pipeline.PipelineError, match="lacks its chunk components/c/0/0/0"):
        pipeline.load(copy)


def test_what_is_no_result(tmp_path):
    for path in (tmp_path / "nothing", store(sea(), tmp_path / "a", {}), store(low_rank(9, 6), tmp_path / "b", (9, 6))):
        with pytest.raises(pipeline.PipelineError, match=r"no (whole )?result"):
            pipeline.load(path)


@pytest.mark.parametrize("name", ["mode", "scores", "state"])
def test_a_clashing_name_is_refused(name):
    with pytest.raises(pipeline.PipelineError, match=f"'{name}' clashes"):
        pipeline.fit(sea().rename(lon=name))


def test_a_model_never_reads_the_result_that_replaced_it(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.store.result._LOADED_BYTES", 100)
    path, field = tmp_path / "out", sea()
    used = pipeline.fit(field, n_components=3, updatable=True, output=path)
    unused = pipeline.load(path)
    lazy = [used.transform(field), used.reconstruct(), used.dataset.components]
    pipeline.fit(sea(seed=1), n_components=3, updatable=True, output=path, overwrite=True)
    uses = [lambda: unused.dataset, lambda: unused.transform(field), lambda: used.update(sea(steps=70)[60:])]
    for use in (*uses, *(each.compute for each in lazy)):
        with pytest.raises(pipeline.PipelineError, match="replaced or removed since it was opened"):
            use()
    expected = reference(sea(seed=1).values, 3).scores
    np.testing.assert_allclose(pipeline.load(path).transform(sea(seed=1)), expected, atol=1e-8)


def test_a_removed_result_does_not_read_as_zeros(tmp_path):
    scores = pipeline.fit(sea(), n_components=3, output=tmp_path / "out").transform(sea())
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(pipeline.PipelineError, match="replaced or removed"):
        scores.compute()


@pytest.mark.parametrize("call", [pipeline.load, pipeline.run, lambda path: pipeline.fit(sea()).save(path)])
def test_something_else_in_place_of_a_path(call):
    with pytest.raises(pipeline.PipelineError, match="path"):
        call(None)


def test_a_result_can_be_written_as_netcdf(tmp_path):
    model = pipeline.fit(sea(), n_components=2, output=tmp_path / "r")
    for dataset in (model.dataset, xr.open_zarr(tmp_path / "r"), pipeline.load(FIXTURES / "format-1.zarr").dataset):
        dataset.to_netcdf(tmp_path / "r.nc")
        xr.testing.assert_equal(xr.load_dataset(tmp_path / "r.nc").components, dataset.components)


def test_a_released_result_that_filled_gaps_before_its_anomalies_still_gives_its_own_scores():
    field = sea(steps=36, lats=2, lons=3, land=False)
    field = (field + 9 * np.sin(field.time.dt.month)).where(np.random.default_rng(0).random(field.shape) > 0.1)
    model = pipeline.load(FIXTURES / "format-1-gaps.zarr")
    np.testing.assert_allclose(model.transform(field), model.dataset.scores, atol=1e-9)
    assert pipeline.verify(model, field).passed


def test_text_labels_that_are_handed_over_equal_those_read_back(tmp_path):
    names = np.array([f"gène {number}" for number in range(6)], object)
    mixed = np.array(["a", None, 3, "d", "e", "f"], object)
    coords = {"gene": names, "mixed": ("gene", mixed), "kind": ("gene", names.copy(), {"long_name": "Kind"})}
    coords["of NumPy"] = "gene", np.array(list(np.array(list("abcdef"))), object)
    data = xr.DataArray(np.random.default_rng(0).random((20, 6)), coords, ("sample", "gene"))
    model = pipeline.fit(data, n_components=2, output=tmp_path / "out")
    data["kind"].values[0] = "changed since"
    xr.testing.assert_identical(model.dataset, pipeline.load(tmp_path / "out").dataset)
