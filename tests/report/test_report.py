import numpy as np
import pytest
import xarray as xr

import pipeline
from tests.plots.cases import levels, table
from tests.reference import low_rank, reference, sea, shared, store
from tests.report.pages import pca_report, report_on


@pytest.fixture
def result(tmp_path):
    pipeline.fit(table(), n_components=1, output=tmp_path / "r.zarr")
    return tmp_path / "r.zarr"


def test_the_tables_hold_the_extremes_and_the_settings(tmp_path):
    data = table(60, 12)
    pipeline.fit(data, n_components=2, scale="std", output=tmp_path / "r.zarr")
    page, expected = report_on(tmp_path / "r.zarr", "--modes", 1), reference(data.values, 2, scale=True)
    variances, *_, highest, lowest, loadings, settings, _ = page.tables
    np.testing.assert_allclose([float(row[1]) for row in variances[1:]], expected.variance, rtol=1e-5)
    order = np.argsort(expected.scores[:, 1])
    for listed, samples in ((highest, order[:-9:-1]), (lowest, order[:8])):
        assert [row[:2] for row in listed[1:]] == [[f"s{i}", "abc"[i % 3]] for i in samples]
        np.testing.assert_allclose([float(row[2]) for row in listed[1:]], expected.scores[samples, 1], rtol=1e-3)
    assert [row[0] for row in loadings[1:]] == [f"f{i}" for i in np.argsort(-np.abs(expected.components[1]))[:8]]
    assert ["scale", "std"] in settings and "met its tolerance" in page.html
    assert {"group", "a", "b", "c"} <= set(page.pictures["Scores of modes 1 and 2"])
    assert "Loadings of mode 1" in page.pictures and "Loadings of mode 2" not in page.pictures


@pytest.mark.slow
def test_several_variables_without_scores(tmp_path):
    data = xr.Dataset({"z": levels(), "index": 9 * levels().isel(lat=0, lon=0, level=1, drop=True)})
    pipeline.fit(data, variables=["z", "index"], n_components=1, scores=False, output=tmp_path / "r.zarr")
    page = report_on(tmp_path / "r.zarr")
    assert "without scores" in page.html
    assert {row[0] for row in page.tables[1][1:]} == {"z", "index"}


@pytest.mark.slow
def test_a_missed_tolerance_heads_the_page(tmp_path):
    with pytest.warns(pipeline.AccuracyWarning):
        pipeline.fit(low_rank(30, 6), n_components=1, tolerance=1e-30, output=tmp_path / "r.zarr")
    assert "missed its tolerance of 1e-30" in report_on(tmp_path / "r.zarr", "--modes", 0).html


@pytest.mark.slow
def test_the_input_is_shown_only_while_it_is_the_one_that_was_fitted(tmp_path):
    source, result = store(sea(12), tmp_path / "in.zarr", {}), tmp_path / "r.zarr"
    pipeline.fit(source, n_components=1, scores=False, output=result)

    def shown(*options):
        pictures = report_on(result, "--modes", 0, "--overwrite", *options).pictures
        return "Original: 2000-01-01" in pictures.get("The first sample beside its reconstruction", ())

    assert shown() and not shown("--no-input")
    store(sea(12) + 1, source, {}, mode="w")
    assert not shown()
    moved = source.rename(tmp_path / "moved.zarr")
    assert not shown() and shown("--input", moved)


@pytest.mark.slow
def test_the_sample_shown_is_one_that_was_selected(tmp_path):
    source = store(sea(30), tmp_path / "in.zarr", {})
    pipeline.fit(source, n_components=1, select={"time.month": [6, 7]}, output=tmp_path / "r.zarr")
    pictures = report_on(tmp_path / "r.zarr", "--modes", 0).pictures
    assert "Original: 2000-06-01" in pictures["The first sample beside its reconstruction"]


@pytest.mark.slow
def test_a_rotated_result_has_no_sampling_errors(tmp_path):
    rotated = pipeline.fit(table(), n_components=2).rotate().save(tmp_path / "r.zarr")
    page = report_on(tmp_path / "r.zarr", "--modes", 1)
    assert "2 rotated modes" in page.html and "Separated" not in page.tables[0][0]
    assert "Each mode" in page.pictures["Share of the variance in each mode"]
    assert page.tables[1][1][0] == f"s{rotated.dataset.scores.values[:, 0].argmax()}"


@pytest.mark.slow
def test_a_label_from_a_table_is_matched_by_identifier(result, tmp_path):
    rows = [f"s1;s{i};p{i}" for i in reversed(range(40))]
    (tmp_path / "labels.csv").write_text("\r\n".join(["family;id;place", *rows]), encoding="utf-8-sig")
    highest = report_on(result, "--labels", tmp_path / "labels.csv", "--color", "place", "--modes", 0).tables[1]
    assert highest[0] == ["sample", "group", "place", "Score"]
    assert all(row[2] == row[0].replace("s", "p") for row in highest[1:])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,place\nx,y\n", "No column of"),
        ("id,places\ns1,y\n", "Did you mean"),
        ("id,place\ns1,y\ns1,z\n", "more than one"),
    ],
)
@pytest.mark.mostly_slow(quick=1)
def test_a_table_that_does_not_fit_is_explained(result, tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    done = pca_report(result, tmp_path / "r.html", "--labels", tmp_path / "labels.csv", "--color", "place")
    assert done.exit_code == 1 and message in done.stderr


def test_nothing_is_replaced_unasked(result, tmp_path):
    (tmp_path / "old.html").write_text("mine")
    (tmp_path / "data.csv").write_text("mine")
    (tmp_path / "link").symlink_to(result)
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in (
        ([tmp_path / "old.html"], "--overwrite"),
        ([tmp_path / "old.html", "--overwrite", "--color", "grop"], "Did you mean 'group'"),
        ([tmp_path / "data.csv", "--overwrite"], "must end in .html"),
        ([result / "page.html", "--overwrite"], "inside the result"),
        ([tmp_path / "link" / "page.html"], "inside the result"),
    ):
        done = pca_report(result, *arguments)
        assert done.exit_code == 1 and message in done.stderr
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "old.html").read_text() == (tmp_path / "data.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "settings", "in_loadings", "in_tables"),
    [
        ("climate/sst_ndjfm_anom.nc", {"weights": "coslat"}, "180°", "1998-01-15 12:00:00"),
        ("genotypes/hapmap3.bed", {"scale": "binomial", "missing": "mean"}, "Chromosome", "counted_allele"),
        ("faces", {}, "Loading", "y (position)"),
        ("tables/USArrests.csv", {"scale": "std"}, "Murder", "Florida"),
    ],
)
@pytest.mark.slow
def test_real_data(name, settings, in_loadings, in_tables, tmp_path):
    pipeline.fit(shared(name), n_components=1, output=tmp_path / "r.zarr", **settings)
    page = report_on(tmp_path / "r.zarr")
    assert in_loadings in page.pictures["Loadings of mode 1"]
    assert any(in_tables in row for rows in page.tables for row in rows)
    assert ("The first sample beside its reconstruction" in page.pictures) == ("genotypes" not in name)
