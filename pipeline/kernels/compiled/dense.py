"""A dense tile that is swept twice, however many steps centre and scale it."""

from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.buffers import buffer
from pipeline.core.moments import Mean
from pipeline.kernels.compiled import sweeps
from pipeline.kernels.compiled.narrow import is_narrow
from pipeline.kernels.compiled.products import DenseOperand
from pipeline.kernels.dense import INFINITY, NO_GENOTYPE, DenseTile, are_moderate
from pipeline.kernels.gaps import Gaps
from pipeline.kernels.sizes import sizes_of
from pipeline.kernels.tile import Window

_SHIFT, _FACTOR, _CONSTANT, _FILLING = range(4)


class FusedTile(DenseTile):
    """Notes what is to be done to each row and column, and does it all when the values are wanted.

    From then on, and for anything but centring and scaling, it is a plain DenseTile.
    """

    def __init__(
        self, raw: Array, dtype: np.dtype[Any], window: Window, genotypes: bool = False, whole: bool = False
    ) -> None:
        self._lowest, self._columns = 0.0 if genotypes else -np.inf, np.arange(raw.shape[1])
        self._mean: Mean | None = None
        self._factors: Array | None = None  # of the rows
        self._affine: Array | None = None  # as `sweeps.write` takes it, once the tile is centred
        super().__init__(raw, dtype, window, genotypes, whole=whole)
        self._is_untouched = True

    @property
    def values(self) -> Array:
        if self._is_untouched:
            self.values = self._prepared() if self._affine is not None else self._kept(self._scaled())
        return self._values

    @values.setter
    def values(self, values: Array) -> None:
        self._values, self._is_untouched = values, False

    @property
    def _is_raw(self) -> bool:
        return self._is_untouched and self._affine is None

    def _kept(self, matrix: Array) -> Array:
        return matrix if len(self._columns) == matrix.shape[1] else matrix[:, self._columns]

    def _scaled(self, rows: slice = slice(None)) -> Array:
        if self._factors is None:
            return self._values[rows]
        return np.asarray(np.multiply(self._values[rows], self._factors[rows, None], dtype=self.dtype))

    def _prepared(self) -> Array:
        raw, shape = self._values, (len(self.live), len(self._columns))
        assert self._affine is not None
        by_rows = sweeps.order_of(raw) == "C"
        out = buffer("tile", shape, self.dtype) if by_rows else buffer("tile", shape[::-1], self.dtype).T
        sweeps.write(raw, self._factors, self._columns, self._affine.astype(self.dtype), self._lowest, out)
        if not self.live.all():
            out[~self.live] = 0
        self._written = True
        return out

    def _survey(self, shift: Array) -> Mean:
        """Of all the block's columns. The shift should be a value of each, to keep the digits under a large mean."""
        shift = np.where(np.isfinite(shift), shift, 0).astype(self.dtype)
        counts, totals = sweeps.survey(self._values, self._factors, shift, self._lowest)
        return Mean(counts, shift.astype(float), totals / np.maximum(counts, 1))

    def _find_gaps(self, genotypes: bool) -> Gaps:
        raw = self._values
        self._mean = mean = self._survey(raw[0])
        if not np.isfinite(mean.offset).all():
            self.refuse(np.isinf, INFINITY)
        if genotypes and np.fmax.reduce(raw, axis=None) > 2:
            self.refuse(lambda values: values > 2, NO_GENOTYPE)
        columns, cells = mean.samples == 0, None
        if (mean.samples[~columns] < len(raw)).any():
            cells = ~(raw >= self._lowest)
            if (cells[0] & ~columns).any():
                self._mean = self._survey(np.fmax.reduce(raw, axis=0))
        return Gaps(columns, cells)

    def keep_rows(self, live: Array) -> None:
        if (self.live & ~live).any():  # the sweeps would take their values in
            self.values = self.values
        super().keep_rows(live)

    def keep_columns(self, columns: Array) -> None:
        if not self._is_raw:
            return super().keep_columns(columns)
        self._columns, self.gaps = self._columns[columns], self.gaps.of_columns(columns)
        self.window = self.window.of_columns(columns)
        return None

    def sizes(self, squared: bool) -> Array:
        return sizes_of(self._values, squared, self.window, self.dtype == np.float32)

    def scale_rows(self, factors: Array) -> None:
        if not (self._is_raw and sweeps.order_of(self._values) == "C" and are_moderate(factors)):
            return super().scale_rows(factors)
        self._factors, self._mean = factors.astype(self.dtype), None
        return None

    def centre(self) -> Mean:
        if not self._is_raw:
            return super().centre()
        mean = Mean(*(each[self._columns] for each in self._mean or self._survey(self._scaled(slice(1))[0])))
        high = mean.value.astype(self.dtype)
        self._subtract(high, (mean.shift - high) + mean.offset)
        return mean

    def subtract(self, mean: Array) -> None:
        """In float32 the mean goes in two parts, since one would lose the digits that a large mean leaves."""
        if not self._is_raw:
            return super().subtract(mean)
        high = mean.astype(self.dtype)
        return self._subtract(high, mean - high)

    def _subtract(self, shift: Array, rest: Array) -> None:
        self._affine = affine = np.zeros((4, len(shift)))
        affine[_SHIFT], affine[_FACTOR], affine[_CONSTANT] = shift, 1, -rest

    def scale(self, offset: Any, factor: Any) -> None:
        if not self._is_untouched or self._affine is None:
            return super().scale(offset, factor)
        self._affine[_CONSTANT:] -= offset
        self._affine[_FACTOR:] *= factor
        return self._count_gaps_as_values()

    def squares(self) -> Array:
        return sweeps.sum_of_squares(self.values)

    def operand(self, dtype: np.dtype[Any]) -> Any:
        is_whole = len(self._columns) == self._values.shape[1]
        can_wait = (
            self._is_untouched and self.live.all() and dtype == self.dtype and sweeps.order_of(self._values) == "C"
        )
        has_kernel = dtype == np.float32 or (is_whole and is_narrow(self._values.shape, dtype))
        if can_wait and has_kernel and self._affine is not None:
            raw = sweeps.Raw(self._values, self._factors, self._affine.astype(dtype), self._lowest)
            return (RawOperand if is_whole else _Unwritten)(self, raw, self._columns)
        values = super().operand(dtype)
        return DenseOperand(values) if dtype == np.float32 else values


class _Unwritten(DenseOperand):
    """A kernel that copies the values anyway can prepare them on the way. For any other, the tile is written."""

    def __init__(self, tile: FusedTile, raw: sweeps.Raw, columns: Array) -> None:
        self._tile, self.raw, self.columns = tile, raw, columns
        self.shape, self.dtype = (len(raw.matrix), len(columns)), tile.dtype

    @property
    def values(self) -> Array:  # type: ignore[override]
        return self._tile.values

    @property
    def T(self) -> DenseOperand:
        return RawColumns(self)


class RawOperand(_Unwritten):
    """Of all the raw columns."""


class RawColumns(DenseOperand):
    """Its rows are the `columns` of a tile that is not written yet."""

    def __init__(self, tile: _Unwritten) -> None:
        self.tile, self.shape, self.dtype = tile, tile.shape[::-1], tile.dtype

    @property
    def values(self) -> Array:  # type: ignore[override]
        return self.tile.values.T
