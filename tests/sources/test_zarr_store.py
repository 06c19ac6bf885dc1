import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec

import pipeline
from pipeline.core.location import Location
from pipeline.errors import InputError, SettingsError
from pipeline.sources import open_source
from pipeline.sources.packing import Packing
from pipeline.sources.source import Request
from pipeline.sources.zarr_chunks import ZarrReader
from pipeline.sources.zarr_store import open_location
from tests.reference import assert_matches, low_rank, reference, sea, shared, store

COUNTS = np.random.default_rng(0).poisson(0.7, (40, 6)).astype("i2") * (np.arange(40) >= 10).astype("i2")[:, None]


def values(path, name="data"):
    return open_source(path, Request()).fields[name].read()


def zipped(path, with_folder):
    where = (path.parent, path.name) if with_folder else (path,)
    return shutil.make_archive(str(path), "zip", *where)


def test_the_store_from_netcdf_c():
    dataset = pipeline.fit(shared("zarr/sst_nczarr.zarr"), weights="coslat", n_components=3).dataset
    np.testing.assert_allclose(dataset.explained_variance_ratio, [0.48986294, 0.12918750, 0.07131099], atol=1e-8)


@pytest.mark.parametrize(("zarr_format", "with_folder"), [(2, False), pytest.param(3, True, marks=pytest.mark.slow)])
def test_a_zipped_store(tmp_path, zarr_format, with_folder):
    data = sea()
    archive = zipped(store(data, tmp_path / "a.zarr", {"time": 7}, zarr_format=zarr_format), with_folder)
    assert_matches(pipeline.fit(archive, n_components=3, workers=1 if with_folder else None), reference(data, 3))
    field = pickle.loads(pickle.dumps(open_source(archive, Request()).fields["sst"]))
    with ThreadPoolExecutor(4) as pool:
        for block in pool.map(lambda _: field.read(), range(8)):
            np.testing.assert_array_equal(block, data)


def test_a_damaged_zip(tmp_path):
    store(low_rank(400, 20), tmp_path / "a.zarr", (200, 20))
    zipped(tmp_path / "a.zarr", False)
    archive = tmp_path / "a.zarr.zip"
    whole = archive.read_bytes()
    archive.write_bytes(whole[:10_000] + bytes(100) + whole[10_100:])
    with pytest.raises(InputError, match=r"chunk .*a\.zarr\.zip/c/\d/0 is damaged"):
        pipeline.fit(archive)
    archive.write_bytes(whole[:-500])
    with pytest.raises(InputError, match="Cannot open"):
        pipeline.fit(archive)


