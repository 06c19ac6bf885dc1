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
    from pipeline.kernels.compiled.vectors import (
        add_products,
        bit_length,
        converted,
        load,
        on_stack,
        repeat,
        store,
        zeros,
    )

PAYS = {"sse4a", "avx512bw"} <= FEATURES  # AMD's CPUs that have the registers for it
_PAIR_BITS = 28  # if a word's two squares sum to no more bits, then each integer is below 2**14
_EXPONENT = 0x7F800000  # the bits of a float32
_PERIOD = 2**14
_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), _PERIOD)


@compiled
def pair_integers(strips: Array, depth: int, crosses: Array) -> int:
    """The products are exact: a sum may wrap around 32 bits, but subtracting the crosses wraps it back.

    x + y must fit in 16 bits, so no rows are paired if any integer reaches 2**14.
    """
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


@inlined
def pair_floats(strips: Array, depth: int, column: int, squares: Any, steps: Array, crosses: Array) -> int:
    """For the one strip that begins at this column, and has these sums of `squares`.

    A large column would drown a small one (Brent, 1970). So each is divided by its step, a power of two.

    A cross's rounding repeats in all of its column's products, so three things keep it small beside theirs. It is
    summed in float64. Rows get random signs, so that it cancels even in a smooth series. And steps get random signs,
    drawn anew from each norm's last bits, so that the errors of many runs do not line up.
    """
    paired, norms, scales = depth // 3 * 3, on_stack(np.float32, STRIP), on_stack(np.float32, STRIP)
    start, wide = column * depth, on_stack(np.float64, 1)
    store(norms, 0, squares)
    for lane in range(STRIP):
        bits = np.float32(np.sqrt(norms[lane])).view(np.int32)
        power = np.int32(bits & _EXPONENT).view(np.float32)
        steps[column + lane] = step = power * _SIGNS[(bits + column + lane) & (_PERIOD - 1)]
        scales[lane] = np.float32(1) / step if step else np.float32(0)
    scale, cross = load(scales, 0, STRIP), zeros(wide, STRIP)
    for k in range(depth):
        place = start + k * STRIP
        store(strips, place, load(strips, place, STRIP) * (scale * repeat(_SIGNS, k, STRIP)))
    for place in range(start, start + paired * STRIP, 3 * STRIP):
        first, second = load(strips, place, STRIP), load(strips, place + STRIP, STRIP)
        cross = cross + converted(first, wide) * converted(second, wide)
    store(crosses, column, converted(cross, crosses))
    return paired
