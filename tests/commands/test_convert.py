import numpy as np
import pandas as pd
import pytest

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


def test_converted_tables_update_a_model_once_each(tmp_path):
    values = low_rank(60, 6)
    for name, rows in (("first", values[:30]), ("second", values[30:])):
        pd.DataFrame(rows, columns=list("abcdef")).to_csv(tmp_path / f"{name}.csv", index=False)
        pipeline.convert(tmp_path / f"{name}.csv", tmp_path / f"{name}.zarr")
    model = pipeline.fit(tmp_path / "first.zarr", n_components=3, updatable=True).update(tmp_path / "second.zarr")
    np.testing.assert_allclose(model.dataset.explained_variance, reference(values, 3).variance)
    with pytest.raises(pipeline.PipelineError, match="already holds"):
        model.update(tmp_path / "first.zarr")


def test_an_output_inside_the_input_folder_is_refused(tmp_path):
    sea().to_netcdf(tmp_path / "sea.nc")
    with pytest.raises(pipeline.PipelineError, match="overlaps the input"):
        pipeline.convert(tmp_path, tmp_path / "sea.zarr")
    pipeline.convert(tmp_path / "*.nc", tmp_path / "sea.zarr")
