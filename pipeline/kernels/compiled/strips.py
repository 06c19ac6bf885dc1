"""The inner loop of AᵀA. A run of rows is first packed into strips, so that it reads both of its operands in order."""

from typing import TYPE_CHECKING, Any

from pipeline.core.boxes import Array
from pipeline.kernels.compiled import winograd
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.compiled.machine_code import LANES
from pipeline.kernels.compiled.running_mean import sum_rows
from pipeline.kernels.compiled.sweeps import Strided, prepared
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

# Of the rows that are packed at once. Paired rows go in threes; they and AVX2 need all in the first cache.
DEPTH = 3 * 43 if winograd.PAYS else 128 if LANES < STRIP else 256
PATCH = 8  # rows or columns that are copied together
_HEIGHT = LANES // 4  # of the rows of the triangle whose sums stay in registers
_SUMS, _HALF = _HEIGHT * LANES, LANES // 2
_FETCHES = 8  # of cache lines, at most, beside each such patch; more would make it wait


@compiled
def add_strips(
    left: Array,
    right: Array,
    depth: int,
    size: int,
    steps: Any,
    triangle: Array,
    crosses: Any,
    paired: int,
    coming: Any,
) -> None:
    """`triangle += left.T @ right`, which are strips × `depth` × `STRIP`.

    Sums are multiplied by the `steps` of their row and column, if any. The first `paired` rows go by `winograd`.
    The `coming` values, if any, are fetched meanwhile, a few beside each patch.
    """
    origin, held, fetched = 0, on_stack(left.dtype, _SUMS), 0
    for first in range(0, size, STRIP):
        for column in range(first, min(first + STRIP, size), LANES):
            corner = origin - first * STRIP + column - first
            # Beside the diagonal only half of the columns are wanted, so twice the rows fit in the registers.
            _add_patch(left, right, depth, column, column, _HALF, held, steps, triangle, corner, crosses, paired)
            for row in range(column + _HALF, size, _HEIGHT):
                if coming is not None:
                    for _ in range(min(_FETCHES, (len(coming) - fetched) // 16)):
                        prefetch(coming, fetched)
                        fetched += 16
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
    # The columns' numbers are loaded once. LLVM would load them again after every store.
    if crosses is not None:
        own_crosses = load(crosses, column, lanes)
    if steps is not None:
        own_steps = load(steps, column, lanes)
    for i in range(_SUMS // lanes):
        found = load(held, i * lanes, lanes)
        if crosses is not None:
            found = found - (repeat(crosses, row + i, lanes) + own_crosses)
        if steps is None:
            add_to(triangle, place + i * STRIP, found, lanes)
        else:
            add_to(
                triangle, place + i * STRIP, converted(found, steps) * repeat(steps, row + i, lanes) * own_steps, lanes
            )


@inlined
def _packed(column: int, depth: int) -> int:
    """Where this column begins in the strips."""
    return column // STRIP * STRIP * depth + column % STRIP


@compiled
def pack(
    rows: Strided, start: int, depth: int, factors: Any, affine: Any, lowest: Any, mean: Any, strips: Array
) -> None:
    """So many rows, as strips × rows × `STRIP`, padded with zeros. A running `mean` sums them on the way."""
    cells, _, size, down, across = rows
    whole = size // STRIP * STRIP if across == 1 else 0
    strips[size // STRIP * STRIP * depth : -(-size // STRIP) * STRIP * depth] = 0
    for first in range(0, depth, PATCH):
        for column in range(0, whole, STRIP):
            for k in range(first, min(first + PATCH, depth)):
                place = (start + k) * down + column
                prefetch(cells, place + PATCH * down)
                prefetch(cells, place + PATCH * down + 16)
                target = column * depth + k * STRIP
                _copy(cells, place, factors, start + k, affine, column, lowest, strips, target, STRIP)
            if mean is not None:
                sum_rows(mean, strips, depth, column, first, min(first + PATCH, depth))
    for column in range(whole, size):
        source, target = start * down + column * across, _packed(column, depth)
        for k in range(depth):
            _copy(cells, source + k * down, factors, start + k, affine, column, lowest, strips, target + k * STRIP, 1)
    if mean is not None:
        for column in range(whole, size, STRIP):
            sum_rows(mean, strips, depth, column, 0, depth)


@inlined
def _copy(
    cells: Array, place: int, factors: Any, row: int, affine: Any, j: int, lowest: Any, out: Array, at: int, lanes: int
) -> None:
    if affine is None:
        store(out, at, converted(load(cells, place, lanes), out))
    else:
        store(out, at, prepared(cells, place, factors, row, affine, j, lowest, lanes))
