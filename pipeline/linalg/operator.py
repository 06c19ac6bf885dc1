"""All that a solver sees of the data: a matrix A of long × short, whether it is tall, wide or sparse."""

import time
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from pipeline.core import records
from pipeline.core.boxes import Array
from pipeline.kernels.device import Device
from pipeline.kernels.totals import Product, ProductSum, Scatter, ScatterSum, Triangle
from pipeline.linalg.matrix import Matrix, OutOfRangeError
from pipeline.store.checkpoints import worth_saving


class Iteration(Protocol):
    """An iterative solver's state."""

    @property
    def nbytes(self) -> int: ...

    def moved(self, by: Callable[[Any], Any]) -> Self:
        """With each of the matrices that the device holds passed through this."""


State = TypeVar("State", bound=Iteration)
Value = TypeVar("Value")

UNIT_ROUNDOFF = np.finfo(float).eps / 2


class Operator:
    """Each of `scatter`, `triangle` and `product` reads the data. The properties are known after the first read."""

    def __init__(self, matrix: Matrix, device: Device) -> None:
        self._matrix = matrix
        self.size = matrix.panels.short
        self.dtype = matrix.dtype  # of the products
        self.device = device  # for a solver's own algebra
        self.can_sample = matrix.panels.scan.count >= 16 and not matrix.panels.on_card

    def scatter(self) -> ScatterSum:
        """AᵀA, with the rounding that was measured in it."""
        # After a rough pass the tiles are prepared from what it learnt, so their checkpoints suit no run without one.
        return self._matrix.summed(Scatter(), "scatter" if self._matrix.known.facts is None else "scatter-again")

    def rough_scatter(self) -> Array:
        """AᵀA from cheap arithmetic. It may suggest vectors, but never a value or an error."""
        return self._matrix.summed(Scatter(rough=True), "rough").matrix

    def once(self, name: str, compute: Callable[[], Value]) -> Value:
        """A value that is checkpointed."""
        return self._matrix.once(f"{self._matrix.attempt}-{name}", compute)

    def triangle(self) -> Array:
        """The R of A = QR."""
        return self._matrix.summed(Triangle(), "triangle")

    def product(self, block: Array, last: bool = False) -> ProductSum:
        """AᵀA @ block, with what shows its rounding.

        If it should be the `last`, since the modes lie within the block, that may save a later read.
        """
        summed = self._matrix.projected(block) if last else None
        if summed is None:
            with_squares = self._matrix.known.facts is None and not self._matrix.panels.wide
            kernel = Product(block.astype(self.dtype, order="C"), with_squares)
            summed = self._matrix.summed(kernel, f"product-{records.digest(block)}")
        if not np.isfinite(summed.image).all():
            raise OutOfRangeError
        return summed

    def sampled_product(self, block: Array, some: slice) -> Array:
        """The same for some of A's segments. Like `rough_scatter`, it may only suggest vectors."""
        return self._matrix.sampled(Product(block.astype(self.dtype, order="C"), False), some).image

    @property
    def n_samples(self) -> int:
        return self._matrix.facts.n_samples

    @property
    def total(self) -> float:
        """The sum of the squares of A."""
        return self._matrix.facts.total

    @property
    def noise(self) -> float:
        """The eigenvalue that rounding the input to float64 can give. A large mean makes it large."""
        return float((4 * UNIT_ROUNDOFF) ** 2 * (self.total + self._matrix.facts.removed))

    def iterate(self, state: State, step: Callable[[State], State], finished: Callable[[State], bool]) -> State:
        """Run an iterative solver, whose state is checkpointed after each step that is worth it."""
        matrix, name = self._matrix, f"{self._matrix.attempt}-state"
        if saved := matrix.runtime.checkpoints.load(name):
            state, matrix.known = saved.value
            del saved
            state = state.moved(self.device.put)
        saved_at = time.monotonic()
        while not finished(state):
            state = step(state)
            if not finished(state) and worth_saving(state.nbytes, time.monotonic() - saved_at):
                matrix.runtime.save(name, (state.moved(self.device.get), matrix.known))
                saved_at = time.monotonic()
        return state
