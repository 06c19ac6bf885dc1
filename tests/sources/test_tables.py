import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import pipeline
from pipeline.errors import InputError, PipelineWarning, ResourceError
from pipeline.sources.tabular import parquet
from tests.reference import assert_matches, low_rank, reference, shared

X = low_rank(60, 5).round(4)
FRAME = pd.DataFrame(X, columns=list("abcde")).assign(name=[f"n{i}" for i in range(60)])
CSV = FRAME.to_csv(index=False)


def test_usarrests_and_longley():
    dataset = pipeline.fit(shared("tables/USArrests.csv"), scale="std").dataset
    np.testing.assert_allclose(dataset.explained_variance**0.5, [1.5748783, 0.9948694, 0.5971291, 0.4164494], atol=1e-7)
    np.testing.assert_allclose(dataset.components[0], [0.5358995, 0.5831836, 0.2781909, 0.5434321], atol=1e-7)
    columns = ["TOTEMP", "GNPDEFL", "GNP", "UNEMP", "ARMED", "POP", "YEAR"]
    singular = [386119.788, 4983.74869, 2298.17332, 1341.58863, 1038.87133, 3.63034465, 0.400499985]
    dataset = pipeline.fit(shared("tables/longley.csv"), variables=columns).dataset
    np.testing.assert_allclose(dataset.singular_values, singular, rtol=1e-6)


