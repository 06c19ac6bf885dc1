"""The date that each sample is valid for."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import pipeline
from pipeline.errors import InputError, PipelineWarning
from pipeline.labels.layout import arrange
from pipeline.labels.times import day_of_year_in, sample_dates
from pipeline.settings import Mathematics
from pipeline.sources.arrays import from_object
from tests.reference import assert_matches, reference, sea

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def seasonal(steps=48):
    data = sea(steps)
    return (data + 20 * np.cos(data.time.dt.month * np.pi / 6)).rename("sst")


def anomalies(data):
    return data.groupby("time.month") - data.groupby("time.month").mean()


def stamped_at_the_end(data, calendar="standard"):
    edges = xr.date_range("2000-01-01", periods=len(data) + 1, freq="MS", calendar=calendar).values
    dataset = data.assign_coords(time=("time", edges[1:], {"bounds": "edges"})).to_dataset()
    dataset.time.encoding["units"] = "days since 2000-01-01"
    return dataset.assign(edges=(("time", "side"), np.c_[edges[:-1], edges[1:]]))


def dates_of(data, **settings):
    data = arrange(from_object(data), Mathematics(**settings))
    found = sample_dates(data.labels(data.layout.sample_dims))[1]
    return xr.DataArray(found).dt.strftime("%Y-%m-%d").values.tolist()


@pytest.mark.parametrize(
    ("values", "attrs", "expected"),
    [
        ([0, 1, 13.5], {"units": "months since 1999-12-01"}, ["1999-12-01", "2000-01-01", "2001-01-16"]),
        ([-1, 0, 1], {"units": "months since 2001-01-31"}, ["2000-12-31", "2001-01-31", "2001-02-28"]),
        ([0.5, 1.5, 2.5], {"units": "months since 1960-1-1", "calendar": "360"}, [f"1960-0{m}-16" for m in "123"]),
        (np.float32([0, 7 / 12, 1]), {"units": "years since 0850-01-01"}, ["0850-01-01", "0850-08-01", "0851-01-01"]),
        (
            [0, 59, 60],
            {"units": "days since 2000-01-01", "calendar": "noleap"},
            ["2000-01-01", "2000-03-01", "2000-03-02"],
        ),
    ],
)
def test_counts_from_a_date(values, attrs, expected):
    assert dates_of(sea(3).assign_coords(time=("time", values, attrs))) == expected


@pytest.mark.parametrize("form", ["object", "a.nc", "a.zarr"])
def test_months_since_in_selections_and_anomalies(tmp_path, form):
    data = seasonal()
    given = data.assign_coords(time=("time", np.arange(48) + 0.5, {"units": "months since 2000-01-01"}))
    if form != "object":
        (given.to_netcdf if form == "a.nc" else given.to_zarr)(tmp_path / form)
        given = tmp_path / form
    settings = {"select": {"time": {"stop": 2002}}, "anomalies": "month", "output": tmp_path / "out.zarr"}
    assert_matches(pipeline.fit(given, n_components=2, **settings), reference(anomalies(data[:36]), 2))
    assert pipeline.plan(given, select={"time": {"start": 0, "stop": 10}}).n_samples == 10


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_a_mean_stamped_at_its_end_belongs_to_its_own_month(tmp_path, calendar):
    data = seasonal()
    stamped_at_the_end(data, calendar).to_netcdf(path := tmp_path / "a.nc")
    for rules, kept in (({"time.month": [1]}, data[::12]), ({"time": {"start": 2001, "stop": 2001}}, data[12:24])):
        assert_matches(pipeline.fit(path, select=rules, n_components=2), reference(kept, 2))
    model = pipeline.fit(path, anomalies="month", n_components=36, output=tmp_path / "out.zarr")
    np.testing.assert_allclose(model.transform(data), model.dataset.scores, atol=1e-6)
    np.testing.assert_allclose(model.reconstruct().transpose(*data.dims), data, atol=1e-6)
    with pytest.warns(PipelineWarning, match="lacks its bounds"):
        model.transform(xr.load_dataset(path).sst)


def test_a_result_without_a_calendar_goes_on_using_the_stamps(tmp_path):
    dataset = stamped_at_the_end(seasonal())
    model = pipeline.fit(dataset.sst, anomalies="month", n_components=2, output=tmp_path / "out.zarr")
    scores, group = model.dataset.scores.values, zarr.open_group(tmp_path / "out.zarr")
    stored = json.loads(group.attrs["regression"])
    group.attrs["regression"] = json.dumps({key: stored[key] for key in ("groups", "time_origin")})
    np.testing.assert_allclose(pipeline.load(tmp_path / "out.zarr").transform(dataset), scores, atol=1e-8)


@pytest.mark.parametrize("form", ["valid_time", "months", "days"])
def test_a_forecast_loses_the_climatology_of_its_valid_time(form):
    data = seasonal()
    model = pipeline.fit(data, anomalies="month", n_components=2)
    rows = xr.DataArray(np.arange(12)[:, None] + np.arange(4), dims=("init", "lead"))
    forecast = data.isel(time=rows).rename(time="valid_time").assign_coords(init=data.time.values[:12])
    leads = {"months": ("lead", np.arange(4), {"units": "months"}), "days": pd.to_timedelta([5, 35, 65, 95], "D")}
    if form in leads:
        forecast = forecast.drop_vars("valid_time").assign_coords(lead=leads[form])
    np.testing.assert_allclose(model.transform(forecast), model.dataset.scores.values[rows], atol=1e-8)
    np.testing.assert_allclose(model.transform(forecast.isel(lead=2)), model.dataset.scores[2:14], atol=1e-8)


def test_a_lead_without_units_draws_a_warning():
    with pytest.warns(PipelineWarning, match="'lead' has no units"):
        dates_of(sea(3).expand_dims(lead=[1, 2]), sample_dims=["time", "lead"])


def days(calendar, year=2001):
    return xr.date_range(f"{year}-01-01", f"{year + 1}-01-01", calendar=calendar, use_cftime=True)[:-1]


@pytest.mark.parametrize(
    ("own", "fitted", "expected"),
    [
        (days("360_day"), "standard", {1: 1, 180: 182, 360: 365}),
        (days("standard", 2000), "360_day", {1: 1, 183: 180, 366: 360}),
        (days("standard", 2000), "noleap", {59: 59, 60: 59, 61: 60, 366: 365}),
        (days("noleap"), "all_leap", {59: 59, 60: 61, 365: 366}),
    ],
)
def test_days_of_the_year_across_calendars(own, fitted, expected):
    found = day_of_year_in(fitted, xr.Variable("time", own.values))
    assert {day: found[day - 1] for day in expected} == expected


def test_a_360_day_run_loses_the_climatology_of_the_same_season():
    def cycle(dates):
        share = (dates.dayofyear - 0.5) / dates.dayofyear.max()
        return xr.DataArray(np.outer(100 * np.sin(2 * np.pi * share), [1, 0.5]), {"time": dates}, ("time", "x"))

    observed = xr.concat([cycle(days("standard", year)) + year % 2 - 0.5 for year in (2001, 2002)], "time")
    model = pipeline.fit(observed, anomalies="dayofyear", n_components=1)
    with pytest.warns(PipelineWarning, match="360_day"):
        assert abs(model.transform(cycle(days("360_day")))).max() < 1  # half a day of the cycle; five days would be 9


def test_a_trend_is_extended_nearby_but_not_far_or_without_dates():
    data = sea()
    model = pipeline.fit(data, detrend=True, n_components=2)
    assert model.transform(data.assign_coords(time=data.time + pd.Timedelta(days=1827))).shape == (60, 2)
    with pytest.warns(PipelineWarning, match="trend is extended 100 years"):
        model.transform(data.assign_coords(time=pd.date_range("1900", periods=60, freq="MS")))
    with pytest.raises(InputError, match="new data has none"):
        model.transform(data.drop_vars("time"))


@pytest.mark.parametrize(
    ("rules", "period"),
    [
        ({"time": {"start": "2000-07"}}, [2000, 2003]),
        ({"time.year": [2000, 2003]}, [2000, 2003]),
        (None, [1991, 2002]),
    ],
)
def test_a_base_period_that_the_samples_do_not_cover(rules, period):
    with pytest.warns(PipelineWarning, match="only part of base_period"):
        pipeline.plan(sea(), anomalies="month", base_period=period, select=rules)


@pytest.mark.parametrize("rules", [{"time.season": "JJA"}, {"time": {"start": 2001}}, {"lat": [0, 20]}])
def test_a_selection_that_leaves_the_base_period_whole(rules):
    assert pipeline.plan(sea(), anomalies="month", base_period=[2001, "2003-12"], select=rules).n_samples
