"""The ways that only large jobs take, forced on small ones: compiled kernels, a kept input, a rough first product."""

import subprocess
import sys

import bed_reader
import dask.array
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr

import pipeline
from pipeline.kernels.compiled.dense import FusedTile
from pipeline.kernels.compiled.packed import PackedTile
from pipeline.linalg import planner
from pipeline.linalg.operator import Operator
from pipeline.linalg.solvers import krylov, symmetric
from pipeline.sources.zarr_chunks import ZarrReader
from pipeline.store.checkpoints import Checkpoints
from tests.reference import assert_matches, low_rank, reference, sea, store


def counting(monkeypatch, kind, method):
    calls, original = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def hard_matrix(kind, long, short):
    """Long × short, in float32. Each kind misleads rounding to 12 bits in its own way."""
    random = np.random.default_rng(0)
    noise = random.standard_normal((long, short))
    if kind == "plain":
        return low_rank(long, short).astype("f4")
    if kind == "flat":
        return noise.astype("f4")
    values = low_rank(long, short, mean=0)
    if kind == "heavy tails":
        values += 0.1 * random.standard_t(1.5, values.shape)
    elif kind == "one huge line":
        values[7] = 30 * noise[7]
    elif kind == "one huge column":
        values[:, 7] = 100 * noise[:, 7]
    else:  # a mode made only of values far below the rounding step, and orthogonal to all else
        values = np.zeros((long, short))
        values[::100] = 100 * noise[::100, :1] * np.resize([1, -1], short)
        values[np.arange(long) % 100 > 0] = 0.01 * np.resize([1, 1, -1, -1], short)
        values[1::2] *= -1
    return values.astype("f4")


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.filterwarnings("ignore:.*holds nearly all the variance")
@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.parametrize("kind", ["plain", "flat", "heavy tails", "one huge line", "one huge column", "hidden"])
def test_a_rough_product_never_costs_accuracy(solver, kind, rough, monkeypatch):
    values, modes = hard_matrix(kind, 3000, 200), 2 if kind == "hidden" else 4
    values = values.T if solver == "gram" else values
    roughly, exactly = (counting(monkeypatch, Operator, name) for name in ("rough_scatter", "scatter"))
    dataset = pipeline.fit(values, n_components=modes, solver=solver).dataset
    error = np.abs(dataset.explained_variance / reference(values, modes).variance - 1)
    assert dataset.converged and (error <= dataset.error_estimate).all() and error.max() <= 1e-6
    assert len(roughly) == 1
    if kind == "plain":
        assert not exactly and dataset.passes == (2 if solver == "gram" else 3)


@pytest.mark.slow
@pytest.mark.parametrize("written", [False, True])
def test_the_proof_of_wide_data_leaves_the_components(written, rough, tmp_path):
    values = hard_matrix("plain", 3000, 200).T.copy()
    values[:, 5], values[7] = np.nan, np.nan
    settings = {"n_components": 4, "scale": "std", "solver": "gram", "output": tmp_path / "out" if written else None}
    planned, model = pipeline.plan(values, **settings).passes, pipeline.fit(values, **settings)
    assert planned == model.dataset.passes == 2
    assert_matches(model, reference(values, 4, scale=True))


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("tolerance", [1e-4, 1e-6])
@pytest.mark.parametrize("above", [1.002, 1.1, 30])
def test_a_mode_that_the_first_guess_never_saw_is_found(wide, tolerance, above, small_blocks, monkeypatch):
    """It lives in two lines of one segment, and on positions of the short side that no other line uses."""
    values = np.zeros((1600, 400))
    values[:, 2:] = low_rank(1600, 398, mean=0)
    values[130:132] = 0
    values[130:132, :2] = np.sqrt(above) * np.linalg.svd(values, compute_uv=False)[3] / 2 * np.array([[1, -1], [-1, 1]])
    values = values.T if wide else values
    monkeypatch.setattr(krylov, "_SAMPLING_SECONDS", 0)
    monkeypatch.setattr("pipeline.runtime.jobs._FEWEST_SEGMENTS", 16)
    monkeypatch.setattr("pipeline.runtime.jobs.LARGEST_BLOCK", 100_000)
    guesses = counting(monkeypatch, Operator, "sampled_product")
    dataset = pipeline.fit(values, n_components=4, solver="krylov", tolerance=tolerance).dataset
    assert len(guesses) == 3
    np.testing.assert_allclose(dataset.explained_variance, reference(values, 4).variance, rtol=tolerance)


