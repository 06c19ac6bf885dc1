"""Kilometres or miles? A change of units changes the modes, unless each feature is standardised."""

import numpy as np
import xarray as xr

import pipeline

random = np.random.default_rng(0)
kilometres = random.normal(60, 12, 2000)
minutes = 0.4 * kilometres + random.normal(30, 8, 2000)


def first_mode(distance: np.ndarray, scale: str) -> np.ndarray:
    trips = xr.DataArray(np.column_stack([distance, minutes]), {"feature": ["distance", "time"]}, ("trip", "feature"))
    return pipeline.fit(trips, n_components=1, scale=scale).dataset.components.sel(mode=1).values


turned = {}
for scale in ("none", "std"):
    metric, imperial = first_mode(kilometres, scale), first_mode(kilometres / 1.609344, scale)
    turned[scale] = np.degrees(np.arccos(min(abs(metric @ imperial), 1)))
    print(f"scale: {scale:4}  km {metric.round(3)}  miles {imperial.round(3)}  {turned[scale]:.1f}° apart")

assert turned["none"] > 15
assert turned["std"] < 1e-3
