"""Hard spectra: each solver meets the tolerance or says that it did not, and never understates its error."""

import dataclasses
import warnings

import numpy as np
import pytest

import pipeline
from pipeline.linalg.solvers import krylov
from tests.reference import SOLVERS, assert_matches, low_rank, reference, store, with_singular_values

every_solver = pytest.mark.parametrize("solver", SOLVERS)


def errors_of(model, x, **preparation):
    variance = model.dataset.explained_variance.values
    return np.abs(variance / reference(x, len(variance), **preparation).variance - 1)


@every_solver
@pytest.mark.mostly_slow(quick=2)
def test_float32_under_a_large_mean(solver, single_first, small_blocks):
    x = (np.random.default_rng(0).standard_normal((600, 5)) * [50, 20, 10, 5, 1] + 101325).astype(np.float32)
    assert_matches(pipeline.fit(x, solver=solver), reference(x, 5))


@every_solver
def test_float64_whose_mean_is_1e10_deviations(solver, small_blocks):
    x = 1e5 + 1e-5 * np.random.default_rng(0).standard_normal((400, 6)) * [3, 2, 1.5, 1, 0.7, 0.5]
    assert_matches(pipeline.fit(x, solver=solver), reference(x, 6))


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
@pytest.mark.mostly_slow(quick=2)
def test_float32_with_eigenvalues_a_million_apart(solver, single_first):
    x = with_singular_values(500, np.geomspace(1, 1e-3, 20), 60).astype(np.float32)
    model = pipeline.fit(x, n_components=20, solver=solver)
    assert_matches(model, reference(x, 20))
    assert (errors_of(model, x) <= model.dataset.error_estimate + 1e-13).all()
    assert model.dataset.precision == "float64"


@pytest.mark.parametrize("shape", [(1000, 10), (11, 1000)])
def test_singular_values_down_to_1e_minus_8_step_up_to_qr(shape):
    singular = np.geomspace(1, 1e-8, 10)
    model = pipeline.fit(with_singular_values(shape[0], singular, shape[1]))
    np.testing.assert_allclose(model.dataset.singular_values**2, singular**2, rtol=1e-6)
    assert (model.dataset.solver, model.dataset.converged, model.dataset.attrs["rank"]) == ("tsqr", True, 10)


def test_a_named_solver_that_misses_says_so():
    with pytest.warns(pipeline.PipelineWarning) as caught:
        model = pipeline.fit(
            with_singular_values(1000, np.geomspace(1, 1e-8, 10)), n_components=10, solver="covariance"
        )
    assert not model.dataset.converged
    assert caught[0].category is pipeline.AccuracyWarning and "tsqr" in str(caught[0].message)


def test_a_step_that_cannot_fit_names_its_limit():
    x = with_singular_values(1500, np.geomspace(1, 1e-6, 10), 1200)
    with pytest.raises(pipeline.PipelineError, match=r"at least (\d+) MB") as refusal:
        pipeline.plan(x, solver="tsqr", memory_limit="100MB")
    needed = int(str(refusal.value).split("at least ")[1].split()[0])
    with pytest.warns(pipeline.AccuracyWarning, match=r"tsqr, needs a memory_limit of \d+ MB"):
        assert not pipeline.fit(x, memory_limit=f"{needed - 30}MB").dataset.converged


@pytest.mark.slow
def test_krylov_on_uniform_noise():
    x = np.random.default_rng(0).random((1000, 1000))
    model = pipeline.fit(x, n_components=5, solver="krylov")
    assert model.dataset.converged
    assert (errors_of(model, x) <= model.dataset.error_estimate).all()


def test_krylov_restarts_a_basis_that_outgrows_its_room(monkeypatch):
    small = dataclasses.replace(krylov.SOLVER, costs=lambda shape: [krylov._cost(shape, 15, 3)])
    monkeypatch.setitem(pipeline.linalg.solvers.SOLVERS, "krylov", small)
    x = np.random.default_rng(0).standard_normal((400, 300))
    model = pipeline.fit(x, n_components=5, solver="krylov")
    assert model.dataset.passes > 6
    assert_matches(model, reference(x, 5), vectors=1e-2)
    assert (errors_of(model, x) <= model.dataset.error_estimate).all()


def test_krylov_out_of_steps_says_so(monkeypatch):
    monkeypatch.setattr(krylov, "MOST_STEPS", 3)
    x = np.random.default_rng(0).random((600, 600))
    with pytest.warns(pipeline.AccuracyWarning):
        model = pipeline.fit(x, n_components=5, solver="krylov")
    assert not model.dataset.converged
    assert (errors_of(model, x) <= model.dataset.error_estimate).all()


@every_solver
@pytest.mark.parametrize("fraction", [0.3, 0.9])
@pytest.mark.mostly_slow(quick=1)
def test_a_fraction_takes_the_fewest_modes_that_reach_it(solver, fraction):
    x = with_singular_values(500, np.arange(1, 401) ** -0.45)
    count = int(np.searchsorted(np.cumsum(reference(x, 400).ratio), fraction)) + 1
    model = pipeline.fit(x, n_components=fraction, solver=solver)
    np.testing.assert_allclose(model.dataset.explained_variance, reference(x, count).variance, rtol=1e-6)


