"""Where a tile has no values."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Census


class Gaps(NamedTuple):
    """A tile's missing values. The mask of every cell is made only where whole columns do not explain them."""

    columns: Array  # missing throughout the tile
    cells: Array | None

    def empty_rows(self, rows: int) -> Array:
        return np.full(rows, self.columns.all() if self.cells is None else self.cells.all(axis=1))

    def without_rows(self, rows: Array) -> "Gaps":
        if not rows.any():
            return self
        cells = self.mask | rows[:, None]
        return Gaps(np.asarray(cells.all(axis=0)), cells)

    def without_columns(self, columns: Array) -> "Gaps":
        if not columns.any():
            return self
        return Gaps(self.columns | columns, None if self.cells is None else self.cells | columns)

    def of_columns(self, columns: Array) -> "Gaps":
        return Gaps(self.columns[columns], None if self.cells is None else self.cells[:, columns])

    @property
    def mask(self) -> Array:
        """Broadcasts to the tile."""
        return self.columns if self.cells is None else self.cells

    def any(self) -> bool:
        return self.cells is not None or bool(self.columns.any())

    def counts(self, rows: int) -> Array:
        """The values in each column."""
        return rows * ~self.columns if self.cells is None else rows - _count(self.cells)

    def holes(self, live_columns: Array, live_rows: Array) -> Array | None:
        """The gaps that no empty row or column explains, if there are any."""
        missing = self.mask & live_columns
        return holes if missing.any() and (holes := missing & live_rows[:, None]).any() else None

    def rows_with_holes(self, live_columns: Array, live_rows: Array) -> Array:
        holes = self.holes(live_columns, live_rows)
        return np.zeros_like(live_rows) if holes is None else np.asarray(holes.any(axis=1))

    def clear(self, values: Array) -> None:
        if self.any():
            np.copyto(values, 0, where=self.mask)

    def census(self, rows: int, lines_are_rows: bool, line_number: Callable[[Array], Array]) -> Census:
        """`line_number` gives the numbers that lines of the tile have in the whole matrix."""
        if self.cells is None:
            lines = (0 if self.columns.all() else rows) if lines_are_rows else int((~self.columns).sum())
            if lines_are_rows and lines:
                return Census(lines, rows * ~self.columns, np.where(self.columns, line_number(np.zeros(1, int)), -1))
            size = len(self.columns) if lines_are_rows else rows
            return Census(lines, np.full(size, lines), np.full(size, -1))
        cells = self.cells if lines_are_rows else self.cells.T
        live = np.flatnonzero(~cells.all(axis=1))
        if not len(live):
            return Census.of_nothing(cells.shape[1])
        cells = cells if len(live) == len(cells) else cells[live]
        absent = _count(cells)
        return Census(len(live), len(live) - absent, np.where(absent, line_number(live[cells.argmax(axis=0)]), -1))


class RowGaps(Gaps):
    """Whole columns and whole rows, which is all that a sparse tile can lack. `cells` is one column wide."""

    cells: Array

    def empty_rows(self, rows: int) -> Array:
        return np.asarray(self.cells[:, 0] | self.columns.all())

    def without_rows(self, rows: Array) -> "Gaps":
        cells = self.cells | rows[:, None]
        return RowGaps(self.columns | cells.all(), cells)

    def without_columns(self, columns: Array) -> "Gaps":
        return RowGaps(self.columns | columns, self.cells)

    def of_columns(self, columns: Array) -> "Gaps":
        return RowGaps(self.columns[columns], self.cells)

    @property
    def mask(self) -> Array:
        return self.cells | self.columns if self.columns.any() else self.cells

    def counts(self, rows: int) -> Array:
        return np.asarray((rows - self.cells.sum()) * ~self.columns)

    def holes(self, live_columns: Array, live_rows: Array) -> Array | None:
        return Gaps(self.columns, None).holes(live_columns, live_rows)

    def census(self, rows: int, lines_are_rows: bool, line_number: Callable[[Array], Array]) -> Census:
        live, columns = ~self.cells[:, 0], np.flatnonzero(~self.columns)
        if lines_are_rows:
            places = np.flatnonzero(live)
            return Gaps(self.columns, None).census(len(places), True, lambda within: line_number(places[within]))
        first = line_number(columns[:1]) if len(columns) else -1
        return Census(len(columns), len(columns) * live, np.where(live, -1, first))


def _count(cells: Array) -> Array:
    counts: Array = cells.view(np.uint8).sum(axis=0, dtype=np.int32).astype(np.int64)
    return counts
