"""The prepared matrix, streamed along its long side. It learns its own preparation on the way."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.memory import Card
from pipeline.core.moments import Census
from pipeline.core.records import record
from pipeline.errors import GapError, InputError, PipelineWarning
from pipeline.kernels.cuda.card import using_card
from pipeline.kernels.tile import BadValueError
from pipeline.kernels.totals import Kernel, ProductSum, Total
from pipeline.labels.layout import Data
from pipeline.labels.weights import Weights
from pipeline.linalg import card_costs
from pipeline.linalg.glancing import Glancing
from pipeline.linalg.panels import Panels
from pipeline.linalg.tiling import Tiling
from pipeline.prepare.recipe import Recipe
from pipeline.prepare.regression import degrees_used
from pipeline.prepare.step import Known
from pipeline.runtime.datasets import Output
from pipeline.runtime.jobs import Job, Partial
from pipeline.runtime.scheduling import Runtime
from pipeline.sources.source import Field
from pipeline.store.schema import FeatureTable

Value = TypeVar("Value")

SMALLEST_SINGLE = 1e-24  # of a mean square; float32 products of smaller values underflow
SPARE_SEED = 0x9E3779B9  # of modes beyond the rank; a common one would repeat the directions of simulated data
_LARGEST_SINGLE_MEAN = 1e3  # of its squares over the variance, where float32 rounds values before they are centred
_NO_VARIANCE = "There is no variance to analyse: every feature is constant, or has the weight 0."


class OutOfRangeError(InputError):
    """Products overflow or underflow in the working precision."""

    def __init__(self) -> None:
        super().__init__("The values are too large or too small to be squared. Rescale the data.")


@record
class Facts(NamedTuple):
    """What the solver's first pass finds."""

    n_samples: int  # that take part
    n_features: int  # that are not missing throughout
    n_active: int  # features whose factor is not 0
    total: float  # the sum of the squares of A
    removed: float  # the same sum for the means that were subtracted, whose rounding is in the input


@record
class Knowledge(NamedTuple):
    """All that has been learnt so far. It is saved with each checkpoint."""

    census: Census | None = None  # of the input, over the features whose weight is not 0
    fill: Any = None  # of `missing: iterate`, from the last round
    learnt: Known | None = None  # by the steps, where the features are the short side
    facts: Facts | None = None
    moments: Any = None  # for a later update
    passes: int = 0
    projected: Any = None  # what the last pass left for the components, if anything


class Modes(NamedTuple):
    """The eigenpairs of AᵀA within the rank, and how many modes the result has."""

    values: Array
    vectors: Array
    number: int


class Loadings(NamedTuple):
    """The features' side of the modes. It is nearly orthonormal, and its signs are not yet fixed."""

    tables: list[Field]  # a FeatureTable for each variable
    gram: Array  # LᵀL
    short: Array  # what `write_scores` needs, as short side × modes; to be mixed as L is
    mixing: Array  # L may have more columns than there are modes, which are then `L @ mixing`


