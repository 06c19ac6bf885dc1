"""How far the scores of new samples fall short of those of the fitted ones.

Where features outnumber samples, a mode also follows the noise of the fitted samples, which new ones do not share.
Lee, Zou and Wright (2010, Annals of Statistics 38, 3605) give the ratio for a few modes above independent noise.
"""

from typing import NamedTuple

import numpy as np

from pipeline.core.boxes import Array

_ROUNDS = 500
_CHANCE = 3  # on the scale of Tracy and Widom, whose law the largest mode of pure noise follows


class Shrinkage(NamedTuple):
    ratio: Array  # of each mode: the spread of new samples over that of the fitted ones
    real: Array  # the modes that stand clear of the noise


def estimate(variances: Array, total: float, samples: int, features: float) -> Shrinkage:
    """From the leading eigenvalues and the sum of all. Modes that were not kept count as noise."""
    freedom = max(samples - 1, 1)
    aspect, noise = features / freedom, total / features
    edge = (1 + np.sqrt(aspect)) ** 2  # the largest eigenvalue that noise of variance 1 gives
    # The population's eigenvalues depend on the noise, and the noise is what they leave of the total.
    for _ in range(_ROUNDS):
        above = variances > edge * noise
        half = (variances[above] + noise * (1 - aspect)) / 2
        population = half + np.sqrt(np.maximum(half**2 - variances[above] * noise, 0))
        before, noise = noise, max(total - population.sum(), 0) / max(features - len(population), 1)
        if abs(before - noise) <= 1e-12 * before:
            break
    # New samples have only the noise's own variance along a mode of noise. The two rules meet at the edge.
    ratio = np.sqrt(np.divide(noise, variances, out=np.ones(len(variances)), where=(variances > noise) & ~above))
    ratio[above] = population / variances[above]
    roots = np.sqrt([freedom, features])
    margin = 1 + _CHANCE * np.cbrt((1 / roots).sum()) / roots.sum()
    return Shrinkage(np.minimum(ratio, 1), variances > edge * noise * margin)
