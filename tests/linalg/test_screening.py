"""`max_missing`, `min_maf` and `prune`, against plink2 and against their definitions."""

import os
import shutil
import subprocess

import bed_reader
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import pipeline
from pipeline.errors import InputError, SettingsError
from tests.reference import assert_matches, low_rank, passing, r2_of, reference, shared

GENOTYPES = {"scale": "binomial", "missing": "mean", "n_components": 2}


@pytest.fixture(params=["NumPy", pytest.param("compiled", marks=pytest.mark.slow)])
def kernels(request):
    if request.param == "compiled":
        request.getfixturevalue("compiled")


def plink2_keeps(bed, folder, *arguments):
    if not shutil.which("plink2"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no plink2 on PATH")
    prunes = "--indep-pairwise" in arguments
    command = ["plink2", "--bfile", bed.with_suffix(""), *arguments, *["--write-snplist"] * (not prunes)]
    subprocess.run([*command, "--out", folder / "plink"], check=True, capture_output=True)
    return (folder / ("plink.prune.in" if prunes else "plink.snplist")).read_text().split()


def kept_by(model):
    return model.dataset.feature_mean.notnull().values


def linked_calls(samples=100, variants=700):
    """Each haplotype mostly repeats its last allele, so neighbours correlate."""
    random = np.random.default_rng(0)
    draws = random.random((2, samples, variants))
    for column in range(1, variants):
        same = random.random((2, samples)) < 0.85
        draws[..., column] = np.where(same, draws[..., column - 1], draws[..., column])
    calls = (draws < random.uniform(0, 0.6, variants)).sum(axis=0).astype(float)
    calls[random.random(calls.shape) < random.uniform(0, 0.06, variants)] = np.nan
    calls[:, 3], calls[:, 4], calls[:, 9::7] = np.nan, 0, 2 - calls[:, 9::7]
    return calls


def write_bed(path, calls, **about):
    count = calls.shape[1]
    bed_reader.to_bed(path, calls, {"chromosome": ["1"] * count, "bp_position": 1000 * np.arange(1, count + 1)} | about)
    return path


@pytest.mark.parametrize("children", [0, 30])
def test_the_filters_keep_what_plink2_keeps(children, kernels, tmp_path):
    """Many shares here equal their limit exactly."""
    bed = write_bed(tmp_path / "a.bed", linked_calls(), father=["0"] * (100 - children) + ["someone"] * children)
    model = pipeline.fit(bed, min_maf=0.1, max_missing=0.03, **GENOTYPES)
    expected = plink2_keeps(bed, tmp_path, "--maf", "0.1", "--geno", "0.03")
    assert model.dataset.variant.values[kept_by(model)].tolist() == expected
    first = 700 - len(plink2_keeps(bed, tmp_path, "--geno", "0.03"))
    assert f"max_missing removed {first}, min_maf removed {700 - first - len(expected)}" in repr(model)
    assert pipeline.verify(model, bed).passed


@pytest.mark.slow
def test_hapmap_as_plink2_has_it(kernels, tmp_path):
    bed = shared("genotypes/hapmap3.bed")
    filters = ["--maf", "0.15", "--geno", "0.004"]
    model = pipeline.fit(bed, min_maf=0.15, max_missing=0.004, **GENOTYPES)
    assert model.dataset.variant.values[kept_by(model)].tolist() == plink2_keeps(bed, tmp_path, *filters)
    pruned = pipeline.fit(bed, min_maf=0.15, max_missing=0.004, prune={"window": "2Mb", "r2": 0.004}, **GENOTYPES)
    theirs = plink2_keeps(bed, tmp_path, *filters, "--indep-pairwise", "2000kb", "0.004")
    assert 0.95 * len(theirs) <= kept_by(pruned).sum() < 0.9 * kept_by(model).sum()


def test_pruning_keeps_as_many_as_plink2(tmp_path):
    bed = write_bed(tmp_path / "a.bed", linked_calls())
    model = pipeline.fit(bed, min_maf=0.01, prune={"window": "20 kb", "r2": 0.2}, **GENOTYPES)
    theirs = plink2_keeps(bed, tmp_path, "--maf", "0.01", "--indep-pairwise", "20kb", "0.2")
    assert 0.95 * len(theirs) <= kept_by(model).sum() < 500


@pytest.mark.slow
@pytest.mark.parametrize("form", ["bed", "integers", "dask", "sparse"])
@pytest.mark.parametrize("window", [2, 300])
def test_pruning_follows_its_definition_in_any_chunks(form, window, kernels, small_blocks, tmp_path):
    calls = linked_calls()
    calls = np.nan_to_num(calls) if form == "sparse" else calls
    data = {
        "bed": lambda: write_bed(tmp_path / "a.bed", calls),
        "integers": lambda: np.nan_to_num(calls, nan=-1).astype(np.int8),
        "dask": lambda: da.from_array(calls, (33, 111)),
        "sparse": lambda: scipy.sparse.csr_array(calls),
    }[form]()
    filters = {"min_maf": 0.02, "prune": {"window": window, "r2": 0.17}}
    model = pipeline.fit(data, **filters, **GENOTYPES)
    kept = passing(calls, **filters) & ~np.isnan(calls).all(axis=0)
    np.testing.assert_array_equal(kept_by(model), kept)
    mean = np.nanmean(calls[:, kept], axis=0)
    prepared = np.nan_to_num((calls[:, kept] - mean) / np.sqrt(mean * (1 - mean / 2)))
    np.testing.assert_allclose(model.dataset.explained_variance, reference(prepared, 2).variance, rtol=1e-6)
    np.testing.assert_allclose(model.transform(data), model.dataset.scores, atol=1e-3)


def test_an_unsorted_map_is_pruned_by_position_within_each_chromosome(kernels, tmp_path):
    calls = linked_calls(variants=240)[:, 10:]
    calls[:, 120] = calls[:, 119] = np.arange(100) % 3  # twins, on either side of a chromosome's end
    chromosome, position = np.repeat(["1", "2"], [120, 110]), np.r_[1:121, 121:231] * 500
    names, order = np.array([f"v{i}" for i in range(230)]), np.random.default_rng(0).permutation(230)
    found = []
    for each in (np.arange(230), order):
        about = {"chromosome": chromosome[each], "bp_position": position[each], "sid": names[each]}
        model = pipeline.fit(
            write_bed(tmp_path / "a.bed", calls[:, each], **about), prune={"window": "5kb", "r2": 0.2}, **GENOTYPES
        )
        found.append(np.isin(names, names[each][kept_by(model)]))
    np.testing.assert_array_equal(*found)
    kept = np.flatnonzero(found[0])
    near = [(a, b) for a in kept for b in kept if 0 < b - a <= 10 and chromosome[a] == chromosome[b]]
    assert {119, 120} <= set(kept) and max(r2_of(calls[:, a], calls[:, b]) for a, b in near) <= 0.2


@pytest.mark.slow
def test_workers_prune_alike_and_the_result_is_stored(tmp_path):
    bed = write_bed(tmp_path / "a.bed", linked_calls(), chromosome=np.repeat(["1", "2"], 350))
    settings = {"max_missing": 0.05, "prune": {"window": "9kb", "r2": 0.3}, **GENOTYPES}
    stored = pipeline.fit(bed, workers=2, output=tmp_path / "out", **settings)
    np.testing.assert_array_equal(kept_by(stored), kept_by(pipeline.fit(bed, **settings)))
    assert stored.dataset.passes == pipeline.plan(bed, **settings).passes == 4
    assert pipeline.verify(pipeline.load(tmp_path / "out"), bed).passed


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_stations_with_short_records_are_removed_from_each_variable(solver, small_blocks):
    values = low_rank(50, 30)
    gappy = values.copy()
    gappy[:20, 3] = gappy[44:, 20] = np.nan
    data = xr.Dataset(
        {"a": (("time", "x"), gappy[:, :6]), "b": (("y", "time", "z"), gappy[:, 6:].reshape(50, 4, 6).swapaxes(0, 1))}
    )
    model = pipeline.fit(data, max_missing=0.1, n_components=3, solver=solver)
    expected = reference(np.delete(values, [3, 20], axis=1), 3)
    np.testing.assert_allclose(model.dataset.explained_variance, expected.variance, rtol=1e-9)
    assert np.isnan(model.dataset.components_b[:, 2, 2]).all() and model.dataset.n_features == 28
    assert "max_missing removed 2" in repr(model) and "having no values" not in repr(model)
    assert_matches(pipeline.fit(values, max_missing=0, n_components=3, solver=solver), reference(values, 3))


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"scale": "binomial", "min_maf": 0.5}, InputError, "No feature is left: of 4 features, min_maf removed 4"),
        ({"min_maf": 0.1}, SettingsError, "min_maf is for genotypes"),
        ({"min_maf": 5}, SettingsError, "min_maf"),
        ({"prune": {"window": "200kb", "r2": 0.2}}, SettingsError, "needs a number named 'position'"),
        ({"prune": {"window": "200 miles", "r2": 0.2}}, SettingsError, "a length such as 200kb"),
        ({"prune": {"window": 50}}, SettingsError, "r2"),
        ({"prune": {"window": 50, "r2": 0.2, "step": 5}}, SettingsError, "step"),
        ({"max_missing": 0.1, "updatable": True}, SettingsError, "updatable cannot be combined with max_missing"),
    ],
)
def test_refusals(settings, error, words):
    with pytest.raises(error, match=words):
        pipeline.fit(np.eye(9, 4), **settings)
