"""`anomalies`, `detrend` and `regress_out`, as one regression of each feature on the samples' labels.

The slopes are those of a joint least-squares fit of group means and terms. Each group's level is then the mean
of what the terms leave over the base period, which for the whole record is the joint fit's own.
"""

import warnings
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, Grid
from pipeline.core.names import ANOMALY_MEAN, BASELINE, MEAN, SLOPE, SLOPES
from pipeline.core.records import record
from pipeline.errors import InputError, PipelineWarning, listing
from pipeline.kernels.dense import remove_fit
from pipeline.kernels.tile import Tile
from pipeline.labels.design import Design, Rows
from pipeline.prepare.step import Known, Statistic, Step

_COLLINEAR = 1e-12  # of a term's squares: where the others leave no more, the rest is rounding
_TERMS_AT_ONCE = 500_000


@record
class Sums(NamedTuple):
    """Over the samples that a feature has. The first three are of each group, and then of each group's base period.

    The last axis is the features. Sums of the design have one entry for them all, unless each has its own gaps.
    """

    data: Array
    count: Array  # type: ignore[assignment]
    terms: Array  # groups × terms
    cross: Array  # members × terms, of their products with the data
    gram: Array  # members × terms × terms

    @classmethod
    def of(cls, rows: Rows, centred: Any, live: Array, present: Any = None) -> "Sums":
        """Where each feature has its own gaps, `present` is as `Tile.present` gives it."""
        summing, terms, width = _summing_matrix(rows, live), rows.terms * live[:, None], rows.terms.shape[1]
        is_whole, present = present is None, np.ones((len(live), 1)) if present is None else present
        by_group = np.zeros((2 * rows.groups, width, present.shape[1]))
        cross = np.zeros((rows.members, width, centred.shape[1]))
        gram = np.zeros((rows.members, width, width, present.shape[1]))
        if is_whole:
            by_group[..., 0] = summing @ terms
        for term in range(0 if is_whole else width):
            by_group[:, term] = summing.multiply(terms[:, term]) @ present
        for member, own in rows.by_member() if width else ():
            some = terms[own]
            cross[member] = some.T @ centred[own]
            if is_whole:
                gram[member, ..., 0] = some.T @ some
            for term in range(0 if is_whole else width):
                gram[member, term] = (some.T * some[:, term]) @ present[own]
        return cls(summing @ centred, summing @ present, by_group, cross, gram)

    def merge(self, other: "Sums") -> "Sums":
        return Sums(*map(np.add, self, other))


class Coefficients(NamedTuple):
    """What is left of a centred feature after `level[group] + terms @ slope` has a mean of zero."""

    level: Array
    slope: Array  # a row for each term of each member
    anomaly_mean: Array  # the part of `level` that only restores that zero mean


def _summing_matrix(rows: Rows, live: Array) -> Any:
    from scipy.sparse import csr_array

    lines, samples = np.concatenate([rows.group, rows.groups + rows.group]), np.tile(np.arange(len(live)), 2)
    weights = np.concatenate([live, live & rows.in_base]).astype(float)
    return csr_array((weights, (lines, samples)), shape=(2 * rows.groups, len(live)))


def residuals(design: Design, rows: Rows, values: Array) -> Array:
    """Samples × features less their own regression. NaN is a gap, and stays one."""
    gaps = np.isnan(values)
    left: Array = np.where(gaps, 0, values).astype(float)
    left -= left.sum(axis=0) / np.maximum((~gaps).sum(axis=0), 1)
    left[gaps], live = 0, np.asarray(~gaps.all(axis=1))
    is_gappy = (gaps[live] & ~gaps.all(axis=0)).any()
    fit = solve(design, Sums.of(rows, left, live, 1.0 - gaps if is_gappy else None))
    remove_fit(rows, left, fit.level, fit.slope)
    left[gaps] = np.nan
    return left


def _correlations(sums: Sums, member: int, groups: slice) -> tuple[Array, Array]:
    """Features × terms × terms: their products about the groups' means, if each had unit length. And that factor."""
    gram, terms = sums.gram[member].T, sums.terms[groups].T
    within = gram - (terms / np.maximum(sums.count[groups].T, 1)[:, None]) @ terms.transpose(0, 2, 1)
    lengths = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))
    factor = 1 / np.where(lengths > 0, lengths, np.inf)
    return within * factor[:, :, None] * factor[:, None, :], factor


def _slopes(sums: Sums, member: int, groups: slice) -> Array:
    """Where terms follow from each other, these are the smallest slopes that fit."""
    correlations, factor = _correlations(sums, member, groups)
    values, vectors = np.linalg.eigh(correlations)
    vectors = vectors * factor[:, :, None]
    means = sums.terms[groups] / np.maximum(sums.count[groups], 1)[:, None]
    cross = sums.cross[member] - np.einsum("gkf,gf->kf", means, sums.data[groups])
    amounts = np.einsum("fkl,kf->lf", vectors, cross) / np.where(values > _COLLINEAR, values, np.inf).T
    slopes: Array = np.einsum("fkl,lf->kf", vectors, amounts)
    return slopes


