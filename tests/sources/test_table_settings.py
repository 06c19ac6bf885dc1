"""The settings that say how a table is written."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import pipeline
from pipeline.cli.commands import main
from pipeline.errors import InputError, PipelineWarning, SettingsError
from pipeline.settings import parse
from pipeline.sources import open_input
from pipeline.sources.tabular import parsing
from tests.reference import assert_matches, low_rank, reference, sea

X = low_rank(30, 5)[:, :4].round(3)
FRAME = pd.DataFrame(X, columns=list("abcd"))
BODY = FRAME.to_csv(index=False, header=False)
NAMED = FRAME.assign(name=[f"Zoë {i}" for i in range(30)])


@pytest.fixture(params=["arrow", "row by row"])
def either_parser(request, monkeypatch):
    if request.param != "arrow":
        monkeypatch.setattr(parsing, "_MOST_ARROW_COLUMNS", 0)


@pytest.mark.parametrize(
    ("top", "header", "names"),
    [
        ("", 0, "column1 column2 column3 column4"),
        ("# a,b,c,d\n", 0, "column1 column2 column3 column4"),
        ("450,520,610,700\n", 1, "450 520 610 700"),
        ("# 450,520,610,700\n", 1, "450 520 610 700"),
        ("Spectra, raw\n\n450,520,610,700\n", 1, "450 520 610 700"),
        ("Spectra\n\n450,520,610,700\n", 3, "450 520 610 700"),
        ("a,b,c,d\nkg,m,s,K\n", 2, "a b c d"),
        ("# a,b,c,d\nkg,m,s,K\n", 2, "a b c d"),
        ("Title\na,b,c,d\nkg,,1,K\n", 2, "a b c d"),
        ("Title\na,b,c,d\nkg,m,s,K\n", 3, "a b c d"),
        ("a,b,c,d\n450,520,610,700\n", 2, "a b c d"),
        ("left,,right,\na,b,c,d\n", 2, "a b c d"),
        ("all,,,\na,b,c,d\n", 2, "a b c d"),
        ("p,p,q,q\nx,y,x,y\n", 2, "p_x p_y q_x q_y"),
    ],
)
def test_header_counts_the_rows_above_the_samples(top, header, names, tmp_path):
    (path := tmp_path / "t.csv").write_text(top + BODY)
    model = pipeline.fit(path, header=header, n_components=2)
    assert_matches(model, reference(X, 2))
    assert model.dataset["feature"].values.tolist() == names.split()


def test_a_stated_header_may_lack_a_heading_for_the_row_names(tmp_path):
    FRAME.rename(index="r{}".format).to_csv(path := tmp_path / "t.txt", sep=" ", index_label=False)
    assert_matches(pipeline.fit(path, header=1, n_components=2), reference(X, 2))


def test_a_doubtful_header_names_the_setting(tmp_path):
    path, counts = tmp_path / "t.csv", np.vstack([[1, 2, 3], np.random.default_rng(0).integers(0, 9, (30, 3))])
    np.savetxt(path, counts, delimiter=",", fmt="%d")
    with pytest.warns(PipelineWarning, match="header: 0"):
        pipeline.plan(path)
    assert_matches(pipeline.fit(path, header=0, n_components=2), reference(counts, 2))
    path.write_text("450,520,610,700\n" + BODY)
    with pytest.warns(PipelineWarning, match="header: 1"):
        pipeline.plan(path)
    path.write_text("a,b,c,d\nkg,m,s,K\n" + BODY)
    with pytest.raises(InputError, match=r"row 2: 'kg'.*header: 2"):
        pipeline.fit(path)
    path.write_text("a,b,c,d\n" + BODY)
    with pytest.warns(PipelineWarning, match=r"Row 2 .* looks like a sample"):
        pipeline.plan(path, header=2)
    with pytest.raises(InputError, match=r"no samples .* header: 99"):
        pipeline.plan(path, header=99)


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize(
    ("written", "stated"),
    [
        ({"sep": ":"}, {"delimiter": ":"}),
        ({"sep": "\t"}, {"delimiter": "\\t"}),
        ({"sep": "\t", "decimal": ","}, {"decimal": ","}),
        ({"encoding": "cp1252"}, {"encoding": "cp1252"}),
        ({"encoding": "utf-16", "sep": "\t"}, {"encoding": "UTF-16", "delimiter": "tab"}),
        ({"encoding": "utf-8-sig"}, {"encoding": "utf8"}),
    ],
)
def test_delimiter_decimal_and_encoding(written, stated, tmp_path):
    NAMED.to_csv(path := tmp_path / "t.csv", index=False, **written)
    model = pipeline.fit(path, n_components=2, **stated)
    assert_matches(model, reference(X, 2))
    assert model.dataset["name"].values.tolist() == NAMED.name.tolist()


def test_aligned_columns_under_any_name(tmp_path):
    np.savetxt(path := tmp_path / "table.out", X, fmt="%12.3f")
    assert_matches(pipeline.fit(path, delimiter="whitespace", n_components=2), reference(X, 2))


@pytest.mark.usefixtures("either_parser")
def test_an_ambiguous_table_names_the_setting(tmp_path):
    (path := tmp_path / "t.csv").write_text("a\tb\n1,250\t2,500\n3,125\t1,750\n2,375\t4,000\n")
    with pytest.raises(InputError, match="set decimal: ','"):
        pipeline.fit(path)
    want = reference(np.array([[1.25, 2.5], [3.125, 1.75], [2.375, 4]]), 1)
    assert_matches(pipeline.fit(path, decimal=",", n_components=1), want)
    path.write_text("a,b\n" + "1.5,2.5\n" * 3)
    with pytest.raises(InputError, match=r"row 2: '1\.5'.*set decimal"):
        pipeline.fit(path, decimal=",")
    path.write_bytes(b"a,b,name\n" + b"1.5,2.5,x\n" * 40_000 + "1,2,Zoë\n".encode("cp1252"))
    with pytest.raises(InputError, match="setting encoding"):
        pipeline.fit(path)


@pytest.mark.parametrize("form", ["csv", "parquet", "frame"])
def test_transposed_rows_are_features_and_are_matched_by_name(form, tmp_path):
    def saved(table):
        if form == "frame":
            return table
        getattr(table, f"to_{form}")(path := tmp_path / f"{table.index[0]}.{form}")
        return path

    table = FRAME.rename(index="s{}".format).T.assign(kind=list("xxyy"))
    model = pipeline.fit(saved(table), transpose=True, n_components=2)
    want = reference(X, 2)
    assert_matches(model, want)
    assert model.dataset["feature"].values.tolist() == list("abcd")
    assert model.dataset["kind"].dims == ("feature",)
    assert model.dataset["sample"].values.tolist() == list(table.columns[:-1])
    np.testing.assert_allclose(model.transform(saved(table.iloc[::-1, 5:9])), want.scores[5:9], atol=1e-8)
    np.testing.assert_allclose(model.transform(FRAME, transpose=False), want.scores, atol=1e-8)


def test_transform_update_and_convert_read_as_the_fit_did(tmp_path):
    for name, rows in (("a.csv", FRAME[:20]), ("b.csv", FRAME[20:])):
        text = "a:b:c:d\nµm:m:s:K\n" + rows.to_csv(sep=":", decimal=",", index=False, header=False)
        (tmp_path / name).write_text(text, encoding="latin-1")
    stated = {"header": 2, "delimiter": ":", "decimal": ",", "encoding": "latin-1"}
    pipeline.fit(tmp_path / "a.csv", n_components=2, updatable=True, output=tmp_path / "r.zarr", **stated)
    model, want = pipeline.load(tmp_path / "r.zarr"), reference(X[:20], 2)
    scores = (X - X[:20].mean(0)) @ want.components.T
    np.testing.assert_allclose(model.transform(tmp_path / "b.csv"), scores[20:], atol=1e-8)
    np.testing.assert_allclose(model.transform(FRAME), scores, atol=1e-8)
    FRAME.to_csv(tmp_path / "plain.csv", index=False)
    np.testing.assert_allclose(model.transform(tmp_path / "plain.csv", **dict.fromkeys(stated)), scores, atol=1e-8)
    updated = model.update(tmp_path / "b.csv").dataset.explained_variance
    np.testing.assert_allclose(updated, np.linalg.eigvalsh(np.cov(X.T))[:1:-1])
    flags = [f"--{name}={value}" for name, value in stated.items()]
    done = CliRunner().invoke(main, ["convert", str(tmp_path / "a.csv"), str(tmp_path / "c.zarr"), *flags])
    assert done.exit_code == 0, done.output
    assert_matches(pipeline.fit(tmp_path / "c.zarr", n_components=2), want)


def test_they_are_part_of_the_fingerprint(tmp_path):
    FRAME.to_csv(path := tmp_path / "t.csv", index=False)
    ways = [{}, {"header": 1}, {"delimiter": ","}, {"decimal": "."}, {"encoding": "latin-1"}, {"transpose": True}]
    assert len({open_input(parse({"input": path, **each})).fingerprint() for each in ways}) == len(ways)


def test_they_are_refused_where_they_mean_nothing(tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    sea().to_netcdf(tmp_path / "t.nc")
    for data in (FRAME, X, tmp_path / "t.parquet", tmp_path / "t.nc"):
        with pytest.raises(SettingsError, match="header is for text tables"):
            pipeline.plan(data, header=0)
    for data in (X, tmp_path / "t.nc"):
        with pytest.raises(SettingsError, match="transpose is for tables"):
            pipeline.plan(data, transpose=True)
    with pytest.raises(SettingsError, match="holds lists"):
        pipeline.plan(pd.DataFrame({"vector": list(X)}), transpose=True)
    pipeline.fit(FRAME, output=tmp_path / "r.zarr")
    with pytest.raises(SettingsError, match="'delimiter' does not apply"):
        pipeline.convert(tmp_path / "r.zarr", tmp_path / "scores.csv", delimiter=";")


@pytest.mark.parametrize(
    "values", [{"header": -1}, {"delimiter": ";;"}, {"delimiter": [","]}, {"decimal": "comma"}, {"encoding": "zip"}]
)
def test_invalid_values(values):
    with pytest.raises(SettingsError, match=f"Invalid {next(iter(values))}"):
        parse(values)
