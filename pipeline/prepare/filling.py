"""`missing: iterate`: filling gaps from the leading modes.

The fill is the fixed point of regularised iterative PCA (Josse and Husson, 2012): each gap equals its own
reconstruction, with every mode shrunk by the share of it that is noise. For given modes that point is a
small linear system for each line, so no filled value is ever stored.
"""

from typing import NamedTuple

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.records import record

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
