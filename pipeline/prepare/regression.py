"""Anomalies and detrending, as one regression of each feature on the samples' labels.

The slope is that of a joint least-squares fit of group means and time. Each group's level is then the mean
of the detrended data over the base period, which for the whole record is the joint fit's own.
"""

from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.names import ANOMALY_MEAN, BASELINE, MEAN, SLOPE
from pipeline.core.records import record
from pipeline.errors import InputError, listing
from pipeline.kernels.tile import Tile
from pipeline.labels.design import Design, Rows
from pipeline.prepare.step import Known, Statistic, Step


@record
class Sums(NamedTuple):
    """Each has a row for each group, a row for each group's base period, and a last row weighted by time.

    `count` and `time` have one column for all the features, unless these have gaps of their own.
    """

    data: Array
    count: Array  # type: ignore[assignment]
    time: Array

    @classmethod
    def of(cls, rows: Rows, centred: Array, live: Array, gaps: Array | None = None) -> "Sums":
        summing = summing_matrix(rows, live)
        present = np.ones((len(live), 1)) if gaps is None else np.broadcast_to(~gaps, centred.shape)
        return cls(summing @ centred, summing @ present, summing.multiply(rows.time) @ present)

    def merge(self, other: "Sums") -> "Sums":
        return Sums(self.data + other.data, self.count + other.count, self.time + other.time)


class Coefficients(NamedTuple):
    """What is left of a centred feature after `level[group] + slope * time` has a mean of zero."""

    level: Array
    slope: Array
    anomaly_mean: Array  # the part of `level` that only restores that zero mean


def summing_matrix(rows: Rows, live: Array) -> Any:
    """The sparse matrix that makes `Sums` of the live samples."""
    from scipy.sparse import csr_array

    lines = np.concatenate([rows.group, rows.groups + rows.group, np.full(len(live), 2 * rows.groups)])
    weights = np.concatenate([live, live & rows.in_base, live * rows.time])
    samples = np.tile(np.arange(len(live)), 3)
    return csr_array((weights, (lines, samples)), shape=(2 * rows.groups + 1, len(live)))


def remove(rows: Rows, values: Array, level: Array, slope: Any) -> None:
    values -= level[rows.group] if rows.groups > 1 else level
    if np.any(slope):
        values -= np.outer(rows.time, slope)


def solve(design: Design, sums: Sums) -> Coefficients:
    (data, base_data), (count, base_count), (time, base_time) = (np.split(each[:-1], 2) for each in sums)
    if (lacking := count.any(axis=1) & ~base_count.any(axis=1)).any():
        names = listing(design.labels[i] for i in np.flatnonzero(lacking))
        raise InputError(f"base_period holds no sample of the group {names}. Widen it.")
    mean_time = time / np.maximum(count, 1)
    spread = sums.time[-1] - (mean_time * time).sum(axis=0)
    slope = (sums.data[-1] - (mean_time * data).sum(axis=0)) / np.where(spread > 1e-12 * sums.time[-1], spread, np.inf)
    level = (base_data - base_time * slope) / np.maximum(base_count, 1)
    if (unseen := (base_count == 0) & (count > 0)).any():  # a feature whose gaps cover a group's base period
        level = np.where(unseen, (data - time * slope) / np.maximum(count, 1), level)
    mean = (data - time * slope - count * level).sum(axis=0) / np.maximum(count.sum(axis=0), 1)
    return Coefficients(level + mean, slope, mean)


class Regression(Step):
    """Leaves centred values. Gaps stay 0, so they hold the mean of their own group and time.

    Under `center: false` a mean is added back later, and `restored` names it. The stored baseline has it taken off.
    """

    needs, keeps_sparse = Statistic.SUMS, False
    needs_float64 = True  # the seasonal cycle can dwarf what it leaves

    def __init__(self, design: Design, restored: str, around_gaps: bool) -> None:
        self.design, self.restored, self.around_gaps = design, restored, around_gaps
        self.gives = (BASELINE, *(SLOPE,) * (design.time is not None), *(ANOMALY_MEAN,) * (restored == ANOMALY_MEAN))

    def sums_bytes(self, features: int) -> int:
        return 8 * (2 * self.design.groups + 1) * features * (3 if self.around_gaps else 1)

    def work_bytes(self, samples: int, features: int) -> int:
        return 16 * samples * features + 5 * self.sums_bytes(features) // 2

    def sums(self, tile: Tile) -> Sums:
        assert tile.window.rows is not None
        gappy = self.around_gaps and tile.gaps.mask.any()
        return Sums.of(tile.window.rows, tile.values, tile.live, tile.gaps.mask if gappy else None)

    def learn(self, known: Known, statistic: Sums) -> Known:
        level, slope, anomaly_mean = solve(self.design, statistic)
        learnt = {SLOPE: slope, ANOMALY_MEAN: anomaly_mean}
        return learnt | {BASELINE: known[MEAN] - (known | learnt).get(self.restored, 0) + level}

    def learn_and_apply(self, tile: Tile, known: Known) -> None:
        known |= self.learn(known, self.sums(tile))
        self.apply(tile, known)

    def _level(self, known: Known) -> Array:
        level: Array = known[BASELINE] - (known[MEAN] - known.get(self.restored, 0))
        return level

    def apply(self, tile: Tile, known: Known) -> None:
        assert tile.window.rows is not None
        remove(tile.window.rows, tile.values, self._level(known), known.get(SLOPE, 0))
        if self.around_gaps:
            tile.gaps.clear(tile.values)
        tile.values[~tile.live] = 0

    def invert(self, values: Array, rows: Rows | None, known: Known) -> None:
        assert rows is not None
        remove(rows, values, -self._level(known), -known.get(SLOPE, 0))