@pytest.mark.slow
def test_a_small_fit_loads_no_compiled_kernel():
    code = "import sys, numpy, pipeline; pipeline.fit(numpy.eye(300))"
    code += "; sys.exit('pipeline.kernels.compiled' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_a_kept_input_is_read_once(solver, kept, small_blocks, monkeypatch, tmp_path):
    field = sea()
    path = store(field, tmp_path / "in.zarr", {"time": 5})
    plan = pipeline.plan(path, n_components=3, solver=solver, output=tmp_path / "out")
    reads = counting(monkeypatch, ZarrReader, "read")
    model = pipeline.fit(path, n_components=3, solver=solver, output=tmp_path / "out")
    cells = sum(out.size for reader, _, out in reads if out.ndim == 3 and "in.zarr" in reader.name)
    assert cells == field.size and plan.passes == model.dataset.passes == 1
    assert not plan.restaged and model.dataset.scratch_passes == 0
    assert_matches(model, reference(field, 3))


def test_sparse_blocks_are_kept_too(kept, small_blocks):
    values = scipy.sparse.random(400, 60, 0.2, "csr", random_state=0)
    model = pipeline.fit(values, n_components=3, solver="krylov", tolerance=1e-10)
    assert model.dataset.passes == 1
    assert_matches(model, reference(values.toarray(), 3))


def test_the_input_is_kept_only_within_the_limit(monkeypatch, tmp_path):
    monkeypatch.setattr("pipeline.runtime.machine.spare_bytes", lambda: 10**10)
    zarr.create_array(tmp_path / "in.zarr", shape=(24_000, 20_000), chunks=(800, 20_000), dtype="f4")
    for limit in (6e8, 1e9, 2e9, 4e9):
        plan = pipeline.plan(tmp_path / "in.zarr", n_components=20, memory_limit=limit, output=tmp_path / "out")
        is_kept = any("kept in memory" in note for note in plan.notes)
        assert is_kept == (limit == 4e9) and 1.92e9 * is_kept < plan.peak_memory_bytes <= limit


def test_compiled_kernels_are_not_bought_with_half_the_threads(monkeypatch, tmp_path):
    monkeypatch.setattr("pipeline.runtime.machine.cores", lambda: 2)
    zarr.create_array(tmp_path / "in.zarr", shape=(1_000_000, 512), chunks=(32_768, 512), dtype="f4")
    for limit in ("768MB", "2GB"):
        plan = pipeline.plan(tmp_path / "in.zarr", n_components=20, memory_limit=limit, output=tmp_path / "out")
        assert plan.threads == 2 and ("the kernels are compiled" in plan.notes) == (limit == "2GB")


