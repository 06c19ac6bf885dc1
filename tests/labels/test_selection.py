import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pipeline
from pipeline.errors import InputError, PipelineWarning, SettingsError
from pipeline.labels.matching import match_labels
from pipeline.labels.selection import select
from pipeline.sources.arrays import from_object
from tests.reference import assert_matches, reference, sea, store

MONTHS = pd.date_range("2000-01-01", periods=36, freq="MS") + pd.Timedelta(days=14)
NAMES = ["007", "NA", "New York", "a,b", "e"]


def picked(labels, rule, name="x", part=""):
    """The positions that a rule leaves."""
    source = from_object(xr.DataArray(np.arange(len(labels)), {name: labels}, name, name="position"))
    return np.atleast_1d(select(source, {name + part: rule}).fields["position"].read()).tolist()


def calendar(name, start="2000"):
    return xr.date_range(f"{start}-01-01", periods=36, freq="MS", calendar=name, use_cftime=True)


@pytest.mark.parametrize(
    ("labels", "rule", "expected"),
    [
        ([10, 20, 30, 40], {"start": 15, "stop": 30}, [1, 2]),
        ([40, 30, 20, 10], {"start": 15, "stop": 30}, [1, 2]),
        ([10, 20, 30, 40], {"start": 30, "stop": 15}, [1, 2]),
        ([10, 20, 30, 40], {"stop": 20}, [0, 1]),
        ([10, 20, 30, 40], [40, "10"], [0, 3]),
        (np.float32([0.1, 0.2, 0.3, 0.4]), {"start": 0.1, "stop": 0.3}, [0, 1, 2]),
        (np.float32([0.1, 0.2, 0.3, 0.4]).astype(float), {"start": 0.1, "stop": 0.3}, [0, 1, 2]),
        (np.float32([0.1, 0.2, 0.3, 0.4]), 0.3, [2]),
        (np.float32(16e6 + np.arange(4)), {"start": 16e6 + 2}, [2, 3]),
        (np.array([2**53, 2**53 + 1]), [2**53 + 1], [1]),
        (NAMES, ["NA", "007"], [0, 1]),
        (np.array(NAMES, "T"), {"start": "a,b", "stop": "NA"}, [1, 2, 3]),
        (np.array(NAMES, "S"), "e", [4]),
        (["1", "1", "2", "2", "X"], {"start": 2, "stop": 1}, [0, 1, 2, 3]),
        (["1", "10", "22", "3", "X", "26"], {"start": 1, "stop": 22}, [0, 1, 2, 3]),
        (["chr1", "chr10", "chrX", "chr2"], {"start": 1, "stop": 22}, [0, 1, 3]),
        (["chr1", "chr10", "chr2"], {"stop": "chr2"}, [0, 2]),
        (["21", "22", "X", "Y"], {"start": 22, "stop": "X"}, [1, 2]),
        (["TRUE", "FALSE", "true"], [True], [0, 2]),
        (pd.to_timedelta([0, 12, 24, 48], "h"), {"start": "12h", "stop": "1 day"}, [1, 2]),
        (pd.to_timedelta([0, 12, 24, 48], "h"), "2 days", [3]),
    ],
)
def test_labels_and_ranges(labels, rule, expected):
    assert picked(labels, rule) == expected


@pytest.mark.parametrize("dates", [MONTHS, calendar("360_day"), calendar("noleap")], ids=["standard", "360", "365"])
@pytest.mark.parametrize(
    ("part", "rule", "expected"),
    [
        ("", {"start": 2001, "stop": 2001}, range(12, 24)),
        ("", {"start": "2001-03", "stop": "2000-11"}, range(10, 15)),
        ("", {"start": "2000-02-01", "stop": "2000-12-31"}, range(1, 12)),
        ("", {"start": 2002, "stop": 9999}, range(24, 36)),
        ("", {"stop": "2000-02"}, [0, 1]),
        ("", ["2001-02", "2000-01"], [0, 13]),
        (".month", [12, 1], [0, 11, 12, 23, 24, 35]),
        (".month", {"start": 12, "stop": 1}, [0, 11, 12, 23, 24, 35]),
        (".season", "JJA", [5, 6, 7, 17, 18, 19, 29, 30, 31]),
        (".year", {"start": 2001, "stop": 2000}, range(24)),
        (".year", [1999, 2000], range(12)),
    ],
)
def test_dates(dates, part, rule, expected):
    assert picked(dates, rule, "time", part) == list(expected)


