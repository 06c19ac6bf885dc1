"""The scale of projected samples. The reference is the spread of the fitted samples from the same population."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import pipeline
from pipeline.cli import main
from pipeline.commands.transform import Transform
from pipeline.errors import PipelineWarning, SettingsError
from pipeline.settings import parse
from tests.reference import low_rank, reference, sea, shared, store
from tests.sources.test_plink import BINOMIAL, cohort, sites, standardised, write


def spread_ratio(new, model):
    return np.sqrt((np.asarray(new) ** 2).mean(axis=0) / (model.dataset.scores.values**2).mean(axis=0))


def spiked(samples, features, variances, seed=0, noise=1.0):
    """Samples to fit, and as many new ones with the same signal and other noise."""
    random = np.random.default_rng(seed)
    directions = np.linalg.qr(random.standard_normal((features, len(variances))))[0]
    signal = random.standard_normal((samples, len(variances)))
    signal = np.linalg.qr(signal - signal.mean(axis=0))[0] * np.sqrt(samples * np.array(variances))
    return signal @ directions.T + noise * random.standard_normal((2, samples, features))


def named(values, prefix):
    return xr.DataArray(values, {"sample": [f"{prefix}{n}" for n in range(len(values))]}, ("sample", "x"), name="v")


def hapmap():
    path = shared("genotypes/hapmap3.bed")
    people = pd.read_csv(path.with_suffix(".fam"), sep=r"\s+", header=None)[1]
    return path, pd.read_csv(path.with_name("populations.txt"), sep="\t", index_col="IID").population[people]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "share"), [(0, 0.33), (1, 0.33), (2, 0.5), (3, 0.5), (4, 0.7)])
def test_held_out_hapmap_people_get_the_scale_of_the_fitted_ones(seed, share):
    path, population = hapmap()
    fitted = population.groupby(population).sample(frac=share, random_state=seed).index
    model = pipeline.fit(path, select={"sample": list(fitted)}, **BINOMIAL | {"n_components": 10})
    others = {"sample": list(population.index.difference(fitted))}
    with pytest.warns(PipelineWarning, match="not in the fit shrink towards 0.*correct_shrinkage"):
        plain = spread_ratio(model.transform(path, select=others), model)
    corrected = spread_ratio(model.transform(path, select=others, missing="project", correct_shrinkage=True), model)
    assert plain[:2].mean() < 0.96 and plain[2:5].mean() < 0.85
    np.testing.assert_allclose(corrected[:5], 1, atol=0.1)
    model.transform(path, select={"sample": list(fitted)})  # which draws no warning


@pytest.mark.slow
def test_a_hapmap_person_with_most_calls_missing_keeps_their_scale(tmp_path):
    from bed_reader import open_bed

    path, population = hapmap()
    model, calls = pipeline.fit(path, **BINOMIAL | {"n_components": 5}), open_bed(path).read()
    calls[np.random.default_rng(0).random(calls.shape) < 0.7] = np.nan
    variants = pd.read_csv(path.with_suffix(".bim"), sep="\t", header=None)
    thin = write(tmp_path / "thin", calls, variants, [f"0 {each}" for each in population.index])
    whole = model.dataset.scores.values

    def slopes(missing):
        return (model.transform(thin, missing=missing).values * whole).sum(axis=0) / (whole**2).sum(axis=0)

    np.testing.assert_allclose(slopes("project"), 1, atol=0.02)
    with pytest.warns(PipelineWarning, match="missing: project"):
        np.testing.assert_allclose(slopes("mean"), 0.3, atol=0.02)


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("seed", range(4))
def test_simulated_modes_and_modes_of_noise(seed, caplog):
    old, new = spiked(300, 3000, [90, 35, 15], seed)
    model = pipeline.fit(old, n_components=6)
    assert (spread_ratio(model.transform(new), model) < [0.95, 0.85, 0.7, 0.3, 0.3, 0.3]).all()
    with caplog.at_level(logging.INFO, "pipeline"):
        corrected = spread_ratio(model.transform(new, correct_shrinkage=True), model)
    np.testing.assert_allclose(corrected[:3], 1, atol=0.07)
    np.testing.assert_allclose(corrected[3:], 1, atol=0.15)  # 300 draws of noise have a spread good to 4%
    assert "From mode 4 on, they cannot be told from noise" in caplog.text


@pytest.mark.slow
def test_the_factors_are_those_of_the_paper():
    population, aspect = np.array([61.0, 21]), 10
    old, new = spiked(600, 6000, population - 1)
    model = pipeline.fit(old, n_components=2)
    ratio = model.transform(new[:1]) / model.transform(new[:1], correct_shrinkage=True)
    np.testing.assert_allclose(ratio[0], (population - 1) / (population + aspect - 1), rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["masked", "constant", "weight 0"])
def test_features_that_take_no_part_change_nothing(kind):
    old, new = spiked(100, 800, [60, 12])
    expected = pipeline.fit(old, n_components=4).transform(new, correct_shrinkage=True)
    extra = {"masked": np.nan, "constant": 3.0, "weight 0": np.random.default_rng(0).random((100, 4000))}[kind]
    old, new = (np.hstack([each, np.broadcast_to(extra, (100, 4000))]) for each in (old, new))
    weights = xr.DataArray(1.0 * (np.arange(4800) < 800), dims="feature") if kind == "weight 0" else None
    found = pipeline.fit(old, n_components=4, weights=weights).transform(new, correct_shrinkage=True)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_unequal_weights():
    old, new = spiked(400, 6000, [150, 40])
    weights = xr.DataArray(np.where(np.arange(6000) % 5, 0.1, 2), dims="feature")
    model = pipeline.fit(old, n_components=5, weights=weights)
    corrected = spread_ratio(model.transform(new, correct_shrinkage=True), model)
    np.testing.assert_allclose(corrected[:2], 1, atol=0.05)
    np.testing.assert_allclose(corrected[2:], 1, atol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["varimax", "promax"])
def test_a_rotation_mixes_the_corrected_scores(method):
    old, new = spiked(100, 800, [60, 30, 15])
    model = pipeline.fit(old, n_components=3)
    rotated = model.rotate(method)
    mixing = np.linalg.lstsq(model.dataset.scores.values, rotated.dataset.scores.values)[0]
    expected = model.transform(new, correct_shrinkage=True).values @ mixing
    np.testing.assert_allclose(rotated.transform(new, correct_shrinkage=True), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "modes", "noise"), [((4000, 6), 6, 0.1), ((4000, 20), 3, 0.1), ((12, 90), 11, 0)])
def test_data_that_does_not_shrink_is_left_nearly_alone(shape, modes, noise):
    x = low_rank(*shape, noise=noise)
    model = pipeline.fit(x, n_components=modes, solver="tsqr")
    np.testing.assert_allclose(model.transform(x, correct_shrinkage=True), model.dataset.scores, rtol=0.03, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1", "format-1-gaps", "format-2"])
def test_older_results_can_correct(name):
    model = pipeline.load(Path(__file__).parents[1] / "fixtures" / f"{name}.zarr")
    later = model.reconstruct().compute()
    later["time"] = [each.replace(year=each.year + 100) for each in later.indexes["time"]]
    gain = model.transform(later, correct_shrinkage=True) / model.transform(later)
    assert ((gain >= 1) & (gain < 1.1)).all()


@pytest.mark.slow
def test_correcting_fitted_samples_draws_a_warning(tmp_path):
    old, new = spiked(40, 300, [50])
    model = pipeline.fit(named(old, "a"), n_components=1)
    model.transform(named(new, "b"), correct_shrinkage=True)
    with pytest.warns(PipelineWarning, match="3 of the 43 samples were in the fit"):
        model.transform(xr.concat([named(new, "b"), named(old, "a")[:3]], "sample"), correct_shrinkage=True)
    with pytest.warns(PipelineWarning, match="10 of the 10 samples"):
        pipeline.fit(sea(), n_components=2).transform(sea()[50:], correct_shrinkage=True)
    path = store(old, tmp_path / "old.zarr", old.shape)
    with pytest.warns(PipelineWarning, match="40 of the 40 samples"):
        pipeline.fit(path, n_components=1, scores=False).transform(path, correct_shrinkage=True)


@pytest.mark.slow
def test_only_new_genotypes_draw_the_warning_of_shrinkage(tmp_path):
    calls = cohort(60)
    ids = [f"f{n // 2} {n % 2}" for n in range(60)]  # which repeat between the families
    old, new = write(tmp_path / "a", calls[:30], ids=ids[:30]), write(tmp_path / "b", calls[30:], ids=ids[30:])
    model = pipeline.fit(old, **BINOMIAL)
    model.transform(old)
    model.transform(write(tmp_path / "one family", calls[:2], ids=ids[:2]))
    model.transform(new, correct_shrinkage=False)
    with pytest.warns(PipelineWarning, match="shrink towards 0"):
        model.transform(new)
    old, new = spiked(40, 600, [30])
    pipeline.fit(named(old, "a"), n_components=1).transform(named(new, "b"))


@pytest.mark.slow
def test_the_flag_decides_the_work_and_a_fit_refuses_it(tmp_path):
    old, new = spiked(40, 300, [50])
    model = pipeline.fit(old, n_components=2, output=tmp_path / "r.zarr")
    store(new, tmp_path / "new.zarr", new.shape)
    paths = [str(tmp_path / name) for name in ("r.zarr", "new.zarr", "s.csv")]
    assert CliRunner().invoke(main, ["transform", *paths, "--correct-shrinkage", "--workers", "1"]).exit_code == 0
    np.testing.assert_allclose(pd.read_csv(paths[2])[["PC1", "PC2"]], model.transform(new, correct_shrinkage=True))
    assert len({Transform(parse({"correct_shrinkage": each}), model._result).digest() for each in (True, False)}) == 2
    with pytest.raises(SettingsError, match="correct_shrinkage is for transform"):
        pipeline.fit(old, correct_shrinkage=True)


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("offered", ["all", "live", "swapped", "some"])
def test_variants_that_took_no_part_are_not_needed(offered, tmp_path, small_blocks):
    old, new, live, variants = cohort(), cohort(seed=1), np.arange(200) % 3 == 0, sites()
    model = pipeline.fit(write(tmp_path / "a", np.where(live, old, np.nan)), **BINOMIAL)
    kept = {"live": live, "some": np.arange(200) >= 9}.get(offered, np.ones(200, bool))
    components = np.zeros((200, 3))
    components[live] = reference(standardised(old[:, live]), 3).components.T
    rows = zip(standardised(new, old), ~np.isnan(new) & kept, strict=True)
    expected = [np.linalg.lstsq(components[has], row[has])[0] for row, has in rows]
    if offered == "swapped":
        new[:, ::2], variants.loc[::2, ["a1", "a2"]] = 2 - new[:, ::2], ["G", "A"]
    found = model.transform(write(tmp_path / "b", new[:, kept], variants[kept]), missing="project")
    np.testing.assert_allclose(found, expected, atol=1e-4)
