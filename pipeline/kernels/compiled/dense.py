"""A dense tile that is swept twice, however many steps centre and scale it."""

from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.buffers import buffer
from pipeline.core.moments import Mean
from pipeline.kernels.compiled import sweeps
from pipeline.kernels.compiled.products import DenseOperand
from pipeline.kernels.dense import INFINITY, NO_GENOTYPE, DenseTile
from pipeline.kernels.gaps import Gaps
from pipeline.kernels.tile import Window

_SHIFT, _FACTOR, _CONSTANT, _FILLING = range(4)


class FusedTile(DenseTile):
    """Notes what is to be done to each column, and does it all when the values are wanted.

    From then on, and for anything but centring and scaling, it is a plain DenseTile.
    """

    def __init__(self, raw: Array, dtype: np.dtype[Any], window: Window, genotypes: bool = False) -> None:
        self._lowest, self._columns = 0.0 if genotypes else -np.inf, np.arange(raw.shape[1])
        self._affine: Array | None = None  # as `sweeps.write` takes it, once the tile is centred
        self._sums: Array | None = None  # the shift and the survey's sums, while the values are untouched
        super().__init__(raw, dtype, window, genotypes)

    @property
    def values(self) -> Array:
        if self._sums is not None:
            self._sums = None
            self._values = self._prepared() if self._affine is not None else self._kept(self._values)
        return self._values

    @values.setter
    def values(self, values: Array) -> None:
        self._values = values

    def _kept(self, matrix: Array) -> Array:
        return matrix if len(self._columns) == matrix.shape[1] else matrix[:, self._columns]

    def _prepared(self) -> Array:
        raw, shape = self._values, (len(self.live), len(self._columns))
        assert self._affine is not None
        by_rows = sweeps.order_of(raw) == "C"
        out = buffer("tile", shape, self.dtype) if by_rows else buffer("tile", shape[::-1], self.dtype).T
        sweeps.write(raw, self._columns, self._affine.astype(self.dtype), self._lowest, out)
        if not self.live.all():
            out[~self.live] = 0
        self._written = True
        return out

    def _find_gaps(self, genotypes: bool) -> Gaps:
        raw = self._values
        shift = np.nan_to_num(raw[0].astype(self.dtype), posinf=0, neginf=0)
        counts, totals = sums = sweeps.survey(raw, shift, self._lowest)
        if not np.isfinite(totals).all():
            self.refuse(np.isinf, INFINITY)
        if genotypes and np.fmax.reduce(raw, axis=None) > 2:
            self.refuse(lambda values: values > 2, NO_GENOTYPE)
        columns, cells = counts == 0, None
        if (counts[~columns] < len(raw)).any():
            cells = ~(raw >= self._lowest)
            if (cells[0] & ~columns).any():  # the shift must be a value of the column, to keep its digits
                shift = np.nan_to_num(np.fmax.reduce(raw, axis=0).astype(self.dtype))
                sums = sweeps.survey(raw, shift, self._lowest)
        self._sums = np.vstack([shift, sums])
        return Gaps(columns, cells)

    def keep_rows(self, live: Array) -> None:
        if (self.live & ~live).any():  # their values are in the sums
            self.values = self.values
        super().keep_rows(live)

    def keep_columns(self, columns: Array) -> None:
        if self._sums is None or self._affine is not None:
            return super().keep_columns(columns)
        self._columns, self._sums = self._columns[columns], self._sums[:, columns]
        self.gaps, self.window = self.gaps.of_columns(columns), self.window.of_columns(columns)
        return None

    def centre(self) -> Mean:
        if self._sums is None or self._affine is not None:
            return super().centre()
        shift, counts, totals = self._sums
        mean = Mean(counts, shift, totals / np.maximum(counts, 1))
        self._subtract(shift, mean.offset)
        return mean

    def subtract(self, mean: Array) -> None:
        """In float32 the mean goes in two parts, since one would lose the digits that a large mean leaves."""
        if self._sums is None or self._affine is not None:
            return super().subtract(mean)
        high = mean.astype(self.dtype)
        return self._subtract(high, mean - high)

    def _subtract(self, shift: Array, rest: Array) -> None:
        self._affine = affine = np.zeros((4, len(shift)))
        affine[_SHIFT], affine[_FACTOR], affine[_CONSTANT] = shift, 1, -rest

    def scale(self, offset: Any, factor: Any) -> None:
        if self._sums is None or self._affine is None:
            return super().scale(offset, factor)
        self._affine[_CONSTANT:] -= offset
        self._affine[_FACTOR:] *= factor
        return self._count_gaps_as_values()

    def squares(self) -> Array:
        return sweeps.sum_of_squares(self.values)

    def operand(self, dtype: np.dtype[Any]) -> Any:
        values = super().operand(dtype)
        return DenseOperand(values) if dtype == np.float32 else values
