"""Whole fits with `device: cuda` are held to the float64 reference."""

from functools import partial

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import pipeline
from pipeline.cli import main
from pipeline.core.memory import Card
from pipeline.errors import InputError, PipelineWarning, ResourceError
from pipeline.kernels.cuda import card
from pipeline.linalg import card_costs
from pipeline.linalg.operator import Operator
from pipeline.linalg.panels import Panels
from pipeline.runtime import segments
from pipeline.sources.plink import BedReader
from tests import gpu
from tests import test_settings_together as together
from tests.reference import SOLVERS, assert_matches, low_rank, reference, sea, store, with_singular_values

gpu.skip_without_one()

fit = partial(pipeline.fit, device="cuda")


@pytest.fixture
def small_tiles(small_blocks, monkeypatch):
    monkeypatch.setattr(card_costs, "_MOST_CELLS", 300)


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(Panels, "can_keep_on_card", False)


@pytest.fixture(params=["kept", "streamed"])
def way(request):
    if request.param == "streamed":
        request.getfixturevalue("streamed")
    return request.param


@pytest.mark.mostly_slow(quick=24)
@pytest.mark.filterwarnings("ignore:variable None has data")
@pytest.mark.parametrize("seed", range(240))
def test_any_settings(seed, small_tiles, request, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "fit", fit)
    if seed % 5 < 2:
        request.getfixturevalue("streamed")
    together.test_fit_transform_and_reconstruct(seed, None, request, tmp_path)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(9000, 300), (300, 9000)])
