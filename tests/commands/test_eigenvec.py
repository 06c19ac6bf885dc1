import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pipeline
from pipeline.commands.tables import sheets
from pipeline.errors import InputError, SettingsError, StorageError
from pipeline.store import publish
from tests.reference import low_rank, sea, shared
from tests.sources.test_plink import BINOMIAL, cohort, standardised, write

PCS = ["PC1", "PC2", "PC3"]


def plink2(*arguments):
    if not shutil.which("plink2"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("plink2 is not installed")
    command = ["plink2", "--threads", "1", "--memory", "1000", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def read(path):
    return pd.read_csv(path, sep="\t", dtype={"#FID": str, "IID": str, "#IID": str}, keep_default_na=False, quoting=3)


def assert_like_plink2s(path, bed, *options):
    plink2("--bed", bed, "--bim", bed.with_suffix(".bim"), "--fam", bed.with_suffix(".fam"), *options,
           "--pca", 3, "meanimpute", "--out", path.with_name("plink"))  # fmt: skip
    ours, theirs = read(path), read(path.with_name("plink.eigenvec"))
    assert list(ours) == list(theirs)
    pd.testing.assert_frame_equal(ours.drop(columns=PCS), theirs.drop(columns=PCS))
    np.testing.assert_allclose(ours[PCS] * np.sign((ours[PCS] * theirs[PCS]).sum()), theirs[PCS], atol=2e-5)
    values = (np.loadtxt(each) for each in (path.with_suffix(".eigenval"), path.with_name("plink.eigenval")))
    np.testing.assert_allclose(*values, rtol=1e-5)


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    return write(tmp_path_factory.mktemp("cohort") / "a", cohort())


@pytest.fixture(scope="module")
def model(bed):
    return pipeline.fit(bed, **BINOMIAL)


def test_columns_have_unit_length_and_arrow_is_not_needed(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "PART_BYTES", 3000)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    model.export(path := tmp_path / "x.eigenvec")
    monkeypatch.undo()
    left, singular, _ = np.linalg.svd(standardised(cohort()))
    assert path.read_text().startswith("#FID\tIID\tPC1\tPC2\tPC3\nf0\t000\t")
    np.testing.assert_allclose(abs(read(path)[PCS]), abs(left[:, :3]), atol=1e-6)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "x.eigenval"), singular[:3] ** 2 / 200, rtol=1e-6)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["x.eigenval", "x.eigenvec"]


