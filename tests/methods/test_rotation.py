import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import pipeline
from pipeline.analysis.significance import north
from pipeline.cli import main
from tests.cases import CASES
from tests.reference import low_rank, sea


@pytest.mark.parametrize(("method", "power"), [("varimax", 1), ("promax", 2), ("promax", 4)])
@pytest.mark.slow
def test_agrees_with_xeofs(ostia, ostia_model, ostia_xeofs, method, power):
    from xeofs.single import EOFRotator

    theirs = EOFRotator(n_modes=4, power=power, rtol=1e-15, max_iter=10_000).fit(ostia_xeofs)
    model = ostia_model.rotate(method, 4, power=power)
    ours = model.dataset
    signs = np.sign((ours.components * theirs.components()).sum(["latitude", "longitude"]))
    np.testing.assert_allclose(ours.explained_variance, theirs.explained_variance(), rtol=1e-6)
    np.testing.assert_allclose(ours.components * signs, theirs.components(), atol=1e-7)
    np.testing.assert_allclose(ours.scores * signs, theirs.scores(normalized=False).T, atol=1e-4)
    np.testing.assert_allclose(ours.scores.var("time", ddof=1), ours.explained_variance)


@pytest.mark.parametrize("case", ["two variables", "regression", "uncentred", "mean", "iterate"])
@pytest.mark.mostly_slow(quick=2)
def test_a_rotated_model_transforms_and_reconstructs(case):
    make, settings = CASES[case]
    model = pipeline.fit(make(), n_components=4, **settings)
    rotated = model.rotate("promax", power=2)
    np.testing.assert_allclose(
        rotated.transform(make()), rotated.dataset.scores, atol=1e-3 if case == "iterate" else 1e-8
    )
    xr.testing.assert_allclose(rotated.reconstruct(), model.reconstruct(), rtol=1e-10)


@pytest.mark.slow
def test_saved_and_loaded(tmp_path, monkeypatch):
    field = sea()
    model = pipeline.fit(field, n_components=5, updatable=True, output=tmp_path / "a.zarr")
    held = model.rotate(modes=3)
    monkeypatch.setattr("pipeline.runtime.datasets.CHUNK_BYTES", 800)
    monkeypatch.setattr("pipeline.methods.method.CHUNK_BYTES", 800)
    ran = CliRunner().invoke(main, ["rotate", str(tmp_path / "a.zarr"), str(tmp_path / "b.zarr"), "--modes", "3"])
    assert ran.exit_code == 0 and "rotated by varimax" in ran.stdout
    loaded = pipeline.load(tmp_path / "b.zarr")
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "b.zarr"), held.dataset, atol=1e-8)
    xr.testing.assert_allclose(held.save(tmp_path / "c.zarr").transform(field), loaded.dataset.scores, atol=1e-7)
    xr.testing.assert_allclose(loaded.reconstruct(), model.reconstruct(modes=3))
    assert pipeline.verify(loaded, field).passed
    held.dataset.explained_variance.values[0] *= 1.001
    assert "rotation" in pipeline.verify(held, field).failed


@pytest.mark.parametrize("normalize", [True, False])
def test_two_modes_reach_the_best_angle(normalize):
    """Two standardised features start at the criterion's minimum, and the plain iteration swings about its maximum."""
    model = pipeline.fit(low_rank(50, 2, spreads=(3, 1)), scale="std")

    def criterion(loadings):
        loadings = loadings / np.linalg.norm(loadings, axis=0) if normalize else loadings
        return (loadings**2).var(axis=1).sum()

    def loadings(each):
        return (each.dataset.components * np.sqrt(each.dataset.explained_variance)).values

    turns = ([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in np.linspace(0, np.pi / 2, 1001))
    start = loadings(model)
    best = max(criterion(turn @ start) for turn in turns)
    assert criterion(loadings(model.rotate(normalize=normalize))) == pytest.approx(best, rel=1e-6)


def test_modes_beyond_the_rank_are_left_out():
    model = pipeline.fit(low_rank(40, 9, noise=0), n_components=8)
    assert model.rotate().dataset.sizes["mode"] == 5
    with pytest.raises(pipeline.PipelineError, match="from 1 to 5"):
        model.rotate(modes=6)


def test_what_needs_principal_modes_is_refused():
    field = sea()
    rotated = pipeline.fit(field[:40], n_components=3, updatable=True).rotate()
    for call in (rotated.north, rotated.rotate, rotated.parallel_analysis, lambda: rotated.update(field[40:])):
        with pytest.raises(pipeline.PipelineError, match="before rotation"):
            call()
    assert north(rotated._result).eigenvalue_error.isnull().all()