def test_the_error_estimate_holds(solver, shape):
    if solver == ("gram" if shape[0] > shape[1] else "covariance"):
        shape = tuple(size // 6 for size in shape)
    values = (with_singular_values(shape[0], np.geomspace(100, 0.1, 20), shape[1]) + 280).astype("f4")
    model, expected = fit(values, n_components=12, solver=solver), reference(values, 12)
    assert_matches(model, expected)
    errors = np.abs(model.dataset.explained_variance / expected.variance - 1)
    assert (errors <= model.dataset.error_estimate + 1e-12).all()


@pytest.mark.parametrize("solver", ["auto", "krylov"])
@pytest.mark.parametrize("unit", [1e-120, 1, 1e120])
def test_a_steep_spectrum_in_any_unit(solver, unit):
    singular = np.geomspace(1, 1e-4 if solver == "krylov" else 1e-7, 8)
    model = fit(with_singular_values(700, singular, 200) * unit, n_components=8, solver=solver)
    np.testing.assert_allclose(model.dataset.singular_values / unit, singular, rtol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dims", [("time", "lat", "lon"), ("lat", "time", "lon")])
def test_several_fields_in_any_chunks(solver, dims, way, small_tiles, tmp_path):
    first, second = sea().astype("f4"), sea(seed=1, land=False).round().astype("i2")
    data = xr.Dataset({"a": first, "b": second}).transpose(*dims)
    model = fit(store(data, tmp_path / "in.zarr", {"time": 7, "lon": 5}), n_components=4, solver=solver)
    expected = reference(np.hstack([each.values.reshape(60, -1) for each in (first, second)]), 4)
    np.testing.assert_allclose(model.dataset.explained_variance, expected.variance, rtol=1e-6)
    np.testing.assert_allclose(abs(model.dataset.scores), abs(expected.scores), atol=0.02)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("scale", "selected"), [("binomial", False), ("binomial", True), ("std", True)])
def test_genotypes_are_decoded_on_the_card(solver, scale, selected, way, small_tiles, tmp_path, monkeypatch):
    import bed_reader

    random = np.random.default_rng(0)
    calls = random.binomial(2, random.uniform(0.2, 0.8, (5, 150)).repeat(19, axis=0)).astype("f4")
    calls[random.random(calls.shape) < 0.03] = np.nan
    for number, run in enumerate([slice(0, 61), slice(61, 150)], 1):
        names = [f"v{i}" for i in range(150)[run]]
        people = random.permutation(95) if selected and number == 2 else np.arange(95)
        labels = {"chromosome": [str(number)] * len(names), "sid": names, "iid": [f"s{i}" for i in people]}
        bed_reader.to_bed(tmp_path / f"chr{number}.bed", calls[people, run], labels)
    rows, columns = (np.flatnonzero(random.random(size) < 0.7) for size in calls.shape)
    select = {"sample": [f"s{i}" for i in rows], "variant": [f"v{i}" for i in columns]} if selected else None
    calls = (calls[rows][:, columns] if selected else calls).astype(float)
    mean = np.nanmean(calls, axis=0)
    centred = np.nan_to_num(calls - mean)
    centred /= np.sqrt(mean * (1 - mean / 2)) if scale == "binomial" else centred.std(axis=0, ddof=1)
    if way == "kept" or solver == "gram":  # panels of whole samples may be restaged, which decodes them
        monkeypatch.delattr(BedReader, "read")
    model = fit(str(tmp_path / "*.bed"), n_components=4, scale=scale, missing="mean", solver=solver, select=select)
    assert_matches(model, reference(centred, 4))


@pytest.mark.parametrize(
    ("value", "settings", "words"),
    [
        (-np.inf, {}, "infinity"),
        (np.nan, {}, "1 scattered gap"),
        (3, {"scale": "binomial"}, "from 0 to 2"),
        (-2, {"log1p": True}, "above -1"),
        (-2, {"normalize": 10}, "needs counts"),
    ],
)
@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_bad_value_is_named_as_on_the_host(value, settings, words, solver, small_tiles):
    values = np.random.default_rng(0).integers(0, 3, (70, 40)).astype("f4")
    values[53, 29] = value
    messages = set()
    for device in ("cpu", "cuda"):
        with pytest.raises(InputError, match=words) as caught:
            pipeline.fit(values, device=device, solver=solver, **settings)
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_an_unmarked_gap_code_is_doubted(solver, way, small_tiles):
    values = np.random.default_rng(0).standard_normal((3, 70, 40))
    values[1, 1, 2], values[2, 0, 1] = -999, 9999
    data = xr.Dataset({name: (("time", "x"), each) for name, each in zip("abc", values, strict=True)})
    with pytest.warns(PipelineWarning) as caught:
        fit(data, n_components=2, solver=solver)
    said = [str(each.message).partition(",")[0] for each in caught if "nothing marks" in str(each.message)]
    assert said == ["'b' holds -999", "'c' holds 9999"]


@pytest.mark.parametrize(("card_bytes", "is_kept"), [(1_000_000_000, True), (200_000_000, False)])
def test_the_input_stays_on_the_card_if_there_is_room(card_bytes, is_kept, monkeypatch):
    import cupy

    from pipeline.kernels.cuda import transfer

    values, sent, peaks = low_rank(60_000, 1000).astype("f4"), [], []
    pool, copy, release = cupy.get_default_memory_pool(), transfer._copy, card.release_memory
    release()
    before = pool.total_bytes()
    monkeypatch.setattr(transfer, "_copy", lambda array, place: (sent.append(array.nbytes), copy(array, place)))
    monkeypatch.setattr(card, "own_card", lambda: ("small", Card("small", card_bytes)))
    monkeypatch.setattr(card, "release_memory", lambda: (peaks.append(pool.total_bytes()), release()))
    found = fit(values, n_components=4, solver="krylov").dataset.explained_variance
    np.testing.assert_allclose(found, np.linalg.eigvalsh(np.cov(values.T))[:-5:-1], rtol=1e-6)
    assert sum(sent) == values.nbytes if is_kept else sum(sent) >= 3 * values.nbytes
    assert peaks[0] - before <= card_bytes and pool.total_bytes() <= before


def test_a_card_that_fills_up_is_a_clear_error(way):
    import cupy

    card.release_memory()
    cupy.get_default_memory_pool().set_limit(1_000_000)
    try:
        with pytest.raises(ResourceError, match="GPU ran out of memory"):
            fit(low_rank(3000, 500), n_components=2)
    finally:
        cupy.get_default_memory_pool().set_limit(0)


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_an_iteration_resumes_on_the_other_device(first, second, small_tiles, single_first, tmp_path, monkeypatch):
    values = low_rank(500, 450, noise=1).astype("f4")
    path, steps, product = store(values, tmp_path / "in.zarr", (50, 450)), [], Operator.product
    run = partial(pipeline.fit, path, n_components=4, solver="krylov", output=tmp_path / "out.zarr")

    def interrupted(self, block, last):
        steps.append(self._matrix.known.passes)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return product(self, block, last)

    monkeypatch.setattr(Operator, "product", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(device=first)
    assert_matches(run(device=second), reference(values, 4))
    assert steps[:4] == [0, 1, 2, 2]


@pytest.fixture
def folds(monkeypatch):
    """Lists the first block of each fold. The fold whose number is `folds.last` is interrupted."""

    class Folds(list):
        last = None

    def interrupted(job, segment, *others):
        begun.append(segment.start)
        if len(begun) == begun.last:
            raise KeyboardInterrupt
        return reads(job, segment, *others)

    begun, reads = Folds(), segments._reads
    monkeypatch.setattr(segments, "_reads", interrupted)
    monkeypatch.setattr("pipeline.runtime.machine.cores", lambda: 1)
    return begun


def resumed(run, folds, last, first="cpu", second="cuda"):
    folds.clear()
    folds.last = last
    with pytest.raises(KeyboardInterrupt):
        run(device=first)
    return run(device=second)


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_pass_resumes_on_the_other_device(first, second, folds, streamed, small_tiles, single_first, tmp_path):
    values = low_rank(900, 40).astype("f4")
    path = store(values, tmp_path / "in.zarr", (25, 40))
    run = partial(pipeline.fit, path, n_components=4, scores=False, output=tmp_path / "out.zarr")
    assert_matches(resumed(run, folds, 3, first, second), reference(values, 4))
    assert folds[2] == folds[3] > folds[1]


def test_a_step_up_resumes_on_the_gpu_from_any_fold(folds, way, small_blocks, single_first, tmp_path):
    values = with_singular_values(40, np.geomspace(1, 1e-3, 5), 150).astype("f4")
    path, expected = store(values, tmp_path / "in.zarr", (40, 25)), reference(values, 5)
    run = partial(pipeline.fit, path, n_components=5, solver="gram", output=tmp_path / "out.zarr", overwrite=True)
    assert run().dataset.precision == "float64"
    for last in range(2, len(folds)):
        assert_matches(resumed(run, folds, last), expected)


def test_the_rounding_that_a_cpu_measured_still_counts(folds, streamed, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.linalg.planner.COMPILED_FROM_BYTES", np.inf)
    monkeypatch.setattr("pipeline.linalg.planner.SINGLE_FROM_FLOPS", 0)
    monkeypatch.setattr("pipeline.runtime.jobs.SMALLEST_BLOCK", 20_000_000)
    shares = [0.5, 0.3, 0.2, *np.linspace(0.01, 0.1, 37)]
    values = (np.random.default_rng(0).random((1_000_000, 40), "f4") < shares) * np.float32(0.7)
    settings = {"solver": "covariance", "scores": False, "tolerance": 1e-4, "output": tmp_path / "out.zarr"}
    dataset = resumed(
        partial(pipeline.fit, store(values, tmp_path / "in.zarr", (125_000, 40)), **settings), folds, 6
    ).dataset
    errors = np.abs(dataset.explained_variance / np.linalg.eigvalsh(np.cov(values.T))[:-11:-1] - 1)
    assert dataset.precision == "float32" and (errors <= dataset.error_estimate).all()


def test_an_update():
    values = low_rank(300, 20)
    model = fit(values[:200], n_components=4, updatable=True).update(values[200:], device="cuda", scores=False)
    assert_matches(model, reference(values, 4))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["local", "cluster", "job", "blind"])
def test_workers_use_the_gpu_that_they_see(how, tmp_path, monkeypatch):
    import distributed

    values, settings = low_rank(3000, 400), {"n_components": 4, "solver": "krylov", "output": tmp_path / "out.zarr"}
    path, expected = store(values, tmp_path / "in.zarr", (100, 400)), reference(values, 4)
    monkeypatch.setattr("pipeline.kernels.cuda.blocks.cut", None)  # this process must fold nothing
    if how == "local":
        return assert_matches(fit(path, workers=2, **settings), expected)
    env = {"CUDA_VISIBLE_DEVICES": ""} if how == "blind" else {}
    with distributed.Client(n_workers=2, threads_per_worker=2, dashboard_address=None, env=env) as client:
        if how == "blind":
            with pytest.raises(ResourceError, match=r"worker .* none is usable"):
                fit(path, **settings)
            return None
        if how == "job":
            (tmp_path / "job.yaml").write_text("input: in.zarr\ndevice: cuda\n")
            job = pipeline.submit(tmp_path / "job.yaml", scheduler=client.scheduler.address, **settings)
            assert not CliRunner().invoke(main, ["wait", job, "--scheduler", client.scheduler.address]).exit_code
        model = pipeline.load(settings["output"]) if how == "job" else fit(path, **settings)
        assert all(client.run(lambda: "pipeline.kernels.cuda.device" in __import__("sys").modules).values())
        return assert_matches(model, expected)
