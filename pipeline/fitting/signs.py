"""The rule for signs: of a mode's loadings within 1% of the largest in size, the first is positive.

The 1% keeps rounding from deciding between loadings that tie. "First" is by variables and dimensions in
name order, so it does not depend on how the input was stored.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core.boxes import Array, Box
from pipeline.core.records import record

_NEARLY = 0.99


def name_order(dims: Sequence[str], shape: Sequence[int], box: Box) -> Array:
    """The rank of each of the box's cells, were the dimensions sorted by name."""
    ranks = np.zeros(1, np.int64)
    for dim, run in zip(dims, box, strict=True):
        stride = math.prod(size for other, size in zip(dims, shape, strict=True) if other > dim)
        ranks = np.add.outer(ranks, np.arange(run.start, run.stop) * stride).ravel()
    return ranks


@record
class Leaders(NamedTuple):
    """For each mode, the loadings that could still decide: near the largest, and larger than all before."""

    ranks: tuple[Array, ...]
    loadings: tuple[Array, ...]

    @classmethod
    def of(cls, ranks: Sequence[Array], loadings: Sequence[Array] | Array) -> "Leaders":
        kept = [_leading(*pair) for pair in zip(ranks, loadings, strict=True)]
        return cls(tuple(each[0] for each in kept), tuple(each[1] for each in kept))

    def merge(self, other: "Leaders") -> "Leaders":
        ranks = [np.concatenate(pair) for pair in zip(self.ranks, other.ranks, strict=True)]
        return Leaders.of(ranks, [np.concatenate(pair) for pair in zip(self.loadings, other.loadings, strict=True)])

    def signs(self) -> Array:
        return np.array([-1.0 if len(each) and each[0] < 0 else 1.0 for each in self.loadings])


def _leading(ranks: Array, loadings: Array) -> tuple[Array, Array]:
    sizes = np.abs(loadings)
    near = np.flatnonzero(sizes >= _NEARLY * np.fmax.reduce(sizes, initial=0))
    near = near[np.argsort(ranks[near])]
    near = near[np.diff(np.maximum.accumulate(sizes[near]), prepend=-1) > 0]
    return ranks[near], loadings[near]
