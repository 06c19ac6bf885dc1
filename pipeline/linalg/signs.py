"""The rule for signs: of a mode's loadings within 1% of the largest in size, the first is positive.

The 1% keeps rounding from deciding between loadings that tie. "First" is by variables and dimensions in
name order, so it does not depend on how the input was stored.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core.boxes import Array, Box
from pipeline.core.records import record
from pipeline.runtime.jobs import Block, Job, Part, Scan
from pipeline.runtime.scheduling import Runtime
from pipeline.sources.source import Field

_NEARLY = 0.99


def _name_order(dims: Sequence[str], shape: Sequence[int], box: Box) -> Array:
    """The rank of each of the box's cells, were the dimensions sorted by name."""
    ranks = np.zeros(1, np.int64)
    for dim, run in zip(dims, box, strict=True):
        stride = math.prod(size for other, size in zip(dims, shape, strict=True) if other > dim)
        ranks = np.add.outer(ranks, np.arange(run.start, run.stop) * stride).ravel()
    return ranks


@record
class Leaders(NamedTuple):
    """For each mode, the loadings that could decide its sign: near the largest, and larger than all before them."""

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


class _SignPass(Job[Leaders]):
    def __init__(self, tables: Sequence[Field], mixing: Array) -> None:
        self.scan, self.mixing = Scan(tuple(Part(table, table.chunks) for table in tables)), mixing
        self.starts = np.cumsum([0, *(math.prod(table.shape[1:]) for table in tables)])

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> Leaders:
        return functools.reduce(Leaders.merge, (self._leaders(block) for _, (block,) in reads))

    def _leaders(self, block: Block) -> Leaders:
        table, count = self.scan.parts[block.part].field, len(self.mixing)
        ranks = _name_order(table.dims[1:], table.shape[1:], block.box[1:]) + self.starts[block.part]
        return Leaders.of([ranks] * self.mixing.shape[1], self.mixing.T @ block.values[:count].reshape(count, -1))

    def merge(self, first: Leaders, second: Leaders) -> Leaders:
        return first.merge(second)


def signs_by_rule(tables: Sequence[Field], mixing: Array, runtime: Runtime) -> Array:
    """The signs that make `loadings @ mixing` follow the rule. The loadings are the first rows of the tables."""
    return runtime.run_once(_SignPass(tables, mixing), "Signs", "signs").signs()
