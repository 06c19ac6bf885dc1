"""A tile on the GPU."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import cupy
import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Mean
from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.gaps import CudaGaps
from pipeline.kernels.cuda.sweeps import Whole
from pipeline.kernels.cuda.transfer import put, upload
from pipeline.kernels.dense import INFINITY, NO_GENOTYPE, DenseTile
from pipeline.kernels.tile import Tile, Window

_IS_GAP = "(x != x || (genotypes && x < 0))"
_CENTRED = "(gap ? 0 : (x - shift) - rest)"


class _Centring(NamedTuple):
    """The arguments of `_CENTRED`."""

    gap: Any
    shift: Any
    rest: Any


class CudaTile(Tile):
    """Does what a DenseTile does, in float64.

    Centring is put off until the values are wanted, so that one sweep can convert, centre and scale them.
    """

    gaps: CudaGaps

    def __init__(self, raw: Any, window: Window, genotypes: bool = False) -> None:
        self._cells = raw.astype(np.float32) if raw.dtype == np.float16 else raw
        self.window, self._genotypes, self._written = window, genotypes, False
        self._centring: _Centring | None = None
        self.gaps = self._find_gaps()

    def _find_gaps(self) -> CudaGaps:
        raw, genotypes = self._cells, self._genotypes
        if raw.dtype.kind != "f" and not genotypes:
            return CudaGaps(np.zeros(raw.shape[1], bool), None)
        gaps = sweeps.column_sums(_IS_GAP, raw, x=raw, genotypes=genotypes)
        worst = sweeps.column_maxima("x == -INFINITE ? INFINITE : x", raw, x=raw)
        gaps, worst = cupy.stack([gaps, worst]).get()
        if worst.max() == np.inf:
            self._refuse(raw, cupy.isinf(raw), INFINITY)
        if genotypes and worst.max() > 2:
            self._refuse(raw, raw > 2, NO_GENOTYPE)
        columns, cells = gaps == len(raw), None
        if gaps[~columns].any():
            cells = sweeps.empty_like(raw, bool)
            sweeps.each(f"gap = {_IS_GAP};", raw, gap=cells, x=raw, genotypes=genotypes)
        return CudaGaps(columns, cells)

    @cached_property
    def live(self) -> Array:  # type: ignore[override]
        return ~self.gaps.empty_rows(len(self._cells))

    @property
    def values(self) -> Any:
        if self._centring:
            self._write(_CENTRED, **self._centring._asdict())
        elif not self._written:
            self._write(f"{_IS_GAP} ? nothing : x", genotypes=self._genotypes, nothing=np.nan)
        return self._cells

    def _write(self, expression: str, **arguments: Any) -> None:
        """Set each value `x` to this. The block is never changed, since later passes use it again."""
        out = self._cells if self._written else sweeps.empty_like(self._cells)
        sweeps.each(f"out = {expression};", out, out=out, x=self._cells, **arguments)
        self._cells, self._written, self._centring = out, True, None

    def _settled(self) -> Any:
        """The values, though perhaps still in the input's type."""
        return self.values if self._centring else self._cells

    def keep_rows(self, live: Array) -> None:
        self.live, self.gaps = live, self.gaps.with_empty_rows(~live, self._cells)

    def keep_columns(self, columns: Array) -> None:
        places, cells = put(columns, np.int64), self.gaps.cells
        self._cells, self.window = _take(self._settled(), places), self.window.of_columns(columns)
        self.gaps = CudaGaps(self.gaps.columns[columns], None if cells is None else _take(cells, places))

    def refuse(self, is_bad: Callable[[Array], Array], message: str) -> None:
        self._refuse(self.values, is_bad(self.values), message)

    def _refuse(self, values: Any, bad: Any, message: str) -> None:
        if bad.any():
            row, column = map(int, np.unravel_index(bad.get().argmax(), bad.shape))
            raise self.window.bad_value(row, column, values[row, column], message)

    def map(self, function: Callable[[Array], object]) -> None:
        function(self.values)  # NumPy hands its functions over to CuPy

    def edit_densely(self, edit: Callable[[Any], None]) -> None:
        if not self.gaps.any():
            return
        dense = DenseTile(self.values.get(order="A"), np.dtype(float), self.window, in_place=True)
        dense.gaps, dense.live = self.gaps.on_host(), self.live
        edit(dense)
        columns, cells = dense.gaps
        self._cells, self.gaps = upload(dense.values), CudaGaps(columns, None if cells is None else upload(cells))

    def centre(self) -> Mean:
        """Each column's largest value is subtracted first, which keeps the digits under a large mean."""
        x, gap = self._settled(), self.gaps.on_card()
        samples = self.gaps.counts(len(x))
        shift = sweeps.column_maxima("gap ? -INFINITE : x", x, x=x, gap=gap)
        sums = sweeps.column_sums("gap ? 0 : x - shift", x, x=x, gap=gap, shift=shift)
        largest, sums = cupy.stack([shift, sums]).get()
        rest = sums / np.maximum(samples, 1)
        self._centring = _Centring(gap, shift, put(rest))
        return Mean(samples.astype(float), np.where(samples > 0, largest, 0), rest)

    def subtract(self, mean: Array) -> None:
        self._settled()
        self._centring = _Centring(self.gaps.on_card(), put(mean), 0)

    def scale(self, offset: Any, factor: Any) -> None:
        size = self._cells.shape[1]
        offsets, factors = put([np.broadcast_to(each, size) for each in (offset, factor)])
        live = 1 if self.live.all() else put(self.live, bool)[:, None]
        centring = (self._centring or _Centring(0, 0, 0))._asdict()
        self._write(f"live ? ({_CENTRED} - offset) * factor : 0", live=live, offset=offsets, factor=factors, **centring)
        self.gaps = CudaGaps(np.zeros(size, bool), None).with_empty_rows(~self.live, self._cells)

    def squares(self) -> Array:
        squares: Array = sum_of_squares(self.values).get()
        return squares

    def sum_rows(self, weights: Any) -> Array:
        return _weighted(weights, self.values)

    def count_rows(self, weights: Any) -> Array:
        if self.gaps.cells is None:
            return np.outer(weights.sum(axis=1), ~self.gaps.columns)
        return _weighted(weights, ~self.gaps.cells)

    def subtract_fit(self, level: Array, slope: Any, clear_gaps: bool) -> None:
        rows, size = self.window.rows, self.values.shape[1]
        assert rows is not None
        self._write(
            "live && !gap ? (x - levels[group * columns + column]) - time * slope : 0",
            live=put(self.live, bool)[:, None],
            gap=self.gaps.on_card() if clear_gaps else 0,
            levels=Whole(put(np.ascontiguousarray(level))),
            group=put(rows.group, np.int64)[:, None],
            time=put(rows.time)[:, None],
            slope=put(np.broadcast_to(slope, size)),
        )

    def operand(self, dtype: np.dtype[Any]) -> Any:
        """Float64, even where less was asked for."""
        return self.values


def sum_of_squares(values: Any) -> Any:
    return sweeps.column_sums("x * x", values, x=values)


def _take(matrix: Any, columns: Any) -> Any:
    return matrix.T.take(columns, axis=0).T if sweeps.is_by_columns(matrix) else matrix.take(columns, axis=1)


def _weighted(weights: Any, values: Any) -> Array:
    """`weights @ values`, for a sparse matrix on the host."""
    weights, out = weights.tocsr(), cupy.zeros((weights.shape[0], values.shape[1]))
    starts, (down, across) = put(weights.indptr, np.int64), (each // values.itemsize for each in values.strides)
    sweeps.each(
        "for (count i = start; i < stop; i++) out += weights[i] * x[places[i] * (count)down + column * (count)across];",
        out,
        out=out,
        start=starts[:-1, None],
        stop=starts[1:, None],
        weights=Whole(put(weights.data)),
        places=Whole(put(weights.indices, np.int64)),
        x=Whole(values),
        down=down,
        across=across,
    )
    sums: Array = out.get()
    return sums