@pytest.mark.parametrize(("zarr_format", "in_zip"), [(2, False), (3, False), (2, True), (3, True)])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.mostly_slow(quick=1)
def test_a_group_inside_a_store(tmp_path, zarr_format, in_zip):
    data = sea()
    data.to_zarr(tmp_path / "a.zarr", group="ocean/monthly", zarr_format=zarr_format)
    root = zipped(tmp_path / "a.zarr", True) if in_zip else tmp_path / "a.zarr"
    assert_matches(pipeline.fit(f"{root}/ocean/monthly", n_components=3), reference(data, 3))
    with pytest.raises(InputError, match="but the groups ocean"):
        pipeline.plan(root)
    with pytest.raises(InputError, match="oceans"):
        pipeline.plan(f"{root}/oceans")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_web_server_without_index_pages_needs_consolidated_metadata(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(403)

    path = store(sea(), tmp_path / "a.zarr", {"time": 30})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.zarr"
            with pytest.raises(InputError, match="consolidate_metadata"):
                pipeline.plan(url)
            zarr.consolidate_metadata(path)
            assert pipeline.plan(url).n_samples == 60
        finally:
            server.shutdown()


def test_stores_are_joined_in_the_order_of_their_dates(tmp_path, small_blocks):
    data = sea()
    store(data[25:], tmp_path / "a.zarr", {"time": 10})
    store(data[:25], tmp_path / "b.zarr", {"time": 7, "lat": 3}, zarr_format=2)
    model = pipeline.fit(tmp_path / "*.zarr", n_components=3)
    assert_matches(model, reference(data, 3))
    np.testing.assert_allclose(model.transform(tmp_path), model.dataset.scores, atol=1e-8)


def test_zeros_stay_zeros_in_format_2(tmp_path):
    store(COUNTS, tmp_path / "bare.zarr", (10, 6), zarr_format=2, fill_value=0)
    np.testing.assert_array_equal(values(tmp_path / "bare.zarr"), COUNTS)
    labelled = xr.DataArray(COUNTS, {"x": np.arange(6)}, ("time", "x"), name="n")
    encoding = {"n": {"_FillValue": 0}, "x": {"_FillValue": 0}}
    store(labelled, tmp_path / "a.zarr", {"time": 10}, zarr_format=2, encoding=encoding)
    model = pipeline.fit(tmp_path / "a.zarr", n_components=3)
    assert_matches(model, reference(COUNTS, 3))
    np.testing.assert_array_equal(model.dataset.x, np.arange(6))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("fill", [0, -32767])
def test_packed_integers(tmp_path, zarr_format, fill):
    data = sea(land=bool(fill))
    encoding = {"sst": {"dtype": "int16", "scale_factor": 0.001, "add_offset": 250.0, "_FillValue": fill}}
    path = store(data.clip(max=282), tmp_path / "a.zarr", {"time": 7}, zarr_format=zarr_format, encoding=encoding)
    np.testing.assert_allclose(values(path, "sst"), data.clip(max=282), atol=0.00051)


@pytest.mark.parametrize(
    ("stored", "attrs", "expected"),
    [
        (np.array([-1, -2, 3], "i1"), {"_Unsigned": "true", "_FillValue": -1}, [np.nan, 254, 3]),
        (np.array([-1, -2, 3], "i1"), {"_Unsigned": "true", "missing_value": 254}, [255, np.nan, 3]),
        (np.array([255, 254, 3], "u1"), {"_Unsigned": "false", "_FillValue": 255}, [np.nan, -2, 3]),
        (np.array([1e20, -9, 3], ">f4"), {"missing_value": [1e20, -9]}, [np.nan, np.nan, 3]),
        (np.array([-999, 2], "i2"), {"missing_value": "-999", "scale_factor": 0.5}, [np.nan, 1]),
    ],
)
def test_packing_as_writers_state_it(stored, attrs, expected):
    np.testing.assert_array_equal(Packing(stored.dtype, attrs).unpack(stored), expected)


def test_absent_chunks_hold_the_fill_value(tmp_path):
    data = low_rank(30, 5)
    for name, fill in (("nan.zarr", np.nan), ("number.zarr", -9999)):
        zarr.create_array(tmp_path / name, shape=(40, 5), chunks=(10, 5), dtype="f8", fill_value=fill)[:30] = data
    assert pipeline.fit(tmp_path / "nan.zarr").dataset.attrs["n_samples"] == 30
    assert "fill value -9999.0, which is read as a number" in pipeline.plan(tmp_path / "number.zarr").notes[0]
    zarr.open_array(tmp_path / "number.zarr").attrs["missing_value"] = -9999
    np.testing.assert_array_equal(values(tmp_path / "number.zarr"), values(tmp_path / "nan.zarr"))


ENCODINGS = {
    "none": {"compressors": None},
    "zstd": {"compressors": ZstdCodec()},
    "blosc": {"compressors": BloscCodec()},
    "gzip": {"compressors": GzipCodec()},
    "checksum": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "blosc and checksum": {"compressors": [BloscCodec(), Crc32cCodec()]},
    "sharded": {"shards": (200, 20)},
    "sharded, index first": {"shards": {"shape": (200, 20), "index_location": "start"}},
    "sharded blosc, index first": {
        "shards": {"shape": (200, 20), "index_location": "start"},
        "compressors": BloscCodec(),
    },
    "zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    "lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "filtered zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib(), "filters": [numcodecs.Shuffle(8)]},
    "filtered blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc(), "filters": [numcodecs.Shuffle(8)]},
}


@pytest.mark.parametrize("left", [0, 0.9])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.mostly_slow(quick=8)
def test_a_truncated_chunk_is_named(tmp_path, encoding, left):
    options = ENCODINGS[encoding]
    path = store(low_rank(400, 20), tmp_path / "a.zarr", (100, 20), **options)
    key = "1.0" if "zarr_format" in options else "c/1/0"
    whole = (path / key).read_bytes()
    (path / key).write_bytes(whole[: int(left * len(whole))])
    with pytest.raises(InputError, match=rf"a\.zarr/{key} is damaged"):
        pipeline.fit(path, output=tmp_path / "out.zarr")
    assert not (tmp_path / "out.zarr").exists()


def test_a_converted_table_is_still_a_table(tmp_path):
    table = pd.DataFrame(low_rank(30, 5), columns=list("abcde")).assign(**{"the name": [f"n{i}" for i in range(30)]})
    pipeline.convert(table, tmp_path / "a.zarr")
    model = pipeline.fit(tmp_path / "a.zarr", variables=["d", "a", "b"], n_components=2)
    assert_matches(model, reference(table[["d", "a", "b"]], 2))
    assert list(model.dataset["the name"].values) == list(table["the name"])
    for new in (tmp_path / "a.zarr", table):
        np.testing.assert_allclose(model.transform(new), model.dataset.scores, atol=1e-8)
    with pytest.raises(SettingsError, match="no feature 'z'"):
        pipeline.plan(tmp_path / "a.zarr", variables=["a", "z"])


def test_a_converted_store_keeps_its_sample_dimensions(tmp_path):
    data = sea(land=False)
    pipeline.convert(data, tmp_path / "a.zarr", sample_dims=["lat", "lon"])
    assert pipeline.plan(tmp_path / "a.zarr").n_features == 60


@pytest.mark.parametrize("form", ["path", "zip", "object"])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_group_inherits_coordinates(tmp_path, form):
    data, path = sea(), tmp_path / "a.zarr"
    xr.DataTree.from_dict({"/": data.coords.to_dataset(), "ocean/top": data.to_dataset()}).to_zarr(path)
    root = zipped(path, True) if form == "zip" else path
    given = zarr.open_group(path)["ocean/top"] if form == "object" else f"{root}/ocean/top"
    model = pipeline.fit(given, select={"lat": {"start": 0}, "time.month": [1, 2]}, n_components=2)
    assert_matches(model, reference(data[data.time.dt.month <= 2, 3:], 2))


def test_the_limit_on_chunks_applies_to_what_is_selected(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(10**9, 100), chunks=(1, 1), dtype="f4")
    with pytest.raises(InputError, match="100,000,000,000 chunks of 1 × 1, and the limit is 100,000,000"):
        pipeline.fit(tmp_path / "a.zarr", memory_limit="1GB")
    assert pipeline.plan(tmp_path / "a.zarr", select={"sample": {"start": 5, "stop": 104}}).n_samples == 100


@pytest.mark.parametrize(
    "options", [{}, {"compressors": None}, {"compressors": GzipCodec()}, {"shards": (100,)}, {"zarr_format": 2}]
)
def test_the_length_of_labels_is_measured_for_the_planner(tmp_path, options):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=options.get("zarr_format", 3))
    options = {key: value for key, value in options.items() if key != "zarr_format"}
    array = group.create_array("text", shape=(90,), chunks=(20,), dtype=str, **options)
    array.attrs["_ARRAY_DIMENSIONS"] = ["sample"]
    array[:] = np.array(["short"] * 60 + ["x" * 3000] * 30, "T")
    assert 3000 <= open_source(tmp_path / "a.zarr", Request()).coords["text"].encoding["text_bytes"] < 3020


