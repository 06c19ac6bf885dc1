"""Which variants correlate, each pair over the samples that have both. For calls, every sum is an exact integer."""

from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.dense import DenseTile
from pipeline.kernels.tile import Window


class Linkage:
    def lines(self, block: Any, window: Window, genotypes: bool) -> Array:
        """From samples × variants to one entry for each variant, in the form that `clashes` takes."""
        tile = DenseTile(block.toarray() if hasattr(block, "toarray") else block, np.dtype(float), window, genotypes)
        lines = np.where(tile.gaps.mask, np.nan, tile.values.astype(float)).T
        return np.ascontiguousarray(lines - np.fmax.reduce(lines, axis=1, keepdims=True))  # a large mean costs digits

    def clashes(self, lines: Array, firsts: Array, r2: float) -> Array:
        """For each of the last `len(firsts)` lines: which lines, from its first one up to itself, correlate more."""
        present, values = (~np.isnan(lines)).astype(float), np.nan_to_num(lines)
        new = slice(len(lines) - len(firsts), None)
        count, own, other = present[new] @ present.T, values[new] @ present.T, present[new] @ values.T
        covariance = count * (values[new] @ values.T) - own * other
        own_size, other_size = count * (values[new] ** 2 @ present.T), count * (present[new] @ (values**2).T)
        own_spread, other_spread, places = own_size - own**2, other_size - other**2, np.arange(len(lines))
        within = (places >= firsts[:, None]) & (places < places[new, None])
        within &= (own_spread > 1e-12 * own_size) & (other_spread > 1e-12 * other_size)  # or else it is only rounding
        clashes: Array = within & (covariance**2 > r2 * (own_spread * other_spread))
        return clashes


def linkage_of(packs: bool) -> Linkage:
    if not packs:
        return Linkage()
    from pipeline.kernels.compiled.linkage import PackedLinkage

    return PackedLinkage()
