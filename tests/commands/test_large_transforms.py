"""The ways of a large transform, forced on small ones: compiled kernels, and tasks that write a table's parts."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pipeline
from pipeline.commands.tables.table_output import _PartSink
from pipeline.errors import InputError
from pipeline.kernels.compiled import products
from tests.linalg.test_large_ways import counting
from tests.reference import low_rank, store
from tests.runtime.processes import Command, is_chunk

X = low_rank(6000, 100, mean=3).astype("f4")
CHUNKS = 20
READERS = {"a.npy": np.load, "a.parquet": pd.read_parquet, "a.csv": pd.read_csv}
IN_PARTS = {"pipeline.commands.tables.sheets.PART_BYTES": 50_000}


def scores_in(path):
    return np.asarray(READERS[path.name](path))[:, -3:]


def expected_scores(model, values):
    return (values - model.dataset.feature_mean.values.astype(float)) @ model.dataset.components.values.T


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("normalize", [None, "l2"])
def test_compiled_tasks_write_the_parts(name, normalize, compiled, small_blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(*next(iter(IN_PARTS.items())))
    model, new = pipeline.fit(X[:500], n_components=3, normalize=normalize), X.copy()
    new[777] = np.nan
    fused, parts = counting(monkeypatch, products, "project"), counting(monkeypatch, _PartSink, "put")
    model.transform(store(new, tmp_path / "in.zarr", (300, 100)), output=tmp_path / name)
    assert fused and len(parts) == CHUNKS
    expected = expected_scores(model, new / np.linalg.norm(new, axis=1, keepdims=True) if normalize else new)
    np.testing.assert_allclose(scores_in(tmp_path / name), expected, atol=1e-5 * np.nanmax(expected))


@pytest.mark.slow
@pytest.mark.parametrize("normalize", [None, "l2"])
def test_a_compiled_transform_names_an_infinity_and_leaves_nothing(normalize, compiled, small_blocks, tmp_path):
    model, new = pipeline.fit(X[:500], n_components=3, normalize=normalize), X.copy()
    new[4321, 7] = np.inf
    with pytest.raises(InputError, match=r"inf.*4321"):
        model.transform(store(new, tmp_path / "in.zarr", (300, 100)), output=tmp_path / "a.parquet")
    assert [each.name for each in tmp_path.iterdir()] == ["in.zarr"]


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_after_a_kill_the_written_parts_are_kept(name, tmp_path):
    model = pipeline.fit(X[:500], n_components=3, output=tmp_path / "fit.zarr")
    arguments = ("transform", tmp_path / "fit.zarr", store(X, tmp_path / "in.zarr", (300, 100)), tmp_path / name)
    patches = IN_PARTS | {"pipeline.runtime.jobs.LARGEST_BLOCK": 4000, "pipeline.runtime.jobs.SMALLEST_BLOCK": 4000}
    Command(tmp_path, *arguments, patches=patches, kill_at="part-00016").ended(-9)
    assert not (tmp_path / name).exists()
    steps = Command(tmp_path, *arguments, patches=patches).ended().steps
    assert 0 < sum(map(is_chunk, steps)) < CHUNKS / 2
    np.testing.assert_allclose(scores_in(tmp_path / name), expected_scores(model, X), atol=1e-4)


@pytest.mark.slow
def test_workers_write_the_parts(compiled, small_blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(*next(iter(IN_PARTS.items())))
    model = pipeline.fit(X[:500], n_components=3)
    model.transform(store(X, tmp_path / "in.zarr", (300, 100)), output=tmp_path / "a.parquet", workers=2)
    assert len(list((tmp_path / "a.parquet").glob("part-*"))) == CHUNKS
    np.testing.assert_allclose(scores_in(tmp_path / "a.parquet"), expected_scores(model, X), atol=1e-4)


def test_a_label_that_is_a_lazy_transform_leaves_the_scores_alone(tmp_path):
    data = xr.DataArray(X[:2000, :10].astype(float), dims=("sample", "feature"))
    model, other = pipeline.fit(data[:500], n_components=3), pipeline.fit(data[:500, :5], n_components=3)
    label = other.transform(data[:, :5].chunk()).isel(mode=0, drop=True)
    model.transform(data.assign_coords(earlier=label), output=tmp_path / "a.parquet")
    np.testing.assert_allclose(scores_in(tmp_path / "a.parquet"), expected_scores(model, data.values), atol=1e-4)
