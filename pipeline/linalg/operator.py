"""What solvers may ask of the prepared matrix A, whichever side is its long one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import xarray as xr

from pipeline.core import records
from pipeline.core.boxes import Array
from pipeline.core.moments import Census
from pipeline.errors import InputError
from pipeline.kernels.dense import BadValueError
from pipeline.kernels.totals import Kernel, Product, Scatter, ScatterSum, Total, Triangle
from pipeline.labels.design import Design, design_for
from pipeline.labels.layout import Data
from pipeline.labels.weights import Weights
from pipeline.linalg.panels import Panels
from pipeline.runtime.jobs import Job, Partial
from pipeline.runtime.scheduling import Runtime
from pipeline.settings import Mathematics

Knowledge = TypeVar("Knowledge")
Value = TypeVar("Value")

SMALLEST_SINGLE = 1e-24  # of a mean square; float32 products of smaller values underflow


class OutOfRangeError(InputError):
    """Products overflow or underflow in the working precision."""

    def __init__(self) -> None:
        super().__init__("The values are too large or too small to be squared. Rescale the data.")


@dataclass(frozen=True)
class Recipe:
    """How the input becomes the matrix."""

    center: bool
    scale: str
    missing: str
    anomalies: bool
    design: Design | None
    weights: Weights

    @classmethod
    def of(cls, data: Data, settings: Mathematics, fitted_weights: Sequence[xr.Variable] | None = None) -> "Recipe":
        design, weights = design_for(data, settings), Weights(data, settings.weights, fitted_weights)
        return cls(settings.center, settings.scale, settings.missing, bool(settings.anomalies), design, weights)

    @property
    def genotypes(self) -> bool:
        return self.scale == "binomial"


class Matrix(ABC, Generic[Knowledge]):
    """The first pass also learns the mask and the statistics, so most properties are known only after it."""

    known: Knowledge

    def __init__(self, data: Data, panels: Panels, recipe: Recipe, runtime: Runtime) -> None:
        self.data, self.panels, self.recipe, self.runtime = data, panels, recipe, runtime
        self.dtype: np.dtype[Any] = np.dtype(np.float64)  # of the products
        self.attempt = ""  # names the work in checkpoints
        self.passes = 0

    @property
    def size(self) -> int:
        """Of the short side."""
        return self.panels.short

    def scatter(self) -> ScatterSum:
        """AᵀA, with the rounding that was measured in it."""
        return self.summed(Scatter(), "scatter")

    def triangle(self) -> Array:
        """The R of A = QR."""
        return self.summed(Triangle(), "triangle")

    def product(self, block: Array) -> Array:
        """AᵀA @ block."""
        kernel = Product(block.astype(self.dtype, order="C"), with_squares=not self.knows_total)
        image = self.summed(kernel, f"product-{records.digest(block)}").image
        if not np.isfinite(image).all():
            raise OutOfRangeError
        return image

    @property
    def max_rank(self) -> int:
        design = self.recipe.design
        used = int(self.recipe.center) + (design.degrees_used() if design and self.recipe.center else 0)
        # A group without a live sample uses nothing, so this bound is safe only without gaps.
        if self.n_samples < self.data.layout.n_samples:
            used = int(self.recipe.center)
        return max(0, min(self.n_samples - used, self.n_active))

    def once(self, name: str, compute: Callable[[], Value]) -> Value:
        """Checkpoint a value together with all that was learnt on the way to it."""
        value: Value
        value, self.known, self.passes = self.runtime.once(name, lambda: (compute(), self.known, self.passes))
        return value

    def iterate(self, state: Value, step: Callable[[Value], Value], finished: Callable[[Value], bool]) -> Value:
        """Run an iterative solver, whose state is checkpointed after each step."""
        name = f"{self.attempt}-state"
        if saved := self.runtime.checkpoints.load(name):
            state, self.known, self.passes = saved.value
            del saved
        while not finished(state):
            state = step(state)
            if not finished(state):
                self.runtime.save(name, (state, self.known, self.passes))
        return state

    def _run(self, job: Job[Partial], title: str, name: str) -> Partial:
        try:
            partial = self.runtime.run(job, title, f"{self.attempt}-{name}")
        except BadValueError as error:
            raise bad_value(self.data, error) from None
        self.passes += 1
        return partial

    def _check_gaps(self, census: Census) -> None:
        if census.lines == 0:
            raise InputError(f"Every value of {self.data.source.name} is missing.")
        if census.gaps and self.recipe.missing == "error":
            line, position = census.first_gap()
            if line < 0:
                raise InputError(
                    "The new samples have values where the fitted ones had none. An update needs the same mask."
                )
            where = self.data.locate(*((position, line) if self.panels.wide else (line, position)))
            raise scattered_gaps(census.gaps, where)

    def _check_usable(self) -> None:
        if self.n_samples < 2:
            dropped = " once those with gaps are dropped" if self.recipe.missing == "drop" else ""
            raise InputError(f"PCA needs at least 2 samples, and there are {self.n_samples}{dropped}.")
        single = self.dtype == np.float32
        smallest = SMALLEST_SINGLE * self.n_samples * self.n_features if single else 1e-280
        if not np.isfinite(self.total) or (self.total < smallest and (single or self.total > 0)):
            raise OutOfRangeError
        if self.total == 0 or self.n_active == 0:
            raise InputError("There is no variance to analyse: every feature is constant, or has the weight 0.")

    @abstractmethod
    def summed(self, kernel: Kernel[Total], name: str) -> Total: ...

    @abstractmethod
    def start_attempt(self, name: str, dtype: np.dtype[Any]) -> None:
        """Forget the statistics, which are only as precise as the attempt that made them."""

    @abstractmethod
    def fill_from(self, values: Array, vectors: Array) -> None:
        """From the next attempt on, fill the gaps from these eigenpairs of AᵀA."""

    @property
    @abstractmethod
    def knows_total(self) -> bool: ...

    @property
    @abstractmethod
    def total(self) -> float:
        """The sum of the squares of A."""

    @property
    @abstractmethod
    def removed_squares(self) -> float:
        """The same sum for the means that were subtracted, whose rounding is in the input."""

    @property
    @abstractmethod
    def has_gaps(self) -> bool: ...

    @property
    @abstractmethod
    def n_samples(self) -> int:
        """Those in use."""

    @property
    @abstractmethod
    def n_features(self) -> int:
        """Those not missing throughout."""

    @property
    @abstractmethod
    def n_active(self) -> int:
        """Features whose factor is not 0."""


def scattered_gaps(count: int, where: str) -> InputError:
    return InputError(
        f"The data has {count:,} scattered {'gap' if count == 1 else 'gaps'}, such as in {where}. "
        "Set missing to mean, drop or iterate."
    )


def bad_value(data: Data, error: BadValueError) -> InputError:
    row, column, value = error.args
    if np.isinf(value):
        return InputError(f"There is an infinity in {data.locate(row, column)}. Replace it, or make it NaN.")
    return InputError(
        f"scale: binomial needs genotypes from 0 to 2, but there is {value:g} in {data.locate(row, column)}. "
        "Mark missing calls with NaN or a negative number."
    )
