import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.commands.tables import sheets
from pipeline.errors import StorageError
from tests.reference import low_rank, reference, sea

X = low_rank(40, 5)
FRAME = pd.DataFrame(X, columns=list("abcde")).assign(name=["=1+1", *(f"n{i}" for i in range(39))])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
@pytest.mark.mostly_slow(quick=1)
def test_transform_and_convert_write_labelled_scores(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "PART_BYTES", 1000)
    model = pipeline.fit(FRAME, n_components=2, output=tmp_path / "r.zarr")
    path = model.transform(FRAME, output=tmp_path / f"a.{suffix}")
    with pytest.raises(StorageError, match="already exists"):
        model.transform(FRAME, output=path)
    model.transform(FRAME, output=path, overwrite=True)
    for each in (path, pipeline.convert(tmp_path / "r.zarr", tmp_path / f"b.{suffix}")):
        table = pd.read_parquet(each) if suffix == "parquet" else pd.read_csv(each, sep=",\t"[suffix == "tsv"])
        np.testing.assert_allclose(table[["PC1", "PC2"]], reference(X, 2).scores, atol=1e-8)
        assert table.name.tolist() == ["=1+1" if suffix == "parquet" else "'=1+1", *FRAME.name[1:]]


def test_loadings_have_a_row_for_each_cell(tmp_path):
    field = sea()
    pipeline.fit(field, n_components=2).export(tmp_path / "l.csv", "loadings")
    table = pd.read_csv(tmp_path / "l.csv")
    np.testing.assert_allclose(table[["PC1", "PC2"]].T, reference(field.values, 2).components, atol=1e-6)
    np.testing.assert_array_equal(table.lat, np.repeat(field.lat.values, 12))


def test_a_tsv_quotes_only_what_would_break_its_row(tmp_path):
    names = ["plain id", 'a "b"', "a\tb", "a\nb", *FRAME.name[4:]]
    pipeline.fit(FRAME.assign(name=names), n_components=1).export(path := tmp_path / "s.tsv")
    assert path.read_text().startswith("name\tPC1\nplain id\t")
    assert pd.read_csv(path, sep="\t").name.tolist() == names