def test_dates_that_are_early_unsorted_or_unknown():
    assert picked(calendar("noleap", "0001"), {"start": 2, "stop": 2}) == list(range(12, 24))
    assert picked(pd.to_datetime(["2003", None, "2001", "2002"]), {"start": 2002}) == [0, 3]


@pytest.mark.parametrize(
    ("labels", "rule", "expected"),
    [
        ([0, 90, 180, 270], {"start": 90, "stop": 0}, [1, 2, 3, 0]),
        ([0, 90, 180, 270], {"start": -180, "stop": 180}, [2, 3, 0, 1]),
        ([-180, -90, 0, 90], {"start": 90, "stop": 270}, [3, 0, 1]),
        ([0, 90, 180, 270], [-90, 360], [0, 3]),
        (np.float32([-1e-7, 90, 359.9]), [0, -0.1], [0, 2]),
    ],
)
def test_longitudes(labels, rule, expected):
    assert picked(labels, rule, "lon") == expected


@pytest.mark.parametrize("start", [-90, 270])
@pytest.mark.parametrize("signed", [False, True])
def test_a_region_across_the_meridian_is_the_same_on_either_grid(start, signed):
    data = sea()
    given = data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon") if signed else data
    model = pipeline.fit(given, select={"lon": {"start": start, "stop": 40}}, n_components=3)
    assert_matches(model, reference(data.sel(lon=[270, 300, 330, 0, 30]), 3))
    assert model.dataset.lon.values.tolist() == [-90, -60, -30, 0, 30]
    np.testing.assert_allclose(model.transform(data), model.dataset.scores, atol=1e-8)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"latt": 0}, "Did you mean 'lat'"),
        ({"lat": 5}, "names 5, which 'lat' lacks. It runs from -60.0 to 60.0"),
        ({"lat": "north"}, "names north"),
        ({"lat": {"start": 70, "stop": 80}}, "leaves nothing of 'lat'"),
        ({"lat": {"start": "south"}}, "must be numbers"),
        ({"lat": {"from": 0}}, "start and stop, or file"),
        ({"lat.month": 1}, "'lat' has no 'month'"),
        ({"time.month": [12, 13]}, "13, which is no month"),
        ({"time.season": ["DJF", "summer"]}, "summer, which is no season"),
        ({"time": ["2000-01", "1990-01"]}, "names 1990-01"),
        ({"time": {"start": "soon"}}, "Cannot select from 'time'"),
        ({"level": 850}, "names 850"),
        ({"level": {"start": 600}}, "which is 500"),
        ({"time": {"file": "absent.txt"}}, "Cannot read the IDs"),
    ],
)
def test_rules_that_cannot_be_met(rules, message):
    with pytest.raises(SettingsError, match=message):
        pipeline.plan(sea().assign_coords(level=500), select=rules)


def test_the_extent_is_printed_and_a_scalar_label_is_accepted():
    plan = pipeline.plan(sea().assign_coords(level=500), select={"level": 500, "lat": {"start": -25, "stop": 25}})
    assert {"Selected level: 500", "Selected lat: 3 labels from -20.0 to 20.0"} <= set(plan.notes)


@pytest.mark.parametrize(
    "text",
    [
        "007\nNA\nNew York",
        "\ufeffNew York\r\n\r\n 007 \r\nNA\r\nNA\r\n",
        "# kept after quality control\nsample\n007\nNA\nNew York\n",
        '"x"\n"007"\n"NA"\n"New York"\n',
        '"","x"\n"1","007"\n"2","NA"\n"3","New York"\n',
        "#FID\tIID\ne\t007\nf\tNA\nf\tNew York\n",
        "id;age;town\n007;3;e\nNA;4;f\nNew York;5;g\n;;\n",
    ],
)
def test_files_of_ids_as_people_save_them(tmp_path, text):
    (tmp_path / "keep").write_bytes(text.encode())
    assert picked(NAMES, {"file": tmp_path / "keep"}, "sample") == [0, 1, 2]


