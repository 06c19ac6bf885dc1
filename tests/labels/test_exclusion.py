import logging
import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import pipeline
from pipeline.cli import main
from pipeline.commands.fit import Fit
from pipeline.errors import InputError, PipelineWarning, SettingsError
from pipeline.labels.layout import arrange
from pipeline.settings import parse
from pipeline.sources import open_input
from tests.reference import SOLVERS, assert_matches, low_rank, reference, sea, shared
from tests.sources.test_plink import BINOMIAL, cohort, sites, standardised, write


def arranged(data, **settings):
    request = parse({"input": data, **settings})
    return arrange(open_input(request), request)


def kept_by_plink2(bed, *flags):
    if not shutil.which("plink2"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("plink2 is not installed")
    out = flags[-1].with_name("plink")
    command = ["plink2", "--bfile", bed.with_suffix(""), "--allow-extra-chr", *flags, "--write-snplist", "--out", out]
    subprocess.run([*command, "--threads", "1", "--memory", "700"], check=True, capture_output=True)
    return out.with_suffix(".snplist").read_text().split()


@pytest.fixture
def bed(tmp_path):
    return write(tmp_path / "a", cohort())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_regions_remove_what_plink2_removes(tmp_path, seed):
    random = np.random.default_rng(seed)
    spellings = [["1", "chr1"], ["2", "chr2", "02"], ["10", "chr10"], ["X", "23", "chrX"], ["XY", "25"], ["MT", "chrM"]]
    names = [random.choice(each) for each in [*spellings, ["PAR1"], ["scaffold_7"]]]
    variants = sites(400).assign(chr=np.repeat(random.permutation(names), 50), bp=random.integers(0, 60, 400))
    bed, regions = write(tmp_path / "a", cohort(variants=400), variants), tmp_path / "regions.txt"
    starts = random.integers(1, 60, 24)
    chromosomes = [random.choice(each) for each in [*spellings, ["22"], ["scaffold_7"]] * 3]
    lines = zip(chromosomes, starts, starts + random.integers(0, 20, 24), strict=True)
    regions.write_text("".join(f"{name} {first}\t{last} r{first}\n" for name, first, last in lines))
    in_order = np.lexsort((variants.bp, np.arange(400) // 50))
    for_plink2 = write(tmp_path / "sorted", cohort(variants=400), variants.loc[in_order])  # it refuses an unsorted map
    expected = sorted(kept_by_plink2(for_plink2, "--exclude", "range", regions))
    with pytest.warns(PipelineWarning, match="not on autosomes"):
        found = arranged(bed, exclude={"regions": regions}).source.coords["variant"]
    assert 100 < len(expected) < 350 and sorted(found.values) == expected


@pytest.mark.slow
def test_hapmap_without_regions_and_relatives(tmp_path, monkeypatch):
    bed = shared("genotypes/hapmap3.bed")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ld.txt").write_text("chr6 25000000 35000000 MHC\n8 7000000 13000000 inv\n6 30000000 36000000 more\n")
    people = [line.split()[:2] for line in bed.with_suffix(".fam").read_text().splitlines()]
    (tmp_path / "related.txt").write_text("#FID\tIID\n" + "".join("\t".join(each) + "\n" for each in people[::10]))
    expected = kept_by_plink2(bed, "--exclude", "range", tmp_path / "ld.txt")
    rules = "{regions: ld.txt, sample: {file: related.txt}}"
    flags = ["--scale", "binomial", "--missing", "mean", "--n-components", "2", "--exclude", rules]
    done = CliRunner().invoke(main, ["fit", str(bed), "r.zarr", *flags], catch_exceptions=False)
    assert f"Excluded by regions: {14_079 - len(expected)} of 14,079" in done.stderr
    assert "Excluded by sample: 96 of 957" in done.stderr
    monkeypatch.chdir(tmp_path.parent)
    model = pipeline.load(tmp_path / "r.zarr")
    assert model.dataset.variant.values.tolist() == expected
    assert pipeline.verify(model).passed


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.mostly_slow(quick=1)
@pytest.mark.filterwarnings("ignore:Samples that were not in the fit shrink")
def test_the_excluded_people_are_projected_from_the_result_alone(tmp_path, small_blocks, solver):
    calls, out = cohort(), [0, 7, 8, 60]
    bed = write(tmp_path / "a", calls)
    (tmp_path / "ld.txt").write_text("chr2 120 125\n5 0 999\n")
    (tmp_path / "related.txt").write_text("".join(f"f{each} {each:03}\n" for each in out))
    rules = {"regions": tmp_path / "ld.txt", "sample": {"file": tmp_path / "related.txt"}}
    model = pipeline.fit(bed, exclude=rules, solver=solver, **BINOMIAL)
    calls = calls[:, ~(sites().bp.between(120, 125) | (sites().chr == 5))]
    fitted = np.delete(calls, out, axis=0)
    assert_matches(model, reference(standardised(fitted), 3))
    assert arranged(bed, exclude=rules, **BINOMIAL).layout.fields[0].reader.is_packed
    for name in ("ld.txt", "related.txt"):
        (tmp_path / name).unlink()
    expected = standardised(calls, fitted) @ model.dataset.components.values.T
    np.testing.assert_allclose(model.transform(bed), expected, atol=1e-4)
    np.testing.assert_allclose(model.transform(bed, exclude={"sample": "000"}), expected[1:], atol=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffchr\tstart\tend\r\n\r\n2\t120\t125\r\n",
        "# long-range LD\n  chr2   120 125  # here\n",
        '"chr","start","end"\n"2",1.2e+02,125\n,,\n',
        "2;120;123\n2;122;125\n2;121;121\n21;1;9",
    ],
)
def test_regions_as_people_save_them(bed, tmp_path, text):
    (tmp_path / "r.txt").write_bytes(text.encode())
    left = arranged(bed, exclude={"regions": tmp_path / "r.txt"}).source.coords["position"].values
    assert sorted(set(range(100, 300)) - set(left)) == list(range(120, 126))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1 5 9\n6:25-35\n", "line 2 is no region"),
        (b"6 25.5 33.5\n", "base pairs"),
        (b"6 25,000,000 35,000,000\n", "line 1 is no region"),
        (b"6 9 5\n", "before its start"),
        (b"# none\n", "holds no regions"),
        ("6 1 2\n".encode("utf-16"), "UTF-8"),
        (None, "No such file"),
        ("".join(f"{number} 1 999\n" for number in range(1, 12)).encode(), "exclude leaves nothing of 'variant'"),
    ],
)
def test_regions_that_cannot_be_used(bed, tmp_path, content, message):
    if content:
        (tmp_path / "r.txt").write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        arranged(bed, exclude={"regions": tmp_path / "r.txt"})


