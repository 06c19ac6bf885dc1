"""AᵀA of float32 tiles: in full precision, or roughly and twice as fast in 16-bit integers.

A run of rows is first packed into strips, so that the inner loop reads both of its operands in order.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.buffers import buffer
from pipeline.kernels.compiled import winograd
from pipeline.kernels.compiled.loops import compiled, compiled_sums, inlined
from pipeline.kernels.compiled.machine_code import FEATURES, LANES
from pipeline.kernels.compiled.sweeps import (
    Raw,
    Strided,
    add_squares,
    column_of,
    prepared,
    row_of,
    runs_of,
    sum_of_squares,
    write_rows,
)
from pipeline.kernels.compiled.winograd import pair_floats, pair_integers
from pipeline.kernels.device import STRIP

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import (
        add_outer_product,
        add_paired_product,
        add_to,
        converted,
        load,
        on_stack,
        prefetch,
        repeat,
        store,
        zeros,
    )

HAS_INTEGERS = "avx2" in FEATURES
# Of the rows that are packed at once. Paired rows go in threes; they and AVX2 need all in the first cache.
DEPTH = 3 * 43 if winograd.PAYS else 128 if LANES < STRIP else 256
ROUGH_ROWS = 512
_NORM = 32_700  # of each column of so many rows, as integers: each fits in 16 bits, and their products' sums in 32
_DITHER = np.random.default_rng(0).random(2**14, np.float32)
_DITHER_RUN = len(_DITHER) // 2
_HEIGHT = LANES // 4  # of the rows of the triangle whose sums stay in registers
_SUMS, _HALF = _HEIGHT * LANES, LANES // 2
_BLOCK = STRIP * STRIP
_PATCH = 8  # rows or columns that are copied together


class Triangle:
    """The lower half of a symmetric matrix in float32, as strips that each start at the diagonal.

    A thread can have one at a time.
    """

    def __init__(self, size: int) -> None:
        self.size, self.padded = size, -(-size // STRIP) * STRIP
        self.cells = buffer("triangle", (STRIP * sum(range(self.padded, 0, -STRIP)),), np.float32)
        self.cells.fill(0)
        self.diagonal = np.zeros(size)  # exact
        strips, within = np.divmod(np.arange(size), STRIP)
        self._on_diagonal = STRIP * (np.cumsum([0, *range(self.padded, 0, -STRIP)])[strips] + within) + within

    def _strips(self, dtype: Any) -> Array:
        return buffer("strips", (self.padded * DEPTH,), dtype)

    def add(self, rows: Array | Raw) -> None:
        """Raw rows are prepared while they are packed."""
        matrix, factors, affine, lowest = (
            rows.for_loops() if isinstance(rows, Raw) else (Strided.of(rows), None, None, None)
        )
        squares = np.zeros(self.padded)
        steps, crosses = np.zeros((2, self.padded), np.float32) if winograd.PAYS else (None, None)
        _add_floats(matrix, factors, affine, lowest, self._strips(np.float32), steps, crosses, squares, self.cells)
        self.diagonal += squares[: self.size]

    def add_roughly(self, rows: Array, random: np.random.Generator) -> None:
        """Values are rounded up or down at random. So even those below one step count, and no mode can be lost."""
        for run in even_slices(len(rows), ROUGH_ROWS):
            part, squares = Strided.of(rows[run]), sum_of_squares(rows[run])
            words, starts, steps, per_step = self._room_to_round(part.rows, random)
            _set_steps(squares, steps, per_step)
            if part.column_step == 1:
                _round_rows(part, _DITHER, starts, per_step, words)
                self._add_rounded(words.reshape(-1, self.size), steps, squares)
            else:
                _round_columns(part, _DITHER, starts, per_step, words.view(np.int16))
                self._add_rounded(words.reshape(self.size, -1).T, steps, squares)

    def add_columns_roughly(self, raw: Raw, columns: Array, random: np.random.Generator) -> None:
        """The same for these columns of a tile, as rows. They are prepared while they are rounded."""
        matrix, factors, affine, lowest = raw.for_loops()
        room, squares = buffer("rounding", (_PATCH * ROUGH_ROWS,), np.float32), np.zeros(self.size)
        for run in even_slices(len(columns), ROUGH_ROWS):
            words, starts, steps, per_step = self._room_to_round(run.stop - run.start, random)
            source = (matrix, factors, *runs_of(columns[run]), np.ascontiguousarray(affine[:, run]), lowest)
            _round_raw(*source, room, squares, steps, _DITHER, starts, per_step, words.view(np.int16))
            self._add_rounded(words.reshape(self.size, -1).T, steps, squares)

    def _room_to_round(self, rows: int, random: np.random.Generator) -> tuple[Array, ...]:
        """Words for pairs of rows, places in the dither, and zeros for each column's step and its inverse."""
        pairs = -(-rows // 2)
        starts = random.integers(0, _DITHER_RUN, max(self.size, 2 * pairs))
        return buffer("integers", (self.size * pairs,), np.int32), starts, *np.zeros((2, self.padded), np.float32)

    def _add_rounded(self, pairs: Array, steps: Array, squares: Array) -> None:
        self.diagonal += squares
        crosses = np.zeros(self.padded, np.int32) if winograd.PAYS else None
        _add_integers(Strided.of(pairs), self._strips(np.int32), steps, crosses, self.cells)

    def found_diagonal(self) -> Array:
        """As the products gave it."""
        return np.asarray(self.cells[self._on_diagonal], float)

    def row_sums(self) -> Array:
        """Of the whole matrix."""
        sums = np.zeros(self.padded)
        _sum_rows(self.cells, self.size, sums)
        return sums[: self.size]

    def empty_into(self, packed: Array, exact_diagonal: bool) -> None:
        """Add it to a matrix in the format of `kernels.lapack`."""
        _empty_into(self.cells, self.diagonal, exact_diagonal, packed)


@compiled
def _add_floats(
    rows: Strided,
    factors: Any,
    affine: Any,
    lowest: Any,
    strips: Array,
    steps: Any,
    crosses: Any,
    squares: Array,
    triangle: Array,
) -> None:
    """`squares` gains each column's in float64."""
    for start in range(0, rows.rows, DEPTH):
        depth = min(DEPTH, rows.rows - start)
        _pack(rows, start, depth, factors, affine, lowest, strips)
        for column in range(0, len(squares), STRIP):
            sums = load(squares, column, STRIP)
            for k in range(depth):
                vector = converted(load(strips, column * depth + k * STRIP, STRIP), squares)
                sums = sums + vector * vector
            store(squares, column, sums)
        paired = 0 if crosses is None else pair_floats(strips, depth, steps, crosses)
        add_strips(strips, strips, depth, rows.columns, steps, triangle, crosses, paired)


@compiled
def _add_integers(pairs: Strided, strips: Array, steps: Array, crosses: Any, triangle: Array) -> None:
    for start in range(0, pairs.rows, DEPTH):
        depth = min(DEPTH, pairs.rows - start)
        _pack(pairs, start, depth, None, None, None, strips)
        paired = 0 if crosses is None else pair_integers(strips, depth, crosses)
        add_strips(strips, strips, depth, pairs.columns, steps, triangle, crosses, paired)


@compiled
def add_strips(
    left: Array, right: Array, depth: int, size: int, steps: Any, triangle: Array, crosses: Any, paired: int
) -> None:
    """`triangle += left.T @ right`, which are strips × `depth` × `STRIP`.

    Sums are multiplied by the `steps` of their row and column, if any. The first `paired` rows go by `winograd`.
    """
    origin, held = 0, on_stack(left.dtype, _SUMS)
    for first in range(0, size, STRIP):
        for column in range(first, min(first + STRIP, size), LANES):
            corner = origin - first * STRIP + column - first
            # Beside the diagonal only half of the columns are wanted, so twice the rows fit in the registers.
            _add_patch(left, right, depth, column, column, _HALF, held, steps, triangle, corner, crosses, paired)
            for row in range(column + _HALF, size, _HEIGHT):
                _add_patch(left, right, depth, row, column, LANES, held, steps, triangle, corner, crosses, paired)
        origin += -((first - size) // STRIP) * STRIP * STRIP


@inlined
def _add_patch(
    left: Array,
    right: Array,
    depth: int,
    row: int,
    column: int,
    lanes: int,
    held: Array,
    steps: Any,
    triangle: Array,
    corner: int,
    crosses: Any,
    paired: int,
) -> None:
    """The `_SUMS` cells of so many `lanes`, from this row and column on. Row 0 would begin at the `corner`."""
    place, sums = corner + row * STRIP, zeros(left, _SUMS)
    for ahead in range(0, _HEIGHT * STRIP, 16):
        prefetch(triangle, place + ahead)
    of_rows, of_columns = _packed(row, depth), _packed(column, depth)
    if crosses is not None:
        for k in range(0, paired * STRIP, 3 * STRIP):
            x, y = of_rows + k, of_columns + k
            # In the other order, LLVM runs out of registers.
            sums = add_outer_product(sums, left, x + 2 * STRIP, load(right, y + 2 * STRIP, lanes))
            sums = add_paired_product(sums, left, x, x + STRIP, load(right, y, lanes), load(right, y + STRIP, lanes))
    for k in range(paired * STRIP, depth * STRIP, STRIP):
        sums = add_outer_product(sums, left, of_rows + k, load(right, of_columns + k, lanes))
    store(held, 0, sums)
    for i in range(_SUMS // lanes):
        found = load(held, i * lanes, lanes)
        if crosses is not None:
            found = found - (repeat(crosses, row + i, lanes) + load(crosses, column, lanes))
        _add_row(triangle, place + i * STRIP, found, steps, row + i, column, lanes)


@inlined
def _packed(column: int, depth: int) -> int:
    """Where this column begins in the strips."""
    return column // STRIP * STRIP * depth + column % STRIP


@compiled
def _pack(rows: Strided, start: int, depth: int, factors: Any, affine: Any, lowest: Any, strips: Array) -> None:
    """So many rows, as strips × rows × `STRIP`, padded with zeros."""
    cells, _, size, down, across = rows
    whole = size // STRIP * STRIP if across == 1 else 0
    strips[size // STRIP * STRIP * depth : -(-size // STRIP) * STRIP * depth] = 0
    for first in range(0, depth, _PATCH):
        for column in range(0, whole, STRIP):
            for k in range(first, min(first + _PATCH, depth)):
                place = (start + k) * down + column
                prefetch(cells, place + _PATCH * down)
                prefetch(cells, place + _PATCH * down + 16)
                target = column * depth + k * STRIP
                _copy(cells, place, factors, start + k, affine, column, lowest, strips, target, STRIP)
    for column in range(whole, size):
        source, target = start * down + column * across, _packed(column, depth)
        for k in range(depth):
            _copy(cells, source + k * down, factors, start + k, affine, column, lowest, strips, target + k * STRIP, 1)


@inlined
def _copy(
    cells: Array, place: int, factors: Any, row: int, affine: Any, j: int, lowest: Any, out: Array, at: int, lanes: int
) -> None:
    if affine is None:
        store(out, at, load(cells, place, lanes))
    else:
        store(out, at, prepared(cells, place, factors, row, affine, j, lowest, lanes))


@inlined
def _add_row(triangle: Array, place: int, sums: Any, steps: Any, row: int, column: int, lanes: int) -> None:
    if steps is None:
        add_to(triangle, place, sums, lanes)
    else:
        add_to(triangle, place, converted(sums, steps) * repeat(steps, row, lanes) * load(steps, column, lanes), lanes)


@inlined
def _rounded(value: Any, per_step: Any, dither: Any) -> Any:
    return np.int32(np.floor(value * per_step + dither))


@compiled
def _set_steps(squares: Array, steps: Array, per_step: Array) -> None:
    for j in range(len(squares)):
        steps[j] = np.sqrt(squares[j]) / _NORM
        per_step[j] = 1 / steps[j] if steps[j] > 1e-37 else 0


@compiled
def _round_raw(
    tile: Strided,
    factors: Any,
    firsts: Array,
    edges: Array,
    affine: Array,
    lowest: Array,
    room: Array,
    squares: Array,
    steps: Array,
    dither: Array,
    starts: Array,
    per_step: Array,
    out: Array,
) -> None:
    """A few of the tile's rows at a time go through the `room`, which stays in the first cache."""
    width, squares[:] = affine.shape[1], 0
    for first in range(0, tile.rows, _PATCH):
        count = min(_PATCH, tile.rows - first)
        rows = Strided(tile.cells[first * tile.row_step :], count, tile.columns, tile.row_step, 1)
        if factors is None:  # numba has no type for a choice of None and an array
            write_rows(rows, None, firsts, edges, affine, lowest, room)
        else:
            write_rows(rows, factors[first:], firsts, edges, affine, lowest, room)
        turned, own = Strided(room, width, count, 1, width), squares[first : first + count]
        add_squares(turned, own)
        _set_steps(own, steps[first:], per_step[first:])
        _round_columns(turned, dither, starts[first:], per_step[first:], out[first * (width + width % 2) :])


@compiled
def _round_columns(rows: Strided, dither: Array, starts: Array, per_step: Array, out: Array) -> None:
    length = rows.rows + rows.rows % 2
    for j in range(rows.columns):
        values, target, noise, scale = column_of(rows, j), out[j * length :], dither[starts[j] :], per_step[j]
        target[length - 1] = 0
        for i in range(rows.rows):
            target[i] = _rounded(values[i], scale, noise[i])


@compiled
def _round_rows(rows: Strided, dither: Array, starts: Array, per_step: Array, out: Array) -> None:
    """Two rows share each word."""
    for i in range(rows.rows):
        for start in range(0, rows.columns, _DITHER_RUN):
            values, target = row_of(rows, i)[start : start + _DITHER_RUN], out[i // 2 * rows.columns + start :]
            noise, scales = dither[starts[i] :], per_step[start:]
            for j in range(len(values)):
                half = _rounded(values[j], scales[j], noise[j])
                target[j] = target[j] | half << 16 if i % 2 else half & 0xFFFF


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
def _empty_into(triangle: Array, diagonal: Array, exact_diagonal: bool, packed: Array) -> None:
    """The packed matrix holds the first half of the columns as columns, and the others as rows."""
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
                    prefetch(packed, start + (top + STRIP) * step)
                    prefetch(packed, start + (top + STRIP + 16) * step)
                    for i in range(max(top, j + 1), min(top + STRIP, size)):
                        add_to(packed, start + i * step, load(triangle, own + i * STRIP, 1), 1)
            store(triangle, origin, zeros(triangle, _BLOCK))
            origin += _BLOCK
    diagonal[:] = 0
