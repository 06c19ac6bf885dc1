"""AᵀA of float32 tiles: in full precision, or roughly and twice as fast in 16-bit integers."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.buffers import buffer
from pipeline.core.moments import Mean
from pipeline.kernels.compiled import winograd
from pipeline.kernels.compiled.loops import compiled, compiled_sums
from pipeline.kernels.compiled.machine_code import FEATURES
from pipeline.kernels.compiled.rounding import DITHER, DITHER_RUN, round_columns, round_raw, round_rows, set_steps
from pipeline.kernels.compiled.running_mean import RunningMean, centred, take_in
from pipeline.kernels.compiled.strips import DEPTH, PATCH, add_strips, pack
from pipeline.kernels.compiled.sweeps import Raw, Strided, runs_of, sum_of_squares
from pipeline.kernels.compiled.winograd import pair_floats, pair_integers
from pipeline.kernels.device import LONGEST_SUM, STRIP
from pipeline.kernels.totals import ScatterSum

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import add_to, converted, load, prefetch, store, zeros

HAS_INTEGERS = "avx2" in FEATURES
ROUGH_ROWS = 512
_BLOCK = STRIP * STRIP


class Triangle:
    """The lower half of a symmetric matrix in float32, as strips that each start at the diagonal.

    A thread can have one at a time.
    """

    def __init__(self, size: int) -> None:
        self.size, self.padded = size, -(-size // STRIP) * STRIP
        self.cells = buffer("triangle", (STRIP * sum(range(self.padded, 0, -STRIP)),), np.float32)
        self.cells.fill(0)
        self._squares = np.zeros(self.padded)
        self.diagonal = self._squares[:size]  # exact

    def _strips(self, dtype: Any) -> Array:
        return buffer("strips", (self.padded * DEPTH,), dtype)

    def _room_for_floats(self) -> tuple[Array, Array | None, Array | None]:
        """The strips, and for paired rows their steps and crosses."""
        steps, crosses = np.zeros((2, self.padded), np.float32) if winograd.PAYS else (None, None)
        return self._strips(np.float32), steps, crosses

    def add(self, rows: Array | Raw) -> None:
        """Raw rows are prepared while they are packed."""
        matrix, factors, affine, lowest = (
            rows.for_loops() if isinstance(rows, Raw) else (Strided.of(rows), None, None, None)
        )
        _add_floats(matrix, factors, affine, lowest, None, *self._room_for_floats(), self._squares, self.cells)

    def add_centring(self, block: Array, total: ScatterSum) -> list[Mean]:
        """As `Summing.add_centring`, for a block in C order. The triangle is empty before and after."""
        values, room = np.zeros((-(-len(block) // LONGEST_SUM), self.size)), self._room_for_floats()
        done = _add_centring(
            Strided.of(block), RunningMean.room(self.padded), values, *room, self._squares, self.cells, *total
        )
        means = []
        for start, value in zip(range(0, done, LONGEST_SUM), values, strict=False):
            shift = block[start].astype(float)
            means.append(Mean(np.full(self.size, min(LONGEST_SUM, done - start), float), shift, value - shift))
        return means

    def add_roughly(self, rows: Array, random: np.random.Generator) -> None:
        """Values are rounded up or down at random. So even those below one step count, and no mode can be lost."""
        for run in even_slices(len(rows), ROUGH_ROWS):
            part, squares = Strided.of(rows[run]), sum_of_squares(rows[run])
            words, starts, steps, per_step = self._room_to_round(part.rows, random)
            set_steps(squares, steps, per_step)
            if part.column_step == 1:
                round_rows(part, DITHER, starts, per_step, words)
                self._add_rounded(words.reshape(-1, self.size), steps, squares)
            else:
                round_columns(part, DITHER, starts, per_step, words.view(np.int16))
                self._add_rounded(words.reshape(self.size, -1).T, steps, squares)

    def add_columns_roughly(self, raw: Raw, columns: Array, random: np.random.Generator) -> None:
        """The same for these columns of a tile, as rows. They are prepared while they are rounded."""
        matrix, factors, affine, lowest = raw.for_loops()
        room, squares = buffer("rounding", (PATCH * ROUGH_ROWS,), np.float32), np.zeros(self.size)
        for run in even_slices(len(columns), ROUGH_ROWS):
            words, starts, steps, per_step = self._room_to_round(run.stop - run.start, random)
            source = (matrix, factors, *runs_of(columns[run]), np.ascontiguousarray(affine[:, run]), lowest)
            round_raw(*source, room, squares, steps, DITHER, starts, per_step, words.view(np.int16))
            self._add_rounded(words.reshape(self.size, -1).T, steps, squares)

    def _room_to_round(self, rows: int, random: np.random.Generator) -> tuple[Array, ...]:
        """Words for pairs of rows, places in the dither, and zeros for each column's step and its inverse."""
        pairs = -(-rows // 2)
        starts = random.integers(0, DITHER_RUN, max(self.size, 2 * pairs))
        return buffer("integers", (self.size * pairs,), np.int32), starts, *np.zeros((2, self.padded), np.float32)

    def _add_rounded(self, pairs: Array, steps: Array, squares: Array) -> None:
        self.diagonal += squares
        crosses = np.zeros(self.padded, np.int32) if winograd.PAYS else None
        _add_integers(Strided.of(pairs), self._strips(np.int32), steps, crosses, self.cells)

    def found_diagonal(self) -> Array:
        """As the products gave it."""
        strips, within = np.divmod(np.arange(self.size), STRIP)
        first_rows = np.cumsum([0, *range(self.padded, 0, -STRIP)])
        return np.asarray(self.cells[STRIP * (first_rows[strips] + within) + within], float)

    def row_sums(self) -> Array:
        """Of the whole matrix."""
        sums = np.zeros(self.padded)
        _sum_rows(self.cells, self.size, sums)
        return sums[: self.size]

    def empty_into(self, total: ScatterSum, exact_diagonal: bool) -> None:
        _empty_into(self.cells, self.diagonal, exact_diagonal, *total)


@compiled
def _add_floats(
    rows: Strided,
    factors: Any,
    affine: Any,
    lowest: Any,
    mean: Any,
    strips: Array,
    steps: Any,
    crosses: Any,
    squares: Array,
    triangle: Array,
) -> int:
    """Returns how many rows it took: all, unless a `mean` centres them and refuses a run. `squares` are float64."""
    for start in range(0, rows.rows, DEPTH):
        depth = min(DEPTH, rows.rows - start)
        pack(rows, start, depth, factors, affine, lowest, mean, strips)
        if mean is not None and not take_in(mean, start, depth):
            return start
        paired = 0
        for column in range(0, len(squares), STRIP):
            sums = zeros(squares, STRIP)
            for place in range(column * depth, (column + STRIP) * depth, STRIP):
                if mean is not None:
                    store(strips, place, centred(load(strips, place, STRIP), mean, column))
                vector = converted(load(strips, place, STRIP), squares)
                sums = sums + vector * vector
            add_to(squares, column, sums, STRIP)
            if crosses is not None:
                paired = pair_floats(strips, depth, column, converted(sums, steps), steps, crosses)
        coming = rows.cells[(start + depth) * rows.row_step :][: DEPTH * rows.columns * (rows.column_step == 1)]
        add_strips(strips, strips, depth, rows.columns, steps, triangle, crosses, paired, coming)
    return rows.rows


@compiled
def _add_centring(
    rows: Strided,
    mean: RunningMean,
    means: Array,
    strips: Array,
    steps: Any,
    crosses: Any,
    squares: Array,
    triangle: Array,
    packed: Array,
    probe: Array,
) -> int:
    """One call for all of a block's tiles, since Python is slow each time that the products have emptied the caches."""
    for start in range(0, rows.rows, LONGEST_SUM):
        tile = Strided(
            rows.cells[start * rows.row_step :], min(LONGEST_SUM, rows.rows - start), rows.columns, rows.row_step, 1
        )
        taken = _add_floats(tile, None, None, None, mean, strips, steps, crosses, squares, triangle)
        if taken:
            _empty_into(triangle, squares[: rows.columns], False, packed, probe)
            for j in range(rows.columns):
                means[start // LONGEST_SUM, j] = mean.value[j]
        if taken < tile.rows:
            return start + taken
    return rows.rows


@compiled
def _add_integers(pairs: Strided, strips: Array, steps: Array, crosses: Any, triangle: Array) -> None:
    for start in range(0, pairs.rows, DEPTH):
        depth = min(DEPTH, pairs.rows - start)
        pack(pairs, start, depth, None, None, None, None, strips)
        paired = 0 if crosses is None else pair_integers(strips, depth, crosses)
        add_strips(strips, strips, depth, pairs.columns, steps, triangle, crosses, paired, None)


@compiled_sums
def _sum_rows(triangle: Array, size: int, sums: Array) -> None:
    origin = 0
    for first in range(0, size, STRIP):
        columns = sums[first:]
        for i in range(first, size):
            row, total = triangle[origin + (i - first) * STRIP :], 0.0
            for j in range(min(i - first, STRIP)):
                total += row[j]
                columns[j] += row[j]
            if i - first < STRIP:
                total += row[i - first]
            sums[i] += total
        origin += (len(sums) - first) * STRIP


@compiled
def _empty_into(triangle: Array, diagonal: Array, exact_diagonal: bool, packed: Array, probe: Array) -> None:
    """Into a ScatterSum, whose packed matrix holds the first half of the columns as columns, and the others as rows."""
    size = len(diagonal)
    half, odd, origin = (size + 1) // 2, size % 2, 0
    height = size + 1 - odd
    for first in range(0, size, STRIP):
        for top in range(first, size, STRIP):
            if top > first >= half:  # its rows lie together in both
                for i in range(top, min(top + STRIP, size)):
                    row = load(triangle, origin + (i - top) * STRIP, STRIP)
                    add_to(packed, (odd - half + i) * height + first - half, row, STRIP)
            else:
                for j in range(first, min(first + STRIP, size)):
                    start, step = (j * height + 1 - odd, 1) if j < half else ((odd - half) * height + j - half, height)
                    own = origin + j - first - top * STRIP
                    if top == first:
                        packed[start + j * step] += diagonal[j] if exact_diagonal else triangle[own + j * STRIP]
                        probe[0, j] += diagonal[j]
                        probe[1, j] += triangle[own + j * STRIP]
                    prefetch(packed, start + (top + STRIP) * step)
                    prefetch(packed, start + (top + STRIP + 16) * step)
                    for i in range(max(top, j + 1), min(top + STRIP, size)):
                        add_to(packed, start + i * step, load(triangle, own + i * STRIP, 1), 1)
            store(triangle, origin, zeros(triangle, _BLOCK))
            origin += _BLOCK
    diagonal[:] = 0
