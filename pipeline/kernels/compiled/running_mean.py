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
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.device import STRIP

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import converted, load, store, zeros

_SHORT_SUM = 8  # so many values are summed in float32


class RunningMean(NamedTuple):
    """Its arrays are padded to whole strips."""

    value: Array
    # Of the last run. Its centre is in two parts, since one float32 would lose the digits under a large mean.
    first_row: Array
    offset: Array
    totals: Array  # less the first row

    @classmethod
    def room(cls, padded: int) -> "RunningMean":
        return cls(*(np.zeros(padded, dtype) for dtype in (float, np.float32, np.float32, float)))


@compiled
def take_in(mean: RunningMean, before: int, strips: Array, depth: int) -> bool:
    """A run, as strips × `depth` × `STRIP`, after so many rows. With a value that is not finite, it is refused."""
    value, first_row, offset, totals = mean
    for column in range(0, len(value), STRIP):
        shift, total = load(strips, column * depth, STRIP), zeros(totals, STRIP)
        for first in range(0, depth, _SHORT_SUM):
            short = zeros(strips, STRIP)
            for k in range(first, min(first + _SHORT_SUM, depth)):
                short = short + (load(strips, column * depth + k * STRIP, STRIP) - shift)
            total = total + converted(short, totals)
        store(first_row, column, shift)
        store(totals, column, total)
    is_finite = True
    for j in range(len(value)):
        is_finite &= np.isfinite(totals[j])
    if is_finite:
        share = depth / (before + depth)
        pull = 1 - np.sqrt(1 - share)
        for j in range(len(value)):
            earlier = value[j] - first_row[j] if before else 0.0
            step = totals[j] / depth - earlier
            offset[j], value[j] = earlier + pull * step, first_row[j] + (earlier + share * step)
    return is_finite


@inlined
def centred(vector: Any, mean: RunningMean, column: int) -> Any:
    """A row of the last run's strip that begins at this column."""
    return vector - load(mean.first_row, column, STRIP) - load(mean.offset, column, STRIP)
