"""What a step of preparation may do to a tile of samples × features, however the tile is held."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, Box
from pipeline.core.moments import Mean
from pipeline.errors import InputError
from pipeline.kernels.gaps import Gaps
from pipeline.labels.design import Design, Rows
from pipeline.labels.layout import Data, Layout, flat_positions


class BadValueError(Exception):
    """A value that cannot be prepared. Its arguments are its row and column in the matrix, itself, and a message.

    Tasks have no labels, so the client fills in the message.
    """

    def explained(self, data: Data) -> InputError:
        row, column, value, message = self.args
        return InputError(message.format(value=value, where=data.locate(row, column)))


class Window(NamedTuple):
    """Where a tile lies in the matrix."""

    row_numbers: Callable[[Array], Array] = np.asarray  # from positions in the tile
    column_numbers: Callable[[Array], Array] = np.asarray
    rows: Rows | None = None  # each sample's group and terms, if there is a regression
    sizes: Array | None = None  # what `normalize` divides each sample by, if the tile cannot tell

    @classmethod
    def of(cls, layout: Layout, design: Design | None, samples: Box, part: int = 0, features: Box = ()) -> "Window":
        """Of a box of one variable's features, or by default of all features."""
        shape, first = layout.feature_shape(layout.fields[part]), layout.columns()[part].start
        return cls(
            partial(flat_positions, samples, layout.sample_shape),
            lambda within: first + flat_positions(features, shape, within),
            design.rows(samples) if design else None,
        )

    def of_rows(self, run: slice) -> "Window":
        rows = self.rows and self.rows.part(run)
        sizes = None if self.sizes is None else self.sizes[run]
        return Window(lambda within: self.row_numbers(within + run.start), self.column_numbers, rows, sizes)

    def of_columns(self, columns: Array) -> "Window":
        return self._replace(column_numbers=lambda within: self.column_numbers(columns[within]))

    def bad_value(self, row: Any, column: Any, value: Any, message: str) -> BadValueError:
        row, column = self.row_numbers(np.array([row]))[0], self.column_numbers(np.array([column]))[0]
        return BadValueError(int(row), int(column), float(value), message)


class Tile(ABC):
    """The block that it was cut from is never changed. Once the tile is centred, its gaps hold 0."""

    values: Any  # supports `@` and `.T`
    gaps: Gaps
    live: Array  # the rows that take part; the others stay 0
    window: Window

    def keep_rows(self, live: Array) -> None:
        """Leave the others out."""
        self.live, self.gaps = live, self.gaps.without_rows(~live)

    @abstractmethod
    def keep_columns(self, columns: Array) -> None: ...

    @abstractmethod
    def refuse(self, is_bad: Callable[[Array], Array], message: str) -> None:
        """Raise BadValueError if any value of the input is bad. The message may hold {value} and {where}."""

    def sizes(self, squared: bool) -> Array:
        """The sum of each row's values as they were read, or of their squares."""
        raise NotImplementedError

    def scale_rows(self, factors: Array) -> None:
        """Before any other change of the values."""
        raise NotImplementedError

    @abstractmethod
    def map(self, function: Callable[[Array], object]) -> None:
        """Pass each value through a function that works in place and takes 0 to 0."""

    @abstractmethod
    def centre(self) -> Mean:
        """Subtract each column's own mean, and return it."""

    @abstractmethod
    def subtract(self, mean: Array) -> None:
        """Centre on a given mean."""

    @abstractmethod
    def scale(self, offset: Any, factor: Any) -> None:
        """Make each value `(value - offset) * factor`. Gaps count as values from here on."""

    @abstractmethod
    def squares(self) -> Array:
        """The sum of squares of each column."""

    def edit_densely(self, edit: Callable[[Any], None]) -> None:  # noqa: B027
        """Let this fill the gaps of the tile as a DenseTile. A sparse tile has none."""

    def present(self) -> Any:
        """Like `values`, with 1 for each value and 0 for each gap."""
        raise NotImplementedError

    def subtract_fit(self, level: Array, slope: Any, clear_gaps: bool) -> None:
        """From each live row, the level of its group and the slopes times its terms."""
        raise NotImplementedError

    def operand(self, dtype: np.dtype[Any]) -> Any:
        """The values, ready for products in this precision."""
        return self.values.astype(dtype, copy=False)
