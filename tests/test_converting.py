import pandas as pd

import pipeline
from tests.reference import assert_matches, low_rank, reference, sea


def test_a_converted_table_fits_as_the_table_does(tmp_path):
    values = low_rank(30, 6)
    pd.DataFrame(values, columns=list("abcdef")).assign(name="x").to_csv(tmp_path / "t.csv", index=False)
    pipeline.convert(tmp_path / "t.csv", tmp_path / "t.zarr")
    model = pipeline.fit(tmp_path / "t.zarr", n_components=3)
    assert_matches(model, reference(values, 3))
    assert model.dataset["feature"].values.tolist() == list("abcdef")


def test_a_converted_field_fits_as_the_field_does(tmp_path):
    pipeline.convert(sea(), tmp_path / "s.zarr")
    assert_matches(pipeline.fit(tmp_path / "s.zarr", n_components=3), reference(sea().values, 3))
