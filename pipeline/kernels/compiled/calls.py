"""Loops over genotype calls of two bits, 32 to a word, with a row of words for each variant.

A call is 0, 1 or 2, the count of the variant's rarer allele, or 3 if it is missing. Padding is 0.

A product never decodes them. Two calls can add only 16 different sums of two rows of the thin matrix, so these are
tabled, and each half of a byte picks one. The tables of one word fit in the first cache.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.calls import MISSING
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.device import STRIP

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import add_to, count_ones, load, on_stack, prefetch, repeat, store

_ENTRIES = 17  # one spare, or the common entries of all tables would compete for the same places in the cache
TABLES = (16, _ENTRIES, STRIP)
_LOW_BITS = np.uint64(0x5555555555555555)
_ONE = np.uint64(1)
_HALVES = tuple(np.uint64(each) for each in (2**32 - 1, *(2**64 // (2**bits + 1) for bits in (16, 8, 4, 2))))
_LINES = SUMS = 2048  # whose sums stay in the second cache while one table follows another
_COLUMN = _LINES + 8
_COLUMNS = 8 * _COLUMN


@compiled
def pack(calls: Any, fours: Array, line: Array, out: Array) -> bool:
    """From a Strided of variants × samples, in which negative is missing, to PLINK's code. False for a call above 2.

    `fours` and `line` are the same zeros, as words and as bytes, with room for either side.
    """
    cells, variants, samples, down, across = calls
    worst, width = 0, -(-samples // 4)
    if across == 1:
        for variant in range(variants):
            values, target = cells[variant * down :], out[variant]
            for i in range(samples):
                line[i], worst = _plink_code(values[i]), max(worst, values[i])
            for i in range(width):
                target[i] = fours[i] | fours[i] >> 6 | fours[i] >> 12 | fours[i] >> 18
        return worst <= 2
    for byte in range(width):
        line[:] = 0
        for place in range(min(4, samples - 4 * byte)):
            values = cells[(4 * byte + place) * across :]
            for i in range(variants):
                line[i], worst = line[i] | _plink_code(values[i]) << 2 * place, max(worst, values[i])
        for i in range(variants):
            out[i, byte] = line[i]
    return worst <= 2


@inlined
def _plink_code(call: Any) -> Any:
    return np.uint8(1 if call < 0 else 3 if call == 0 else 2 if call == 1 else 0)


@compiled
def take_samples(codes: Array, places: Array, out: Array) -> None:
    """In PLINK's code. `places` is padded to a multiple of four."""
    for variant in range(len(codes)):
        row, target = codes[variant], out[variant]
        for byte in range(len(places) // 4):
            four = 0
            for i in range(4):
                place = places[4 * byte + i]
                four |= (row[np.uint64(place >> 2)] >> 2 * (place & 3) & 3) << 2 * i
            target[byte] = four


@compiled
def recode(words: Array, used: Array, counts: Array, flipped: Array) -> None:
    """In place, from PLINK's code. `used` has the low bit of each sample. Counts each variant's calls from 1 to 3."""
    for variant in range(len(words)):
        row, first, both, missing, second = words[variant], 0, 0, 0, 0
        for i in range(len(row)):
            low, high = row[i], row[i] >> _ONE
            first, second = first + count_ones(~(high | low) & used[i]), second + count_ones(high & low & used[i])
            both, missing = both + count_ones(high & ~low & used[i]), missing + count_ones(low & ~high & used[i])
        flip = flipped[variant] = first > second  # products keep more digits if most calls are 0
        counts[variant, 1], counts[variant, 2], counts[variant, MISSING] = both, min(first, second), missing
        for i in range(len(row)):
            low, high = row[i], row[i] >> _ONE
            row[i] = (low ^ high) & used[i] | ((low if flip else ~high) & used[i]) << _ONE


@inlined
def _missing_bits(word: Any) -> Any:
    return word & word >> _ONE & _LOW_BITS


@inlined
def _first_sample(bits: Any) -> Any:
    return count_ones(~bits & (bits - _ONE)) >> 1


@compiled
def find_gaps(words: Array, variants: Array, counts: Array, first: Array) -> None:
    """For each sample: at how many of these variants it is missing, and the first of them."""
    for variant in variants[::-1]:
        row = words[variant]
        for i in range(len(row)):
            bits = _missing_bits(row[i])
            while bits:
                sample, bits = 32 * i + _first_sample(bits), bits & (bits - _ONE)
                counts[sample], first[sample] = counts[sample] + 1, variant


@compiled
def decode(words: Array, values: Array, out: Array) -> None:
    """Each call as its variant's value for it. `out` has room for the padding."""
    pairs = on_stack(out.dtype, 32)
    for variant in range(len(words)):
        for code in range(16):
            pairs[2 * code], pairs[2 * code + 1] = values[variant, code & 3], values[variant, code >> 2]
        for i in range(words.shape[1]):
            word, start = words[variant, i], variant * out.shape[1] + 32 * i
            for place in range(16):
                store(out, start + 2 * place, load(pairs, 2 * _code(word, place), 2))


@inlined
def _code(word: Any, place: int) -> Any:
    return np.int64(word >> np.uint64(4 * place) & np.uint64(15))


@inlined
def _fill_tables(strip: Array, first: int, values: Array, step: int, tables: Array) -> None:
    """For 32 rows of the strip, whose calls stand for `values`. With a `step` of 4, each row has values of its own."""
    for pair in range(16):
        row = first + 2 * pair
        one, other = load(strip, row * STRIP, STRIP), load(strip, (row + 1) * STRIP, STRIP)
        for code in range(16):
            low, high = (
                repeat(values, row * step + (code & 3), STRIP),
                repeat(values, (row + 1) * step + (code >> 2), STRIP),
            )
            store(tables, (_ENTRIES * pair + code) * STRIP, one * low + other * high)


@compiled
def _look_up(words: Array, tables: Array, sums: Array) -> None:
    """Add to each word's row of `sums` the 16 entries that it picks."""
    for line in range(len(words)):
        word = words[line]
        even, odd = load(sums, line * STRIP, STRIP), load(tables, _code(word, 0) * STRIP, STRIP)
        for place in range(1, 16):
            even, odd = odd, even + load(tables, (_ENTRIES * place + _code(word, place)) * STRIP, STRIP)
        prefetch(sums, (line + 8) * STRIP)
        prefetch(sums, (line + 8) * STRIP + 16)
        store(sums, line * STRIP, even + odd)


@compiled
def _add_gaps(words: Array, rows: Array, lines: Array, gaps: Array) -> None:
    """Add to each word's row of `gaps` the `rows` of its missing calls. A list spares a guess at a branch a word."""
    count = 0
    for line in range(len(words)):
        lines[count] = line
        count += _missing_bits(words[line]) != 0
    for line in lines[:count]:
        bits = _missing_bits(words[line])
        while bits:
            add_to(gaps, line * STRIP, load(rows, _first_sample(bits) * STRIP, STRIP), STRIP)
            bits &= bits - _ONE


@compiled
def sum_samples(words: Array, values: Array, strip: Array, tables: Array, sums: Array, gaps: Array) -> None:
    """For each variant: the strip's rows times the four `values` of their calls, and those of its missing calls."""
    columns, lines = on_stack(np.uint64, _COLUMNS), on_stack(np.int64, _COLUMN)
    for start in range(0, len(words), _LINES):
        count = min(_LINES, len(words) - start)
        for first in range(0, words.shape[1], 8):  # a cache line of each variant
            width = min(8, words.shape[1] - first)
            for line in range(count):
                prefetch(words, (start + line) * words.shape[1] + first + 16)
                for i in range(width):
                    columns[i * _COLUMN + line] = words[start + line, first + i]
            for i in range(width):
                _fill_tables(strip, 32 * (first + i), values, 0, tables)
                column = columns[i * _COLUMN : i * _COLUMN + count]
                _look_up(column, tables, sums[start:])
                _add_gaps(column, strip[32 * (first + i) :], lines, gaps[start:])


@compiled
def sum_variants(words: Array, values: Array, strip: Array, tables: Array, sums: Array, out: Array) -> None:
    """Add for each sample the strip's rows times each variant's own `values`. Both are padded to 32 rows with zeros.

    `sums` is room for `SUMS` rows.
    """
    turned = on_stack(np.uint64, SUMS)
    turned[:] = 0
    for start in range(0, words.shape[1], SUMS // 32):
        width = min(SUMS // 32, words.shape[1] - start)
        sums[:] = 0
        for first in range(0, len(words), 32):
            for variant in range(min(32, len(words) - first)):
                row, target = words[first + variant, start:], turned[variant * width :]
                for i in range(width):
                    target[i] = row[i]
            _transpose(turned, width)
            _fill_tables(strip, first, values, 4, tables)
            _look_up(turned[: 32 * width], tables, sums)
        for sample in range(min(32 * width, len(out) - 32 * start)):
            add_to(
                out,
                (32 * start + sample) * STRIP,
                load(sums, (sample % 32 * width + sample // 32) * STRIP, STRIP),
                STRIP,
            )


@compiled
def _transpose(squares: Array, width: int) -> None:
    """Of 32 rows of words. Each column is a square of calls. Its corners swap, then its quarters', and so on."""
    for level, mask in enumerate(_HALVES):
        rows = 16 >> level
        shift = np.uint64(2 * rows)
        for row in range(0, 32, 2 * rows):
            upper, lower = squares[row * width :], squares[(row + rows) * width :]
            for i in range(rows * width):
                change = (upper[i] >> shift ^ lower[i]) & mask
                upper[i], lower[i] = upper[i] ^ change << shift, lower[i] ^ change


@compiled
def add_weighted(weights: Array, strip: Array, sums: Array, gaps: Array, out: Array) -> None:
    """To each variant's row: its first three weights times the strip's total, its sums and its gaps, in float64."""
    total = on_stack(np.float64, STRIP)
    total[:] = 0
    for i in range(len(strip)):
        for j in range(STRIP):
            total[j] += strip[i, j]
    for i in range(len(out)):
        for j in range(STRIP):
            out[i, j] += weights[0, i] * total[j] + weights[1, i] * sums[i, j] + weights[2, i] * gaps[i, j]
