"""Where a tile on the GPU has no values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Census
from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.transfer import put
from pipeline.kernels.gaps import Gaps


class CudaGaps(Gaps):
    """The mask of every cell stays on the GPU. What is found from it comes to the host."""

    def on_card(self) -> Any:
        """`mask`, as a sweep takes it."""
        return put(self.columns, bool) if self.cells is None else self.cells

    def on_host(self) -> Gaps:
        return Gaps(self.columns, None if self.cells is None else self.on_card().get(order="A"))

    def empty_rows(self, rows: int) -> Array:
        return super().empty_rows(rows) if self.cells is None else _present(self.cells.T) == 0

    def with_empty_rows(self, rows: Array, like: Any) -> "CudaGaps":
        """`without_rows`, for a tile whose values are laid out `like` this."""
        if not rows.any():
            return self
        cells = sweeps.empty_like(like, bool)
        sweeps.each("either = gap || out;", cells, either=cells, gap=self.on_card(), out=put(rows, bool)[:, None])
        return CudaGaps(_present(cells) == 0, cells)

    def without_columns(self, columns: Array) -> "CudaGaps":
        if self.cells is None or not columns.any():
            return CudaGaps(self.columns | columns, self.cells)
        cells = sweeps.empty_like(self.cells, bool)
        sweeps.each("either = gap || out;", cells, either=cells, gap=self.cells, out=put(columns, bool))
        return CudaGaps(self.columns | columns, cells)

    def counts(self, rows: int) -> Array:
        return super().counts(rows) if self.cells is None else _present(self.cells)

    def holes(self, live_columns: Array, live_rows: Array) -> Array | None:
        return self.on_host().holes(live_columns, live_rows)

    def clear(self, values: Any) -> None:
        if self.any():
            sweeps.each("if (gap) x = 0;", values, x=values, gap=self.on_card())

    def census(self, rows: int, lines_are_rows: bool, line_number: Callable[[Array], Array]) -> Census:
        if self.cells is None:
            return super().census(rows, lines_are_rows, line_number)
        cells = self.cells if lines_are_rows else self.cells.T
        live = ~(self.empty_rows(rows) if lines_are_rows else self.columns)
        if not live.any():
            return Census.of_nothing(cells.shape[1])
        # The first live line with a gap. Where there is none, it is one past the last, which is numbered -1.
        lines, flags = len(live), put(live, bool)[:, None]
        first = -sweeps.column_maxima("gap && live ? -row : -rows", cells, gap=cells, live=flags).get()
        numbers = np.append(line_number(np.arange(lines)), -1)
        return Census(int(live.sum()), _present(cells), numbers[first.astype(np.intp)])


def _present(cells: Any) -> Array:
    counts: Array = sweeps.column_sums("!gap", cells, gap=cells).get().astype(np.int64)
    return counts
