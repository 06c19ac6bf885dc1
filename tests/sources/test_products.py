"""Files as ERA5, WRF and ensembles come."""

import numpy as np
import pytest
import xarray as xr

import pipeline
from pipeline.errors import InputError
from tests.reference import assert_matches, coslat, reference, sea


def era5(data, final):
    is_final = xr.DataArray(np.arange(len(data)) < final, dims="time")
    both = xr.concat([data.where(is_final), data.where(~is_final)], "expver").assign_coords(expver=[1, 5])
    return both.transpose("time", ...)


def test_the_two_experiments_of_era5_are_one_record(tmp_path):
    data = sea(20)
    data[:10].to_netcdf(tmp_path / "a.nc")
    era5(data[10:], 6).to_netcdf(tmp_path / "b.nc")
    for given in (tmp_path, era5(data, 16), era5(data, 16).chunk(time=7)):
        assert_matches(pipeline.fit(given, n_components=2), reference(data, 2))
    final = pipeline.fit(tmp_path / "b.nc", select={"expver": 1}, n_components=2)
    np.testing.assert_allclose(final.dataset.explained_variance, reference(data[10:16], 2).variance, rtol=1e-6)


def test_other_experiments_stay_apart():
    assert pipeline.plan(era5(sea(20), 16).assign_coords(expver=[1, 2])).n_features == 2 * 84


def wrf(data):
    dims = ("Time", "south_north", "west_east")
    times = data.time.dt.strftime("%Y-%m-%d_%H:%M:%S").values.astype("S19")
    latitude = (dims, data.lat.broadcast_like(data).values, {"units": "degree_north"})
    return xr.Dataset({"T2": (dims, data.values), "Times": ("Time", times)}, {"XLAT": latitude})


def test_wrf_output_has_dates_and_one_grid(tmp_path):
    data = sea(48)
    wrf(data[24:]).to_netcdf(tmp_path / "a.nc")
    wrf(data[:24]).to_netcdf(tmp_path / "b.nc")
    kept = data[:36].groupby("time.month") - data[:36].groupby("time.month").mean()
    for given, rules in ((tmp_path, {"Time": {"stop": "2002-12"}}), (wrf(data), {"Times.year": [2000, 2001, 2002]})):
        model = pipeline.fit(given, select=rules, anomalies="month", weights="coslat", n_components=2)
        assert_matches(model, reference(kept, 2, weights=coslat(data)))
    wrf(data[23:25]).to_netcdf(tmp_path / "c.nc")
    with pytest.raises(InputError, match="overlap"):
        pipeline.plan(tmp_path)


@pytest.mark.parametrize("scalar", [False, True])
def test_a_file_for_each_member_and_period(tmp_path, scalar):
    members = [sea(12, seed=seed) for seed in range(3)]
    for number, data in enumerate(members):
        for name, part in (("z", data[: 4 + number]), ("a", data[4 + number :])):
            part = part.assign_coords(member=number) if scalar else part.expand_dims(member=[number])
            part.to_netcdf(tmp_path / f"{name}{9 - number}.nc")
    model = pipeline.fit(tmp_path, sample_dims=["member", "time"], n_components=2)
    assert_matches(model, reference(np.concatenate(members), 2))
    (tmp_path / "a8.nc").unlink()
    with pytest.raises(InputError, match="'time' has 5 entries"):
        pipeline.plan(tmp_path, sample_dims=["member", "time"])


def test_a_file_for_each_step_whose_time_has_another_name(tmp_path):
    data = sea(6).rename(time="valid_time")
    for step in range(6):
        data[step].to_netcdf(tmp_path / f"{6 - step}.nc")
    assert_matches(pipeline.fit(tmp_path, n_components=2), reference(data, 2))
