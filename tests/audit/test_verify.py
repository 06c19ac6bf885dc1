import json
import shutil

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from click.testing import CliRunner

import pipeline
from pipeline.audit import modes as audit_modes
from pipeline.cli import main
from pipeline.store.result import Result
from tests.cases import CASES, gappy, seasonal, two_variables
from tests.reference import SOLVERS, low_rank, sea, store, with_singular_values


def assert_passes(data, **settings):
    audit = pipeline.verify(pipeline.fit(data, **settings), data)
    assert audit, audit


@pytest.mark.parametrize(("number", "case"), list(enumerate(CASES)))
@pytest.mark.mostly_slow(quick=1)
def test_honest_results_pass(number, case):
    make, settings = CASES[case]
    assert_passes(make(), n_components=4, solver=SOLVERS[number % 4], **settings)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.slow
def test_float32_products_under_a_large_mean_pass(solver, single_first):
    assert_passes(low_rank(400, 150, noise=1, mean=101325).astype(np.float32), n_components=6, solver=solver)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (with_singular_values(300, np.logspace(0, -8, 10)), {"n_components": 10}),
        (low_rank(100, 8) * 1e-5 + 1e5 - 280e-5, {"n_components": 3}),
        (low_rank(40, 9, noise=0), {"n_components": 8}),
        (np.random.default_rng(0).random((300, 300)), {"n_components": 5, "solver": "krylov", "tolerance": 1e-3}),
        (scipy.sparse.random_array((80, 30), density=0.1, rng=0), {"n_components": 3}),
        (gappy(sea()), {"n_components": 3, "missing": "iterate", "scores": False, "solver": "gram"}),
    ],
    ids=["ill-conditioned", "large mean", "beyond the rank", "noise", "sparse", "filled without scores"],
)
@pytest.mark.slow
def test_hard_results_pass(data, settings):
    assert_passes(data, **settings)


@pytest.mark.slow
def test_many_blocks_pass(small_blocks):
    assert_passes(two_variables().isel(time=slice(24), lon=slice(6)).chunk(time=13, lon=4), n_components=5)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    data = store(seasonal(), folder / "in.zarr", {"time": 20})
    settings = {"anomalies": "month", "detrend": True, "scale": "std", "weights": "coslat"}
    pipeline.fit(data, n_components=5, output=folder / "out.zarr", **settings)
    return folder / "out.zarr"


@pytest.mark.parametrize(
    ("name", "factor", "check"),
    [
        ("components", 1.001, "orthonormality"),
        ("scores", 1.001, "scores"),
        ("scores", np.nan, "scores"),
        ("explained_variance", 1.0001, "eigenvalues"),
        ("explained_variance_ratio", 1.0001, "ratios"),
        ("singular_values", -1, "ratios"),
        ("total_variance", 1.0001, "total variance"),
        ("error_estimate", 1e12, "claims"),
        ("residual", -1, "claims"),
        ("feature_mean", 1.000001, "mean"),
        ("feature_std", 1.0001, "spread"),
        ("feature_scale", 1.0001, "scale"),
        ("feature_weight", 1.0001, "weights"),
        ("state/baseline", 1.000001, "regression"),
        ("state/slope", 1.001, "regression"),
        ("state/factor", np.nan, "mask"),
        ("lat", 1.01, "labels"),
    ],
)
@pytest.mark.mostly_slow(quick=1)
def test_one_changed_number_fails(fitted, tmp_path, name, factor, check):
    copy = shutil.copytree(fitted, tmp_path / "copy.zarr")
    array = zarr.open_array(copy / name, mode="r+")
    array[(0,) * array.ndim] *= factor
    assert check in pipeline.verify(copy).failed


@pytest.mark.parametrize("in_passes", [False, True])
@pytest.mark.slow
def test_a_missed_mode_is_found(in_passes, monkeypatch):
    monkeypatch.setattr(audit_modes, "_COPIES", 10**12 if in_passes else 1)
    data = with_singular_values(200, [9, 7, 5.1, 5, *np.linspace(4, 3, 40)])
    result = pipeline.fit(data, n_components=4)._result

    def keeping(modes):
        dataset = result.dataset.isel(mode=modes).assign_coords(xr.Coordinates({"mode": ("mode", [1, 2, 3])}, {}))
        return pipeline.verify(pipeline.Model(Result(dataset, result.state)), data)

    assert keeping([0, 1, 2]).passed
    audit = keeping([0, 1, 3])
    assert audit.failed == ("no mode missed",)
    assert audit.checks[-1].measured == pytest.approx((5.1 / 5) ** 2, rel=0.01)


@pytest.mark.slow
def test_the_command_tells_a_changed_input_from_a_moved_one(tmp_path):
    data, result = store(sea(), tmp_path / "in.zarr", {"time": 20}), str(tmp_path / "out.zarr")
    pipeline.fit(data, n_components=5, output=result)
    ran = CliRunner().invoke(main, ["verify", result])
    assert ran.exit_code == 0 and ran.stdout.endswith("Passed.\n")

    copy = shutil.copytree(data, tmp_path / "copy.zarr", copy_function=shutil.copy)
    zarr.open_array(data / "sst", mode="r+")[3, 0, 0] += 0.01
    ran = CliRunner().invoke(main, ["verify", result, "--json"])
    failed = {check["name"] for check in json.loads(ran.stdout)["checks"] if check["status"] == "failed"}
    assert ran.exit_code == 1 and {"fingerprint", "mean", "scores"} <= failed

    shutil.rmtree(data)
    assert "has moved" in CliRunner().invoke(main, ["verify", result]).stderr
    assert CliRunner().invoke(main, ["verify", result, "--input", str(copy)]).exit_code == 0


@pytest.mark.parametrize("solver", ["covariance", "tsqr"])
@pytest.mark.slow
def test_an_updated_result_needs_all_its_samples(solver):
    field = sea()
    model = pipeline.fit(field[:40], n_components=5, updatable=True, solver=solver).update(field[40:])
    with pytest.raises(pipeline.PipelineError, match="only its last batch"):
        pipeline.verify(model)
    assert pipeline.verify(model, field).passed
    model._result.state["scatter" if solver == "covariance" else "triangle"].values[0, 0] *= 1.01
    assert pipeline.verify(model, field).failed == ("moments",)


def test_data_in_memory_must_be_given_again():
    model = pipeline.fit(sea(), n_components=5)
    with pytest.raises(pipeline.PipelineError, match="in memory"):
        pipeline.verify(model)
    with pytest.raises(pipeline.PipelineError, match="sizes"):
        pipeline.verify(model, sea(steps=50))
