"""Centring rows as they come, before their mean is known.

A run of b rows with the mean μ follows n rows with the mean m. The scatter of them all about their joint mean is that
of the n, plus that of the run about this centre:

    c = m + (1 - √(n / (n + b))) (μ - m)

For Σ(x - c)² = Σ(x - μ)² + b (μ - c)², and the last term is then Chan, Golub and LeVeque's nb / (n + b) (μ - m)².
So no sum is ever subtracted, and a run need come into the cache only once.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Mean
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.device import STRIP

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import converted, load, store, zeros

_SHORT_SUM = 8  # so many values are summed in float32


class RunningMean(NamedTuple):
    """Its arrays are padded to whole strips."""

    rows: Array  # one number: how many it has taken in
    value: Array
    totals: Array  # of the last run, less `high`
    high: Array  # the last run's centre, in two parts, since one float32 would lose the digits under a large mean
    low: Array

    @classmethod
    def starting_at(cls, first_row: Array, padded: int) -> "RunningMean":
        value, totals = np.zeros((2, padded))
        value[: len(first_row)] = first_row
        return cls(np.zeros(1), value, totals, *np.zeros((2, padded), np.float32))

    def as_mean(self, first_row: Array) -> Mean:
        shift = first_row.astype(float)
        return Mean(np.full(len(shift), self.rows[0]), shift, self.value[: len(shift)] - shift)


@compiled
def take_in(mean: RunningMean, strips: Array, depth: int) -> bool:
    """A run, as strips × `depth` × `STRIP`. If any value is not finite, the mean stays as it is, and this is False."""
    rows, value, totals, high, low = mean
    for column in range(0, len(value), STRIP):
        shift, total = converted(load(value, column, STRIP), high), zeros(totals, STRIP)
        for first in range(0, depth, _SHORT_SUM):
            short = zeros(strips, STRIP)
            for k in range(first, min(first + _SHORT_SUM, depth)):
                short = short + (load(strips, column * depth + k * STRIP, STRIP) - shift)
            total = total + converted(short, totals)
        store(high, column, shift)
        store(totals, column, total)
    is_finite = True
    for j in range(len(value)):
        is_finite &= np.isfinite(totals[j])
    if is_finite:
        rows[0] += depth
        share = depth / rows[0]
        pull = 1 - np.sqrt(1 - share)
        for j in range(len(value)):
            rest = value[j] - high[j]
            step = totals[j] / depth - rest
            low[j] = rest + pull * step
            value[j] += share * step
    return is_finite


@inlined
def centred(vector: Any, mean: RunningMean, column: int) -> Any:
    """A row of the last run's strip that begins at this column."""
    return vector - load(mean.high, column, STRIP) - load(mean.low, column, STRIP)