def cohort():
    random = np.random.default_rng(0)
    frequencies = random.uniform(0.05, 0.95, (4, 900))[random.integers(4, size=75)]
    calls = random.binomial(2, frequencies).astype(float)
    calls[random.random(calls.shape) < 0.0003] = np.nan
    calls[:, 5], calls[:, 6], calls[9] = np.nan, 2, np.nan
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["gram", "tsqr", "krylov"])
@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"scale": "binomial", "missing": "mean"},
        {"scale": "binomial", "missing": "drop"},
        {"scale": "std", "missing": "mean", "center": False},
        {"scale": "std", "missing": "mean", "clip": 1.2, "log1p": True},
        {"missing": "mean", "select": {"sample": [f"s{i}" for i in range(70, 3, -2)]}},
    ],
)
def test_packed_genotypes_give_what_decoded_ones_give(solver, single, settings, request, monkeypatch, tmp_path):
    calls, names = cohort(), [f"s{i}" for i in range(75)]
    for number, part in enumerate(np.split(calls, [401], axis=1)):
        about = {"iid": names, "chromosome": [str(number + 1)] * part.shape[1]}
        about["sid"] = [f"v{number}-{i}" for i in range(part.shape[1])]
        bed_reader.to_bed(tmp_path / f"chr{number}.bed", part.copy(), about)
    settings = settings | {"n_components": 3, "solver": solver}
    expected = pipeline.fit(str(tmp_path / "chr*.bed"), **settings).dataset
    for fixture in ("compiled", "small_blocks", "single_first")[: 2 + single]:
        request.getfixturevalue(fixture)
    tiles = counting(monkeypatch, PackedTile, "operand")
    found = pipeline.fit(str(tmp_path / "chr*.bed"), **settings).dataset
    assert tiles and found.understood == expected.understood
    np.testing.assert_allclose(found.explained_variance, expected.explained_variance, rtol=1e-6)
    for name in expected.data_vars.keys() - {"error_estimate", "residual"}:
        size = float(abs(expected[name]).max())
        xr.testing.assert_allclose(
            found[name], expected[name], atol=size * (3e-3 if "mode" in found[name].dims else 1e-9)
        )


@pytest.mark.slow
def test_a_missing_call_in_packed_genotypes_is_named(compiled, tmp_path):
    calls = np.nan_to_num(cohort())
    calls[40, 333] = np.nan
    bed_reader.to_bed(tmp_path / "a.bed", calls, {"chromosome": ["1"] * 900})
    with pytest.raises(pipeline.PipelineError, match=r"1 scattered gap.*iid41.*sid334"):
        pipeline.fit(tmp_path / "a.bed", scale="binomial")


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_the_exact_product_after_a_failed_proof_resumes_on_a_plain_route(solver, rough, monkeypatch, tmp_path):
    """A lower memory_limit has no room for the compiler, so the rerun makes no rough product."""
    values = hard_matrix("flat", 6000, 200)
    values[:, 3] = np.nan
    values = values.T if solver == "gram" else values
    path = store(values, tmp_path / "in.zarr", (200, 300) if solver == "gram" else (300, 200))
    settings = {"n_components": 3, "solver": solver, "scale": "std", "output": tmp_path / "out"}
    exactly, save = counting(monkeypatch, Operator, "scatter"), Checkpoints.save

    def save_and_crash(*arguments):
        save(*arguments)
        if exactly:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(symmetric.Spectrum, "meets", lambda *_: False)
        patch.setattr(Checkpoints, "save", save_and_crash)
        pipeline.fit(path, **settings)
    monkeypatch.setattr(planner, "COMPILED_FROM_BYTES", np.inf)
    found = pipeline.fit(path, **settings).dataset.explained_variance
    np.testing.assert_allclose(found, reference(values, 3, scale=True).variance, rtol=1e-6)


@pytest.mark.slow
def test_sparse_values_that_are_a_column_of_a_table(compiled):
    plain = scipy.sparse.random(300, 200, 0.2, "csr", random_state=0)
    table = np.column_stack([plain.data, -np.ones(plain.nnz)])
    values = scipy.sparse.csr_array((table[:, 0], plain.indices, plain.indptr), plain.shape)
    assert not values.data.flags.c_contiguous
    assert_matches(
        pipeline.fit(values, n_components=3, solver="krylov", tolerance=1e-10), reference(plain.toarray(), 3)
    )


@pytest.mark.slow
def test_dask_chunks_that_are_wider_than_their_array_says(compiled, single_first):
    values = low_rank(600, 60, mean=0)
    array = dask.array.from_array(values, (200, 60)).map_blocks(np.copy, meta=np.empty((0, 0), "f4"))
    assert_matches(pipeline.fit(array, n_components=3), reference(values, 3))


