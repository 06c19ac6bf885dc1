"""What solvers are asked, what they cost and what they return."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.records import record
from pipeline.linalg.operator import Matrix

DEFAULT_MODES = 10
UNIT_ROUNDOFF = np.finfo(float).eps / 2
# Of one core, in flops a second. Only the ratios between them, and to the cost of reading, decide anything.
PRODUCT_RATE = {4: 100e9, 8: 45e9}
QR_RATE = 35e9
EIGEN_RATE = 25e9
SPARSE_RATE = 6e9


@dataclass(frozen=True)
class Shape:
    long: int
    short: int
    modes: int  # a guess, if a fraction was asked for
    itemsize: int  # of the first attempt's products
    density: float | None = None
    open_ended: bool = False  # a fraction was asked for


@dataclass(frozen=True)
class Cost:
    passes: int
    seconds: float  # of arithmetic on one core
    partial_bytes: int  # of one segment's total
    task_bytes: int  # further work arrays of one fold, in float64
    solve_bytes: int  # of the client between passes
    held_bytes: int = 0  # of the client during a pass
    shared_bytes: int = 0  # sent to every worker
    square_tiles: bool = False
    takes_sparse: bool = False
    block: int = 0  # of an iterative solver: the most columns in one product,
    basis: int = 0  # and the most that it may keep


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


class Solver(Protocol):
    SIDES: tuple[bool, ...]  # whether A may be tall (False) or wide (True)
    SINGLE: bool  # whether float32 products are worth a first attempt

    def costs(self, shape: Shape) -> list[Cost]:
        """Ways to run, from the fastest to the one that needs least memory."""

    def solve(self, matrix: Matrix[Any], target: Target, cost: Cost) -> Spectrum: ...


def relative(absolute: Array, values: Array) -> Array:
    ratio: Array = absolute / np.maximum(values, max(1e-100 * values[0], np.finfo(float).tiny))
    return ratio


def input_noise(matrix: Matrix[Any]) -> float:
    """The eigenvalue that rounding the input to float64 can give. A large mean makes it large."""
    return float((4 * UNIT_ROUNDOFF) ** 2 * (matrix.total + matrix.removed_squares))
