"""`missing: iterate`: filling gaps from the leading modes.

The fill is the fixed point of regularised iterative PCA (Josse and Husson, 2012): each gap equals its own
reconstruction, with every mode shrunk by the share of it that is noise. For given modes that point is a
small linear system for each line, so no filled value is ever stored.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.names import WEIGHT
from pipeline.core.records import record
from pipeline.kernels.dense import DenseTile
from pipeline.kernels.tile import Tile
from pipeline.labels.design import Rows
from pipeline.prepare import regression
from pipeline.prepare.step import Known, Step

if TYPE_CHECKING:
    from pipeline.prepare.recipe import Recipe

_WORK_CELLS = 1_000_000
WORK_BYTES = 4 * 8 * _WORK_CELLS
DAMPING = 1 - 1e-9  # keeps the system regular for a line with fewer values than modes


def shrinkage(values: Array, total: float, dimensions: int) -> Array:
    """The share of each eigenvalue above the mean of those left out."""
    noise = max(total - values.sum(), 0) / max(dimensions - len(values), 1)
    return np.clip(1 - noise / np.maximum(values, np.finfo(float).tiny), 0, DAMPING)


def overlap_in_gaps(gaps: Array, analysis: Array, synthesis: Array) -> Array:
    """For each line, `analysis.T @ synthesis` over its gaps alone."""
    width = analysis.shape[1]
    overlap = np.zeros((len(gaps), width * width))
    for run in even_slices(len(analysis), max(1, _WORK_CELLS // max(width * width, len(gaps)))):
        pairs = analysis[run, :, None] * synthesis[run, None, :]
        overlap += gaps[:, run].astype(float) @ pairs.reshape(-1, width * width)
    return overlap.reshape(-1, width, width)


@record
class LowRank(NamedTuple):
    """The reconstruction of a line x is `synthesis @ analysis.T @ x`."""

    analysis: Array
    synthesis: Array

    def fill(self, lines: Array, gaps: Array) -> None:
        """Set the gaps, which hold 0, to their own reconstruction."""
        width = self.analysis.shape[1]
        gappy = np.flatnonzero(gaps.any(axis=1))
        for run in even_slices(len(gappy), max(1, _WORK_CELLS // max(width * width, lines.shape[1]))):
            some = gappy[run]
            system = np.eye(width) - overlap_in_gaps(gaps[some], self.analysis, self.synthesis)
            amounts = np.linalg.solve(system, (lines[some] @ self.analysis)[:, :, None])[:, :, 0]
            lines[some] += gaps[some] * (amounts @ self.synthesis.T)


@record
class SampleFill(NamedTuple):
    """Fills each sample from modes over the features. These hold for data as the last round prepared it."""

    modes: LowRank
    known: Known

    def apply(self, tile: DenseTile, later: "Recipe") -> None:
        holes = tile.gaps.holes(self.known["live"] & (self.known[WEIGHT] != 0), tile.live)
        if holes is None:
            return
        copy = DenseTile(tile.values.astype(float), np.dtype(float), tile.window, later.genotypes, in_place=True)
        later.apply(copy, self.known)
        lines = copy.values
        lines[holes] = 0
        self.modes.fill(lines, holes)
        later.invert(lines, tile.window.rows, self.known)
        tile.fill(holes, lines)


@record
class FeatureFill(NamedTuple):
    """Fills each feature from modes over the samples, among which are those that centring and regression remove."""

    modes: LowRank

    @classmethod
    def of(cls, vectors: Array, shrunk: Array, recipe: "Recipe", rows: Rows | None, live: Array) -> "FeatureFill":
        # Centring and regression take `shapes @ fitting.T @ x` from a feature x.
        averaging = live / live.sum()
        shapes, fitting = (
            np.tile(live[:, None], recipe.center).astype(float),
            np.tile(averaging[:, None], recipe.center),
        )
        if recipe.design and rows:
            # The regression is linear, so running it on the identity gives its matrix.
            sums, groups = regression.Sums.of(rows, np.zeros((len(live), 0)), live), np.arange(rows.groups)
            shapes = np.column_stack([rows.group[:, None] == groups, rows.spread_terms()]) * live[:, None]
            belongs, terms = np.split(shapes.T, [rows.groups])
            data = np.vstack([belongs, belongs * rows.in_base]) - sums.count * averaging
            cross = (terms - terms.sum(axis=1, keepdims=True) * averaging).reshape(*sums.cross.shape[:2], len(live))
            fit = regression.solve(recipe.design, sums._replace(data=data, cross=cross))
            restored = 0 if recipe.center else fit.anomaly_mean if recipe.anomalies else averaging
            fitting = np.vstack([fit.level + averaging - restored, fit.slope]).T
        modes = vectors - fitting @ (shapes.T @ vectors)
        damping = DAMPING if recipe.design else 1  # a feature may have no value in some group, but always has a mean
        return cls(LowRank(np.hstack([fitting, modes]), np.hstack([shapes * damping, shrunk])))

    def apply(self, tile: DenseTile, later: "Recipe") -> None:
        holes = tile.gaps.holes(~tile.gaps.columns, tile.live)
        if holes is None:
            return
        lines = np.where(tile.gaps.mask, 0, tile.values.astype(float))
        # Departures from the mean keep more digits. Without centring, the modes describe the values themselves.
        mean = lines.sum(axis=0) / tile.gaps.counts(len(lines)) * later.center
        lines -= ~tile.gaps.mask * mean
        self.modes.fill(lines.T, holes.T)
        tile.fill(holes, lines + mean)


class Fill(Step):
    """Does nothing in the first round, in which gaps hold the mean. `later` has the steps that follow."""

    def __init__(self, later: "Recipe") -> None:
        self.later = later

    def work_bytes(self, samples: int, features: int) -> int:
        return 40 * samples * features + WORK_BYTES

    def apply(self, tile: Tile, known: Known) -> None:
        if fill := known.get("fill"):
            tile.edit_densely(lambda dense: fill.apply(dense, self.later))