SAVED = {
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "blank rows": CSV.replace("n7\n", "n7\n\n,,,,,\n  \n"),
    "title": "Arrests, by state\n\n" + CSV,
    "padded title": "Arrests,,,,,\n" + CSV,
    "row numbers": FRAME.to_csv(),
    "write.table": FRAME.to_csv(sep=" ", index_label=False),
    "title of two cells": "Source:,my lab,,,,\n" + CSV,
    "title as wide as the table": "Arrests, by, state, in, the, year\n\n" + CSV,
    "delimiter after each row but the header": CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "two unnamed levels": FRAME.set_index([np.arange(60) // 2, np.arange(60) % 2]).to_csv(),
    "saved thrice": FRAME.rename_axis("Unnamed: 0").reset_index().rename_axis("Unnamed: 0.1").to_csv(),
    "uneven years": FRAME.set_axis([1990, 2000, 2005, 2007, 2020, "name"], axis=1).to_csv(index=False),
}


@pytest.mark.parametrize("form", SAVED)
def test_csv_as_people_save_it(form, tmp_path):
    (path := tmp_path / "it's.csv").write_bytes(SAVED[form].encode())
    model = pipeline.fit(path, n_components=3)
    assert_matches(model, reference(X, 3))
    assert model.dataset["name"].values.tolist() == FRAME.name.tolist()


@pytest.mark.parametrize("rows", [2, 40_000])
def test_a_stray_word_is_named_with_its_row(rows, tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n\n" + "1.125,2.125\n" * rows + "3,oops\n4,5\n")
    with pytest.raises(InputError, match=f"row {rows + 3:,}: 'oops' in the column 'b'"):
        pipeline.fit(path)


def test_refusals_name_the_cause(tmp_path):
    (path := tmp_path / "t.csv").write_text(CSV, encoding="utf-16")
    with pytest.raises(InputError, match="UTF-8"):
        pipeline.fit(path)
    path.write_text(CSV)
    with pytest.raises(ResourceError, match="memory_limit"):
        pipeline.fit(path, memory_limit="300MB")
    assert pipeline.plan(path, select={"name": ["n1", "n2"]}).estimate
    with pytest.raises(InputError, match="already seen"):
        pipeline.fit(path, updatable=True).update(path)


@pytest.mark.parametrize("staged", [False, True])
def test_parquet_files_with_embeddings(staged, tmp_path, monkeypatch):
    if staged:
        monkeypatch.setattr(parquet, "_ALWAYS_IN_PLACE", 0)
        monkeypatch.setattr(parquet, "_USUAL_LIMIT", 0)
    frame = FRAME[["a", "name"]].assign(vector=list(X), mode="x")
    frame[:25].to_parquet(tmp_path / "0.parquet", row_group_size=10, index=False)
    frame[25:].to_parquet(tmp_path / "1.parquet", row_group_size=10, index=False)
    names = FRAME.name[::2].tolist()
    model = pipeline.fit(f"{tmp_path}/*.parquet", n_components=3, select={"name": names}, output=tmp_path / "r.zarr")
    assert_matches(model, reference(X[::2], 3))
    assert model.dataset["name"].values.tolist() == names
    assert set(model.dataset["mode_label"].values) == {"x"}


def test_transform_matches_columns_by_name():
    model = pipeline.fit(FRAME, n_components=3)
    np.testing.assert_allclose(model.transform(FRAME.iloc[:, ::-1]), reference(X, 3).scores, atol=1e-8)
    with pytest.raises(InputError, match="lacks the fit's column 'b'"):
        model.transform(FRAME.drop(columns="b"))


def test_an_open_quote_never_swallows_rows(tmp_path):
    (path := tmp_path / "t.csv").write_text(CSV.replace("n7\n", '"n7\n'))
    with pytest.raises(InputError, match="row 9 opens a quote"):
        pipeline.fit(path)


def test_embeddings_and_numbered_headings_in_csv(tmp_path):
    pd.DataFrame({"name": FRAME.name, "vector": X.tolist()}).to_csv(tmp_path / "lists.csv", index=False)
    pd.DataFrame(X).to_csv(tmp_path / "numbered.csv.gz", index=False)
    for name in ("lists.csv", "numbered.csv.gz"):
        assert_matches(pipeline.fit(tmp_path / name, n_components=3), reference(X, 3))


def test_uneven_wavelengths_are_headings_and_sorted_rows_are_not(tmp_path):
    values, path = low_rank(30, 10), tmp_path / "t.csv"
    pd.DataFrame(values, columns=[412, 443, 469, 488, 531, 547, 555, 645, 667, 678]).to_csv(path, index=False)
    assert_matches(pipeline.fit(path, n_components=3), reference(values, 3))
    np.savetxt(path, values + 10 * np.arange(1, 11) ** 3, delimiter=",")
    assert_matches(pipeline.fit(path, n_components=3), reference(values, 3))


def test_a_column_of_mostly_dots_is_not_dropped(tmp_path):
    FRAME.assign(sparse=[1.5] * 10 + ["."] * 50, strand="-").to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=r"row 12: '\.' in the column 'sparse'"):
        pipeline.fit(path)


def test_aligned_columns_are_explained(tmp_path):
    np.savetxt(path := tmp_path / "t.txt", X - 280, fmt="%10.4f")
    with pytest.raises(InputError, match="aligned columns"):
        pipeline.fit(path)


@pytest.mark.parametrize("saved", [False, True])
def test_numbers_stored_as_text_draw_a_warning(saved, tmp_path):
    table = FRAME.assign(e=[*map(str, X[:-1, 4]), "oops"], id=list(map(str, range(60))))
    if saved:
        table.to_parquet(table := tmp_path / "t.parquet")
    with pytest.warns(PipelineWarning, match="^'e' in .*stored as text"):
        assert_matches(pipeline.fit(table, n_components=2), reference(X[:, :4], 2))
    with pytest.raises(InputError, match="'oops' in the column 'e'"):
        pipeline.fit(table, variables=list("abcde"))


@pytest.mark.parametrize("staged", [False, True])
def test_an_index_that_parquet_keeps_as_a_range_is_a_label(staged, tmp_path, monkeypatch):
    if staged:
        monkeypatch.setattr(parquet, "_ALWAYS_IN_PLACE", 0)
        monkeypatch.setattr(parquet, "_USUAL_LIMIT", 0)
    frame = FRAME.set_index(pd.RangeIndex(1900, 2020, 2, name="year"))
    frame.iloc[:25].to_parquet(tmp_path / "0.parquet", row_group_size=10)
    frame.iloc[25:].to_parquet(tmp_path / "1.parquet", row_group_size=10)
    model = pipeline.fit(tmp_path, n_components=3, select={"year": {"start": 1930}})
    assert_matches(model, reference(X[15:], 3))
    assert model.dataset["year"].values.tolist() == list(range(1930, 2020, 2))


def test_periods_and_bins_are_labels():
    frame = FRAME.assign(bin=pd.cut(np.arange(60), [-1, 29, 59])).set_index(
        pd.period_range("2000-01", "2004-12", freq="M")
    )
    dataset = pipeline.fit(frame, n_components=3).dataset
    assert dataset["bin"].values.tolist() == ["(-1, 29]"] * 30 + ["(29, 59]"] * 30
    np.testing.assert_array_equal(dataset["sample"], pd.date_range("2000", periods=60, freq="MS"))


def test_embeddings_as_a_tensor_column(tmp_path):
    table = pa.table({"vector": pa.FixedShapeTensorArray.from_numpy_ndarray(X), "id": np.arange(60)})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    assert_matches(pipeline.fit(tmp_path / "t.parquet", n_components=3), reference(X, 3))
