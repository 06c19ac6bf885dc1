import logging

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.errors import InputError, PipelineWarning
from pipeline.sources import plink
from tests.reference import SOLVERS, assert_matches, reference, shared

BINOMIAL = {"scale": "binomial", "missing": "mean", "n_components": 3}


def cohort(samples=61, variants=200, seed=0):
    """Four populations, 3% missing calls and two monomorphic variants."""
    random = np.random.default_rng(seed)
    frequencies = np.clip(
        random.uniform(0.1, 0.9, variants) + random.normal(0, [[0.4], [0.25], [0.15], [0.1]], (4, variants)), 0.02, 0.98
    )
    calls = random.binomial(2, frequencies[np.arange(samples) % 4]).astype(float)
    calls[:, 3], calls[:, 4] = 0, 2
    calls[random.random(calls.shape) < 0.03] = np.nan
    return calls


def sites(count=200):
    numbers = np.arange(count)
    ids = [f"rs{number}" for number in numbers]
    return pd.DataFrame(
        {"chr": 1 + numbers * 11 // count, "id": ids, "cm": 0, "bp": 100 + numbers, "a1": "A", "a2": "G"}
    )


def write(stem, calls, variants=None, ids=None):
    """By the format's description, without the library that reads it."""
    variants = sites(calls.shape[1]) if variants is None else variants
    codes = np.select([calls.T == 2, calls.T == 1, calls.T == 0], [0, 2, 3], 1)
    codes = np.pad(codes, [(0, 0), (0, -len(calls) % 4)]).reshape(len(codes), -1, 4)
    bed = stem.with_name(f"{stem.name}.bed")
    bed.write_bytes(b"\x6c\x1b\x01" + (codes @ [1, 4, 16, 64]).astype("u1").tobytes())
    variants.to_csv(bed.with_suffix(".bim"), sep="\t", header=False, index=False)
    ids = ids or [f"f{number} {number:03}" for number in range(len(calls))]
    bed.with_suffix(".fam").write_text("".join(f"{each} 0 0 0 -9\n" for each in ids))
    return bed


def standardised(calls, like=None):
    p = np.nanmean(calls if like is None else like, axis=0) / 2
    spread = np.sqrt(2 * p * (1 - p))
    return np.nan_to_num((calls - 2 * p) / np.where(spread > 0, spread, np.inf))


@pytest.mark.slow
def test_hapmap_gives_the_eigenvalues_of_plink2():
    dataset = pipeline.fit(shared("genotypes/hapmap3.bed"), **BINOMIAL | {"n_components": 5}).dataset
    printed = [float(f"{each:.6g}") for each in dataset.singular_values.values**2 / 14_079]
    assert printed == [26.1606, 23.3938, 6.91573, 6.04983, 4.4025]
    assert (dataset["sample"].values[0], dataset.variant.values[0]) == ("NA19916", "rs4970383")


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver(tmp_path, small_blocks, monkeypatch, solver):
    monkeypatch.setattr(plink, "_SAMPLES_A_READ", 16)
    calls = cohort()
    model = pipeline.fit(write(tmp_path / "a", calls), solver=solver, **BINOMIAL)
    assert_matches(model, reference(standardised(calls), 3))
    assert model.dataset["sample"].values[7] == "007"


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.mostly_slow(quick=1)
def test_a_missing_call_is_a_gap_under_any_scale(tmp_path, converted):
    calls = cohort()
    path = write(tmp_path / "a", calls)
    if converted:
        pipeline.convert(path, path := tmp_path / "a.zarr")
        assert_matches(model := pipeline.fit(path, **BINOMIAL), reference(standardised(calls), 3))
        swapped = write(tmp_path / "b", 2 - calls, sites().assign(a1="G", a2="A"))
        for new in (path, swapped):
            np.testing.assert_allclose(model.transform(new), model.dataset.scores, atol=1e-4)
    filled = np.where(np.isnan(calls), np.nanmean(calls, axis=0), calls)
    assert_matches(pipeline.fit(path, missing="mean", n_components=3), reference(filled, 3))
    with pytest.raises(InputError, match="missing"):
        pipeline.fit(path)


@pytest.mark.slow
def test_chromosomes_are_joined_in_natural_order_on_a_cluster(tmp_path):
    calls, variants = cohort(), sites()
    for chromosome, part in variants.groupby("chr"):
        write(tmp_path / f"chr{chromosome}", calls[:, part.index], part)
    assert pipeline.plan(tmp_path / "chr*", **BINOMIAL).n_features == 200
    model = pipeline.fit(tmp_path / "chr*.bed", workers=1, **BINOMIAL)
    assert_matches(model, reference(standardised(calls), 3))
    assert list(model.dataset.variant.values) == list(variants.id)
    write(tmp_path / "merged", calls)
    with pytest.raises(InputError, match=r"chr1\.bed and .*merged\.bed overlap: both hold the variant rs0"):
        pipeline.plan(tmp_path)
    write(tmp_path / "merged", calls[1:])
    with pytest.raises(InputError, match=r"merged\.bed has other samples"):
        pipeline.plan(tmp_path)


def test_converted_chromosomes_are_joined_too(tmp_path):
    calls = cohort()
    for start in (0, 100):
        run = slice(start, start + 100)
        pipeline.convert(write(tmp_path / str(start), calls[:, run], sites()[run]), tmp_path / f"{start}.zarr")
    assert_matches(pipeline.fit(tmp_path / "*.zarr", **BINOMIAL), reference(standardised(calls), 3))


def test_select_by_files_of_ids_and_chromosome(tmp_path):
    calls = cohort()
    (tmp_path / "keep.txt").write_text("#FID\tIID\n" + "".join(f"f{n}\t{n:03}\n" for n in range(0, 61, 2)))
    select = {"sample": {"file": tmp_path / "keep.txt"}, "chromosome": {"start": 2, "stop": 10}}
    write(tmp_path / "a", calls)
    model = pipeline.fit(tmp_path / "a", select=select, **BINOMIAL)
    assert_matches(model, reference(standardised(calls[::2, sites().chr.between(2, 10)]), 3))


def test_update_and_reconstruct(tmp_path):
    calls = np.nan_to_num(cohort(), nan=1)
    ids = [f"f {number}" for number in range(61)]
    first = pipeline.fit(
        write(tmp_path / "a", calls[:40], ids=ids[:40]), scale="binomial", n_components=3, updatable=True
    )
    model = first.update(write(tmp_path / "b", calls[40:], ids=ids[40:]))
    np.testing.assert_allclose(model.dataset.explained_variance, reference(standardised(calls), 3).variance, rtol=1e-6)
    with pytest.raises(InputError, match="coded alike"):
        first.update(write(tmp_path / "c", 2 - calls[40:], sites().assign(a1="G", a2="A"), ids[40:]))
    every_mode = pipeline.fit(tmp_path / "b.bed", scale="binomial", n_components=20)
    np.testing.assert_allclose(every_mode.reconstruct(), calls[40:], atol=1e-4)


def test_ids_that_repeat_between_families(tmp_path):
    path = write(tmp_path / "a", cohort(), ids=[f"f{number // 3} {number % 3}" for number in range(61)])
    assert list(pipeline.fit(path, **BINOMIAL).dataset["sample"].values[2:4]) == ["f0_2", "f1_0"]


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        (".bed", lambda data: data[:-5], "cut short"),
        (".bed", lambda data: b"chr1\t100\t200\n", "no variant-major PLINK"),
        (".bim", lambda data: data.partition(b"\n")[2], "199 variants"),
        (".bim", lambda data: b"CHR SNP CM BP A1 A2\n" + data, "no header"),
        (".fam", None, r"a\.fam does not exist"),
    ],
)
def test_damage_is_named(tmp_path, ending, damage, message):
    file = write(tmp_path / "a", cohort()).with_suffix(ending)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(InputError, match=message):
        pipeline.plan(tmp_path / "a.bed")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A stored model, its training calls, and the calls of 20 other people."""
    folder, calls = tmp_path_factory.mktemp("fit"), cohort(81)
    pipeline.fit(write(folder / "a", calls[:61]), output=folder / "pca.zarr", **BINOMIAL)
    return pipeline.load(folder / "pca.zarr"), calls[:61], calls[61:]


def test_a_negative_position_leaves_a_variant_out(tmp_path):
    calls, variants = cohort(), sites()
    kept = (variants.index % 7 > 0) & (variants.chr != 2)
    variants.loc[~kept, "bp"] *= -1
    for chromosome, part in variants.groupby("chr"):
        write(tmp_path / f"chr{chromosome}", calls[:, part.index], part)
    assert_matches(pipeline.fit(tmp_path, **BINOMIAL), reference(standardised(calls[:, kept]), 3))
    assert any(f"{(~kept).sum()} variants with a negative" in note for note in pipeline.plan(tmp_path).notes)
    with pytest.raises(InputError, match="Every variant"):
        pipeline.plan(tmp_path / "chr2.bed")


def test_joined_files_are_matched_by_person(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(plink, "_SAMPLES_A_READ", 16)
    calls, order = cohort(), np.random.default_rng(0).permutation(61)
    write(tmp_path / "a", calls[:, :100], sites()[:100])
    write(tmp_path / "b", calls[order, 100:], sites()[100:], [f"f{number} {number:03}" for number in order])
    assert_matches(pipeline.fit(tmp_path, **BINOMIAL), reference(standardised(calls), 3))


@pytest.mark.parametrize("spelling", [{"chr": lambda table: "chr" + table.chr.astype(str)}, {"a1": "G", "a2": "A"}])
def test_a_variant_that_is_spelt_otherwise_is_not_joined_twice(tmp_path, spelling):
    write(tmp_path / "a", cohort())
    write(tmp_path / "b", cohort(), sites().assign(**spelling))
    with pytest.raises(InputError, match="both hold the variant rs0"):
        pipeline.plan(tmp_path)


@pytest.mark.parametrize("name", ["23", "X", "chrY", "26"])
def test_sex_chromosomes_draw_a_warning_unless_they_were_chosen(tmp_path, name):
    path = write(tmp_path / "a", cohort(), sites().assign(chr=["1"] * 150 + [name] * 50))
    with pytest.warns(PipelineWarning, match=f"50 variants are not on autosomes.*{name}"):
        model = pipeline.fit(path, **BINOMIAL)
    model.transform(path)
    assert pipeline.fit(path, select={"chromosome": ["1", name]}, **BINOMIAL).dataset.sizes["variant"] == 200
    notes = pipeline.plan(path, select={"chromosome": {"start": 1, "stop": 22}}).notes
    assert not any("autosomes" in note for note in notes)


def test_cattle_have_an_autosome_23(tmp_path):
    path = write(tmp_path / "a", cohort(), sites().assign(chr=1 + np.arange(200) % 29))
    assert not any("autosomes" in note for note in pipeline.plan(path).notes)


@pytest.mark.filterwarnings("ignore:'sample' lacks")
@pytest.mark.parametrize(
    "line",
    ["{family} {person}", "{family} {person} 0 0 1 -9", "0 {person}", "{person}", "{person} {group}"],
)
def test_a_keep_file_names_people_even_where_families_have_the_same_numbers(tmp_path, line):
    path = write(tmp_path / "a", cohort(), ids=[f"{number // 2 + 1} {number + 1}" for number in range(61)])
    people = range(10, 70, 2)  # the last four are not in the fileset, though people have their families' numbers
    lines = (line.format(family=(each + 1) // 2, person=each, group=1 + each % 3) for each in people)
    (tmp_path / "keep.txt").write_text("\n".join(lines))
    model = pipeline.fit(path, select={"sample": {"file": tmp_path / "keep.txt"}}, **BINOMIAL)
    assert list(model.dataset["sample"].values) == [str(each) for each in range(10, 62, 2)]


def test_a_keep_file_does_not_keep_a_namesake_of_another_family(tmp_path):
    (tmp_path / "keep.txt").write_text("".join(f"f{n} {n:03}\n" for n in range(9)) + "elsewhere 020\n")
    with pytest.warns(PipelineWarning, match="elsewhere_020"):
        model = pipeline.fit(
            write(tmp_path / "a", cohort()), select={"sample": {"file": tmp_path / "keep.txt"}}, **BINOMIAL
        )
    assert model.dataset.sizes["sample"] == 9


class TestTransform:
    @staticmethod
    def expected(fitted, present):
        _, old, new = fitted
        components = reference(standardised(old), 3).components
        return np.linalg.lstsq(components[:, present].T, standardised(new, old)[:, present].T)[0].T

    @pytest.mark.parametrize("stored", [False, True])
    def test_shuffled_swapped_absent_and_foreign_variants(self, fitted, tmp_path, small_blocks, stored):
        model, _, new = fitted
        random, calls, variants = np.random.default_rng(1), new.copy(), sites()
        swapped = random.random(200) < 0.4
        calls[:, swapped] = 2 - calls[:, swapped]
        variants.loc[swapped, ["a1", "a2"]] = ["G", "A"]
        variants.loc[10:14, "a1"] = "T"
        variants.loc[20:24, "id"] = [f"other{number}" for number in range(5)]
        kept = random.permutation(200)[:150]
        path = write(tmp_path / "b", calls[:, kept], variants.iloc[kept])
        present = np.setdiff1d(kept, [*range(10, 15), *range(20, 25)])
        with pytest.warns(PipelineWarning, match=f"has {len(present)} of the fit's 200 variants"):
            scores = model.transform(path, **({"output": tmp_path / "scores.zarr"} if stored else {}))
        np.testing.assert_allclose(scores, self.expected(fitted, present), atol=1e-4)

    def test_no_ids_duplicates_and_unseen_alleles(self, fitted, tmp_path):
        model, _, new = fitted
        variants = sites().assign(chr=lambda table: "chr" + table.chr.astype(str))
        variants.loc[:99, "id"] = "."
        variants.loc[[3, 50, 150], "a1"] = "0"
        order = [*range(200), 160, 170]
        variants = variants.iloc[order].reset_index(drop=True)
        variants.loc[201, "a1"] = "C"  # another allele at the site of rs170; rs160 is there twice
        scores = model.transform(write(tmp_path / "b", new[:, order], variants))
        np.testing.assert_allclose(scores, self.expected(fitted, np.arange(200) != 160), atol=1e-4)

    @pytest.mark.parametrize("ids", [{}, {"id": "."}])
    @pytest.mark.parametrize("share", [0.3, 1])
    def test_the_other_strand(self, fitted, tmp_path, ids, share):
        _, old, new = fitted
        variants = sites().assign(a1=np.resize(list("ACACG"), 200), a2=np.resize(list("GTTGT"), 200), **ids)
        model = pipeline.fit(write(tmp_path / "a", old, variants), **BINOMIAL)
        turned, swapped = np.random.default_rng(0).random((2, 200)) < [[share], [0.4]]
        alleles = variants[["a1", "a2"]].to_numpy().astype(str)
        alleles[turned] = np.char.translate(alleles[turned], str.maketrans("ACGT", "TGCA"))
        alleles[swapped] = alleles[swapped, ::-1]
        path = write(
            tmp_path / "b", np.where(swapped, 2 - new, new), variants.assign(a1=alleles[:, 0], a2=alleles[:, 1])
        )
        telling = np.isin(np.arange(200) % 5, [0, 1, 4])
        counts = f"{swapped[telling].sum()} count the.* {turned[telling].sum()} are on the other.* 80 are left out"
        with pytest.warns(PipelineWarning, match=counts):
            np.testing.assert_allclose(model.transform(path), self.expected(fitted, telling), atol=1e-4)

    def test_on_one_strand_a_t_variants_are_used(self, fitted, tmp_path):
        _, old, new = fitted
        variants = sites().assign(a2=np.resize(["G", "T"], 200))
        model = pipeline.fit(write(tmp_path / "a", old, variants), **BINOMIAL)
        path = write(tmp_path / "b", 2 - new, variants.rename(columns={"a1": "a2", "a2": "a1"})[variants.columns])
        np.testing.assert_allclose(model.transform(path), self.expected(fitted, slice(None)), atol=1e-4)

    @pytest.mark.parametrize(
        ("ids", "snps_swapped", "used"),
        [(".", False, False), (".", True, False), ("1:{}", True, False), ("rs{}", False, False), ("rs{}", True, True)],
    )
    def test_an_insertion_is_not_a_deletion(self, fitted, tmp_path, caplog, ids, snps_swapped, used):
        _, old, new = fitted
        indel = np.arange(200) % 20 == 0
        variants = sites().assign(id=[ids.format(each) for each in range(200)], a2=np.where(indel, "AT", "G"))
        model = pipeline.fit(write(tmp_path / "a", old, variants), **BINOMIAL)
        swapped = indel | snps_swapped
        variants.loc[swapped, ["a1", "a2"]] = variants.loc[swapped, ["a2", "a1"]].to_numpy()
        with caplog.at_level(logging.INFO, "pipeline"):
            scores = model.transform(write(tmp_path / "b", np.where(swapped, 2 - new, new), variants))
        np.testing.assert_allclose(scores, self.expected(fitted, ~indel | used), atol=1e-4)
        assert ("10 are left out, since they may be an insertion" in caplog.text) != used

    def test_an_insertion_and_a_deletion_at_one_site_find_their_own(self, fitted, tmp_path):
        _, old, new = fitted
        variants = sites().assign(id=".")
        variants.loc[[7, 8], ["bp", "a1", "a2"]] = [[107, "AT", "A"], [107, "A", "AT"]]
        model = pipeline.fit(write(tmp_path / "a", old, variants), **BINOMIAL)
        scores = model.transform(write(tmp_path / "b", new[:, ::-1], variants[::-1]))
        np.testing.assert_allclose(scores, self.expected(fitted, slice(None)), atol=1e-4)

    def test_chromosome_23_is_found_as_x(self, fitted, tmp_path):
        _, old, new = fitted
        model = pipeline.fit(write(tmp_path / "a", old, sites().assign(id=".", chr=23)), **BINOMIAL)
        scores = model.transform(write(tmp_path / "b", new, sites().assign(id=".", chr="chrX")))
        np.testing.assert_allclose(scores, self.expected(fitted, slice(None)), atol=1e-4)

    def test_an_id_on_another_chromosome_is_another_variant(self, fitted, tmp_path):
        with pytest.raises(InputError, match=r"200 are left out.*another chromosome"):
            fitted[0].transform(write(tmp_path / "b", fitted[2], sites().assign(chr=20)))

    def test_training_data_without_ids(self, tmp_path):
        path = write(tmp_path / "a", cohort(), sites().assign(id=".", bp=0))
        model = pipeline.fit(path, **BINOMIAL)
        np.testing.assert_allclose(model.transform(path), model.dataset.scores, atol=1e-4)

    def test_no_variant_in_common(self, fitted, tmp_path):
        path = write(tmp_path / "b", fitted[2], sites().assign(id=lambda table: "x" + table.id))
        with pytest.raises(InputError, match="none of the fit's 200 variants"):
            fitted[0].transform(path)