def test_text_labels_stay_unread_in_an_input_and_in_a_result(tmp_path):
    names = np.array([f"step {number}" for number in range(60)], object)
    path = store(sea().assign_coords(name=("time", names)), tmp_path / "a.zarr", {"time": 20})
    pipeline.fit(path, n_components=2, output=tmp_path / "out.zarr")
    stored = open_location(Location.of(tmp_path / "out.zarr")).coords["name"].variable
    for labels in (open_source(path, Request()).coords["name"], stored):
        assert not labels._in_memory
        assert labels[::7].values.tolist() == names[::7].tolist()


def test_text_is_what_zarr_reads_and_damage_is_named(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(11, 3), chunks=(4, 2), dtype=str, fill_value="none")
    array[:4], array[8:] = np.resize(["é", "", "a b", "日本"], (4, 3)), "last"  # the chunks between are never written
    reader = ZarrReader(array, Packing(np.dtype(object), {}), "a.zarr")

    def read(rows):
        return reader.read((rows, slice(0, 3)), np.empty(array.oindex[rows].shape, object)).tolist()

    for rows in (slice(0, 11), slice(3, 9), np.array([1, 5, 10])):
        assert read(rows) == array.oindex[rows].tolist()
    chunk = tmp_path / "a.zarr/c/2/1"
    for damaged in (chunk.read_bytes()[:-3], numcodecs.Zstd().encode(b"\x01\0\0\0\xff\xff\0\0a")):
        chunk.write_bytes(damaged)
        with pytest.raises(InputError, match=r"c/2/1 is damaged"):
            reader.read((slice(0, 11), slice(0, 3)), np.empty((11, 3), object))


