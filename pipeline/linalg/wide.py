"""A is features × samples. Nothing the size of the features is ever held."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, whole
from pipeline.core.moments import Census
from pipeline.core.records import record
from pipeline.kernels.dense import tile_length
from pipeline.kernels.totals import Kernel, Scatter, Squares, Total
from pipeline.labels.design import Rows
from pipeline.linalg.operator import Matrix, Recipe
from pipeline.matrix.wide_passes import LoadingPass, Loadings, SumPass, Tiles
from pipeline.prepare import regression
from pipeline.prepare.filling import DAMPING, LowRank, shrinkage
from pipeline.prepare.regression import Sums
from pipeline.store.sinks import Sink


@record
class WideKnowledge(NamedTuple):
    census: Census | None = None
    fill: LowRank | None = None
    total: float | None = None
    active: int = 0
    removed_squares: float = 0


def statistics_passes(recipe: Recipe) -> int:
    """One, where a panel cannot tell by itself which samples take part and that changes its preparation."""
    filled = recipe.missing in ("mean", "iterate") and (recipe.design is not None or not recipe.center)
    return int(recipe.missing == "drop" or filled)


class WideMatrix(Matrix[WideKnowledge]):
    known = WideKnowledge()

    def start_attempt(self, name: str, dtype: np.dtype[Any]) -> None:
        self.attempt, self.dtype = name, dtype
        self.known = WideKnowledge(self.known.census, self.known.fill)

    def summed(self, kernel: Kernel[Total], name: str) -> Total:
        if self.known.census is None and statistics_passes(self.recipe):
            self.once(f"{self.attempt}-census", self._count)
        counted = self.known.census is not None
        job = SumPass(self.panels.scan, self._tiles(square=isinstance(kernel, Scatter)), kernel)
        summed = self._run(job, kernel.title, name)
        total: Total = kernel.collect(summed.total)
        if not counted:
            self._check_gaps(summed.census)
            self.known = self.known._replace(census=summed.census)
        squares = kernel.squares(total) if self.known.total is None else None
        # Panels that did not know of empty samples divided by a standard deviation over all of them.
        gain = (self.n_samples - 1) / (self.size - 1) if not counted and self.recipe.scale == "std" else 1
        if gain != 1:
            kernel.multiply(total, gain)
        if squares is not None:
            removed = summed.removed_squares * self.n_samples
            self.known = self.known._replace(
                total=gain * float(squares.sum()), active=summed.active, removed_squares=removed
            )
            self._check_usable()
        return total

    def _count(self) -> None:
        census = self._run(SumPass(self.panels.scan, self._tiles(counting=True), Squares()), "Gaps", "census").census
        self._check_gaps(census)
        self.known = self.known._replace(census=census)
        if self.n_samples < 2:
            self._check_usable()

    def _tiles(self, square: bool = False, counting: bool = False) -> Tiles:
        design = None if counting else self.recipe.design
        return Tiles(
            panels=self.panels.without_readers(),
            length=tile_length(self.size, 8 if design else self.dtype.itemsize, square),
            dtype=self.dtype,
            recipe=self.recipe,
            rows=self._rows() if design else None,
            live=self.known.census and self.live,
            fill=self.known.fill,
        )

    def _rows(self) -> Rows:
        assert self.recipe.design is not None
        return self.recipe.design.rows(whole(self.panels.layout.sample_shape))

    def write_loadings(self, values: Array, vectors: Array, modes: int, sinks: Sequence[Sink]) -> Loadings:
        """`values` and `vectors` are the eigenpairs within the rank; `modes` may ask for more."""
        job = LoadingPass(
            self.panels.scan, self._tiles(), vectors / np.sqrt(values), modes, modes > self.n_active, sinks
        )
        return self.once("loadings", lambda: self._run(job, "Components", "loadings"))

    def fill_from(self, values: Array, vectors: Array) -> None:
        shapes, fitting = self._removal()
        modes = vectors - fitting @ (shapes.T @ vectors)
        shrunk = vectors * shrinkage(values, self.total, self.max_rank)
        # Damping matters where a feature has no value in some group; the mean alone is always determined.
        damping = DAMPING if self.recipe.design else 1
        self.known = self.known._replace(
            fill=LowRank(np.hstack([fitting, modes]), np.hstack([shapes * damping, shrunk]))
        )

    def _removal(self) -> tuple[Array, Array]:
        """Centring and regression take `shapes @ fitting.T @ x` from a feature x."""
        live, recipe = self.live, self.recipe
        averaging = live / live.sum()
        if recipe.design is None:
            count = int(recipe.center)
            return np.tile(live[:, None], count).astype(float), np.tile(averaging[:, None], count)
        rows = self._rows()
        summing = regression.summing_matrix(rows, live)
        design = regression.sums_of(rows, np.zeros((self.size, 0)), live).design
        # The regression is linear, so running it on the identity gives its matrix.
        fit = regression.solve(recipe.design, Sums(summing.toarray() - np.outer(design[:, 0], averaging), design))
        restored = 0 if recipe.center else fit.anomaly_mean if recipe.anomalies else averaging
        shapes = np.column_stack([rows.group[:, None] == np.arange(rows.groups), rows.time]) * live[:, None]
        return shapes, np.vstack([fit.level + averaging - restored, fit.slope]).T

    @property
    def live(self) -> Array:
        """The samples in use."""
        assert self.known.census is not None
        return self.known.census.complete if self.recipe.missing == "drop" else self.known.census.live

    @property
    def knows_total(self) -> bool:
        return self.known.total is not None

    @property
    def total(self) -> float:
        assert self.known.total is not None
        return self.known.total

    @property
    def removed_squares(self) -> float:
        return self.known.removed_squares

    @property
    def has_gaps(self) -> bool:
        return bool(self.known.census and self.known.census.gaps)

    @property
    def n_samples(self) -> int:
        return int(self.live.sum())

    @property
    def n_features(self) -> int:
        assert self.known.census is not None
        return self.known.census.lines

    @property
    def n_active(self) -> int:
        return self.known.active
