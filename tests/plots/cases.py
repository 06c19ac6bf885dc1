"""Small inputs of every shape that has its own way of being drawn, each with the settings of its fit."""

import numpy as np
import xarray as xr

from tests.reference import low_rank, sea

HOSTILE = ["$x^$ and $", "<script>document.title='run'</script>", "_hidden", "\\$5 & \x07bell", '東京 "quoted"']


def table(samples=40, features=6):
    coords = {
        "sample": [f"s{i}" for i in range(samples)],
        "feature": [f"f{i}" for i in range(features)],
        "group": ("sample", np.array(["a", "b", "c"])[np.arange(samples) % 3]),
    }
    return xr.DataArray(low_rank(samples, features, mean=0), coords, ("sample", "feature"), name="x")


def hostile():
    data = table(20, 5).assign_coords(
        sample=[f"{HOSTILE[i % 5]}{i}" for i in range(20)], feature=HOSTILE, group=("sample", HOSTILE * 4)
    )
    return data.rename("<img src=x onerror=alert(1)>").assign_attrs(units="$^$<b>")


def levels():
    data = sea(30) * xr.DataArray([1, 5, 2], {"level": ("level", [850, 500, 200], {"units": "hPa"})})
    return data.rename("z")


def curvilinear():
    """Tilted, and across the date line."""
    data = sea(30).drop_vars(["lat", "lon"]).rename(lat="y", lon="x")
    y, x = np.mgrid[:7, :12]
    return data.assign_coords(lat=(("y", "x"), 4.0 * y + x), lon=(("y", "x"), (150.0 + 6 * x - y + 180) % 360 - 180))


def cases():
    field = sea(30)
    days = xr.date_range("2000-01-01", periods=30, freq="MS", calendar="360_day", use_cftime=True)
    ensemble = xr.concat([sea(20, seed=seed) for seed in range(3)], "member")
    spectrum = xr.DataArray(
        low_rank(30, 90),
        {"wavelength": ("wavelength", np.linspace(400, 900, 90), {"units": "nm"})},
        ("sample", "wavelength"),
    )
    return {
        "field": (field, {"weights": "coslat"}),
        "descending latitude, transposed": (field.isel(lat=slice(None, None, -1)).transpose("lon", "time", "lat"), {}),
        "across Greenwich": (field, {"select": {"lon": {"start": 270, "stop": 60}}}),
        "360-day calendar": (field.assign_coords(time=days), {"anomalies": "month"}),
        "curvilinear": (curvilinear(), {}),
        "levels": (levels(), {}),
        "section": (levels().isel(lon=0), {}),
        "stacked features": (field.stack(cell=("lat", "lon")), {}),
        "stacked samples": (ensemble.stack(run=("member", "time")), {"sample_dims": "run"}),
        "several sample dimensions": (ensemble, {"sample_dims": ["member", "time"]}),
        "several variables": (
            xr.Dataset({"sst": field, "z": levels(), "index": field.isel(lat=0, lon=0, drop=True)}),
            {"variables": ["sst", "z", "index"]},
        ),
        "a number for each variable": (table().to_dataset("feature"), {}),
        "spectrum": (spectrum, {}),
        "table": (table(), {"scale": "std"}),
        "wide table": (table(20, 70), {}),
        "bare images": (low_rank(30, 48).reshape(30, 8, 6), {}),
        "bare, with an empty sample": (np.vstack([low_rank(30, 8), np.full(8, np.nan)]), {}),
        "hostile labels": (hostile(), {}),
    }
