import dask.array as da
import numpy as np
import pytest
import scipy.signal

import pipeline
from pipeline.analysis import permutation
from tests.cases import CASES
from tests.reference import low_rank, sea, with_singular_values

QUICK = {"permutations": 9, "alpha": 0.1}


def test_north_agrees_with_eofs(ostia_model, ostia_eofs):
    np.testing.assert_allclose(ostia_model.north().eigenvalue_error, ostia_eofs.northTest(6), rtol=1e-6)
    np.testing.assert_allclose(ostia_model.north(54 / 4).eigenvalue_error, 2 * ostia_eofs.northTest(6), rtol=1e-6)


def test_a_close_pair_is_not_separated():
    model = pipeline.fit(with_singular_values(200, [10, 5, 4.9, 2, 0.1]), n_components=4)
    assert model.north().separated.values.tolist() == [True, False, False, True]


def test_red_noise_has_fewer_effective_samples():
    noise = np.random.default_rng(0).standard_normal((400_000, 2))
    noise[:, 0] = scipy.signal.lfilter([1], [1, -0.8], noise[:, 0])
    found = pipeline.fit(noise).north("auto").effective_samples
    np.testing.assert_allclose(found, [400_000 * (1 - 0.64) / (1 + 0.64), 400_000], rtol=0.05)


@pytest.mark.parametrize("samples", [0, 61, "many", np.nan])
@pytest.mark.mostly_slow(quick=2)
def test_bad_effective_samples(samples):
    with pytest.raises(pipeline.PipelineError, match="effective_samples"):
        pipeline.fit(sea(), n_components=2).north(samples)


def test_parallel_analysis_counts_the_planted_modes():
    data = low_rank(150, 40, spreads=(6, 4, 3), noise=1)
    found = pipeline.fit(data, n_components=6, scale="std").parallel_analysis(data, **QUICK)
    assert found.significant.values.tolist() == [True] * 3 + [False] * 3
    standard, random = (data - data.mean(axis=0)) / data.std(axis=0, ddof=1), np.random.default_rng(5)
    null = [np.linalg.svdvals(random.permuted(standard, axis=0))[:6] ** 2 / 149 for _ in range(100)]
    np.testing.assert_allclose(found.permuted_variance.mean("permutation"), np.mean(null, axis=0), rtol=0.04)


@pytest.mark.slow
def test_sorted_data_in_thin_chunks_is_shuffled_across_them(small_blocks, monkeypatch):
    monkeypatch.setattr(permutation, "_HELD_BYTES", 0)
    data = np.random.default_rng(0).standard_normal((24, 12)) + np.repeat([-3, 3], 12)[:, None]
    lazy = da.from_array(data, (1, 12))
    found = pipeline.fit(lazy, n_components=2).parallel_analysis(lazy, permutations=3, alpha=0.25)
    assert found.significant.values.tolist() == [True, False]
    assert found.threshold[0] < 0.4 * found.explained_variance[0]


@pytest.mark.slow
def test_anomalies_of_noise_have_no_real_mode():
    """Three years leave 24 degrees of freedom of 36, which a plain shuffle would take for signal."""
    field = sea(36, 20, 30)
    field = field * 0 + np.random.default_rng(0).standard_normal(field.shape)
    found = pipeline.fit(field, n_components=3, anomalies="month").parallel_analysis(field, **QUICK)
    np.testing.assert_allclose(found.permuted_variance.mean("permutation"), found.explained_variance, rtol=0.05)


@pytest.mark.parametrize("case", ["two variables", "uncentred", "drop"])
@pytest.mark.mostly_slow(quick=1)
def test_shuffling_keeps_the_total_variance(case):
    make, settings = CASES[case]
    data = make().isel(lat=[0, 2], lon=[0, 3])
    model = pipeline.fit(data, n_components=5 if case == "two variables" else 3, **settings)
    found = model.parallel_analysis(data, permutations=1, alpha=0.5)
    np.testing.assert_allclose(found.permuted_variance.sum(), model.dataset.total_variance, rtol=1e-5)


def test_too_few_permutations_for_alpha():
    with pytest.raises(pipeline.PipelineError, match="19 or more"):
        pipeline.fit(sea(), n_components=2).parallel_analysis(sea(), permutations=10)
