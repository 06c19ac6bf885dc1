"""What marks a gap is the same in every format."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from PIL import Image

import pipeline
from pipeline.errors import PipelineWarning
from pipeline.sources import open_source
from pipeline.sources.packing import Packing
from pipeline.sources.source import Request
from tests.reference import assert_matches, reference, sea

nan = np.nan


def read(data, name="v"):
    return open_source(data, Request()).fields[name].read()


def in_every_form(folder, stored, attrs):
    """The same numbers and attributes, as three files and as what xarray makes of them."""
    with netCDF4.Dataset(folder / "a.nc", "w") as file:
        file.createDimension("x", len(stored))
        variable = file.createVariable("v", stored.dtype, ("x",), fill_value=attrs.get("_FillValue"))
        variable.set_auto_maskandscale(False)
        variable.setncatts({key: value for key, value in attrs.items() if key != "_FillValue"})
        variable[:] = stored
    yield folder / "a.nc"
    yield xr.load_dataset(folder / "a.nc")
    yield xr.load_dataset(folder / "a.nc").chunk(2)
    yield xr.load_dataset(folder / "a.nc", decode_cf=False)
    yield xr.Dataset({"v": ("x", stored, attrs)})
    plain = {key: np.asarray(value).tolist() for key, value in attrs.items()}
    for version, names in ((2, {}), (3, {"dimension_names": ["x"]})):
        group = zarr.open_group(folder / f"{version}.zarr", mode="w", zarr_format=version)
        group.create_array("v", data=stored, attributes=plain | {"_ARRAY_DIMENSIONS": ["x"]}, **names)
        yield folder / f"{version}.zarr"


@pytest.mark.parametrize(
    ("stored", "attrs", "expected"),
    [
        (np.float32([-999, 0, 0.1, 7]), {"valid_range": [0, 0.1]}, [nan, 0, 0.1, nan]),
        (np.int16([-1, 0, 5]), {"valid_min": np.int16(0)}, [nan, 0, 5]),
        (np.uint8([255, 0, 100]), {"valid_max": np.uint8(100)}, [nan, 0, 100]),
        (np.int16([0, 1, 2]), {"_FillValue": np.int16(0)}, [nan, 1, 2]),
        (np.float64([-9, -8, 0]), {"_FillValue": -9.0, "missing_value": -8.0}, [nan, nan, 0]),
        (np.int16([0, 10, 100, 101]), {"valid_range": np.int16([10, 100]), "scale_factor": 0.1}, [nan, 1, 10, nan]),
        (np.int16([9, 10, 100]), {"valid_min": np.int16(10), "scale_factor": -0.5}, [nan, -5, -50]),
        # Limits in the unpacked values, as the NCEP reanalysis has them.
        (
            np.int16([-30000, -20000, 0]),
            {"valid_range": np.float32([185, 331]), "scale_factor": 0.01, "add_offset": 477.0},
            [nan, 277, nan],
        ),
        (np.int16([3, -7, -5]), {"_Unsigned": "true", "valid_range": np.int16([0, -6])}, [3, 65529, nan]),
    ],
)
@pytest.mark.filterwarnings("ignore:variable .v. has multiple fill values")
def test_the_same_marks_in_every_format(tmp_path, stored, attrs, expected):
    for number, data in enumerate(in_every_form(tmp_path, stored, attrs)):
        np.testing.assert_allclose(read(data), expected, rtol=1e-6, err_msg=f"form {number}")


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "i8", "f4", "f8"])
@pytest.mark.parametrize("scale", [1, 0.5])
def test_cells_that_were_never_written(tmp_path, dtype, scale):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 3)
        file.createVariable("v", dtype, ("x",))[:2] = [2, 4]
        file["v"].setncatts({"scale_factor": scale} if scale != 1 else {})
    for data in (tmp_path / "a.nc", xr.load_dataset(tmp_path / "a.nc")):
        np.testing.assert_array_equal(read(data), [2 * scale, 4 * scale, nan])


def test_every_value_of_a_byte_is_a_number(tmp_path):
    xr.Dataset({"v": ("x", np.uint8([255, 0])), "w": ("x", np.int8([-127, 0]))}).to_netcdf(tmp_path / "a.nc")
    assert [read(tmp_path / "a.nc", name).tolist() for name in "vw"] == [[255, 0], [-127, 0]]


@pytest.mark.parametrize("limits", [[0, -1], "wide", [1, 2, 3]])
def test_a_range_that_makes_no_sense_marks_nothing(limits):
    assert Packing(np.dtype("i1"), {"valid_range": limits}).unpack(np.int8([-5, 5])).tolist() == [-5, 5]


def test_zarr_2_has_two_fill_values_and_a_bare_array_has_its_attribute(tmp_path):
    stored = np.float32([-1, -2, 0])
    zarr.create_array(tmp_path / "2.zarr", data=stored, fill_value=-1, zarr_format=2, attributes={"_FillValue": -2})
    np.testing.assert_array_equal(read(tmp_path / "2.zarr", "data"), [nan, nan, 0])
    zarr.create_array(tmp_path / "3.zarr", data=stored, attributes={"_FillValue": 0})
    np.testing.assert_array_equal(read(tmp_path / "3.zarr", "data"), [-1, -2, nan])


def test_a_packed_coordinate_in_zarr_2(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    attrs = {"_ARRAY_DIMENSIONS": ["lat"], "scale_factor": 0.25}
    group.create_array("lat", data=np.int16([-40, 0, 41]), fill_value=0, attributes=attrs)
    assert open_source(tmp_path / "a.zarr", Request()).coords["lat"].values.tolist() == [-10, 0, 10.25]


def test_limits_that_arithmetic_left_behind_are_ignored_with_a_warning():
    anomalies = (sea() - sea().mean("time")).assign_attrs(valid_min=0.0)
    with pytest.warns(PipelineWarning, match="outside its valid_min"):
        assert_matches(pipeline.fit(anomalies, n_components=2), reference(sea(), 2))


@pytest.mark.parametrize(
    ("stored", "tag"),
    [(np.uint8(255), "255"), (np.uint16(0), "0"), (np.float32(-9999), "-9999"), (np.finfo("f4").min, "-3.40282e+38")],
)
def test_the_no_data_value_of_a_geotiff(tmp_path, stored, tag):
    pixels = np.array([[1, stored], [3, 4]], stored.dtype)
    Image.fromarray(np.ones_like(pixels)).save(tmp_path / "0.tif")
    Image.fromarray(pixels).save(tmp_path / "1.tif", tiffinfo={42113: tag})
    np.testing.assert_array_equal(read(tmp_path, "image"), [[[1, 1], [1, 1]], [[1, nan], [3, 4]]])
