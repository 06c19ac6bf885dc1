import os
import shutil

import pytest
import xarray as xr
import xxhash
import zarr

from pipeline.core.location import Location
from pipeline.sources import open_source
from pipeline.sources.source import Request, Source
from tests.reference import sea, store

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def fingerprint(path):
    return open_source(path, Request()).fingerprint()


@pytest.mark.parametrize(("zarr_format", "file"), [(2, ".zattrs"), (3, "zarr.json")])
def test_metadata_counts_even_if_its_size_and_time_stay(tmp_path, zarr_format, file):
    path = store(sea(4), tmp_path / "a.zarr", {}, zarr_format=zarr_format)
    seen = []
    for scale in (2, 2, 3):
        zarr.open_array(path / "sst").attrs["scale_factor"] = scale
        os.utime(path / "sst" / file, (0, 0))
        seen.append(fingerprint(path))
    assert seen[0] == seen[1] != seen[2]


def test_each_group_and_each_copy_is_another_input(tmp_path):
    tree = xr.DataTree.from_dict({name: sea(4).to_dataset() for name in "ab"})
    tree.to_netcdf(tmp_path / "a.nc", engine="netcdf4")
    shutil.copy2(tmp_path / "a.nc", tmp_path / "copy.nc")
    tree.to_zarr(tmp_path / "a.zarr")
    shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path / "a.zarr")
    paths = [tmp_path / file / group for file in ("a.nc", "copy.nc", "a.zarr", "a.zip") for group in "ab"]
    assert len(set(map(fingerprint, paths))) == 8


def test_the_shorter_fingerprint_of_an_older_result_is_recognised(tmp_path):
    (path := tmp_path / "a.nc").touch()
    source = Source("a", {}, {}, files=(Location.of(path),))
    os.utime(path, ns=(0, 5))
    older = xxhash.xxh3_128_hexdigest(b"0  0 5")  # the file's number, its name below itself, its size and its time
    assert source.has_fingerprint(older)
    os.utime(path, ns=(0, 6))
    assert not source.has_fingerprint(older)
