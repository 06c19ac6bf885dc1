"""Anomalies and detrending as one regression of each feature on the samples' labels.

The slope is that of a joint least-squares fit of group means and time. Each group's level is then the mean
of the detrended data over the base period, which for the whole record is the joint fit's own.
"""

from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.records import record
from pipeline.errors import InputError, listing
from pipeline.labels.design import Design, Rows


@record
class Sums(NamedTuple):
    """Over each group, over each group's base period, and weighted by time."""

    data: Array
    design: Array  # the same sums of the two columns 1 and time

    def merge(self, other: "Sums") -> "Sums":
        return Sums(self.data + other.data, self.design + other.design)


@record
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


def sums_of(rows: Rows, centred: Array, live: Array) -> Sums:
    summing = summing_matrix(rows, live)
    return Sums(summing @ centred, summing @ np.column_stack([np.ones(len(live)), rows.time]))


def remove(rows: Rows, values: Array, level: Array, slope: Array) -> None:
    values -= level[rows.group] if rows.groups > 1 else level
    if slope.any():
        values -= np.outer(rows.time, slope)


def solve(design: Design, sums: Sums) -> Coefficients:
    whole, base = slice(0, design.groups), slice(design.groups, 2 * design.groups)
    count, time = sums.design[whole].T
    base_count, base_time = sums.design[base].T
    if (lacking := (count > 0) & (base_count == 0)).any():
        names = listing(design.labels[i] for i in np.flatnonzero(lacking))
        raise InputError(f"base_period holds no sample of the group {names}. Widen it.")
    slope = np.zeros(sums.data.shape[1])
    mean_time = time / np.maximum(count, 1)
    spread_in_time = sums.design[-1, 1] - mean_time @ time
    if spread_in_time > 1e-12 * sums.design[-1, 1]:
        slope = (sums.data[-1] - mean_time @ sums.data[whole]) / spread_in_time
    level = (sums.data[base] - np.outer(base_time, slope)) / np.maximum(base_count, 1)[:, None]
    mean = (sums.data[whole].sum(axis=0) - time.sum() * slope - count @ level) / max(count.sum(), 1)
    return Coefficients(level + mean, slope, mean)
