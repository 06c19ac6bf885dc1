import importlib.util

import numpy as np
import pytest

import pipeline
from pipeline.fitting import run
from tests.reference import SOLVERS, assert_matches, coslat, low_rank, reference, sea, store, with_singular_values

HAS_CUPY = importlib.util.find_spec("cupy") is not None
needs_gpu = pytest.mark.skipif(not HAS_CUPY, reason="CuPy and a GPU are absent")


@pytest.mark.skipif(HAS_CUPY, reason="CuPy is installed")
def test_without_cupy_the_error_gives_the_install_command():
    with pytest.raises(pipeline.PipelineError, match=r"pip install '.\[cuda\]'"):
        pipeline.fit(low_rank(20, 8), device="cuda")


@needs_gpu
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("center", [True, False])
def test_every_solver_with_a_mask_scale_and_weights(solver, dtype, center, small_blocks, single_first, tmp_path):
    field = (sea(steps=200) - 278).astype(dtype)
    path = store(field, tmp_path / "in.zarr", {"time": 10, "lat": 2})
    settings = {"solver": solver, "scale": "std", "center": center, "weights": "coslat", "output": tmp_path / "out"}
    model = pipeline.fit(path, n_components=4, device="cuda", **settings)
    assert_matches(model, reference(field.values, 4, center, True, coslat(field)))


@needs_gpu
@pytest.mark.parametrize("shape", [(1000, 10), (11, 1000)])
def test_stepping_up_to_qr(shape, small_blocks):
    singular = np.geomspace(1, 1e-8, 10)
    model = pipeline.fit(with_singular_values(shape[0], singular, shape[1]), device="cuda")
    np.testing.assert_allclose(model.dataset.singular_values**2, singular**2, rtol=1e-6)


@needs_gpu
@pytest.mark.parametrize("solver", ["covariance", "tsqr"])
def test_an_update(solver, small_blocks):
    field = sea()
    model = pipeline.fit(field[:30], n_components=3, updatable=True, solver=solver, device="cuda")
    updated = model.update(field[30:], device="cuda")
    np.testing.assert_allclose(updated.dataset.explained_variance, reference(field.values, 3).variance)


@needs_gpu
@pytest.mark.parametrize("solver", SOLVERS)
def test_checkpoints_of_the_gpu_resume(solver, small_blocks, monkeypatch, caplog, tmp_path):
    from pipeline.matrix.cuda import OnDevice

    x = low_rank(300, 120)
    path = store(x, tmp_path / "in.zarr", (20, 10))
    settings = {"n_components": 3, "solver": solver, "device": "cuda", "output": tmp_path / "out"}

    def interrupted(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OnDevice, "merge", interrupted)
        pipeline.fit(path, **settings)
    with caplog.at_level("INFO", "pipeline"):
        assert_matches(pipeline.fit(path, **settings), reference(x, 3))
    assert "segments done" in caplog.text


@needs_gpu
def test_on_workers(tmp_path):
    x = low_rank(4000, 100)
    model = pipeline.fit(store(x, tmp_path / "in.zarr", (200, 100)), n_components=3, device="cuda", workers=2)
    assert_matches(model, reference(x, 3))


@needs_gpu
def test_a_gpu_too_small_is_refused(monkeypatch):
    monkeypatch.setattr(run.cuda, "free_bytes", lambda: 1000)
    with pytest.raises(pipeline.PipelineError, match="more memory than the GPU has free"):
        pipeline.plan(low_rank(200, 80), device="cuda")
