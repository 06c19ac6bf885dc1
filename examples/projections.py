"""PCA beside two of its neighbours: regression, and a random (Johnson–Lindenstrauss) projection."""

import numpy as np
from scipy.spatial.distance import pdist

import pipeline

random = np.random.default_rng(0)

# Two lines through one cloud. Regression has the least vertical error, and PCA the least perpendicular error.
points = random.standard_normal((5000, 1)) + 0.7 * random.standard_normal((5000, 2))
x, y = (points - points.mean(axis=0)).T
run, rise = pipeline.fit(points, n_components=1).dataset.components.values[0]
vertical, perpendicular = {}, {}
for name, slope in {"regression": x @ y / (x @ x), "PCA": rise / run}.items():
    vertical[name] = np.mean((y - slope * x) ** 2)
    perpendicular[name] = vertical[name] / (1 + slope**2)
    print(f"{name:10}  slope {slope:.2f}  vertical error {vertical[name]:.3f}  perpendicular {perpendicular[name]:.3f}")

assert vertical["regression"] < vertical["PCA"]
assert perpendicular["PCA"] < perpendicular["regression"]

# Two ways from 2,000 dimensions to 100. PCA keeps the most variance, but loses the small differences within
# clusters. A random projection keeps little variance, yet once stretched it keeps every distance roughly right.
FEATURES, KEPT = 2000, 100
centres = 3 * random.standard_normal((20, FEATURES))
points = np.repeat(centres, 25, axis=0) + random.standard_normal((500, FEATURES))
directions = np.linalg.qr(random.standard_normal((FEATURES, KEPT)))[0]
projections = {
    "random": (points @ directions, np.sqrt(FEATURES / KEPT)),
    "PCA": (pipeline.fit(points, n_components=KEPT).dataset.scores.values, 1),
}
variance, distortion = {}, {}
for name, (projected, stretch) in projections.items():
    variance[name] = projected.var(axis=0).sum() / points.var(axis=0).sum()
    distortion[name] = np.abs(stretch * pdist(projected) / pdist(points) - 1).max()
    print(f"{name:10}  variance kept {variance[name]:5.1%}  worst distance off by {distortion[name]:.0%}")

assert variance["PCA"] > 10 * variance["random"]
assert distortion["random"] < distortion["PCA"]
