"""A tile as a NumPy array."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.buffers import buffer
from pipeline.core.moments import Mean
from pipeline.kernels.gaps import Gaps
from pipeline.kernels.sizes import sizes_of
from pipeline.kernels.tile import Tile, Window
from pipeline.labels.design import Rows

_CACHED_BYTES = 400_000  # of rows that stay in a core's own cache between two sweeps
INFINITY = "There is an infinity in {where}. Replace it, or make it NaN."
NO_GENOTYPE = (
    "scale: binomial needs genotypes from 0 to 2, but there is {value:g} in {where}. "
    "Mark missing calls with NaN or a negative number."
)


class DenseTile(Tile):
    """NaN is a gap, and among `genotypes` so is a negative number."""

    def __init__(
        self,
        raw: Array,
        dtype: np.dtype[Any],
        window: Window,
        genotypes: bool = False,
        in_place: bool = False,
        whole: bool = False,
    ) -> None:
        self.values, self.dtype, self.window, self._written = raw, dtype, window, in_place
        self.gaps = Gaps(np.zeros(raw.shape[1], bool), None) if whole else self._find_gaps(genotypes)
        self.live = ~self.gaps.empty_rows(len(raw))

    def _find_gaps(self, genotypes: bool) -> Gaps:
        raw = self.values
        columns, cells = np.zeros(raw.shape[1], bool), None
        if raw.dtype.kind == "f":
            # A product finds the columns that hold NaN or infinity faster than a test of each value.
            suspect = ~np.isfinite(np.ones(len(raw), raw.dtype) @ raw if raw.itemsize > 2 else raw.sum(axis=0))
            if suspect.any():
                columns = np.isnan(np.fmax.reduce(raw, axis=0))
                if (suspect != columns).any():
                    self.refuse(np.isinf, INFINITY)
                    cells = np.isnan(raw)
        if genotypes:
            if np.fmax.reduce(raw, axis=None) > 2:
                self.refuse(lambda values: values > 2, NO_GENOTYPE)
            if np.fmin.reduce(raw, axis=None) < 0:
                cells = ~(raw >= 0)
                columns = np.asarray(cells.all(axis=0))
        return Gaps(columns, cells)

    def refuse(self, is_bad: Callable[[Array], Array], message: str) -> None:
        if (bad := is_bad(self.values)).any():
            row, column = np.unravel_index(bad.argmax(), bad.shape)
            raise self.window.bad_value(row, column, self.values[row, column], message)

    def keep_columns(self, columns: Array) -> None:
        """Columns to leave out, such as land, come in runs, and runs copy faster than single columns."""
        raw = self.values
        self.values = _like(raw, "live", raw.dtype, len(columns))
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(columns) > 1) + 1).tolist(), len(columns)]):
            self.values[:, start:stop] = raw[:, columns[start] : columns[start] + stop - start]
        self.gaps, self.window = self.gaps.of_columns(columns), self.window.of_columns(columns)

    def edit_densely(self, edit: Callable[[Any], None]) -> None:
        edit(self)

    def fill(self, holes: Array, estimates: Array) -> None:
        self.values = np.where(holes, estimates, self.values)
        left = self.gaps.mask & ~holes
        self.gaps = Gaps(np.asarray(left.all(axis=0)), left if left.any() else None)

    def _out(self) -> Array:
        return self.values if self._written else _like(self.values, "tile", self.dtype)

    def sizes(self, squared: bool) -> Array:
        return sizes_of(self.values, squared, self.window, self.dtype == np.float32)

    def scale_rows(self, factors: Array) -> None:
        out = self._out()
        dtype = out.dtype if are_moderate(factors) else factors.dtype
        self.values, self._written = np.multiply(self.values, factors[:, None].astype(dtype), out, dtype=dtype), True

    def map(self, function: Callable[[Array], object]) -> None:
        if not self._written:
            out = self._out()
            out[...] = self.values
            self.values, self._written = out, True
        function(self.values)

    def centre(self) -> Mean:
        """In float64 a value from the data is subtracted first, which is exact for a constant, and nearly so under a
        large mean. Float32 needs no such help, since it is summed in float64."""
        raw, gaps, out = self.values, self.gaps, self._out()
        first = raw[0] if gaps.cells is None else np.fmax.reduce(raw, axis=0)
        shift, samples = np.where(gaps.columns, 0, first).astype(out.dtype), gaps.counts(len(raw)).astype(float)
        if out.dtype == np.float32 and np.can_cast(raw.dtype, out.dtype):
            present = True if gaps.cells is None else ~gaps.cells
            totals = np.where(gaps.columns, 0, raw.sum(axis=0, dtype=float, where=present))
            self.subtract(mean := totals / np.maximum(samples, 1))
            return Mean(samples, shift.astype(float), mean - shift)
        np.subtract(raw, shift, out=out, dtype=out.dtype)
        gaps.clear(out)
        offset = (np.ones(len(out)) @ out) / np.maximum(samples, 1)
        out -= offset
        if gaps.cells is not None:
            gaps.clear(out)
        self.values, self._written = out, True
        return Mean(samples, shift, offset)

    def subtract(self, mean: Array) -> None:
        """In float32 the mean goes in two parts, since one would lose the digits that a large mean leaves."""
        out = self._out()
        high = mean.astype(out.dtype)
        low = (mean - high).astype(out.dtype)
        by_rows = out.flags.c_contiguous
        for run in even_slices(len(out), max(1, _CACHED_BYTES // out[0].nbytes) if by_rows else len(out)):
            np.subtract(self.values[run], high, out=out[run], dtype=out.dtype)
            if out.dtype != mean.dtype:
                out[run] -= low
        self.gaps.clear(out)
        self.values, self._written = out, True

    def scale(self, offset: Any, factor: Any) -> None:
        if np.any(offset):
            np.subtract(self.values, offset, out=self.values, where=self.live[:, None], casting="same_kind")
        if np.any(factor != 1):
            self.values *= np.asarray(factor, self.values.dtype)
        self._count_gaps_as_values()

    def _count_gaps_as_values(self) -> None:
        nothing, shape = np.zeros_like(self.gaps.columns), (len(self.live), len(self.gaps.columns))
        self.gaps = Gaps(nothing, None if self.live.all() else np.broadcast_to(~self.live[:, None], shape))

    def squares(self) -> Array:
        return sum_of_squares(self.values)

    def present(self) -> Array:
        return np.broadcast_to(~self.gaps.mask, self.values.shape).astype(float)

    def subtract_fit(self, level: Array, slope: Any, clear_gaps: bool) -> None:
        assert self.window.rows is not None
        remove_fit(self.window.rows, self.values, level, slope)
        if clear_gaps:
            self.gaps.clear(self.values)
        self.values[~self.live] = 0


def remove_fit(rows: Rows, values: Array, level: Array, slope: Any) -> None:
    values -= level[rows.group] if len(level) > 1 else level
    if np.any(slope):
        slopes = np.reshape(slope, (rows.members, -1, values.shape[1]))
        for member, own in rows.by_member():
            values[own] -= np.dot(rows.terms[own], slopes[member])


def are_moderate(factors: Array) -> bool:
    """Whether float32 holds them with all its digits."""
    return bool(factors.max() < 1e30 and factors.min(where=factors > 0, initial=1) > 1e-30)


def _like(raw: Array, name: str, dtype: np.dtype[Any], columns: int | None = None) -> Array:
    """A buffer in the input's own order, since a transposing copy is several times slower."""
    shape = (len(raw), raw.shape[1] if columns is None else columns)
    return buffer(name, shape[::-1], dtype).T if raw.strides[0] < raw.strides[1] else buffer(name, shape, dtype)


def sum_of_squares(values: Any) -> Array:
    """Of each column of a tile's values, or of their transpose."""
    dense = isinstance(values, np.ndarray)
    squares: Array = np.einsum("ij,ij->j", values, values, dtype=np.float64) if dense else values.sum_of_squares()
    return squares