class Matrix(ABC):
    def __init__(
        self,
        data: Data,
        panels: Panels,
        recipe: Recipe,
        weights: Weights,
        dtype: np.dtype[Any],
        compiled: bool = False,
        card: Card | None = None,
    ) -> None:
        self.data, self.panels, self.recipe, self.weights = data, panels, recipe, weights
        self.dtype = dtype  # of the products
        self.attempt = ""  # names the work in checkpoints
        self.known = Knowledge()
        self.compiled, self.card = compiled, card
        self.joined = card_costs.joined(panels, card) if card else panels  # for passes that may be one task

    def run_on(self, runtime: Runtime, output: Output, keeps_moments: bool, earlier: Any) -> "Matrix":
        """Give it a runtime, so that its passes can run. `earlier` has the moments that an update starts from."""
        self.runtime, self._output, self._keeps_moments, self._earlier = runtime, output, keeps_moments, earlier
        return self

    def start_attempt(self, name: str, dtype: np.dtype[Any]) -> None:
        """Forget the statistics, which are only as precise as the attempt that made them."""
        self.attempt, self.dtype = name, dtype
        self.known = Knowledge(self.known.census, self.known.fill, passes=self.known.passes)

    @property
    def facts(self) -> Facts:
        assert self.known.facts is not None
        return self.known.facts

    @cached_property
    def _degrees_used(self) -> int:
        return degrees_used(self.recipe.design, self.data.layout.sample_shape) if self.recipe.design else 0

    @property
    def max_rank(self) -> int:
        samples = self.facts.n_samples
        # A group without a live sample uses no degree of freedom, and a step after the regression may give some back.
        regressed = self.recipe.is_linear and samples == self.data.layout.n_samples
        used = self.recipe.center * (1 + (self._degrees_used if regressed else 0))
        return max(0, min(samples - used, self.facts.n_active))

    def tiling(self, kernel: Kernel[Any], known: Known | None = None, joined: bool = True) -> Tiling:
        live, known = self.known.census and self.live, {**(known or self.known.learnt or {}), "fill": self.known.fill}
        panels = (self.joined if joined else self.panels).without_readers()
        census = self.known.census
        whole = census is not None and self._earlier is None and bool((census.seen == panels.long).all())
        is_thin = self.compiled and all((field.density or 1) < kernel.sparse_below for field in panels.layout.fields)
        tiling = Tiling(panels, self.recipe, known, self.dtype, live, kernel.square, kernel.takes_sparse or is_thin)
        return replace(tiling, compiled=self.compiled, whole=whole, card=self.card)

    @property
    def live(self) -> Array:
        """Which positions of the short side take part."""
        assert self.known.census is not None
        return (
            self.known.census.complete if self.panels.wide and self.recipe.missing == "drop" else self.known.census.live
        )

    def once(self, name: str, compute: Callable[[], Value]) -> Value:
        """Checkpoint a value together with all that was learnt on the way to it."""
        value: Value
        value, self.known = self.runtime.once(name, lambda: (compute(), self.known))
        return value

    def _run(self, job: Job[Partial], title: str, name: str) -> Partial:
        glances = self.known.passes == 0 and not self.recipe.genotypes
        running: Job[Any] = Glancing(job) if glances else job
        # What a pass finds besides depends on what is known, and a rerun may get here by another way.
        stage = (self.known.passes > 0) + 2 * (self.known.census is not None) + 4 * (self.known.facts is not None)
        partial = self._read(running, title, f"{self.attempt}-{name}-{stage}")
        self.known = self.known._replace(passes=self.known.passes + 1, projected=None)
        partial, doubts = partial if glances else (partial, ())
        for doubt in doubts:
            warnings.warn(doubt, PipelineWarning, stacklevel=2)
        return cast(Partial, partial)

    def _run_on_some(self, job: Job[Partial], some: slice) -> Partial:
        job.some = some
        return self._read(job, "First guess", None)

    def _read(self, job: Job[Partial], title: str, name: str | None) -> Partial:
        if self.card:
            job.around = using_card
        try:
            return self.runtime.run(job, title, name)
        except BadValueError as error:
            raise error.explained(self.data) from None

    def _take_census(self, census: Census) -> None:
        if self.known.census is not None:
            return
        if census.lines == 0:
            weighted = self.weights.any()
            missing = "0 or missing" if self.recipe.normalize else "missing"
            raise InputError(f"Every value of {self.data.source.name} is {missing}." if weighted else _NO_VARIANCE)
        if census.gaps and self.recipe.missing == "error":
            line, position = census.first_gap()
            if line < 0:
                raise InputError(
                    "The new samples have values where the fitted ones had none. An update needs the same mask."
                )
            where = self.data.locate(*((position, line) if self.panels.wide else (line, position)))
            raise GapError(
                f"The data has {census.gaps:,} scattered {'gap' if census.gaps == 1 else 'gaps'}, such as in {where}. "
                "Set missing to mean, drop or iterate."
            )
        self.known = self.known._replace(census=census)

    def _check_samples(self, count: int) -> None:
        if count < 2:
            dropped = " once those with gaps are dropped" if self.recipe.missing == "drop" else ""
            raise InputError(f"PCA needs at least 2 samples, and there are {count}{dropped}.")

    def _take_facts(self, facts: Facts) -> None:
        self._check_samples(facts.n_samples)
        single = self.dtype == np.float32
        smallest = SMALLEST_SINGLE * facts.n_samples * facts.n_features if single else 1e-280
        if not np.isfinite(facts.total) or (facts.total < smallest and (single or facts.total > 0)):
            raise OutOfRangeError
        if single and self.recipe.normalize and facts.removed > _LARGEST_SINGLE_MEAN * facts.total:
            raise OutOfRangeError
        if facts.total == 0 or facts.n_active == 0:
            raise InputError(_NO_VARIANCE)
        self.known = self.known._replace(facts=facts)

    @abstractmethod
    def passes(self, kernel: Kernel[Any]) -> list[Job[Any]]:
        """For the planner: the passes that must come before this kernel's first, and then that one."""

    @abstractmethod
    def known_bytes(self, modes: int) -> int:
        """The memory that `known` takes."""

    @abstractmethod
    def closing(self, table: FeatureTable, scores: bool) -> tuple[list[Job[Any]], int, int]:
        """For the planner: the passes of `loadings` and `write_scores`, the bytes that the client holds for them, and
        their bytes of scratch."""

    @abstractmethod
    def summed(self, kernel: Kernel[Total], name: str) -> Total:
        """The kernel's total over A."""

    @abstractmethod
    def sampled(self, kernel: Kernel[Total], some: slice) -> Total:
        """About the kernel's total over these of the pass's segments. Nothing is learnt from them."""

    def projected(self, block: Array) -> ProductSum | None:
        """AᵀA @ block, if the same pass can leave the components of any modes within the block."""
        return None

    @abstractmethod
    def fill_from(self, vectors: Array, shrinkage: Array) -> None:
        """From the next attempt on, fill the gaps from these eigenvectors of AᵀA."""

    @abstractmethod
    def loadings(self, modes: Modes, table: FeatureTable) -> Loadings: ...

    @abstractmethod
    def write_scores(self, short: Array, attrs: dict[str, Any], output: Output) -> None: ...