@every_solver
def test_ratios_are_of_the_total_variance(solver):
    x = np.random.default_rng(0).standard_normal((5000 if solver != "gram" else 500, 20))
    assert 0.1 < float(pipeline.fit(x, n_components=2, solver=solver).dataset.explained_variance_ratio.sum()) < 0.15


@every_solver
@pytest.mark.parametrize("shape", [(40, 12), (12, 40)])
@pytest.mark.mostly_slow(quick=3)
def test_modes_beyond_the_rank(solver, shape):
    x = with_singular_values(shape[0], [3.0, 2.0], shape[1]) + 1000
    assert pipeline.fit(x, solver=solver).dataset.sizes["mode"] == 2
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cannot tell the modes")
        dataset = pipeline.fit(x, n_components=12, solver=solver).dataset
    assert (dataset.attrs["rank"], dataset.converged) == (2, True)
    assert np.isnan(dataset.error_estimate[2:]).all() and (dataset.explained_variance[2:] == 0).all()
    np.testing.assert_allclose(dataset.components.values @ dataset.components.values.T, np.eye(12), atol=1e-10)
    np.testing.assert_allclose(dataset.scores[:, 2:], 0, atol=1e-9)


@every_solver
@pytest.mark.mostly_slow(quick=1)
def test_tied_eigenvalues_span_the_right_space(solver):
    x = with_singular_values(300, [5, 5, 5, *np.linspace(2, 1, 200)], 250)
    found, expected = (
        pipeline.fit(x, n_components=3, solver=solver).dataset.components.values,
        reference(x, 3).components,
    )
    np.testing.assert_allclose(found.T @ found, expected.T @ expected, atol=1e-4)


@every_solver
@pytest.mark.parametrize("size", [1e-30, 1e25])
@pytest.mark.mostly_slow(quick=3)
def test_float32_whose_squares_leave_its_range(solver, size, single_first):
    x = (low_rank(100, 30, mean=0) * size).astype(np.float32)
    assert_matches(pipeline.fit(x, n_components=3, solver=solver), reference(x, 3))


def test_one_tiny_feature_is_not_mistaken_for_a_constant(single_first):
    x = (low_rank(200, 6, mean=0) * [1, 1, 1, 1, 1, 1e-24]).astype(np.float32)
    assert_matches(pipeline.fit(x, n_components=3, scale="std", solver="covariance"), reference(x, 3, scale=True))


def awkward_data(kind, samples, features, random):
    spectrum = low_rank(samples, features, np.geomspace(30, 2, 12), noise=0.5, seed=random.integers(100))
    if kind == "binary":
        return (spectrum > 280.5) * 0.3
    if kind == "repeated columns":
        return np.repeat(random.random((samples, 10)) < np.linspace(0.1, 0.5, 10), -(-features // 10), axis=1) * 0.7
    if kind == "periodic rows":
        return np.tile((spectrum[:16] > 280) * 0.1, (samples // 16, 1))
    return spectrum + (kind == "trend") * np.linspace(0, 5, samples)[:, None]


@pytest.mark.parametrize("kind", ["smooth", "trend", "binary", "repeated columns", "periodic rows"])
@pytest.mark.parametrize(
    ("solver", "shape"), [("covariance", (16384, 48)), ("gram", (128, 12000)), ("krylov", (3200, 400))]
)
@pytest.mark.slow
def test_the_estimate_covers_float32_rounding(kind, solver, shape, single_first, tmp_path):
    x = awkward_data(kind, *shape, np.random.default_rng(3)).astype(np.float32)
    path = store(x, tmp_path / "in.zarr", (shape[0], 3000) if solver == "gram" else (shape[0] // 4, x.shape[1]))
    model = pipeline.fit(path, n_components=8, solver=solver, tolerance=1e-3)
    assert model.dataset.precision == "float32"
    assert (errors_of(model, x) <= model.dataset.error_estimate).all()


@pytest.mark.slow
def test_the_estimate_covers_many_tied_eigenvalues():
    """Their vectors turn to where the rounding is largest. The loose tolerance keeps the fit in float32."""
    x = np.cos(np.pi * (np.arange(20_000)[:, None] + 0.5) * np.arange(1, 1501) / 20_000).astype("f4")
    model = pipeline.fit(x, solver="covariance", tolerance=1e-3)
    assert model.dataset.precision == "float32" and (errors_of(model, x) <= model.dataset.error_estimate).all()


def test_modes_beyond_the_rank_of_data_drawn_from_a_common_seed():
    model = pipeline.fit(low_rank(30, 6, noise=0, spreads=(3, 1)), n_components=4, solver="tsqr")
    components = model.dataset.components.values
    np.testing.assert_allclose(components @ components.T, np.eye(4), atol=1e-12)
