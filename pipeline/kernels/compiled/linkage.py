"""Correlations between packed calls, by counting bits. A call counts as -1, 0 or 1."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.loops import compiled
from pipeline.kernels.compiled.packed import packed_tile
from pipeline.kernels.linkage import Linkage
from pipeline.kernels.tile import Window

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import count_ones


class PackedLinkage(Linkage):
    def lines(self, block: Any, window: Window, genotypes: bool) -> Array:
        """Three rows of bits for each variant: who has a call, who a homozygous one, and who the rarer of those."""
        if (tile := packed_tile(block, window)) is None:
            return super().lines(block, window, genotypes)  # which names the value that is no genotype
        low, high, used = tile.bits()
        planes = np.stack([used & ~(low & high), used & ~low, high & ~low], axis=1)
        planes = np.pad(planes, ((0, 0), (0, 0), (0, planes.shape[2] % 2)))
        return np.ascontiguousarray(planes[..., 0::2] | planes[..., 1::2] << np.uint64(1))

    def clashes(self, lines: Array, firsts: Array, r2: float) -> Array:
        clashes = np.zeros((len(firsts), len(lines)), bool)
        _find_clashes(lines, firsts, r2, np.ones(len(lines), bool), clashes)
        return clashes


@compiled
def _find_clashes(lines: Array, firsts: Array, r2: float, is_sure: Array, clashes: Array) -> None:
    """A line that clashes with none is surely kept, so one that clashes with such a line needs no further look."""
    start = len(lines) - len(firsts)
    for own in range(start, len(lines)):
        for other in range(own - 1, firsts[own - start] - 1, -1):
            if _correlates(lines[own], lines[other], r2):
                clashes[own - start, other], is_sure[own] = True, False
                if is_sure[other]:
                    break


@compiled
def _correlates(one: Array, other: Array, r2: float) -> bool:
    count = squares = other_squares = rare = other_rare = both = unlike = 0
    for i in range(one.shape[1]):
        has, other_has, homozygous = one[0, i], other[0, i], one[1, i] & other[1, i]
        count += count_ones(has & other_has)
        squares, other_squares = (
            squares + count_ones(one[1, i] & other_has),
            other_squares + count_ones(other[1, i] & has),
        )
        rare, other_rare = rare + count_ones(one[2, i] & other_has), other_rare + count_ones(other[2, i] & has)
        both, unlike = both + count_ones(homozygous), unlike + count_ones(homozygous & (one[2, i] ^ other[2, i]))
    total, other_total = 2 * rare - squares, 2 * other_rare - other_squares
    covariance = float(count * (both - 2 * unlike) - total * other_total)
    spreads = float(count * squares - total * total) * float(count * other_squares - other_total * other_total)
    return covariance * covariance > r2 * spreads
