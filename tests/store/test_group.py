import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pipeline
from tests.reference import low_rank

SAMPLES = 6000


@pytest.fixture
def saved(monkeypatch, tmp_path):
    """A series whose labels take several chunks, and its result."""
    monkeypatch.setattr("pipeline.runtime.datasets.CHUNK_BYTES", 20_000)
    ids = np.iinfo(np.int64).max - 7 * np.arange(SAMPLES)
    coords = {"time": pd.date_range("1969-12-31", periods=SAMPLES, freq="min", unit="ns"), "id": ("time", ids)}
    series = xr.DataArray(low_rank(SAMPLES, 6), coords, ("time", "sensor"))
    pipeline.fit(series, n_components=2, output=tmp_path / "out")
    return series, tmp_path / "out"


def test_long_labels_shrink_and_open_in_plain_xarray(saved):
    series, path = saved
    opened = xr.open_zarr(path)
    for name in ("time", "id"):
        np.testing.assert_array_equal(opened[name], series[name])
        sizes = [chunk.stat().st_size for chunk in (path / name / "c").iterdir()]
        assert len(sizes) > 1 and sum(sizes) < series[name].nbytes / 2


def test_a_changed_bit_of_a_long_label_is_an_error(saved):
    _, path = saved
    content = bytearray((path / "id/c/1").read_bytes())
    content[len(content) // 2] ^= 1
    (path / "id/c/1").write_bytes(content)
    with pytest.raises(pipeline.PipelineError, match="id"):
        pipeline.load(path).dataset.load()