def test_regions_on_unknown_chromosomes_draw_a_warning(bed, tmp_path):
    (tmp_path / "r.txt").write_text("2 1 999\nchrom3 1 999\n22 1 999\n")
    with pytest.warns(PipelineWarning, match="regions on chrom3 in"):
        arranged(bed, exclude={"regions": tmp_path / "r.txt"})


def test_each_rule_is_judged_on_the_whole_input_and_counted():
    rules = {"sample": [1, 4], "feature": {"start": 2, "stop": 3}}
    matrix = low_rank(9, 6)
    data = arranged(matrix, select={"sample": {"start": 3, "stop": 8}}, exclude=rules)
    np.testing.assert_array_equal(data.layout.fields[0].read(), matrix[[3, 5, 6, 7, 8]][:, [0, 1, 4, 5]])
    assert data.source.notes == (
        "Excluded by sample: 1 of 6 along 'sample'.",
        "Excluded by feature: 2 of 6 along 'feature'.",
    )
    notes = arranged(sea(), exclude={"time.month": 1, "time.year": 2000, "time": {"start": 2050}}).source.notes
    assert notes == (
        "Excluded by time.month: 5 of 60 along 'time'.",
        "Excluded by time.year: 12 of 60 along 'time', 1 of them also by an earlier rule.",
        "Excluded by time: nothing.",
    )


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"tme": 1}, "exclude names 'tme'.*Did you mean 'time'"),
        ({"lat": [1234]}, "exclude names 1234"),
        ({"time": {"stop": 2002}, "time.year": [2003, 2004]}, "nothing of 'time'.*by time, time.year"),
        ({"regions": "ld.txt"}, "only for genotypes"),
        ({"lat": {"from": 1}}, "exclude takes start and stop"),
    ],
)
def test_rules_that_cannot_be_used(rules, message):
    with pytest.raises(SettingsError, match=message):
        arranged(sea(), exclude=rules)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["bare", "grid", "names", "frame", "csv"])