@pytest.mark.slow
def test_a_mode_just_above_whitened_data_is_found(rough):
    random = np.random.default_rng(0)
    noise, direction = random.standard_normal((3000, 600)), random.standard_normal(600) / np.sqrt(600)
    white = np.linalg.qr(noise - noise.mean(axis=0))[0]
    values = (white + 1e-6 * np.outer(white @ direction, direction)).astype("f4")
    dataset = pipeline.fit(values, n_components=3, solver="covariance").dataset
    expected = np.linalg.eigvalsh(np.cov(values.T.astype(float)))[:-4:-1]
    assert (np.abs(dataset.explained_variance / expected - 1) <= np.minimum(dataset.error_estimate, 1e-6)).all()


@pytest.mark.slow
@pytest.mark.parametrize("center", [True, False])
def test_equal_eigenvalues(center, rough):
    values = np.tile(np.eye(200, dtype="f4"), (15, 1))
    dataset = pipeline.fit(values, n_components=3, solver="covariance", center=center).dataset
    np.testing.assert_allclose(dataset.explained_variance, [15 / 2999] * 3, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_rough_product_beyond_float32_draws_no_warning(rough):
    values = (low_rank(3000, 200, mean=0) * 1e19).astype("f4")
    assert_matches(pipeline.fit(values, n_components=3, solver="covariance"), reference(values, 3))


@pytest.mark.slow
def test_krylov_finds_a_mode_just_above_whitened_data():
    random = np.random.default_rng(0)
    noise, direction = random.standard_normal((3000, 900)), random.standard_normal(900) / np.sqrt(900)
    white = np.linalg.qr(noise - noise.mean(axis=0))[0]
    values = white + 2e-6 * np.outer(white @ direction, direction)
    dataset = pipeline.fit(values, n_components=3, solver="krylov").dataset
    np.testing.assert_allclose(dataset.explained_variance, np.linalg.eigvalsh(np.cov(values.T))[:-4:-1], rtol=1e-6)


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.filterwarnings("ignore:.*holds nearly all the variance")
@pytest.mark.parametrize("way", ["single_first", "compiled", "rough"])
@pytest.mark.parametrize(("solver", "shape"), [("covariance", (20_000, 150)), ("gram", (150, 20_000))])
def test_the_estimate_covers_the_rounding_after_an_outlier(way, solver, shape, single_first, request, monkeypatch):
    """The outlier is not in the first tile. The loose tolerance keeps the fit in float32."""
    request.getfixturevalue(way)
    monkeypatch.setattr("pipeline.runtime.jobs.SMALLEST_BLOCK", 32_000_000)
    for size in (3e3, 1e4, 3e4):
        values = low_rank(*shape, mean=0).astype("f4")
        values[shape[0] * 2 // 3, shape[1] * 2 // 3] = size
        dataset = pipeline.fit(values, n_components=1, solver=solver, tolerance=1e-3).dataset
        error = np.abs(dataset.explained_variance / reference(values, 1).variance - 1)
        assert dataset.precision == "float32" and error <= dataset.error_estimate


@pytest.fixture
def long_blocks(compiled, single_first, monkeypatch):
    """Of several tiles, which go through exact float32 products."""
    monkeypatch.setattr("pipeline.runtime.jobs.SMALLEST_BLOCK", 32_000_000)
    monkeypatch.setattr(symmetric, "PRODUCT_RATE", {4: 1e15, 8: 1.0})
    return low_rank(10_000, 40).astype("f4")


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(
    "settings", [{}, {"scale": "std"}, {"center": False}, {"weights": xr.DataArray(np.arange(40) % 3, dims="feature")}]
)
def test_blocks_without_gaps_are_swept_once(settings, long_blocks, monkeypatch):
    values = long_blocks - np.float32(280 * ("center" in settings)) + np.linspace(0, 1, 10_000, dtype="f4")[:, None]
    centred_apart = counting(monkeypatch, FusedTile, "centre")
    model = pipeline.fit(values, n_components=3, solver="covariance", tolerance=1e-5, **settings)
    assert model.dataset.precision == "float32" and not centred_apart
    assert_matches(model, reference(values, 3, **settings))


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("row", [5000, 0, 4096, 9999])
def test_tiles_take_over_at_the_first_gap(row, long_blocks):
    values = long_blocks
    values[row] = np.nan
    model = pipeline.fit(values, n_components=3, solver="covariance")
    assert model.dataset.precision == "float32" and model.dataset.n_samples == 9999
    assert_matches(model, reference(values, 3))


@pytest.mark.slow
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "1 scattered gap"), (np.inf, "inf")])
def test_a_bad_value_late_in_a_block_is_named(value, cause, long_blocks):
    long_blocks[7777, 33] = value
    with pytest.raises(pipeline.PipelineError, match=cause) as caught:
        pipeline.fit(long_blocks, n_components=3, solver="covariance")
    assert "7777" in str(caught.value).replace(",", "") and "33" in str(caught.value)


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("kind", ["grid", "two variables"])
def test_a_field_is_swept_once_too(kind, long_blocks, monkeypatch):
    field = xr.DataArray(long_blocks.reshape(-1, 5, 8), dims=("time", "y", "x"))
    data = field if kind == "grid" else xr.Dataset({"a": field[:, :2].rename(y="z"), "b": field[:, 2:]})
    centred_apart = counting(monkeypatch, FusedTile, "centre")
    dataset = pipeline.fit(data, n_components=3, solver="covariance").dataset
    assert dataset.precision == "float32" and not centred_apart
    np.testing.assert_allclose(dataset.explained_variance, reference(long_blocks, 3).variance, rtol=1e-6)


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("way", ["numpy", "compiled"])
@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_an_uncentred_fit_whose_first_sample_is_a_spike(way, solver, long_blocks, monkeypatch):
    """Any error in the mean reaches its eigenvalue in full. The empty feature makes it take tiles."""
    if way == "numpy":
        monkeypatch.setattr(planner, "COMPILED_FROM_BYTES", np.inf)
    random = np.random.default_rng(0)
    for spike in (11.3, 17.9, 28.1):
        values = (random.gamma(1, 1, (4000, 41)) * (random.random((4000, 41)) < 0.1) + 0.3).astype("f4")
        values[::1000] += np.float32(spike)
        values[:, 40] = np.nan
        dataset = pipeline.fit(values, n_components=1, solver=solver, center=False, tolerance=1e-4).dataset
        error = np.abs(dataset.explained_variance / reference(values, 1, center=False).variance - 1)
        assert dataset.precision == "float32" and error <= dataset.error_estimate
        np.testing.assert_allclose(dataset.feature_mean, values.mean(axis=0, dtype=float), rtol=1e-12)


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("solver", ["gram", "krylov"])
@pytest.mark.filterwarnings("ignore:.*holds nearly all the variance")
def test_features_that_repeat_do_not_hide_their_rounding(solver, center, rough, monkeypatch):
    """Equal terms round the same way, and so along the mode itself, where no asymmetry shows it."""
    monkeypatch.setattr("pipeline.runtime.jobs.SMALLEST_BLOCK", 32_000_000)
    for usual, rare, period in ((-2.25, 15.6, 43), (0.7, 9.3, 50), (2.01, 14, 129), (-0.3, 5.1, 1000)):
        series = np.where(np.arange(600) % period, usual, rare).astype("f4")
        dataset = pipeline.fit(np.tile(series[:, None], 3000), n_components=1, solver=solver, center=center).dataset
        expected = 3000 * reference(series[:, None], 1, center).variance
        np.testing.assert_allclose(dataset.explained_variance, expected, rtol=1e-6)
