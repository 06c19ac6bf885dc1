import struct
import zlib

import numpy as np
import pytest

import pipeline
from pipeline.errors import InputError
from pipeline.sources import open_source
from pipeline.sources.source import Request
from tests.reference import SOLVERS, assert_matches, reference, shared
from tests.sources.cohorts import as_calls, assert_reads, dosages, field_of, imported, plink2, vcf
from tests.sources.test_plink import BINOMIAL, cohort, sites, standardised, write


def bgen(stem, values, form="bgen-1.2 ref-first", **about):
    return imported(stem, values, "--export", *form.split(), **about).with_name(f"{stem.name}.bgen")


def by_description(path, alleles, phased, people):
    """One variant in 8 bits, without IDs. A person is a ploidy, plus 128 if missing, and the stored numbers."""

    def text(value, size="H"):
        return struct.pack(f"<{size}", len(value)) + value.encode()

    ploidies = [each[0] for each in people]
    sizes = struct.pack("<IHBB", len(people), len(alleles), *(pick(p % 128 for p in ploidies) for pick in (min, max)))
    data = sizes + bytes([*ploidies, phased, 8, *(number for each in people for number in each[1:])])
    site = text("snp1") + text("") + text("1") + struct.pack("<IH", 100, len(alleles))
    site += b"".join(text(each, "I") for each in alleles)
    stored = struct.pack("<II", len(zlib.compress(data)) + 4, len(data)) + zlib.compress(data)
    path.write_bytes(struct.pack("<IIII4sI", 20, 20, 1, len(people), b"bgen", 1 | 2 << 2) + site + stored)
    return path


@pytest.mark.parametrize(
    ("form", "error"),
    [("bgen-1.1", 1e-4), ("bgen-1.2", 1e-4), ("bgen-1.2 bits=8", 1 / 255), ("bgen-1.3 bits=5", 1 / 31)],
)
@pytest.mark.mostly_slow(quick=1)
def test_every_version(tmp_path, form, error):
    field = field_of(bgen(tmp_path / "a", values := dosages(), f"{form} ref-first"), "binomial")
    assert_reads(field, values, error)
    assert (np.nanmin(field.read()), np.nanmax(field.read())) == (0, 2)


@pytest.mark.slow
def test_phased_calls(tmp_path):
    calls = cohort()
    given = vcf(tmp_path / "a", np.char.replace(as_calls(calls).astype(str), "/", "|"))
    plink2(tmp_path / "a", "--vcf", given, "--export", "bgen-1.2", "ref-first")
    assert_reads(field_of(tmp_path / "a.bgen"), calls, 1e-6)


@pytest.mark.parametrize(
    ("alleles", "phased", "people", "expected"),
    [
        ("GA", 0, [(2, 51, 204), (1, 51), (1, 255), (129, 0), (130, 0, 0)], [0.8, 1.6, 0, np.nan, np.nan]),
        ("GA", 0, [(1, 51), (1, 0)], [1.6, 2]),
        ("GA", 1, [(2, 51, 255), (1, 51), (130, 0, 0), (2, 0, 0)], [0.8, 1.6, np.nan, 2]),
        ("GA", 1, [(1, 51), (1, 255)], [1.6, 0]),
        # GG, GA, AA, GT and AT are stored, and TT is the rest.
        ("GAT", 0, [(2, 51, 51, 0, 102, 0), (2, 0, 0, 0, 0, 255), (1, 51, 0), (130, *[0] * 5)], [1, 2, 1.6, np.nan]),
        ("GAT", 1, [(2, 255, 0, 0, 0), (2, 51, 51, 0, 255), (1, 0, 255)], [1, 1.8, 2]),
    ],
)
def test_haploids_count_twice_and_further_alleles_together(tmp_path, alleles, phased, people, expected):
    source = open_source(by_description(tmp_path / "a.bgen", alleles, phased, people), Request())
    np.testing.assert_allclose(source.fields["genotype"].read()[:, 0], expected, atol=1e-6)
    assert [each.values[0] for each in source.coords.values()] == ["1", "snp1", "1", 100, ",".join(alleles[1:]), "G"]
    assert any("numbered" in note for note in source.notes)


