"""What solvers are asked, what they cost and what they return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.records import record
from pipeline.kernels.totals import Kernel
from pipeline.linalg.operator import Operator

DEFAULT_MODES = 10
# Of one core, in flops a second. Only the ratios between them, and to the cost of reading, decide anything.
PRODUCT_RATE = {4: 100e9, 8: 45e9}
QR_RATE = 35e9
EIGEN_RATE = 25e9
SPARSE_RATE = {False: 6e9, True: 25e9}  # by whether it is compiled
# The shares of PRODUCT_RATE that BLAS reaches with a thin matrix and in AᵀA. The compiled kernels reach about all.
THIN_SHARE, SCATTER_SHARE = 0.55, 0.7
ROUGH_GAIN = 1.7  # of integers over floats


@dataclass(frozen=True)
class Shape:
    long: int
    short: int
    modes: int  # a guess, if a fraction was asked for
    itemsize: int  # of the first attempt's products
    density: float | None = None
    open_ended: bool = False  # a fraction was asked for
    compiled: bool = False
    rough: bool = False  # the CPU multiplies small integers faster than floats
    solving_gain: float = 1  # of the device, in eigenproblems and in the algebra on a basis


@dataclass(frozen=True)
class Cost:
    kernel: Kernel[Any]  # like those that it will ask the operator for; the passes work out their own memory from it
    passes: int
    seconds: float  # of arithmetic on one core
    solve_bytes: int  # of the client between passes
    held_bytes: int = 0  # of the client during a pass
    basis: int = 0  # of an iterative solver: the most columns that it may keep
    proof: "Cost | None" = None  # of the exact steps that follow a rough kernel; the other figures include them


@dataclass(frozen=True)
class Target:
    n_components: int | float | None
    tolerance: float
    seed: int

    def count(self, values: Array, total: float) -> int | None:
        """How many of these descending eigenvalues are wanted, or None if a fraction needs more of them."""
        if not isinstance(self.n_components, float):
            return min(self.n_components or DEFAULT_MODES, len(values))
        reached = np.cumsum(values) >= self.n_components * total * (1 - 1e-12)
        return int(reached.argmax()) + 1 if reached.any() else None


@record
class Spectrum(NamedTuple):
    """The wanted eigenpairs of AᵀA, largest first."""

    values: Array
    vectors: Array
    errors: Array  # relative, of each value
    residuals: Array
    rank: int  # how many eigenvalues stand clear of rounding, among all that the solver saw

    def meets(self, tolerance: float) -> bool:
        return bool((self.errors[: self.rank] <= tolerance).all())


@dataclass(frozen=True)
class Solver:
    costs: Callable[[Shape], list[Cost]]  # ways to run, from the fastest to the one that needs least memory
    solve: Callable[[Operator, Target, Cost], Spectrum]
    tall: bool = True  # whether it takes A as samples × features,
    wide: bool = True  # and as features × samples
    most_precise: bool = False  # it runs in float64 alone, and takes over when another solver misses the tolerance


def relative(absolute: Array, values: Array) -> Array:
    ratio: Array = absolute / np.maximum(values, max(1e-100 * values[0], np.finfo(float).tiny))
    return ratio