def solve(design: Design, sums: Sums) -> Coefficients:
    count, base_count = np.split(sums.count, 2)
    if (lacking := count.any(axis=1) & ~base_count.any(axis=1)).any():
        names = listing(map(design.name_of, np.flatnonzero(lacking).tolist()))
        raise InputError(f"base_period holds no sample of the group {names}. Widen it.")
    left, slope = sums.data.copy(), np.zeros(sums.cross.shape)
    (data, base_data), (terms, base_terms) = np.split(left, 2), np.split(sums.terms, 2)
    for member, groups in enumerate(design.groups_by_member() if design.terms else ()):
        slope[member] = _slopes(sums, member, groups)
        data[groups] -= np.einsum("gkf,kf->gf", terms[groups], slope[member])
        base_data[groups] -= np.einsum("gkf,kf->gf", base_terms[groups], slope[member])
    level = base_data / np.maximum(base_count, 1)
    if (unseen := (base_count == 0) & (count > 0)).any():  # a feature whose gaps cover a group's base period
        level = np.where(unseen, data / np.maximum(count, 1), level)
    mean = (data - count * level).sum(axis=0) / np.maximum(count.sum(axis=0), 1)
    return Coefficients(level + mean, slope.reshape(design.slopes, len(mean)), mean)


def _ranks(design: Design, shape: tuple[int, ...], counts: list[int]) -> list[int]:
    """The degrees of freedom that so many leading terms take beyond the groups, if every sample takes part."""
    grid = Grid.of_cells(shape, max(1, _TERMS_AT_ONCE // max(design.terms, 1)))
    parts = (design.rows(grid.box(number)) for number in range(grid.count))
    sums = reduce(Sums.merge, (Sums.of(p, np.zeros((len(p.group), 0)), np.ones(len(p.group), bool)) for p in parts))
    each = np.concatenate([_correlations(sums, *member)[0] for member in enumerate(design.groups_by_member())])
    return [int((np.linalg.eigvalsh(each[:, :count, :count]) > _COLLINEAR).sum()) for count in counts]


def degrees_used(design: Design, shape: tuple[int, ...]) -> int:
    """How many degrees of freedom the regression takes from samples of this shape, beside the one of the mean."""
    if design.in_base is not None:
        return 0
    return design.groups - 1 + (design.terms if design.is_plain else _ranks(design, shape, [design.terms])[0])


def warn_of_idle_labels(design: Design, shape: tuple[int, ...]) -> None:
    ends = np.cumsum([design.degree, *(each.width for each in design.covariates)]).tolist()
    gains = np.diff(_ranks(design, shape, ends)) if design.covariates else ()
    idle = [each.name for each, gain in zip(design.covariates, gains, strict=True) if not gain]
    idle += [design.grouping.name] if design.grouping and design.groups == max(len(design.members), 1) else []
    if idle:
        message = (
            f"regress_out gains nothing from {listing(map(repr, idle))}: it is constant, or follows from the other "
            "labels, the anomalies or the trend. The fit is as it would be without."
        )
        warnings.warn(message, PipelineWarning, stacklevel=2)


class Regression(Step):
    """Leaves centred values. Gaps stay 0, so they hold the mean of their own group and terms.

    Under `center: false` a mean is added back later, and `restored` names it. The stored baseline has it taken off.
    """

    needs, keeps_sparse = Statistic.SUMS, False
    needs_float64 = True  # the seasonal cycle can dwarf what it leaves

    def __init__(self, design: Design, restored: str, around_gaps: bool) -> None:
        self.design, self.restored, self.around_gaps = design, restored, around_gaps
        self.slope_name, self.format_version = (SLOPE, 1) if design.is_plain else (SLOPES, 2)
        slopes = (self.slope_name,) * (design.terms > 0)
        self.gives = (BASELINE, *slopes, *(ANOMALY_MEAN,) * (restored == ANOMALY_MEAN))

    def sums_bytes(self, features: int) -> int:
        groups, terms, slopes = 2 * self.design.groups, self.design.terms, self.design.slopes
        of_design = groups * (1 + terms) + slopes * terms
        return 8 * (features * (groups + slopes) + of_design * (features if self.around_gaps else 1))

    def work_bytes(self, samples: int, features: int) -> int:
        solving = 40 * self.design.terms**2 * (features if self.around_gaps else 1)
        return samples * (16 * features + 32 * self.design.terms) + 5 * self.sums_bytes(features) // 2 + solving

    def sums(self, tile: Tile) -> Sums:
        assert tile.window.rows is not None
        gappy = self.around_gaps and tile.gaps.any()
        return Sums.of(tile.window.rows, tile.values, tile.live, tile.present() if gappy else None)

    def learn(self, known: Known, statistic: Sums) -> Known:
        level, slope, anomaly_mean = solve(self.design, statistic)
        learnt = {ANOMALY_MEAN: anomaly_mean}
        if self.design.terms:
            learnt[self.slope_name] = slope[0] if self.design.is_plain else slope
        return learnt | {BASELINE: known[MEAN] - (known | learnt).get(self.restored, 0) + level}

    def learn_and_apply(self, tile: Tile, known: Known) -> None:
        known |= self.learn(known, self.sums(tile))
        self.apply(tile, known)

    def _level(self, known: Known) -> Array:
        if BASELINE not in known:  # a transform that removes the mean alone
            return np.zeros((1, 1))
        level: Array = known[BASELINE] - (known[MEAN] - known.get(self.restored, 0))
        return level

    def apply(self, tile: Tile, known: Known) -> None:
        tile.subtract_fit(self._level(known), known.get(self.slope_name, 0), clear_gaps=self.around_gaps)

    def invert(self, values: Array, rows: Rows | None, known: Known) -> None:
        assert rows is not None
        remove_fit(rows, values, -self._level(known), -known.get(self.slope_name, 0))
