"""Two products for the price of one and two additions (Winograd, 1968):

    x₀y₀ + x₁y₁ = (x₀ + y₁)(x₁ + y₀) - x₀x₁ - y₀y₁

The last two terms each belong to one column. Their sums, the crosses, are found once for all its products.
A Zen core has two adders that idle beside its two multipliers. Pairing two rows of every three keeps all four busy,
and so gives half as much again as the multipliers' peak.

Each function here readies strips × `depth` × `STRIP`, and returns how many of their rows may go in such threes.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.compiled.loops import compiled, inlined
from pipeline.kernels.compiled.machine_code import FEATURES
from pipeline.kernels.device import STRIP

if TYPE_CHECKING:
    from pipeline.kernels.compiled.vectors import add_products, bit_length, load, on_stack, repeat, store, zeros

PAYS = {"sse4a", "avx512bw"} <= FEATURES  # AMD's CPUs that have the registers for it
_PAIR_BITS = 28  # of the squares of a word's two integers, up to which a sum of two such fits in 16 bits
_EXPONENT = 0x7F800000  # the bits of a float32
_PERIOD = 4093
_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), _PERIOD + STRIP)


@compiled
def pair_integers(strips: Array, depth: int, crosses: Array) -> int:
    """It is exact, since sums that wrap around come back with the crosses."""
    paired, bits = depth // 3 * 3, zeros(strips, STRIP)
    for column in range(0, len(crosses), STRIP):
        cross = nothing = zeros(strips, STRIP)
        for place in range(column * depth, column * depth + paired * STRIP, 3 * STRIP):
            first, second = load(strips, place, STRIP), load(strips, place + STRIP, STRIP)
            cross = add_products(cross, first, second)
            bits = bits | add_products(nothing, first, first) | add_products(nothing, second, second)
        store(crosses, column, cross)
    if bit_length(bits) > _PAIR_BITS:
        crosses[:] = paired = 0
    return paired


@compiled
def pair_floats(strips: Array, depth: int, steps: Array, crosses: Array) -> int:
    """A large column would drown a small one (Brent, 1970). So each is divided by its step, a power of two.

    Rows get random signs, which change no product, so that even a smooth series has small crosses. A cross's rounding
    repeats in all of its column's products. Steps get random signs too, so that this cannot add up along any mode.
    """
    paired, norms, scales = depth // 3 * 3, on_stack(np.float32, STRIP), on_stack(np.float32, STRIP)
    for column in range(0, len(crosses), STRIP):
        start, squares = column * depth, zeros(strips, STRIP)
        for place in range(start, start + depth * STRIP, STRIP):
            squares = add_products(squares, load(strips, place, STRIP), load(strips, place, STRIP))
        store(norms, 0, squares)
        signs, own = _SIGNS[column % _PERIOD :], steps[column:]
        for lane in range(STRIP):
            own[lane] = step = signs[lane] * _power_of_two(np.sqrt(norms[lane]))
            scales[lane] = np.float32(1) / step if step else np.float32(0)
        scale, cross = load(scales, 0, STRIP), zeros(strips, STRIP)
        for k in range(depth):
            place = start + k * STRIP
            store(strips, place, load(strips, place, STRIP) * (scale * repeat(_SIGNS, k, STRIP)))
        for place in range(start, start + paired * STRIP, 3 * STRIP):
            cross = add_products(cross, load(strips, place, STRIP), load(strips, place + STRIP, STRIP))
        store(crosses, column, cross)
    return paired


@inlined
def _power_of_two(value: Any) -> Any:
    """The largest that is not above it, or 0."""
    return np.uint32(np.float32(value).view(np.uint32) & _EXPONENT).view(np.float32)
