import numpy as np
import pytest
import zarr

import pipeline
from pipeline.errors import InputError
from pipeline.sources import open_source
from pipeline.sources.source import Request
from tests.reference import assert_matches, reference
from tests.sources.test_plink import BINOMIAL, cohort, sites, standardised, write


def vcz(path, calls, first=0, zarr_format=2):
    """`calls` is variants × samples × ploidy. The reference allele is G."""
    count, samples = calls.shape[:2]
    variants = sites().iloc[first : first + count]
    arrays = {
        "call_genotype": (calls.astype("i1"), ["variants", "samples", "ploidy"]),
        "call_genotype_mask": (calls < 0, ["variants", "samples", "ploidy"]),
        "variant_allele": (np.array([["G", "A", ""]] * count, "T"), ["variants", "alleles"]),
        "variant_id": (np.array(list(variants.id), "T"), ["variants"]),
        "variant_contig": (variants.chr.to_numpy("i1") - 1, ["variants"]),
        "variant_position": (variants.bp.to_numpy("i4"), ["variants"]),
        "contig_id": (np.array([f"chr{number}" for number in range(1, 12)], "T"), ["contigs"]),
        "sample_id": (np.array([f"S{number}" for number in range(samples)], "T"), ["samples"]),
    }
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format, attributes={"vcf_zarr_version": "0.4"})
    for name, (values, dims) in arrays.items():
        names = {"attributes": {"_ARRAY_DIMENSIONS": dims}} if zarr_format == 2 else {"dimension_names": dims}
        group.create_array(name, data=values, chunks=(64, 25, 2)[: values.ndim], **names)
    return path


def alleles(counts):
    return np.where(np.isnan(counts.T)[..., None], -1, np.stack([counts.T == 2, counts.T >= 1], axis=-1))


@pytest.mark.parametrize(
    ("zarr_format", "settings"),
    [pytest.param(2, {"workers": 1}, marks=pytest.mark.slow), (3, {"solver": "covariance"})],
)
def test_stores_are_joined_along_the_variants(tmp_path, zarr_format, settings):
    counts = cohort()
    for first in (0, 100):
        vcz(tmp_path / f"part{first}.vcz", alleles(counts[:, first : first + 100]), first, zarr_format)
    model = pipeline.fit(tmp_path / "*.vcz", **BINOMIAL, **settings)
    assert_matches(model, reference(standardised(counts), 3))
    assert (model.dataset["sample"].values[1], model.dataset.chromosome.values[-1]) == ("S1", "chr11")


def test_a_plink_fit_projects_vcf_zarr_that_counts_the_other_allele(tmp_path):
    counts = cohort()
    model = pipeline.fit(write(tmp_path / "a", 2 - counts, sites().assign(a1="G", a2="A")), **BINOMIAL)
    scores = model.transform(vcz(tmp_path / "b.vcz", alleles(counts)), correct_shrinkage=False)
    np.testing.assert_allclose(scores, model.dataset.scores, atol=1e-4)


def test_half_calls_haploids_and_further_alleles(tmp_path):
    calls = np.array([[[0, 0], [0, 1], [1, 2], [-1, 1], [0, -1], [1, -2], [0, -2], [-1, -2]]])
    field = open_source(vcz(tmp_path / "a.vcz", calls), Request()).fields["genotype"]
    np.testing.assert_array_equal(field.read()[:, 0], [0, 1, 2, np.nan, np.nan, 2, 0, np.nan])


def add(path, name, values):
    dims = ["variants", "samples", "alt_alleles"][: values.ndim]
    chunks = (64, 25, 2)[: values.ndim]
    zarr.open_group(path).create_array(name, data=values, chunks=chunks, attributes={"_ARRAY_DIMENSIONS": dims})


@pytest.mark.parametrize("form", ["NaN", "negative", "masked", "two alleles"])
@pytest.mark.parametrize("alone", [False, True])
def test_dosages(tmp_path, form, alone):
    counts = cohort()
    dosages, gaps = 0.9 * counts + np.random.default_rng(0).uniform(0, 0.2, counts.shape), np.isnan(counts.T)
    path, name = vcz(tmp_path / "a.vcz", alleles(counts)), "call_DS" if form == "two alleles" else "call_dosage"
    stored = np.where(gaps, {"negative": -1, "masked": 0}.get(form, np.nan), dosages.T)
    if form == "two alleles":
        stored = np.stack([stored, np.full_like(stored, np.nan)], axis=-1)
        stored[::2] = stored[::2, :, :1] / 2
    add(path, name, stored)
    if form == "masked":
        add(path, f"{name}_mask", gaps)
    if alone:
        del zarr.open_group(path)["call_genotype"]
    else:
        assert_matches(pipeline.fit(path, **BINOMIAL), reference(standardised(counts), 3))
        assert any(name in note for note in pipeline.plan(path).notes)
    model = pipeline.fit(path, **BINOMIAL, **({} if alone else {"variables": name}))
    assert_matches(model, expected := reference(standardised(dosages), 3))
    assert model.dataset["sample"].values[1] == "S1"
    renamed = write(tmp_path / "b", 2 - counts, sites().assign(a1="G", a2="A"))
    scores = model.transform(renamed, correct_shrinkage=False)
    np.testing.assert_allclose(scores, standardised(counts, dosages) @ expected.components.T, atol=1e-4)


def test_dosages_that_are_not_there(tmp_path):
    with pytest.raises(pipeline.PipelineError, match=r"no call_dosage.*call_genotype"):
        pipeline.plan(vcz(tmp_path / "a.vcz", alleles(cohort())), variables="call_dosage")


def test_polyploids_are_refused(tmp_path):
    with pytest.raises(InputError, match="haploid and diploid"):
        pipeline.plan(vcz(tmp_path / "a.vcz", np.zeros((3, 4, 4))))


def test_a_missing_call_stays_a_gap_beside_a_store_of_dosages(tmp_path):
    counts = cohort()
    vcz(tmp_path / "a.vcz", alleles(counts[:, :100]))
    add(path := vcz(tmp_path / "b.vcz", alleles(counts[:, 100:]), 100), "call_dosage", counts[:, 100:].T)
    del zarr.open_group(path)["call_genotype"]
    np.testing.assert_array_equal(open_source(tmp_path, Request()).fields["genotype"].read(), counts)
