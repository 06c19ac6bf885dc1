"""A matrix without loss in fewer bits, at about the speed of copying it (Lemire and Boytsov, 2015).

It is cut into patches of a few rows × `WIDTH` columns. A patch holds its first row, and then each row's difference from
the one before, as integers in as many bits as the largest needs. So a patch of land takes only its first row, the
leading digits that a temperature shares with the last take nothing, and no patch takes more room than it had.
"""

from typing import TYPE_CHECKING

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.device import PATCH_COLUMNS as WIDTH

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import bit_length, load, prefetch, store, zeros

_AHEAD = 4 * WIDTH


@inlined
def _first_column(patch: int, columns: int) -> int:
    """The last patch overlaps the one before."""
    return min(patch * WIDTH, columns - WIDTH)


@compiled
def pack(band: Array, words: Array, start: int, places: Array, sizes: Array, room: Array) -> int:
    """A band of rows, as unsigned integers, goes into the `words` from `start` on. Returns where it ends.

    Each patch's place in those, and the bits of its differences, are noted.
    """
    (rows, columns), bits = band.shape, 8 * band.itemsize
    for patch in range(len(places)):
        column, nothing = _first_column(patch, columns), zeros(band, WIDTH)
        before, used = load(band, column, WIDTH), nothing
        store(words, start, before)
        for row in range(1, rows):
            prefetch(band, row * columns + column + _AHEAD)
            prefetch(band, row * columns + column + _AHEAD + 16)
            values = load(band, row * columns + column, WIDTH)
            step, before = values - before, values
            step = (step << 1) ^ (nothing - (step >> bits - 1))  # the sign goes last, so that small steps are small
            store(room, row * WIDTH, step)
            used = used | step
        places[patch], sizes[patch] = start, (size := bit_length(used))
        start, filled, word = start + WIDTH, 0, nothing
        for row in range(1, rows if size else 0):
            step = load(room, row * WIDTH, WIDTH)
            word = word | step << filled
            if filled + size >= bits:
                store(words, start, word)
                start, word = start + WIDTH, step >> 1 >> bits - 1 - filled  # a shift by all the bits is undefined
            filled = (filled + size) & (bits - 1)
        if filled:
            store(words, start, word)
            start += WIDTH
    return start


@compiled
def unpack(
    words: Array, places: Array, sizes: Array, edges: Array, columns: int, first: int, last: int, out: Array
) -> int:
    """Every band's patches from the `first` until the `last`. Returns the column at which `out` then begins.

    The bands' rows lie between the `edges`. Two vectors beyond a patch may be read.
    """
    bits, length, left = 8 * out.itemsize, out.shape[1], _first_column(first, columns)
    for band in range(len(edges) - 1):
        for patch in range(first, last):
            start, size, nothing = places[band, patch], int(sizes[band, patch]), zeros(out, WIDTH)
            mask = (nothing - 1) >> bits - size if size else nothing
            values, target = load(words, start, WIDTH), edges[band] * length + _first_column(patch, columns) - left
            store(out, target, values)
            for row in range(edges[band + 1] - edges[band] - 1):
                place, shift = start + (1 + row * size // bits) * WIDTH, row * size & (bits - 1)
                target += length
                prefetch(out, target + _AHEAD)
                prefetch(out, target + _AHEAD + 16)
                low, high = load(words, place, WIDTH), load(words, place + WIDTH, WIDTH)
                step = (low >> shift | high << 1 << bits - 1 - shift) & mask
                values = values + ((step >> 1) ^ (nothing - (step & 1)))
                store(out, target, values)
    return left