def tiny_chunks(path, **options):
    data = np.random.default_rng(0).integers(1, 1000, (203, 7, 5)).astype(options.pop("dtype", "f4"))
    zarr.create_array(path, data=data, chunks=(3, 4, 2), **options)
    return data


@pytest.mark.parametrize(
    "options",
    [
        {"compressors": ZstdCodec(checksum=True)},
        {"zarr_format": 2, "compressors": numcodecs.Zstd(), "order": "F", "dtype": ">i2"},
    ],
)
def test_tiny_chunks_are_decoded_together(tmp_path, monkeypatch, options):
    data = tiny_chunks(tmp_path, **options)
    reader = ZarrReader(zarr.open_array(tmp_path), Packing(data.dtype, {"scale_factor": 0.5}), "tiny")
    monkeypatch.setattr(reader, "_fill", None)
    rows, columns = np.array([200, 5, 6, 90]), np.array([4, 0, 1])
    for index in [(slice(1, 203), slice(0, 7), slice(1, 5)), (rows, slice(2, 6), columns)]:
        expected = data[index[0]][:, index[1]][:, :, index[2]] / 2
        np.testing.assert_array_equal(reader.read(index, np.empty(expected.shape, reader.dtype)), expected)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-1], lambda b: b[:8], lambda b: b"", lambda b: b + b, lambda b: numcodecs.Zstd().encode(bytes(92))],
)
def test_one_damaged_chunk_among_tiny_ones_is_named(tmp_path, damage):
    tiny_chunks(tmp_path)
    chunk = tmp_path / "c/20/0/1"
    chunk.write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(InputError, match="c/20/0/1 is damaged"):
        values(tmp_path)


def large_chunks(path, **options):
    """Of 1.2 MB each. The array ends a third of the way into the last."""
    data = np.random.default_rng(0).random((4000, 20, 5), "f4")
    zarr.create_array(path, data=data, chunks=(3000, 20, 5), **options)
    return data


