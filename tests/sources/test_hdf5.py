import itertools

import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.core.boxes import outer_index
from pipeline.core.location import Location
from pipeline.core.ranges import RangedFile
from pipeline.sources import hdf5, open_source
from pipeline.sources.source import Request
from tests.reference import assert_matches, low_rank, reference
from tests.servers import web_server
from tests.sources.test_npy import positions

X = low_rank(90, 20)
IDS = [f"é{number}" for number in range(90)]
LAYOUTS = {
    "contiguous": {},
    "chunks": {"chunks": True},
    "gzip": {"chunks": True, "compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"chunks": True, "compression": "lzf"},
    "zstd": {"chunks": True, **hdf5plugin.Zstd()},
}


def save(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name] = values
    return path


@pytest.mark.parametrize("dtype", ["f2", ">f4", "i2"])
@pytest.mark.parametrize("shape", [(50,), (11, 4, 5)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.mostly_slow(quick=1)
def test_any_selection_is_what_h5py_reads(layout, shape, dtype, tmp_path):
    options = {key: (3,) * len(shape) if key == "chunks" else each for key, each in LAYOUTS[layout].items()}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", shape, dtype, fillvalue=7, **options)
        dataset[:7] = np.resize(X, shape)[:7]  # the other chunks are never written
    file = RangedFile.at(Location.of(tmp_path / "a.h5"))
    with hdf5.opened(file) as root:
        field, expected = hdf5.field_of(file, root["a"]), root["a"][:]
    assert ("Library" in type(field.reader).__name__) == (layout in ("lzf", "zstd"))

    @given(st.tuples(*map(positions, shape)))
    def check(index):
        np.testing.assert_array_equal(field.read(index), expected[outer_index(index)])

    check()


def test_a_run_through_chunks_that_lie_in_any_order_in_the_file(tmp_path):
    values = np.arange(103, dtype="i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", values.shape, values.dtype, chunks=(10,))
        for start in (30, 40, 50, 100, 0, 20, 10, 70, 80, 60, 90):
            dataset[start : start + 10] = values[start : start + 10]
            file.flush()
    file = RangedFile.at(Location.of(tmp_path / "a.h5"))
    with hdf5.opened(file) as root:
        field = hdf5.field_of(file, root["a"])
    for start, stop in itertools.combinations((0, 7, 10, 33, 35, 59, 60, 101, 103), 2):
        np.testing.assert_array_equal(field.read((slice(start, stop),)), values[start:stop])


def test_vectors_beside_the_matrix_are_labels(tmp_path):
    save(tmp_path / "1.h5", vectors=X[:50], id=IDS[:50], band=np.arange(20), version=3)
    save(tmp_path / "2.hdf5", vectors=X[50:], id=np.char.encode(IDS[50:]), band=np.arange(20), year=np.arange(40))
    model = pipeline.fit(tmp_path, n_components=3)
    assert_matches(model, reference(X, 3))
    assert model.dataset["id"].values.tolist() == IDS and model.dataset["band"].dims == ("feature",)
    np.testing.assert_array_equal(model.dataset["year"], np.r_[[np.nan] * 50, :40])


@pytest.mark.slow
def test_one_of_several_datasets_must_be_named(tmp_path):
    path = save(tmp_path / "a.h5", train=X, test=X[:5], **{"old/train": 2 * X})
    with pytest.raises(pipeline.PipelineError, match=r"test \(5 × 20\), train \(90 × 20\). Name one"):
        pipeline.plan(path)
    assert_matches(pipeline.fit(path / "old", n_components=3), reference(2 * X, 3))
    model = pipeline.fit(path, n_components=3, variables="train")
    for scores in (model.transform(path / "test"), model.transform(path, variables="test")):
        np.testing.assert_allclose(scores, model.dataset.scores[:5], atol=1e-8)


def test_attributes_mark_gaps_and_scale(tmp_path):
    with h5py.File(save(tmp_path / "a.h5", x=np.int16([[1, -9], [3, 4]])), "a") as file:
        file["x"].attrs.update(_FillValue=-9, scale_factor=0.5)
    values = open_source(tmp_path / "a.h5", Request()).fields["x"].read()
    np.testing.assert_array_equal(values, [[0.5, np.nan], [1.5, 2]])


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf_under_the_name_of_hdf5(form, tmp_path):
    dates = pd.date_range("2000", periods=90)
    xr.Dataset({"sst": (("x", "time"), X.T)}, {"time": dates}).to_netcdf(tmp_path / "a.h5", format=form)
    source = open_source(tmp_path / "a.h5", Request())
    assert source.fields["sst"].dims == ("x", "time")
    np.testing.assert_array_equal(source.coords["time"], dates)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_a_web_server(layout, tmp_path):
    with h5py.File(save(tmp_path / "a.h5", **{"set/id": IDS, "unused": np.zeros((2000, 1000))}), "a") as file:
        file.create_dataset("set/x", data=X, **LAYOUTS[layout])
    with web_server(tmp_path) as server:
        model = pipeline.fit(f"{server.url}/a.h5/set/x", n_components=3)
        assert_matches(model, reference(X, 3))
        assert model.dataset["id"].values.tolist() == IDS and sum(server.sizes()) < 2e6


def test_refusals_name_the_cause(tmp_path):
    def refused(path, message):
        with pytest.raises(pipeline.PipelineError, match=message):
            next(iter(open_source(path, Request()).fields.values())).read()

    path = tmp_path / "a.h5"
    refused(save(path, id=IDS), "no dataset of numbers")
    refused(save(path, vectors=X) / "vector", "Did you mean 'vectors'")
    refused(save(tmp_path / "b.h5", x=h5py.ExternalLink(path, "vectors")), "links to data in")
    with h5py.File(save(path, **{"df/block0_values": X}), "a") as file:
        file["df"].attrs["pandas_type"] = "frame"
    refused(path, "pandas table")
    with h5py.File(path, "w") as file:
        start = file.create_dataset("x", data=X, compression="gzip").id.get_chunk_info(0).byte_offset
    path.write_bytes(path.read_bytes()[: start + 50] + bytes(9) + path.read_bytes()[start + 59 :])
    refused(path, "a chunk is damaged")
    path.write_bytes(path.read_bytes()[:3000])
    refused(path, "Restore the file")
