"""Fits that cover the kinds of preparation, for every analysis to be tried on."""

import numpy as np
import xarray as xr

from tests.reference import sea


def gappy(field, share=0.03):
    return field.where(np.random.default_rng(1).random(field.shape) > share)


def seasonal():
    field = sea()
    cycle = np.sin(field.time.dt.month) * field.lon / 100 + xr.DataArray(np.arange(60) / 30, dims="time")
    return (field + cycle).rename("sst").assign_attrs(field.attrs)


def two_variables():
    field = sea().where(lambda each: each.time != each.time[7])
    wind = sea(seed=1, land=False).isel(lon=0, drop=True).where(field.notnull().any(("lat", "lon")))
    return xr.Dataset({"sst": field.transpose("lon", "time", "lat"), "wind": wind.assign_attrs(units="m/s")})


def genotypes():
    random = np.random.default_rng(0)
    calls = random.binomial(2, random.uniform(0.1, 0.9, (4, 90)).repeat(10, axis=0)).astype(np.int8)
    calls[random.random(calls.shape) < 0.02], calls[:, 5] = -1, 2
    return calls


CASES = {
    "weights": (sea, {"weights": "coslat"}),
    "two variables": (two_variables, {"scale": "std"}),
    "regression": (seasonal, {"anomalies": "month", "base_period": [2000, 2002], "detrend": True, "scale": "std"}),
    "uncentred": (sea, {"center": False}),
    "uncentred anomalies": (seasonal, {"center": False, "anomalies": "month", "base_period": [2000, 2001]}),
    "uncentred trend": (seasonal, {"center": False, "detrend": True}),
    "mean": (lambda: gappy(seasonal()), {"missing": "mean", "anomalies": "season"}),
    "drop": (lambda: gappy(seasonal(), 0.003), {"missing": "drop", "detrend": True}),
    "iterate": (lambda: gappy(sea()), {"missing": "iterate", "weights": "coslat"}),
    "genotypes": (genotypes, {"scale": "binomial", "missing": "mean"}),
    "sample dimensions": (lambda: sea(land=False), {"sample_dims": ["lat", "time"], "select": {"time.month": [1, 2]}}),
}
