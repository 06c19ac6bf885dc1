"""Genotypes as they are stored, with two bits a call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.buffers import buffer
from pipeline.core.moments import Census
from pipeline.kernels.calls import MISSING, CallsTile, low_bits
from pipeline.kernels.compiled import calls
from pipeline.kernels.compiled.operand import Operand, aligned_zeros
from pipeline.kernels.compiled.sweeps import Strided, sum_of_squares
from pipeline.kernels.device import STRIP
from pipeline.kernels.tile import Window
from pipeline.sources.source import PackedCalls

_PLAIN, _FLIPPED = np.array([[0.0, 1, 2, 0], [2, 1, 0, 0]])[..., None]


def packed_tile(block: Any, window: Window) -> "PackedTile | None":
    """Of samples × variants, as PackedCalls or as integers. None if one of those is no genotype."""
    is_packed = isinstance(block, PackedCalls)
    samples, variants = (len(block.places), len(block.codes)) if is_packed else block.shape
    words = buffer("words", (variants, -(-samples // 32)), np.uint64)
    codes, width = words.view(np.uint8), -(-samples // 4)
    if not is_packed:
        fours = np.zeros(max(block.shape) // 4 + 1, np.uint32)
        if not calls.pack(Strided.of(block.T), fours, fours.view(np.uint8), codes):
            return None
    elif np.array_equal(block.places, np.arange(samples)):
        codes[:, :width] = block.codes[:, :width]
    else:
        calls.take_samples(np.ascontiguousarray(block.codes), np.pad(block.places, (0, -samples % 4)), codes)
    return PackedTile(words, samples, window)


class PackedGaps(NamedTuple):
    """As much of `Gaps` as a pass over panels of whole features asks for."""

    columns: Array
    words: Array
    missing: Array  # each variant's count

    def counts(self, rows: int) -> Array:
        return rows - self.missing

    def without_columns(self, columns: Array) -> "PackedGaps":
        return self._replace(columns=self.columns | columns)

    def census(self, rows: int, lines_are_rows: bool, line_number: Callable[[Array], Array]) -> Census:
        absent, first, lines = np.zeros(rows, np.int64), np.zeros(rows, np.int64), int((~self.columns).sum())
        calls.find_gaps(self.words, np.flatnonzero(~self.columns & (self.missing > 0)), absent, first)
        return Census(lines, lines - absent, np.where(absent, line_number(first), -1))


class PackedTile(CallsTile):
    def __init__(self, words: Array, samples: int, window: Window) -> None:
        """It takes over `words`, which are in PLINK's code."""
        counts, flipped = np.zeros((4, len(words))).T, np.zeros(len(words), bool)
        calls.recode(words, low_bits(np.ones(samples, bool), np.uint64), counts, flipped)
        counts[:, 0] = samples - counts.sum(axis=1)
        super().__init__(np.transpose(np.where(flipped, _FLIPPED, _PLAIN)), samples, window)
        self._hold(words, counts)

    def _hold(self, words: Array, counts: Array) -> None:
        self._words, self._counts = words, counts
        self.gaps = PackedGaps(counts[:, :MISSING].sum(axis=1) == 0, words, counts[:, MISSING])

    def bits(self) -> tuple[Array, Array, Array]:
        """The low and the high bit of each live call, and a 1 for each of them. All are in the low bit's place."""
        used = low_bits(self.live, np.uint64)
        return self._words & used, self._words >> np.uint64(1) & used, used

    def keep_rows(self, live: Array) -> None:
        if (self.live & ~live).any():
            self.live = live
            low, high, bits = self.bits()
            kinds = (bits & ~(low | high), low & ~high, high & ~low, low & high)
            counts = np.column_stack([np.bitwise_count(each).sum(axis=1) for each in kinds])
            self._hold(self._words, counts.astype(float))
        self.live = live

    def keep_columns(self, columns: Array) -> None:
        self._hold(self._words[columns], self._counts[columns])
        self._table, self.window = self._table[columns], self.window.of_columns(columns)

    def operand(self, dtype: np.dtype[Any]) -> "PackedOperand":
        return PackedOperand(self._words, self._table, self._counts, self.live, self._is_linear, dtype)


def _padded(rows: Array, name: str, dtype: np.dtype[Any]) -> Array:
    """With rows of zeros, up to a multiple of 32."""
    padded = buffer(name, (-(-len(rows) // 32) * 32, rows.shape[1]), dtype)
    padded[: len(rows)], padded[len(rows) :] = rows, 0
    return padded


@dataclass(frozen=True)
class PackedOperand(Operand):
    words: Array
    table: Array
    counts: Array
    live: Array  # the other samples are 0
    is_linear: bool  # each variant's values for 0, 1 and 2 are evenly spaced
    dtype: np.dtype[Any]
    by_variants: bool = False  # it is variants × samples

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return (len(self.words), len(self.live)) if self.by_variants else (len(self.live), len(self.words))

    @property
    def T(self) -> "PackedOperand":
        return replace(self, by_variants=not self.by_variants)

    def add_product(self, strip: Array, out: Array) -> None:
        strip, tables = _padded(strip, "strip", self.dtype), aligned_zeros(calls.TABLES, self.dtype)
        if self.by_variants:
            strip[np.flatnonzero(~self.live)] = 0
            self._add_sums_of_samples(strip, tables, out)
            return
        dead = np.flatnonzero(~self.live)
        before, sums = out[dead], buffer("sums", (calls.SUMS, STRIP), self.dtype)
        calls.sum_variants(self.words, _padded(self.table, "values", self.dtype), strip, tables, sums, out)
        out[dead] = before

    def _add_sums_of_samples(self, strip: Array, tables: Array, out: Array) -> None:
        """The tables serve all variants, so they count alleles, and each variant's own values come in afterwards."""
        zero, one, two, missing = self.table.T
        weights = [zero, one - zero, missing - zero, two - 2 * one + zero]
        sums, gaps = aligned_zeros((2, len(out), STRIP), self.dtype)
        calls.sum_samples(self.words, np.array([0, 1, 2, 0], self.dtype), strip, tables, sums, gaps)
        calls.add_weighted(np.array(weights), strip, sums, gaps, out)
        if not self.is_linear:
            sums.fill(0)
            calls.sum_samples(self.words, np.array([0, 0, 1, 0], self.dtype), strip, tables, sums, gaps)
            out += weights[3][:, None] * sums

    def dense_rows(self, most: int) -> Iterator[Array]:
        assert self.by_variants
        for run in even_slices(len(self.words), most):
            rows = buffer("tile", (run.stop - run.start, 32 * self.words.shape[1]), self.dtype)
            calls.decode(self.words[run], np.ascontiguousarray(self.table[run]), rows)
            rows[:, np.flatnonzero(~self.live)] = 0
            yield rows[:, : len(self.live)]

    def sum_of_squares(self) -> Array:
        return sum(map(sum_of_squares, self.dense_rows(8)), np.zeros(len(self.live)))
