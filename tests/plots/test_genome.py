import numpy as np
import pytest

import pipeline
from pipeline.plots import genome
from tests.sources.test_plink import BINOMIAL, cohort, sites, write


def with_inversion(calls, run, seed=0):
    """The variants of `run` copy one hidden genotype, which has nothing to do with the populations."""
    random, calls = np.random.default_rng(seed), calls.copy()
    hidden = random.binomial(2, 0.4, (len(calls), 1))
    calls[:, run] = np.where(random.random(calls[:, run].shape) < 0.9, hidden, calls[:, run])
    return calls


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("shuffled", [False, True])
def test_an_inversion_is_found_and_ancestry_is_not(tmp_path, ax, shuffled):
    calls, variants = with_inversion(cohort(200, 550), slice(210, 230)), sites(550)
    calls[:, 215] = np.nan
    order = np.random.default_rng(0).permutation(550) if shuffled else np.arange(550)
    model = pipeline.fit(write(tmp_path / "a", calls[:, order], variants.iloc[order]), **BINOMIAL | {"n_components": 8})
    flagged = {row: each for row, each in enumerate(model.plot._genome.regions) if each}
    ((row, region),) = flagged.items()
    assert abs(np.corrcoef(model.dataset.scores[:, row], np.nan_to_num(calls[:, 210:230]).sum(axis=1))[0, 1]) > 0.9
    assert region[:4] == ("5", 310, 329, 19)
    loadings = model.dataset.components[row].sortby("position")
    assert region.share == pytest.approx(float((loadings[210:230] ** 2).sum()), rel=1e-5)

    model.plot.components(row + 1, ax=ax)
    points = np.asarray(ax.collections[0].get_offsets())
    np.testing.assert_allclose(points[np.argsort(points[:, 0]), 1], loadings.dropna("variant"))
    assert [each.get_text() for each in ax.get_xticklabels()] == [str(number) for number in range(1, 12)]
    assert ax.get_legend().get_texts()[0].get_text().startswith("5:310–329")


@pytest.mark.slow
@pytest.mark.parametrize("variants", [40, 200, 2000])
def test_noise_on_one_chromosome_is_not_flagged(tmp_path, variants):
    calls = np.random.default_rng(0).binomial(2, 0.3, (100, variants)) * (np.arange(variants) < variants * 0.8)
    model = pipeline.fit(write(tmp_path / "a", calls, sites(variants).assign(chr=22)), n_components=30)
    assert model.plot._genome.regions == [None] * 30


@pytest.mark.slow
def test_many_variants_are_a_band_that_holds_them_all(tmp_path, ax, monkeypatch):
    monkeypatch.setattr(genome, "MOST_POINTS", 100)
    calls = cohort(40, 5000)
    calls[:, np.arange(5000) % 3 > 0] = np.nan
    model = pipeline.fit(write(tmp_path / "a", calls), **BINOMIAL)
    ends = np.concatenate(
        [each[:, 1] for each in model.plot.components(1, ax=ax).collections[0].get_segments() if len(each)]
    )
    assert (ends.min(), ends.max()) == (model.dataset.components[0].min(), model.dataset.components[0].max())
