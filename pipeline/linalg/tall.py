"""A is samples × features. Tiles are only centred: scale and weights apply to the small totals."""

import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, whole
from pipeline.core.moments import Census, Mean
from pipeline.core.records import record
from pipeline.kernels.dense import tile_length
from pipeline.kernels.totals import Kernel, Product, Scatter, Squares, Total
from pipeline.linalg.operator import SMALLEST_SINGLE, Matrix, OutOfRangeError, Recipe
from pipeline.matrix.features import Features, describe
from pipeline.matrix.tall_passes import Fill, RegressionPass, ScorePass, SumPass, TallSum, Tiles
from pipeline.prepare import regression
from pipeline.prepare.filling import LowRank, shrinkage
from pipeline.prepare.regression import Coefficients
from pipeline.store.sinks import Piece, Sink


@record
class TallKnowledge(NamedTuple):
    census: Census | None = None  # of the input
    fill: Fill | None = None
    mean: Mean | None = None
    samples: int = 0
    coefficients: Coefficients | None = None
    squares: Array | None = None
    moments: TallSum | None = None  # unscaled, for a later update


def statistics_passes(recipe: Recipe, needs_factors: bool) -> int:
    """Reads before a solver's first one. `TallMatrix._learn` makes them."""
    scaled = needs_factors and recipe.scale != "none"
    if recipe.design:
        return (recipe.missing == "drop") + 2 + (scaled and recipe.scale == "std")
    return (recipe.missing == "drop") + (scaled or recipe.missing in ("mean", "iterate"))


class TallMatrix(Matrix[TallKnowledge]):
    known = TallKnowledge()
    keeps_moments = False
    earlier: TallSum | None = None  # the moments of samples that an earlier fit read

    def continue_from(self, earlier: TallSum) -> None:
        self.earlier = earlier
        if self.recipe.missing == "drop":  # the mask is settled, so it needs no pass
            self.known = TallKnowledge(earlier.census)

    def start_attempt(self, name: str, dtype: np.dtype[Any]) -> None:
        self.attempt, self.dtype = name, dtype
        self.known = TallKnowledge(self.known.census, self.known.fill)

    def summed(self, kernel: Kernel[Total], name: str) -> Total:
        needs_factors = isinstance(kernel, Product)
        self._learn(needs_factors)
        if needs_factors:
            scaled = self.recipe.scale != "none"
            kernel = kernel.for_scaled(self.features.factor if scaled else np.nan_to_num(self._weights))
        total = self._sum(kernel, name)
        self._check_usable()
        features = self.features
        if features.restored.any():
            kernel.add(total, np.sqrt(self.n_samples) * features.restored[None])
        kernel.scale(total, features.factor)
        return total

    def _learn(self, needs_factors: bool) -> None:
        """Make the passes that must come before a solver's own."""
        recipe = self.recipe
        scaled = needs_factors and recipe.scale != "none"

        def survey(name: str) -> None:
            self.once(f"{self.attempt}-{name}", lambda: self._sum(Squares(), name))

        if recipe.missing == "drop" and self.known.census is None:
            survey("census")
            self.known = TallKnowledge(self.known.census)
        mean_fill = recipe.missing in ("mean", "iterate") and self.known.fill is None
        if self.known.mean is None and (recipe.design or scaled or mean_fill):
            survey("mean")
        if recipe.design and self.known.coefficients is None:
            self.once(f"{self.attempt}-regression", self._regress)
        if scaled and recipe.scale == "std" and self.known.squares is None:
            survey("spread")

    def _regress(self) -> None:
        design = self.recipe.design
        assert design is not None
        job = RegressionPass(self.panels.scan, self._tiles(), design.groups)
        coefficients = regression.solve(design, self._run(job, "Regression", "regression"))
        self.known = self.known._replace(coefficients=coefficients, squares=None)

    def _sum(self, kernel: Kernel[Total], name: str) -> Total:
        job = SumPass(self.panels.scan, self._tiles(square=isinstance(kernel, Scatter)), kernel)
        summed = self._run(job, kernel.title, name)
        known = self.known
        summed = summed._replace(total=kernel.collect(summed.total))
        if self.earlier and known.mean is None:
            summed = job.merge(self.earlier, summed)
        if known.mean is None:
            self._check_gaps(summed.census if known.census is None else known.census)
            known = known._replace(census=known.census or summed.census, mean=summed.mean, samples=summed.census.lines)
            if self.keeps_moments and not isinstance(kernel, Squares):
                known = known._replace(moments=copy.deepcopy(summed))
        if known.squares is None:
            known = known._replace(squares=kernel.squares(summed.total))
            assert known.squares is not None and known.mean is not None
            tiny = (known.squares < SMALLEST_SINGLE * known.samples) & (known.mean.offset != 0)
            if self.dtype == np.float32 and isinstance(kernel, Scatter) and tiny.any():
                raise OutOfRangeError
        self.known = known
        total: Total = summed.total
        return total

    def _tiles(self, square: bool = False) -> Tiles:
        known, recipe = self.known, self.recipe
        return Tiles(
            panels=self.panels.without_readers(),
            length=tile_length(self.size, 8 if recipe.design else self.dtype.itemsize, square),
            dtype=self.dtype,
            genotypes=recipe.genotypes,
            design=recipe.design,
            live=known.census and known.census.live,
            drop=recipe.missing == "drop",
            mean=known.mean and known.mean.value,
            coefficients=known.coefficients,
            fill=known.fill,
        )

    def write_scores(self, components: Array, sink: Sink) -> tuple[Piece, ...]:
        features = self.features
        directions = components * features.factor[:, None]
        job = ScorePass(self.panels.scan, self._tiles(), directions, features.restored @ directions, sink)
        return self.once("scores", lambda: self._run(job, "Scores", "scores"))

    def fill_from(self, values: Array, vectors: Array) -> None:
        features = self.features
        modes = LowRank(vectors, vectors * shrinkage(values, self.total, self.max_rank))
        fill = Fill(modes, features.mean - features.restored, features.factor, features.coefficients)
        self.known = self.known._replace(fill=fill)

    @cached_property
    def _weights(self) -> Array:
        layout = self.panels.layout
        boxes = (whole(layout.feature_shape(field)) for field in layout.fields)
        return np.concatenate([self.recipe.weights.of(part, box) for part, box in enumerate(boxes)])

    @property
    def features(self) -> Features:
        known, recipe = self.known, self.recipe
        assert known.census is not None and known.mean is not None
        return describe(
            live=known.census.live,
            mean=known.mean.value,
            squares=known.squares,
            samples=known.samples,
            weight=self._weights,
            coefficients=known.coefficients,
            scale=recipe.scale,
            center=recipe.center,
            anomalies=recipe.anomalies,
        )

    @property
    def knows_total(self) -> bool:
        return self.known.squares is not None and (self.known.coefficients is not None or not self.recipe.design)

    @property
    def total(self) -> float:
        features = self.features
        with np.errstate(over="ignore", invalid="ignore"):
            squares = (self.n_samples - 1) * features.std**2 + self.n_samples * features.restored**2
            return float(squares @ features.factor**2)

    @property
    def removed_squares(self) -> float:
        features = self.features
        return self.n_samples * float(np.sum((features.mean * features.factor) ** 2))

    @property
    def has_gaps(self) -> bool:
        return bool(self.known.census and self.known.census.gaps)

    @property
    def n_samples(self) -> int:
        return self.known.samples

    @property
    def n_features(self) -> int:
        return int(self.features.live.sum())

    @property
    def n_active(self) -> int:
        return int(np.count_nonzero(self.features.factor))