def test_polyploids_are_refused(tmp_path):
    with pytest.raises(InputError, match="haploid and diploid"):
        field_of(by_description(tmp_path / "a.bgen", "GA", 0, [(3, 0, 0, 0), (2, 0, 0)])).read()


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver(tmp_path, small_blocks, solver):
    values = np.round(dosages() * 5) / 5  # which 8 bits hold exactly
    model = pipeline.fit(bgen(tmp_path / "a", values, "bgen-1.2 ref-first bits=8"), solver=solver, **BINOMIAL)
    assert_matches(model, reference(standardised(values), 3))


@pytest.mark.slow
def test_chromosomes_are_joined_on_a_cluster(tmp_path):
    calls = cohort()
    for chromosome, part in sites().groupby("chr"):
        bgen(tmp_path / f"chr{chromosome}", calls[:, part.index], variants=part)
    assert not any("Left out" in note for note in pipeline.plan(tmp_path).notes)
    model = pipeline.fit(tmp_path / "chr*.bgen", workers=1, **BINOMIAL)
    assert_matches(model, reference(standardised(calls), 3))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["bgen-1.2", "bgen-1.2 ref-first"])
def test_a_fit_on_one_format_projects_another(tmp_path, form):
    files = [bgen(tmp_path / "a", cohort(), form), write(tmp_path / "b", cohort())]
    for fitted, given in (files, files[::-1]):
        model = pipeline.fit(fitted, **BINOMIAL)
        np.testing.assert_allclose(model.transform(given), model.dataset.scores, atol=1e-4)


@pytest.mark.slow
def test_hapmap_agrees_with_its_bed(tmp_path):
    bed = shared("genotypes/hapmap3.bed")
    stem = plink2(tmp_path / "a", "--bfile", bed.with_suffix(""), "--export", "bgen-1.2", "ref-first")
    ours, theirs = (open_source(each, Request()) for each in (f"{stem}.bgen", bed))
    np.testing.assert_allclose(ours.fields["genotype"].read(), theirs.fields["genotype"].read(), atol=1e-6)
    assert all(ours.coords[name].equals(labels) for name, labels in theirs.coords.items())


@pytest.fixture
def path(tmp_path):
    return bgen(tmp_path / "a", cohort())


@pytest.mark.parametrize(
    ("text", "second"),
    [
        (None, "001"),
        ("\ufeffID_1 ID_2 missing\r\n0 0 0\r\n" + "".join(f"f\t{n:04} 0\r\n" for n in range(61)) + "\r\n", "0001"),
        ("ID_1 ID_2\n0 0\n" + "".join(f"f{n} NA\n" for n in range(61)), "f1_NA"),
        ("ID sex\n0 D\n" + "".join(f"p{n} 1\n" for n in range(61)), "p1"),
    ],
    ids=["none", "windows", "families", "one ID"],
)
@pytest.mark.mostly_slow(quick=1)
def test_the_names_of_the_samples(path, text, second):
    file = path.with_suffix(".sample")
    file.write_bytes(text.encode()) if text else file.unlink()
    assert open_source(path, Request()).coords["sample"].values[1] == second


def reordered(data):
    lines = data.splitlines(keepends=True)
    return b"".join(lines[:2] + lines[:1:-1])


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        (".bgen", lambda data: data[:-1], "cut short"),
        (".bgen", lambda data: data[: len(data) // 2], "cut short"),
        (".bgen", lambda data: data[:100], "cut short"),
        (".bgen", lambda data: b"", r"no \.bgen"),
        (".bgen", lambda data: b"chr1\t100\t200\n" * 9, r"no \.bgen"),
        (".bgen", lambda data: data[:-20] + bytes(20), "damaged"),
        (".sample", lambda data: data + b"0 extra 0 NA\n", r"lists 62 samples, but \S+ holds 61"),
        (".sample", lambda data: data.split(b"\n", 2)[2], "two lines of header"),
        (".sample", lambda data: b"", r"Cannot read \S+sample"),
        (".sample", reordered, "in another order"),
    ],
)
@pytest.mark.mostly_slow(quick=1)
def test_damage_is_named(path, ending, damage, message):
    file = path.with_suffix(ending)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        field_of(path).read()