def test_transform_and_the_analyses_leave_out_the_same_features(form, tmp_path):
    matrix, names = low_rank(40, 8), list("abcdefgh")
    frame = pd.DataFrame(matrix, columns=names)
    frame.to_csv(tmp_path / "a.csv", index=False)
    data, rule = {
        "bare": (matrix, {"feature": [0, 5]}),
        "grid": (xr.DataArray(matrix, {"x": np.arange(8) / 2}, ("sample", "x")), {"x": [0, 2.5]}),
        "names": (xr.DataArray(matrix, {"name": ("x", names)}, ("sample", "x")), {"name": ["a", "f"]}),
        "frame": (frame, {"feature": ["a", "f"]}),
        "csv": (tmp_path / "a.csv", {"feature": ["a", "f"]}),
    }[form]
    rules, kept = rule | {"sample": 3}, np.delete(matrix, [0, 5], axis=1)
    assert pipeline.plan(data, exclude=rules).n_features == 6
    model, fitted = pipeline.fit(data, exclude=rules, n_components=3), np.delete(kept, 3, axis=0)
    assert_matches(model, reference(fitted, 3))
    expected = (kept - fitted.mean(axis=0)) @ model.dataset.components.values.T
    np.testing.assert_allclose(model.transform(data), expected, atol=1e-8)
    assert pipeline.verify(model, data).passed
    assert model.reconstruction_error(data, exclude={"sample": 0}).size == 39


@pytest.mark.slow
def test_an_update_keeps_the_excluded_months_and_features_out():
    field = sea(land=False)
    rules = {"time.month": [6, 7], "lat": field.lat.values[2]}
    model = pipeline.fit(field[:30], exclude=rules, updatable=True, n_components=3).update(field[30:])
    kept = field.drop_isel(lat=2).sel(time=~field.time.dt.month.isin([6, 7]))
    np.testing.assert_allclose(model.dataset.explained_variance, reference(kept.values.reshape(50, -1), 3).variance)
    first = pipeline.fit(field[:30], exclude={"time": "2000-03"}, updatable=True, n_components=3)
    with pytest.warns(PipelineWarning, match="exclude on 'time' does not apply"):
        assert first.update(field[30:]).dataset.n_samples == 59


@pytest.mark.slow
def test_the_excluded_rows_of_a_table_can_be_added_later(tmp_path):
    matrix, table = low_rank(40, 6), tmp_path / "a.csv"
    pd.DataFrame(matrix).add_prefix("x").assign(site=["p", "q"] * 20).to_csv(table, index=False)
    model = pipeline.fit(table, exclude={"site": "q"}, updatable=True, n_components=3)
    updated = model.update(table, exclude={"site": "p"})
    np.testing.assert_allclose(updated.dataset.explained_variance, reference(matrix, 3).variance)
    with pytest.raises(InputError, match="already seen"):
        model.update(table, exclude={"site": "q"})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Samples that were not in the fit shrink")
def test_a_changed_file_is_other_work(bed, tmp_path, caplog):
    (tmp_path / "job.yaml").write_text("input: a.bed\nmissing: mean\nexclude: {sample: {file: x.txt}, regions: r.txt}")
    (tmp_path / "x.txt").write_text("003\n")
    (tmp_path / "r.txt").write_text("2 120 125\n")
    model = pipeline.run(tmp_path / "job.yaml")
    command = Fit(parse({"input": bed, "exclude": model._result.settings.exclude}))
    digests = [command.digest(), command.digest()]
    for name, text in (("x.txt", "004\n"), ("r.txt", "2 121 126\n")):
        (tmp_path / name).write_text(text)
        digests.append(command.digest())
    assert len(set(digests)) == 3
    with pytest.raises(InputError, match="file that select or exclude names"):
        model.reconstruction_error()
    with caplog.at_level(logging.INFO, "pipeline"):
        model.transform(bed, exclude={"family": "f1"})
    assert "Excluded by family: 1 of 61" in caplog.text