def test_files_of_numbers_dates_and_families(tmp_path):
    file = tmp_path / "keep"
    for labels, text in (
        ([1, 2, 3, 4], "id\n2\n4\n"),
        ([1, 2, 3, 4], "1  2\n1  4\n"),
        (MONTHS, "2000-02-15\n2000-04-15 00:00\n"),
        (["a_1", "a_2", "b_1", "b_2"], "a 2\nb 2\n"),
        (["a", "a,b", "b", "c,d"], "a,b\nc,d\n"),
    ):
        file.write_text(text)
        assert picked(labels, {"file": file}) == [1, 3], text


def test_ids_that_the_data_lacks_are_named(tmp_path):
    file = tmp_path / "keep"
    file.write_text("7\nNA\ne\n")
    with pytest.warns(PipelineWarning, match=r"lacks 1 of the IDs in .*: 7\."):
        assert picked(NAMES, {"file": file}) == [1, 4]
    for content, message in (
        (b"p\nq\n", "none of the IDs"),
        (b"\n", "holds no IDs"),
        (b"e NA z\n", "Several columns"),
        ("NA\ne\n".encode("utf-16"), "as UTF-8"),
    ):
        file.write_bytes(content)
        with pytest.raises(SettingsError, match=message):
            picked(NAMES, {"file": file})


@pytest.mark.parametrize("format", ["zarr", "nc"])
def test_chunks_outside_are_never_read(tmp_path, format):
    """They are damaged, so that reading one would stop the fit."""
    data, path = sea(24, land=False), tmp_path / f"a.{format}"
    outside = [(time, lon) for time in range(8) for lon in range(4) if time % 4 in (1, 2) or lon in (1, 2)]
    if format == "zarr":
        store(data, path, {"time": 3, "lon": 3})
        for time, lon in outside:
            (path / f"sst/c/{time}/0/{lon}").write_bytes(b"damaged")
    else:
        data.to_netcdf(path, encoding={"sst": {"chunksizes": (3, 7, 3), "fletcher32": True}})
        stored = path.read_bytes()
        for time, lon in outside:
            stored = stored.replace(data.values[3 * time, 0, 3 * lon].tobytes(), bytes(8))
        path.write_bytes(stored)
    with pytest.raises(InputError, match=rf"a\.{format}"):
        pipeline.fit(path)
    model = pipeline.fit(path, select={"time.month": [12, 1, 2], "lon": {"start": -90, "stop": 40}}, n_components=2)
    assert_matches(model, reference(data.sel(time=data.time.dt.season == "DJF", lon=[270, 300, 330, 0, 30]), 2))


@pytest.mark.parametrize("kind", ["U", "T", "S", "O"])
def test_text_labels_match_whatever_their_type(kind):
    wanted, offered = xr.Variable("x", np.array(["b", "z", "a"], "T")), xr.Variable("x", np.array(["a", "b"], kind))
    assert match_labels("x", wanted, offered).tolist() == [1, -1, 0]


def test_a_mask_is_not_taken_for_the_labels_0_and_1():
    with pytest.raises(SettingsError, match="not a mask"):
        picked([0, 1, 2, 3], [False, False, True, True])


def test_the_step_of_a_slice():
    model = pipeline.fit(sea(), select={"time": slice("2001", None, 3), "lon": slice(None, None, 2)}, n_components=2)
    assert_matches(model, reference(sea()[12::3, :, ::2], 2))
    with pytest.raises(SettingsError, match="step"):
        pipeline.plan(sea(), select={"lat": slice(None, None, -1)})


def test_degrees_are_not_taken_for_positions():
    data = sea().drop_vars("lat").assign_coords(latitude=("lat", sea().lat.values))
    with pytest.raises(SettingsError, match="select by latitude"):
        pipeline.plan(data, select={"lat": {"start": -20, "stop": 20}})
    with pytest.warns(PipelineWarning, match="counts its positions"):
        assert pipeline.plan(data, select={"lat": {"start": 0, "stop": 2}}).n_features == 36
