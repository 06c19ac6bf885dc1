"""A rough Gram matrix of centred genotypes, from products of bytes: four times as fast as float32 on a CPU with VNNI.

Rounding the prepared values to bytes would leave too few digits. But a variant adds `weight · g gᵀ`, where g counts
alleles, and centring can wait until the end. So the two operands are `a·g` and `b·g`, which are exact, and only the
weight is rounded, to a product `a·b` of some thousands. A missing call is rounded too, so there must be few.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.buffers import buffer
from pipeline.kernels.calls import MISSING
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.compiled.machine_code import FEATURES
from pipeline.kernels.compiled.packed import PackedOperand
from pipeline.kernels.compiled.pairs import add_outer
from pipeline.kernels.compiled.scatter import Triangle
from pipeline.kernels.compiled.strips import add_strips
from pipeline.kernels.device import STRIP
from pipeline.kernels.totals import ScatterSum

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import load, repeat, store, zeros

HAS_BYTES = bool({"avx512vnni", "avxvnni"} & FEATURES)
_MOST_MISSING = 0.01
_DEPTH = 192  # of the words that are packed at once, each with four variants
_LARGEST_A, _LARGEST_B = 127, 63  # twice these fit in an unsigned and in a signed byte
_LARGEST_PRODUCT, _SPREAD = 5000, 2  # the weights of a run are within this factor, where such products lie close
_PLACES = np.arange(0, 32, 2, dtype=np.uint32)


def suits(rows: PackedOperand) -> bool:
    """Whether each variant is its count of alleles less their mean, times a factor."""
    if not (HAS_BYTES and rows.is_linear and rows.live.all() and np.abs(rows.table).max() < 1e15):
        return False
    counts, table = rows.counts, rows.table
    off_centre = np.abs(np.einsum("ij,ij->i", counts, table)) / len(rows.live) + np.abs(table[:, MISSING])
    is_centred = (off_centre <= 1e-9 * np.abs(table[:, 1] - table[:, 0])).all()
    return bool(is_centred and counts[:, MISSING].sum() <= _MOST_MISSING * counts.sum())


class Kinship:
    def __init__(self, triangle: Triangle) -> None:
        """It has the empty `triangle` to itself, until `empty_into`."""
        self._triangle, self._trace = triangle, 0.0

    def add(self, rows: PackedOperand) -> None:
        table, counts, padded = rows.table, rows.counts, self._triangle.padded
        squares, slopes = np.einsum("ij,ij,ij->i", table, table, counts), table[:, 1] - table[:, 0]
        self._trace += squares.sum()
        weights, missing = np.where(squares > 0, slopes**2, 0), counts[:, MISSING] / len(rows.live)
        means = -table[:, 0] / np.where(weights > 0, slopes, 1)
        left, right = buffer("strips", (2, padded * _DEPTH), np.uint32)
        for variants in _runs(weights):
            heaviest, depth = weights[variants[0]], -(-len(variants) // 4)
            values = np.zeros((4 * depth, 2), np.uint32)
            _choose_bytes(weights[variants] / heaviest * _LARGEST_PRODUCT, means[variants], missing[variants], values)
            _pack(rows.words.view(np.uint32), np.resize(variants, 4 * depth), values, left, right)
            steps = np.full(padded, np.sqrt(heaviest / _LARGEST_PRODUCT), np.float32)
            add_strips(left, right, depth, self._triangle.size, steps, self._triangle.cells, None, 0, None)

    def empty_into(self, total: ScatterSum) -> None:
        """Centred, and with the exact trace."""
        size, triangle = self._triangle.size, self._triangle
        diagonal, sums = triangle.found_diagonal(), triangle.row_sums()
        shifts = (sums.mean() / 2 - sums) / size
        triangle.diagonal[:] = diagonal + (self._trace - diagonal.sum() - 2 * shifts.sum()) / size
        triangle.empty_into(total, exact_diagonal=True)
        add_outer(shifts, np.ones(size), total.matrix)


def _runs(weights: Array) -> Iterator[Array]:
    """Variants of like weight, the heaviest first. Those without any are left out."""
    order = np.argsort(-weights)[: np.count_nonzero(weights)]
    ascending, start = -weights[order], 0
    while start < len(order):
        alike = int(np.searchsorted(ascending, ascending[start] / _SPREAD, "right")) - start
        yield order[start : (start := start + next(even_slices(alike, 4 * _DEPTH)).stop)]


@inlined
def _rounding(value: float) -> float:
    return float(np.rint(value) - value)


@inlined
def _four_bytes(factor: int, mean: float) -> int:
    return factor << 8 | 2 * factor << 16 | int(np.rint(factor * min(max(mean, 0.0), 2.0))) << 24


@compiled
def _choose_bytes(weights: Array, means: Array, missing: Array, values: Array) -> None:
    """For each variant, the bytes of its four calls in the two operands. They have the least error of all."""
    for variant in range(len(weights)):
        weight, mean, least, best = weights[variant], means[variant], np.inf, _LARGEST_B
        share = missing[variant] / (mean * (1 - mean / 2))  # of the gaps' errors, beside the variance
        for b in range(int(weight / _LARGEST_A) + 1, _LARGEST_B + 1):
            a = int(np.rint(weight / b))
            error = (a * b - weight) ** 2
            if share > 0:
                error += share * ((_rounding(a * mean) * b) ** 2 + (_rounding(b * mean) * a) ** 2)
            if error < least:
                least, best = error, b
        values[variant, 0], values[variant, 1] = _four_bytes(best, mean), _four_bytes(int(np.rint(weight / best)), mean)


@compiled
def _pack(calls: Array, variants: Array, values: Array, left: Array, right: Array) -> None:
    """Into the strips of `add_strips`. `calls` has 16 to a word."""
    depth, places = len(variants) // 4, load(_PLACES, 0, 16)
    for word in range(calls.shape[1]):
        for k in range(depth):
            signed = unsigned = zeros(left, 16)
            for i in range(4):
                shifts = (repeat(calls, variants[4 * k + i] * calls.shape[1] + word, 16) >> places & 3) << 3
                signed = signed | (repeat(values, 8 * k + 2 * i, 16) >> shifts & 255) << 8 * i
                unsigned = unsigned | (repeat(values, 8 * k + 2 * i + 1, 16) >> shifts & 255) << 8 * i
            place = (word // 2 * depth + k) * STRIP + word % 2 * 16
            store(left, place, signed)
            store(right, place, unsigned)