@pytest.mark.parametrize(
    "options", [{"compressors": ZstdCodec(checksum=True)}, {"zarr_format": 2, "compressors": numcodecs.Zstd(19)}]
)
def test_the_start_of_a_chunk_is_decoded_in_place(tmp_path, monkeypatch, options):
    data = large_chunks(tmp_path, **options)
    reader = ZarrReader(zarr.open_array(tmp_path), Packing(data.dtype, {}), "large")

    def check(rows, columns=slice(0, 20)):
        index = (rows, columns, slice(0, 5))
        np.testing.assert_array_equal(reader.read(index, np.empty_like(data[index])), data[index])

    check(slice(1, 3500))
    check(slice(0, 4000), slice(0, 19))
    check(np.array([0, 2, 3000]))
    monkeypatch.setattr(reader, "_decode", None)
    check(slice(3000, 4000))
    check(slice(0, 7))


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-1],
        lambda b: b[:-4],
        lambda b: b[:-5],
        lambda b: b + b[:20],
        lambda b: b[:9000] + bytes(8) + b[9008:-2],
        lambda b: b[:1000],
        lambda b: b"",
        lambda b: b + b,
        lambda b: b[:9000] + bytes(8) + b[9008:],
        lambda b: numcodecs.Zstd().encode(bytes(400_000)),
    ],
)
def test_damage_to_a_partly_read_chunk_is_named(tmp_path, damage):
    large_chunks(tmp_path, compressors=ZstdCodec(checksum=True))
    chunk = tmp_path / "c/1/0/0"
    chunk.write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(InputError, match="c/1/0/0 is damaged"):
        values(tmp_path)


def with_counted_dates(folder, counts, units, **attrs):
    root = zarr.create_group(folder / "in.zarr")
    root.create_array("x", shape=(len(counts), 2), dtype="f4", dimension_names=("time", "sensor"))
    root.create_array("time", data=counts, dimension_names=["time"], attributes={"units": units, **attrs})
    return open_source(folder / "in.zarr", Request()).coords["time"]


@pytest.mark.parametrize(
    ("dtype", "unit", "first"), [("i4", "seconds", -(2**31)), ("i8", "hours", -99_999), ("i8", "nanoseconds", 2**60)]
)
def test_many_counted_dates(dtype, unit, first, tmp_path):
    counts = (first + np.random.default_rng(0).integers(0, min(abs(2 * first), 2**33), 100_000)).astype(dtype)
    step = pd.Timedelta(1, unit).to_timedelta64()
    expected = np.datetime64("2001-02-03T04:00", "ns") + counts.astype("i8") * step
    if dtype == "i8":
        counts[70_000], expected[70_000] = np.iinfo("i8").min, "NaT"
    dates = with_counted_dates(tmp_path, counts, f"{unit} since 2001-02-03 04:00", calendar="proleptic_gregorian")
    assert "units" not in dates.attrs and dates.encoding["calendar"] == "proleptic_gregorian"
    for part in (slice(None), slice(5, 60_000), slice(9, 10), [3, 1]):
        np.testing.assert_array_equal(dates[part].values, expected[part], strict=True)


@pytest.mark.slow
def test_counts_too_large_for_a_float_give_the_dates_that_xarray_does(tmp_path):
    counts = np.arange(100_003) * 10**6 + 63 * 10**15 + np.arange(100_003) % 5
    dates = with_counted_dates(tmp_path, counts, "microseconds since 0001-01-01")
    np.testing.assert_array_equal(dates.values, xr.open_zarr(tmp_path / "in.zarr", consolidated=False).time.values)


@pytest.mark.filterwarnings("ignore:Unable to decode time axis")
@pytest.mark.parametrize("stray", [10**10, 10**17])
def test_a_stray_count_among_many_dates_is_named(stray, tmp_path):
    counts = np.arange(100_000)
    counts[500] = stray
    with pytest.raises(InputError, match=f"'time' holds counts from 0 to {stray:,}"):
        with_counted_dates(tmp_path, counts, "seconds since 2001-01-01").to_numpy()
