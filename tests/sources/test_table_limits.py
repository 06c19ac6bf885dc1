"""Very wide tables, long rows and long labels."""

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.errors import InputError, ResourceError
from pipeline.settings import parse
from pipeline.sources import open_input
from pipeline.sources.tabular import parsing, text
from pipeline.sources.tabular.rows import text_bytes
from tests.reference import assert_matches, low_rank, reference

X = low_rank(40, 5)[:, :4].round(3)
FRAME = pd.DataFrame(X, columns=list("abcd"))


@pytest.mark.slow
def test_a_wide_table(tmp_path):
    values = low_rank(6, 4_100).round(3)
    table = pd.DataFrame(values, index=[f"s, {i}" for i in range(6)]).add_prefix("g")
    table.to_csv(path := tmp_path / "t.csv.gz")
    model = pipeline.fit(path, n_components=2)
    assert_matches(model, reference(values, 2))
    assert model.dataset["sample"].values.tolist() == table.index.tolist()


@pytest.mark.parametrize(
    ("row", "message"),
    [("3,oops,x", "row 6: 'oops' in the column 'b'"), ("3,4", "row 6 has 2 cells"), ('3,4,"x', "row 6 opens a quote")],
)
def test_row_by_row_names_the_same_faults(row, message, tmp_path, monkeypatch):
    (path := tmp_path / "t.csv").write_text(f"a,b,name\n1,2,x\n\n# note\n2,NA,y\n{row}\n5,6,z\n7,9,z\n")
    for most in (parsing._MOST_ARROW_COLUMNS, 0):
        monkeypatch.setattr(parsing, "_MOST_ARROW_COLUMNS", most)
        with pytest.raises(InputError, match=message):
            pipeline.fit(path)


def test_row_by_row_reads_lists_beside_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "_MOST_ARROW_COLUMNS", 0)
    pd.DataFrame({"d": X[:, 3], "v": X[:, :3].tolist()}).to_csv(path := tmp_path / "t.csv", index=False)
    assert_matches(pipeline.fit(path, variables=["v", "d"], n_components=2), reference(X, 2))


@pytest.mark.parametrize("place", [0, 19_000])
def test_a_cell_longer_than_a_block_loses_and_repeats_no_row(place, tmp_path):
    values, notes = low_rank(20_000, 5)[:, :4], ["two\nlines"] * 20_000
    notes[place] = "x" * 3_000_000
    written = pd.DataFrame(values, columns=list("abcd")).assign(note=notes).to_csv(index=False)
    (path := tmp_path / "t.csv").write_text(written.replace('"\n', '"\n\n# remark\n', 50))
    model = pipeline.fit(path, n_components=2)
    assert_matches(model, reference(values, 2))
    assert model.dataset["note"].values.tolist() == notes


@pytest.mark.parametrize("rows_above", [1, 200_000])
@pytest.mark.slow
def test_a_row_past_the_limit_is_refused(rows_above, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_ROW", 2_500_000)
    (path := tmp_path / "t.csv").write_text("a,b,c\n" + "1,2,x\n" * rows_above + "3,4," + "x" * 4_000_000 + "\n5,6,y\n")
    with pytest.raises(InputError, match=f"row {rows_above + 2:,} is longer than the limit of 2,500,000"):
        pipeline.fit(path)


def test_too_many_columns_are_refused_before_they_are_split(tmp_path):
    (path := tmp_path / "t.csv").write_text(("1," * 1_000_000 + "2\n") * 3)
    with pytest.raises(InputError, match=r"1,000,001 columns, and the limit .* 1,000,000"):
        pipeline.plan(path)
    path.write_text(("1," * 900_000 + "2\n") * 3)
    with pytest.raises(ResourceError, match="needs a memory_limit"):
        pipeline.plan(path, memory_limit="500MB")


@pytest.mark.parametrize("distinct", [2, 40])
def test_long_labels_in_parquet_state_their_size(distinct, tmp_path):
    FRAME.assign(text=[f"{i % distinct:5000}" for i in range(40)], name="x").to_parquet(tmp_path / "t.parquet")
    labels = open_input(parse({"input": tmp_path / "t.parquet"})).coords
    assert 5000 <= labels["text"].encoding["text_bytes"] < 6000
    assert labels["name"].encoding["text_bytes"] == 0


def test_the_size_of_labels_is_that_of_their_heaviest_stretch():
    assert text_bytes([1000] * 100, [10_000] * 50 + [1_000_000] * 50) == 1000
    one_huge_cell = text_bytes([100_000] * 50 + [1] + [100_000] * 50, [10**6] * 50 + [30 * 10**6] + [10**6] * 50)
    np.testing.assert_allclose(one_huge_cell, 38e6 / 800_001, atol=1)
