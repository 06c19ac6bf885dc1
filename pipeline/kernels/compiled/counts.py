"""The sums that `normalize` and `top_features` need of sparse counts, in one loop over the stored values."""

from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.loops import compiled_sums


def sum_counts(block: Any, normalizes: bool) -> tuple[Array, Array] | None:
    """Of a CSR block: each row's total, and each column's sum, sum of squares and number of stored values.

    If it `normalizes`, the columns' sums are of shares of those totals. None if any value is no count.
    """
    totals, sums = np.empty(block.shape[0]), np.zeros((block.shape[1], 4))
    are_counts = _sum_counts(block.indptr, block.indices, np.ascontiguousarray(block.data), normalizes, totals, sums)
    return (totals, sums.T[:3]) if are_counts and np.isfinite(totals).all() else None


@compiled_sums
def _sum_counts(starts: Array, places: Array, values: Array, normalizes: bool, totals: Array, sums: Array) -> bool:
    negatives = 0
    for row in range(len(totals)):
        start, stop, total = np.uint64(starts[row]), np.uint64(starts[row + 1]), 0.0
        for i in range(start, stop):
            total += values[i]
            negatives += values[i] < 0
        totals[row] = total
        factor = 1 / total if normalizes and total > 0 else 1.0
        for i in range(start, stop):
            column, value = np.uint64(places[i]), values[i] * factor
            sums[column, 0] += value
            sums[column, 1] += value * value
            sums[column, 2] += 1
    return negatives == 0