@pytest.mark.slow
def test_hapmap_agrees_with_plink2_which_takes_it_as_covariates(tmp_path):
    bed, path = shared("genotypes/hapmap3.bed"), tmp_path / "ours.eigenvec"
    pipeline.fit(bed, **BINOMIAL).export(path)
    assert_like_plink2s(path, bed)
    log = plink2("--bfile", bed.with_suffix(""), "--covar", path, "--write-covar", "--out", tmp_path / "read")
    assert "3 covariates loaded" in log
    np.testing.assert_allclose(read(tmp_path / "read.cov")[PCS], read(path)[PCS], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern", ["f_{family} p_{person}", "f{family} f{family}_{person}", "0 -{number}x", 'NA ="é{number}']
)
@pytest.mark.parametrize("converted", [False, True])
def test_ids_are_those_of_the_fam(pattern, converted, tmp_path):
    ids = [pattern.format(family=n // 3, person=n % 3, number=n) for n in range(61)]
    data = bed = write(tmp_path / "a", cohort(), ids=ids)
    if converted:
        pipeline.convert(bed, data := tmp_path / "a.zarr")
    model = pipeline.fit(data, output=tmp_path / "r.zarr", **BINOMIAL)
    model.export(tmp_path / "x.eigenvec")
    for path in (tmp_path / "x.eigenvec", model.transform(data, output=tmp_path / "y.eigenvec")):
        assert (read(path)["#FID"] + " " + read(path)["IID"]).tolist() == ids
    assert_like_plink2s(tmp_path / "x.eigenvec", bed)


@pytest.mark.slow
def test_joined_ids_are_parted_in_a_selection_and_in_an_older_result(tmp_path):
    bed = write(tmp_path / "a", cohort(), ids=[f"f{n // 3} {n % 3}" for n in range(61)])
    model = pipeline.fit(bed, **BINOMIAL)
    assert read(model.transform(bed, select={"family": "f1"}, output=tmp_path / "y.eigenvec")).IID.tolist() == [*"012"]
    model._result.dataset["family"].attrs.clear()
    model.export(tmp_path / "x.eigenvec")
    assert read(tmp_path / "x.eigenvec").IID.tolist()[:4] == [*"0120"]


@pytest.mark.slow
@pytest.mark.parametrize("rotated", [False, True])
def test_projected_samples_are_on_the_fits_scale(model, bed, rotated, tmp_path, small_blocks):
    model = model.rotate("promax") if rotated else model
    model.export(tmp_path / "x.eigenvec")
    assert model.transform(bed, output=tmp_path / "y.eigenvec") == str(tmp_path / "y.eigenvec")
    pd.testing.assert_frame_equal(read(tmp_path / "y.eigenvec"), read(tmp_path / "x.eigenvec"), atol=1e-6)
    np.testing.assert_allclose((read(tmp_path / "x.eigenvec")[PCS] ** 2).sum(), 1, rtol=1e-6)
    assert not (tmp_path / "y.eigenval").exists()


@pytest.mark.slow
def test_a_sample_without_calls_gets_no_line_until_it_is_projected(bed, tmp_path):
    calls = cohort()
    calls[7] = np.nan
    model = pipeline.fit(write(tmp_path / "a", calls), **BINOMIAL)
    model.export(path := tmp_path / "x.eigenvec")
    assert len(read(path)) == 60 and "007" not in read(path).IID.tolist()
    settings = {"select": {"sample": ["007"]}, "correct_shrinkage": True, "workers": 1}
    model.transform(bed, output=tmp_path / "y.eigenvec", **settings)
    path.write_text(path.read_text() + (tmp_path / "y.eigenvec").read_text().partition("\n")[2])
    plink2("--bfile", bed.with_suffix(""), "--covar", path, "--write-covar", "--out", tmp_path / "read")
    np.testing.assert_allclose(read(tmp_path / "read.cov").PC1, read(path).sort_values("IID").PC1, rtol=1e-5)


@pytest.mark.slow
def test_samples_without_families(model, tmp_path):
    frame = pd.DataFrame(low_rank(20, 5)).add_prefix("x").assign(kind="a", name=[f"n{n}" for n in range(20)])
    pipeline.fit(frame, n_components=1).export(tmp_path / "x.eigenvec")
    assert (tmp_path / "x.eigenvec").read_text().startswith("#IID\tPC1\nn0\t")
    labels = {"sample": ["a", "b"], "variant": model.dataset.variant.values}
    model.transform(xr.DataArray(cohort()[:2], labels), output=tmp_path / "y.eigenvec", correct_shrinkage=False)
    assert (tmp_path / "y.eigenvec").read_text().startswith("#FID\tIID\tPC1\tPC2\tPC3\n0\ta\t")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "message"),
    [("a,b c,d", "IID 'b c'.*white space"), ("a,,d", "'' is empty"), ("a,b,a", "a occurs twice")],
)
def test_ids_that_plink_could_not_read(ids, message, tmp_path):
    data = xr.DataArray(low_rank(3, 8), {"sample": ids.split(",")}, ("sample", "x"))
    with pytest.raises(InputError, match=message):
        pipeline.fit(data, n_components=1).export(tmp_path / "x.eigenvec")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_what_is_no_eigenvec(model, bed, tmp_path):
    path = tmp_path / "x.eigenvec"
    with pytest.raises(InputError, match="have no IDs"):
        pipeline.fit(low_rank(9, 8)).export(path)
    with pytest.raises(InputError, match=r"lie along \(member, time\)"):
        pipeline.fit(sea()).transform(sea().expand_dims(member=2), output=path)
    with pytest.raises(SettingsError, match="holds scores"):
        model.export(path, "loadings")
    with pytest.raises(SettingsError, match=r"cannot be a \.eigenvec"):
        pipeline.fit(bed, output=path)


@pytest.mark.slow
@pytest.mark.parametrize("taken", ["x.eigenvec", "x.eigenval"])
def test_neither_file_is_replaced_unasked(model, taken, tmp_path):
    (tmp_path / taken).write_text("mine")
    with pytest.raises(StorageError, match=f"{taken} already exists"):
        model.export(tmp_path / "x.eigenvec")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
    model.export(tmp_path / "x.eigenvec", overwrite=True)
    assert len(read(tmp_path / "x.eigenvec")) == 61 and len(np.loadtxt(tmp_path / "x.eigenval")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", ["x.eigenvec", "x.eigenval"])
def test_a_stop_while_publishing_leaves_no_mixed_pair(model, stop_at, tmp_path, monkeypatch):
    model, rename = model.save(tmp_path / "r.zarr"), publish._rename
    for name in ("x.eigenvec", "x.eigenval"):
        (tmp_path / name).write_text("old")

    def stopping(new, target):
        if target.name == stop_at:
            raise KeyboardInterrupt
        rename(new, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(publish, "_rename", stopping)
        model.export(tmp_path / "x.eigenvec", overwrite=True)
    assert not (tmp_path / "x.eigenval").exists()
    model.export(tmp_path / "x.eigenvec", overwrite=True)
    assert len(read(tmp_path / "x.eigenvec")) == 61 and len(np.loadtxt(tmp_path / "x.eigenval")) == 3
    assert not (tmp_path / "x.eigenvec.partial").exists()
