"""A tile of genotypes. A variant has four calls, so preparing it means preparing four numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Mean
from pipeline.kernels.tile import Tile, Window

MISSING = 3  # the last of the four


def low_bits(samples: Array, dtype: Any) -> Array:
    """A row of words, with the low bit of the call of each of these samples."""
    in_word = 4 * np.dtype(dtype).itemsize
    bits = np.zeros((-(-len(samples) // in_word) * in_word, 2), bool)
    bits[: len(samples), 0] = samples
    return np.asarray(np.packbits(bits, bitorder="little").view(dtype))


class CallsTile(Tile):
    """It holds all the samples of its variants. A subclass holds the calls themselves."""

    gaps: Any
    _counts: Array  # of each variant's calls, among the live samples

    def __init__(self, table: Array, samples: int, window: Window) -> None:
        """`table` has the value of each call. NumPy is slow along rows of four, so it should be stored by columns."""
        self._table, self.live, self.window = table, np.ones(samples, bool), window
        self._is_linear, self._is_filled = True, False

    def refuse(self, is_bad: Callable[[Array], Array], message: str) -> None:
        assert not is_bad(self._table).any(), "no step refuses 0, 1 or 2"

    def map(self, function: Callable[[Array], object]) -> None:
        function(self._table)
        self._is_linear = False

    def centre(self) -> Mean:
        present = slice(4 if self._is_filled else MISSING)
        values, counts = self._table[:, present], self._counts[:, present]
        shift, samples = np.select(list(counts.T > 0), list(values.T)), counts.sum(axis=1)
        values -= shift[:, None]
        offset = (values * counts).sum(axis=1) / np.maximum(samples, 1)
        values -= offset[:, None]
        return Mean(samples, shift, offset)

    def subtract(self, mean: Array) -> None:
        self._table[:, : 4 if self._is_filled else MISSING] -= mean[:, None]

    def scale(self, offset: Any, factor: Any) -> None:
        self._table, self._is_filled = ((self._table.T - offset) * factor).T, True

    def squares(self) -> Array:
        squares: Array = np.einsum("ij,ij,ij->i", self._table, self._table, self._counts)
        return squares
