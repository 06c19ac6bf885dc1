"""Arrays cut into numbered boxes. A regular grid takes constant space, however many boxes it has."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Box = tuple[slice, ...]
Positions = slice | Array  # along one dimension: a run with step 1, or any integers
Index = tuple[Positions, ...]  # one entry a dimension, each applied on its own


def length(positions: Positions) -> int:
    return int(positions.stop - positions.start) if isinstance(positions, slice) else len(positions)


def shape_of(index: Index) -> tuple[int, ...]:
    return tuple(map(length, index))


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def compact(positions: Array) -> Positions:
    """A slice where the positions are one run, since slices read without a copy."""
    if len(positions) and (np.diff(positions) == 1).all():
        return slice(int(positions[0]), int(positions[-1]) + 1)
    return positions


def compose(outer: Positions, inner: Positions) -> Positions:
    """The positions that `inner` picks from `outer`."""
    if not isinstance(outer, slice):
        return compact(outer[inner])
    if isinstance(inner, slice):
        return slice(outer.start + inner.start, outer.start + inner.stop)
    shifted: Array = inner + outer.start
    return shifted


def outer_index(index: Index) -> Any:
    """The index as NumPy needs it to treat each dimension on its own."""
    if sum(not isinstance(each, slice) for each in index) <= 1:
        return index
    return np.ix_(*(np.arange(each.start, each.stop) if isinstance(each, slice) else each for each in index))


def even_slices(size: int, longest: int) -> Iterator[slice]:
    return even_parts(size, -(-size // longest))


def even_parts(size: int, count: int) -> Iterator[slice]:
    return (slice(size * i // count, size * (i + 1) // count) for i in range(count))


@dataclass(frozen=True, eq=False)
class Axis:
    """One dimension in pieces of `step`, or, if ragged, between `edges` with `step` the longest."""

    size: int
    step: int
    edges: Array | None = None

    @classmethod
    def regular(cls, size: int, step: int) -> Self:
        return cls(int(size), int(max(1, min(step, size))))

    @classmethod
    def of_lengths(cls, lengths: Sequence[int] | Array) -> Self:
        pieces = np.asarray(lengths, np.int64)
        pieces = pieces[pieces > 0]
        size, step = int(pieces.sum()), int(pieces.max(initial=1))
        return cls(size, step, None if (pieces[:-1] == step).all() else np.append(0, pieces.cumsum()))

    @property
    def count(self) -> int:
        return -(-self.size // self.step) if self.edges is None else len(self.edges) - 1

    def lengths(self) -> tuple[int, ...]:
        return tuple(length(self.piece(number)) for number in range(self.count))

    def piece(self, number: int) -> slice:
        if self.edges is None:
            return slice(number * self.step, min((number + 1) * self.step, self.size))
        return slice(int(self.edges[number]), int(self.edges[number + 1]))

    def piece_of(self, position: Any) -> Any:
        return position // self.step if self.edges is None else self.edges.searchsorted(position, "right") - 1

    def touched(self, run: slice) -> range:
        return range(self.piece_of(run.start), self.piece_of(run.stop - 1) + 1)

    def split(self, positions: Positions) -> list[tuple[int, Positions, Positions]]:
        """For each piece touched: its number, the positions within it, and their places among `positions`."""
        parts: list[tuple[int, Positions, Positions]] = []
        if isinstance(positions, slice):
            for number in self.touched(positions):
                piece = self.piece(number)
                start, stop = max(piece.start, positions.start), min(piece.stop, positions.stop)
                within = slice(start - piece.start, stop - piece.start)
                parts.append((number, within, slice(start - positions.start, stop - positions.start)))
            return parts
        numbers = self.piece_of(positions)
        order = np.argsort(numbers, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            number = int(numbers[places[0]])
            parts.append((number, compact(positions[places] - self.piece(number).start), compact(places)))
        return parts

    def take(self, positions: Positions) -> "Axis":
        """The pieces that remain after a selection."""
        if self.step == 1 or length(positions) == 0:
            return Axis.regular(length(positions), 1)
        if isinstance(positions, slice):
            return Axis.of_lengths([length(within) for _, within, _ in self.split(positions)])
        changes = np.flatnonzero(np.diff(self.piece_of(positions))) + 1
        return Axis.of_lengths(np.diff(changes, prepend=0, append=len(positions)))

    def merged(self, factor: int) -> "Axis":
        if self.edges is None:
            return Axis.regular(self.size, self.step * factor)
        return Axis.of_lengths(np.diff(self.edges[:-1:factor], append=self.size))


@dataclass(frozen=True, eq=False)
class Grid:
    axes: tuple[Axis, ...]

    @classmethod
    def regular(cls, shape: Sequence[int], steps: Sequence[int]) -> Self:
        return cls(tuple(map(Axis.regular, shape, steps)))

    @classmethod
    def of_cells(cls, shape: Sequence[int], cells: float) -> "Grid":
        """A regular grid whose boxes are runs, in C order, of at most this many cells."""
        return cls.regular(shape, [1] * len(shape)).coalesced(cells)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(axis.step for axis in self.axes)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(axis.count for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def cells(self) -> int:
        """Of the largest box."""
        return math.prod(self.steps)

    @property
    def is_regular(self) -> bool:
        return all(axis.edges is None for axis in self.axes)

    def place(self, number: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(number, self.counts)))

    def box(self, number: int) -> Box:
        return self.box_at(self.place(number))

    def box_at(self, place: Sequence[int]) -> Box:
        return tuple(axis.piece(each) for axis, each in zip(self.axes, place, strict=True))

    def split(self, index: Index) -> Iterator[tuple[tuple[int, ...], Index, Index]]:
        """`Axis.split` in every dimension: each box's place, the index within it, and where that goes."""
        for parts in itertools.product(*(a.split(each) for a, each in zip(self.axes, index, strict=True))):
            yield tuple(p[0] for p in parts), tuple(p[1] for p in parts), tuple(p[2] for p in parts)

    def coalesced(self, cells: float) -> "Grid":
        """Whole boxes joined, last dimension first, up to this many cells."""
        axes = list(self.axes)
        for dim in reversed(range(len(axes))):
            factor = int(cells // math.prod(axis.step for axis in axes))
            if factor > 1 and axes[dim].count > 1:
                boxes = -(-axes[dim].count // factor)
                axes[dim] = axes[dim].merged(-(-axes[dim].count // boxes))
        return Grid(tuple(axes))
