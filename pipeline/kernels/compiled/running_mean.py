"""Centring rows as they come, before their mean is known.

A run of b rows with the mean μ follows n rows with the mean m. The scatter of them all about their joint mean is that
of the n, plus that of the run about this centre:

    c = m + (1 - √(n / (n + b))) (μ - m)

That is because Σ(x - c)² = Σ(x - μ)² + b (μ - c)², whose last term is Chan, Golub and LeVeque's nb / (n + b) (μ - m)².
So no sum is ever subtracted, and a run need come into the cache only once. An error in c does not cancel, as one in a
mean would, so the means are summed in float64.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.device import STRIP

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import converted, load, store


class RunningMean(NamedTuple):
    """Its arrays are padded to whole strips."""

    value: Array
    totals: Array  # of the next run
    high: Array  # the last run's centre, in two parts, since one float32 would lose the digits under a large mean
    low: Array

    @classmethod
    def room(cls, padded: int) -> "RunningMean":
        return cls(*(np.zeros(padded, dtype) for dtype in (float, float, np.float32, np.float32)))


@inlined
def sum_rows(mean: RunningMean, strips: Array, depth: int, column: int, start: int, stop: int) -> None:
    """Of a run, as strips × `depth` × `STRIP`: some rows of the strip that begins at this column."""
    totals = load(mean.totals, column, STRIP)
    for k in range(start, stop):
        totals = totals + converted(load(strips, column * depth + k * STRIP, STRIP), mean.totals)
    store(mean.totals, column, totals)


@compiled
def take_in(mean: RunningMean, before: int, depth: int) -> bool:
    """The run that has been summed, which comes after so many rows. With a value that is not finite, it is refused."""
    value, totals, high, low = mean
    is_finite = True
    for j in range(len(value)):
        is_finite &= np.isfinite(totals[j])
    if is_finite:
        share = depth / (before + depth)
        pull = 1 - np.sqrt(1 - share)
        for j in range(len(value)):
            own = totals[j] / depth
            earlier = value[j] if before else own
            centre, value[j] = earlier + pull * (own - earlier), earlier + share * (own - earlier)
            high[j] = centre
            low[j] = centre - high[j]
    totals[:] = 0
    return is_finite


@inlined
def centred(vector: Any, mean: RunningMean, column: int) -> Any:
    """A row of the last run's strip that begins at this column."""
    return vector - load(mean.high, column, STRIP) - load(mean.low, column, STRIP)
