"""A tile on the GPU."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Mean
from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.gaps import CudaGaps
from pipeline.kernels.cuda.matrix import CudaMatrix, take_rows
from pipeline.kernels.cuda.sweeps import Whole
from pipeline.kernels.cuda.transfer import put, upload
from pipeline.kernels.dense import INFINITY, NO_GENOTYPE, DenseTile
from pipeline.kernels.sizes import sizes_of
from pipeline.kernels.tile import Tile, Window

_CENTRED = "(gap ? 0 : (x - shift) - rest)"


class _Centring(NamedTuple):
    """The arguments of `_CENTRED`."""

    gap: Any = 0
    shift: Any = 0.0
    rest: Any = 0.0


class CudaTile(Tile):
    """Does what a DenseTile does, in float64.

    Centring is put off until the values are wanted, so that one sweep can convert, centre and scale them.
    """

    gaps: CudaGaps

    def __init__(self, raw: Any, window: Window, genotypes: bool = False, whole: bool = False) -> None:
        self._cells, self._written, self.window = raw, False, window
        self._lowest = 0.0 if genotypes else -np.inf  # of a value that is no gap
        self._centring: _Centring | None = None
        can_have_gaps = not whole and (genotypes or raw.dtype.kind == "f")
        self.gaps = self._find_gaps(genotypes) if can_have_gaps else CudaGaps(np.zeros(raw.shape[1], bool), None)

    def _find_gaps(self, genotypes: bool) -> CudaGaps:
        raw, lowest = self._cells, self._lowest
        found = sweeps.by_column(raw, ["x >= lowest"], ["x == -INFINITE ? INFINITE : x"], x=raw, lowest=lowest)
        counts, worst = found.get()
        if worst.max() == np.inf:
            self._refuse(raw, np.isinf(raw), INFINITY)
        if genotypes and worst.max() > 2:
            self._refuse(raw, raw > 2, NO_GENOTYPE)
        columns, cells = counts == 0, None
        if (counts[~columns] < len(raw)).any():
            cells = sweeps.empty_like(raw, bool)
            sweeps.each("gap = !(x >= lowest);", raw, gap=cells, x=raw, lowest=lowest)
        return CudaGaps(columns, cells)

    @cached_property
    def live(self) -> Array:  # type: ignore[override]
        return ~self.gaps.empty_rows(len(self._cells))

    @property
    def values(self) -> CudaMatrix:
        if self._centring:
            self._write(_CENTRED, **self._centring._asdict())
        elif not self._written:
            self._write("x >= lowest ? x : nothing", lowest=self._lowest, nothing=np.nan)
        return CudaMatrix(self._cells)

    def _write(self, expression: str, before: str = "", **arguments: Any) -> None:
        """Set each value `x` to this. The block is never changed, since later passes use it again."""
        out = self._cells if self._written else sweeps.empty_like(self._cells)
        arguments |= {"x": self._cells} | ({} if self._written else {"out": out})
        sweeps.each(f"{before} {'x' if self._written else 'out'} = {expression};", out, **arguments)
        self._cells, self._written, self._centring = out, True, None

    def _settled(self) -> Any:
        """The values, though perhaps still in the input's type."""
        return self.values.array if self._centring else self._cells

    def _live_rows(self) -> Any:
        """As a sweep takes them."""
        return 1 if self.live.all() else put(self.live, bool)[:, None]

    def keep_rows(self, live: Array) -> None:
        self.live, self.gaps = live, self.gaps.with_empty_rows(~live, self._cells)

    def keep_columns(self, columns: Array) -> None:
        self._cells, self.gaps = take_rows(self._settled().T, columns).T, self.gaps.of_columns(columns)
        self.window = self.window.of_columns(columns)

    def refuse(self, is_bad: Callable[[Array], Array], message: str) -> None:
        self._refuse(self.values.array, is_bad(self.values.array), message)

    def _refuse(self, values: Any, bad: Any, message: str) -> None:
        """The first in C order, as on the host."""
        first = -sweeps.by_column(bad, maxima=["bad ? -(row * columns + column) : -INFINITE"], bad=bad).get().max()
        if np.isfinite(first):
            row, column = divmod(int(first), bad.shape[1])
            raise self.window.bad_value(row, column, values[row, column].get(), message)

    def sizes(self, squared: bool) -> Array:
        rows = self.values.array.T
        sizes, negatives = sweeps.by_column(rows, [f"x == x ? x{' * x' * squared} : 0", "x < 0"], x=rows).get()
        if (bad := np.isinf(sizes) | ((negatives > 0) & (not squared))).any():  # the host's own sum says why
            row = slice(first := int(bad.argmax()), first + 1)
            sizes_of(rows.T[row].get(), squared, self.window.of_rows(row))
        return np.asarray(sizes)

    def scale_rows(self, factors: Array) -> None:
        self._write("x >= lowest ? x * by : nothing", by=put(factors)[:, None], lowest=self._lowest, nothing=np.nan)

    def map(self, function: Callable[[Array], object]) -> None:
        function(self.values.array)  # NumPy hands its functions over to CuPy

    def edit_densely(self, edit: Callable[[Any], None]) -> None:
        if not self.gaps.any():
            return
        dense = DenseTile(self.values.array.get(order="A"), np.dtype(float), self.window, in_place=True, whole=True)
        dense.gaps, dense.live = self.gaps.on_host(), self.live
        edit(dense)
        self._cells, self.gaps = upload(dense.values), CudaGaps(dense.gaps.columns, upload(dense.gaps.cells))

    def centre(self) -> Mean:
        """Each column's largest value is subtracted first, which keeps the digits under a large mean."""
        x, gap = self._settled(), self.gaps.on_card()
        (shift,) = sweeps.by_column(x, maxima=["gap ? -INFINITE : x"], x=x, gap=gap)
        samples, sums = sweeps.by_column(x, ["!gap", "gap ? 0 : x - shift"], x=x, gap=gap, shift=shift).get()
        rest = sums / np.maximum(samples, 1)
        self._centring = _Centring(gap, shift, put(rest))
        return Mean(samples, np.where(samples > 0, shift.get(), 0), rest)

    def subtract(self, mean: Array) -> None:
        self._settled()
        self._centring = _Centring(self.gaps.on_card(), put(mean))

    def scale(self, offset: Any, factor: Any) -> None:
        size, centring = self._cells.shape[1], (self._centring or _Centring())._asdict()
        offsets, factors = put([np.broadcast_to(each, size) for each in (offset, factor)])
        line = f"live ? ({_CENTRED} - offset) * factor : 0"
        self._write(line, live=self._live_rows(), offset=offsets, factor=factors, **centring)
        self.gaps = CudaGaps(np.zeros(size, bool), None).with_empty_rows(~self.live, self._cells)

    def squares(self) -> Array:
        x = self._cells if self._centring else self.values.array
        centring = (self._centring or _Centring())._asdict()
        squares: Array = sweeps.by_column(x, [f"{_CENTRED} * {_CENTRED}"], x=x, **centring).get()[0]
        return squares

    def present(self) -> CudaMatrix:
        present = sweeps.empty_like(self._cells)
        sweeps.each("present = !gap;", present, present=present, gap=self.gaps.on_card())
        return CudaMatrix(present)

    def subtract_fit(self, level: Array, slope: Any, clear_gaps: bool) -> None:
        rows, size = self.window.rows, self.values.shape[1]
        assert rows is not None
        width = rows.terms.shape[1] if np.any(slope) else 0
        self._write(
            "live && !gap ? (x - levels[group * columns + column]) - fit : 0",
            "double fit = 0; for (count i = 0; i < width; i++)"
            "  fit += terms[row * width + i] * slopes[(member * width + i) * columns + column];",
            live=self._live_rows(),
            gap=self.gaps.on_card() if clear_gaps else 0,
            levels=Whole(put(np.ascontiguousarray(np.broadcast_to(level, (rows.groups, size))))),
            group=put(rows.group, np.int64)[:, None],
            member=put(rows.member, np.int64)[:, None],
            width=width,
            terms=Whole(put(np.ascontiguousarray(rows.terms))),
            slopes=Whole(put(np.ascontiguousarray(slope))),
        )

    def operand(self, dtype: np.dtype[Any]) -> CudaMatrix:
        """In float64, even where less was asked for."""
        return self.values
