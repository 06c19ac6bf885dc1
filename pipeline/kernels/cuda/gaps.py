"""Where a tile on the GPU has no values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Census
from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.matrix import take_rows
from pipeline.kernels.cuda.transfer import put
from pipeline.kernels.gaps import Gaps


class CudaGaps(Gaps):
    """The mask of every cell stays on the GPU. What is found from it comes to the host."""

    cells: Any

    def on_card(self) -> Any:
        """`mask`, as a sweep takes it."""
        return put(self.columns, bool) if self.cells is None else self.cells

    def on_host(self) -> Gaps:
        return Gaps(self.columns, None if self.cells is None else self.cells.get(order="A"))

    def empty_rows(self, rows: int) -> Array:
        return super().empty_rows(rows) if self.cells is None else _present(self.cells.T) == 0

    def with_empty_rows(self, rows: Array, like: Any) -> "CudaGaps":
        """`without_rows`, for a tile whose values are laid out `like` this."""
        if not rows.any():
            return self
        cells = self._or(put(rows, bool)[:, None], like)
        return CudaGaps(_present(cells) == 0, cells)

    def without_columns(self, columns: Array) -> "CudaGaps":
        is_enough = self.cells is None or not columns.any()
        return CudaGaps(self.columns | columns, self.cells if is_enough else self._or(put(columns, bool), self.cells))

    def _or(self, others: Any, like: Any) -> Any:
        cells = sweeps.empty_like(like, bool)
        sweeps.each("either = gap || other;", cells, either=cells, gap=self.on_card(), other=others)
        return cells

    def of_columns(self, columns: Array) -> "CudaGaps":
        return CudaGaps(self.columns[columns], None if self.cells is None else take_rows(self.cells.T, columns).T)

    def rows_with_holes(self, live_columns: Array, live_rows: Array) -> Array:
        if self.cells is None:
            return super().rows_with_holes(live_columns, live_rows)
        cells, live = self.cells.T, put(live_columns, bool)[:, None]
        return np.asarray(live_rows & (sweeps.by_column(cells, ["gap && live"], gap=cells, live=live).get()[0] > 0))

    def census(self, rows: int, lines_are_rows: bool, line_number: Callable[[Array], Array]) -> Census:
        if self.cells is None:
            return super().census(rows, lines_are_rows, line_number)
        cells = self.cells if lines_are_rows else self.cells.T
        live = ~(self.empty_rows(rows) if lines_are_rows else self.columns)
        return census_of(cells, "gap", live, line_number, gap=cells)


def census_of(like: Any, is_gap: str, live: Array, line_number: Callable[[Array], Array], **arguments: Any) -> Census:
    """Of a sweep whose rows are the lines."""
    if not live.any():
        return Census.of_nothing(like.shape[1])
    sums, maxima = [f"live && !{is_gap}"], [f"live && {is_gap} ? -row : -rows"]
    seen, first = sweeps.by_column(like, sums, maxima, live=put(live, bool)[:, None], **arguments).get()
    has_gap = -first < len(live)
    absent_in = np.where(has_gap, line_number((-first * has_gap).astype(np.intp)), -1)
    return Census(int(live.sum()), seen.astype(np.int64), absent_in)


def _present(cells: Any) -> Array:
    counts: Array = sweeps.by_column(cells, ["!gap"], gap=cells).get()[0].astype(np.int64)
    return counts
