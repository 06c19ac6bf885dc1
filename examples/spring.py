"""A weight bounces on a spring, filmed by three noisy cameras. Six coordinates turn out to be one."""

import numpy as np
import xarray as xr

import pipeline

FRAMES, NOISE = 72_000, 0.1  # ten minutes at 120 frames a second; the noise of each coordinate

random = np.random.default_rng(0)
seconds = np.arange(FRAMES) / 120
stretch = np.cos(2 * np.pi * 0.7 * seconds)
view = random.standard_normal((3, 2))  # how the spring's axis looks to each camera
film = xr.DataArray(
    stretch[:, None, None] * view + NOISE * random.standard_normal((FRAMES, 3, 2)),
    {"time": seconds, "camera": ["A", "B", "C"], "axis": ["x", "y"]},
)

modes = pipeline.fit(film, n_components=6).dataset
variance = modes.explained_variance.values

# The other five modes hold only noise, and the first holds as much noise as each of them.
noise = variance[1:].mean()
measured, expected = (variance[0] - noise) / noise, stretch.var() * (view**2).sum() / NOISE**2
agreement = abs(np.corrcoef(modes.scores.sel(mode=1), stretch)[0, 1])
covariance = np.cov(modes.scores.values.T)
off_diagonal = np.abs(covariance - np.diag(np.diag(covariance))).max()

print(f"Mode 1 holds {modes.explained_variance_ratio[0]:.1%} of the variance.")
print(f"Its scores follow the spring with a correlation of {agreement:.4f}.")
print(f"The signal-to-noise ratio is {measured:.1f}; the simulation's is {expected:.1f}.")
print(f"The largest covariance between two modes' scores is {off_diagonal:.0e}.")

assert modes.explained_variance_ratio[0] > 0.85 and agreement > 0.98
assert abs(measured / expected - 1) < 0.03
assert np.allclose(covariance, np.diag(variance), atol=1e-9)
