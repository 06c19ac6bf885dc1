"""A is samples × features. Tiles go through the recipe's head alone, and its tail is applied to the small totals."""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, Box, whole
from pipeline.core.names import MEAN, MODE, WEIGHT
from pipeline.kernels.totals import Kernel, Scatter, Squares, Total
from pipeline.linalg.matrix import SMALLEST_SINGLE, SPARE_SEED, Facts, Loadings, Matrix, Modes, OutOfRangeError
from pipeline.linalg.picking import Picked
from pipeline.linalg.tall_passes import RegressionPass, ScorePass, SumPass
from pipeline.prepare.filling import LowRank, SampleFill
from pipeline.prepare.regression import Regression
from pipeline.prepare.step import Known, Statistic
from pipeline.runtime.datasets import Output, table_field
from pipeline.runtime.jobs import Job
from pipeline.store.schema import ROW, FeatureTable
from pipeline.store.sinks import Gather


class TallMatrix(Matrix):
    def _by_column(self, of_box: Callable[[int, Box], Array]) -> Array:
        layout = self.data.layout
        parts = [of_box(part, whole(layout.feature_shape(field))) for part, field in enumerate(layout.fields)]
        return np.concatenate(parts)[self._columns]

    @property
    def _columns(self) -> Array | slice:
        """The places of A's columns among the input's features."""
        return self.data.columns if isinstance(self.data, Picked) else slice(None)

    @cached_property
    def _weights(self) -> Array:
        return self._by_column(self.weights.of)

    @property
    def _learnt(self) -> Known:
        sizes = [run.stop - run.start for run in self.panels.layout.columns()]
        variable = np.repeat(np.arange(len(sizes)), sizes) if len(sizes) > 1 else 0
        return {WEIGHT: self._weights, "variable": variable, **(self.known.learnt or {})}

    def _surveys(self, kernel: Kernel[Any]) -> list[int]:
        """The steps that need a read of their own before the solver's.

        The solver's pass finds the mean and the spread itself, unless gaps must be filled first. An iterative solver
        needs the scale beforehand, since it multiplies its vectors by it.
        """
        steps, ready = self.recipe.steps, len(self.recipe.head.steps)
        mean_fills = self.recipe.fills_gaps and self.known.fill is None and MEAN in steps[ready - 1].gives
        ready -= steps[ready - 1].needs is Statistic.MEAN and not mean_fills
        if kernel.width and any(step.factor_is_learnt for step in self.recipe.tail):
            ready = len(steps)
        with_mean = {i + 1 for i, step in enumerate(steps) if step.needs is Statistic.MEAN}
        return [
            i for i in range(ready) if steps[i].needs and not (steps[i].needs is Statistic.SQUARES and i in with_mean)
        ]

    def _pass(self, learnt: int, kernel: Kernel[Any], known: Known) -> Any:
        """The next pass to run, once the first `learnt` steps have their statistics."""
        steps = min(learnt, len(self.recipe.head.steps))
        step, tiling = self.recipe.steps[steps], self.tiling(kernel, known)
        if isinstance(step, Regression):
            return RegressionPass(self.joined.scan, tiling, steps, step)
        return SumPass(self.joined.scan, tiling, steps, step.needs is Statistic.MEAN, kernel)

    def passes(self, kernel: Kernel[Any]) -> list[Job[Any]]:
        surveys = [0] * (self.recipe.missing == "drop") + self._surveys(kernel)
        return [*(self._pass(step, Squares(), {}) for step in surveys), self._pass(len(self.recipe.steps), kernel, {})]

    def known_bytes(self, modes: int) -> int:
        stored = sum(self.recipe.stored.values())
        return 8 * self.panels.short * (12 + 3 * stored + (4 * modes + stored) * (self.recipe.missing == "iterate"))

    def _get_ready_for(self, kernel: Kernel[Any]) -> None:
        if self._earlier:
            census = self._earlier.census._replace(seen=self._earlier.census.seen * (self._weights != 0))
            self._earlier = self._earlier._replace(census=census)
            if self.recipe.missing == "drop":  # the mask is settled, so it needs no pass
                self._take_census(census)
        if self.recipe.missing == "drop" and self.known.census is None:
            self.once(f"{self.attempt}-census", partial(self._sum, Squares(), "census"))
            self.start_attempt(self.attempt, self.dtype)  # the mean was of the samples with gaps too
        for step in self._surveys(kernel):
            if self.recipe.count_learnt(self._learnt) <= step:
                self.once(f"{self.attempt}-survey-{step}", partial(self._survey, step))

    def sampled(self, kernel: Kernel[Total], some: slice) -> Total:
        self._get_ready_for(kernel)
        factor = self.recipe.tail_factor(self._learnt)
        job = self._pass(self.recipe.count_learnt(self._learnt), kernel.for_scaled(factor), self._learnt)
        total: Total = self._run_on_some(job, some).total
        kernel.scale(total, factor)
        return total

    def summed(self, kernel: Kernel[Total], name: str) -> Total:
        self._get_ready_for(kernel)
        running = kernel.for_scaled(self.recipe.tail_factor(self._learnt)) if kernel.width else kernel
        total = self._sum(running, name)
        if self.known.facts is None:
            self._take_facts(self._find_facts())
        offset, factor = self.recipe.tail_as_one(self._learnt)
        kernel.scale(total, factor)
        if offset.any():  # the tiles were centred, so an offset adds just this row
            kernel.add(total, np.sqrt(self.facts.n_samples) * (offset * factor)[None])
        return total

    def _survey(self, step: int) -> None:
        job, name = self._pass(step, Squares(), self._learnt), f"survey-{step}"
        if isinstance(job, RegressionPass):
            self._learn({Statistic.SUMS: self._run(job, "Regression", name)})
        else:
            self._sum(Squares(), name)

    def _sum(self, kernel: Kernel[Total], name: str) -> Total:
        job = self._pass(self.recipe.count_learnt(self._learnt), kernel, self._learnt)
        summed = self._run(job, kernel.title, name)
        summed = summed._replace(total=kernel.collect(summed.total))
        if job.centres and self._earlier:
            summed = job.merge(self._earlier, summed)
        found: dict[Statistic, Any] = {Statistic.SQUARES: kernel.squares(summed.total)}
        if job.centres:
            self._take_census(summed.census)
            found[Statistic.MEAN] = summed.mean._replace(
                samples=summed.mean.samples * self._by_column(self.weights.kept)
            )
            self.known = self.known._replace(learnt={"samples": summed.census.lines, **self._learnt})
            if self._keeps_moments and kernel.is_complete:
                self.known = self.known._replace(moments=copy.deepcopy(summed))
            underflows = (found[Statistic.SQUARES] < SMALLEST_SINGLE * summed.census.lines) & (summed.mean.offset != 0)
            if self.dtype == np.float32 and isinstance(kernel, Scatter) and underflows.any():
                raise OutOfRangeError
        self._learn(found)
        total: Total = summed.total
        return total

    def _learn(self, found: dict[Statistic, Any]) -> None:
        self.known = self.known._replace(learnt=self.recipe.learn(self._learnt, found))

    def _find_facts(self) -> Facts:
        known, recipe = self._learnt, self.recipe
        samples, factors, (offset, last) = known["samples"], recipe.factor(known), recipe.tail_as_one(known)
        with np.errstate(over="ignore", invalid="ignore"):
            total = ((samples - 1) * known[recipe.tail[0].name] ** 2 + samples * offset**2) @ last**2
            removed = samples * np.sum((known[MEAN] * factors) ** 2)
        return Facts(samples, int(known["live"].sum()), int(np.count_nonzero(factors)), float(total), float(removed))

    def fill_from(self, vectors: Array, shrinkage: Array) -> None:
        self.known = self.known._replace(fill=SampleFill(LowRank(vectors, vectors * shrinkage), self._learnt))

    def closing(self, table: FeatureTable, scores: bool) -> tuple[list[Job[Any]], int, int]:
        panels, modes = self.panels, table.modes
        directions, sink = np.broadcast_to(0.0, (panels.short, modes)), Gather(panels.score_grid(modes), float)
        scoring = ScorePass(self.joined.scan, self.tiling(Squares()), directions, directions[0], sink)
        spooled = panels.long * modes * panels.layout.score_dtype.itemsize * (scores and not sink.grid.is_regular)
        held = 8 * (3 * panels.short * modes + 2 * self.data.layout.n_features * table.height)
        return [scoring] * scores, held, spooled

    def loadings(self, modes: Modes, table: FeatureTable) -> Loadings:
        layout, known = self.data.layout, self._learnt
        live, active = known["live"], self.recipe.factor(known) != 0
        # Modes beyond the rank have no direction of their own, and get a random one.
        spare = np.random.default_rng(SPARE_SEED).standard_normal((len(live), modes.number - len(modes.values)))
        spare[~(live if modes.number > active.sum() else active)] = 0
        loadings = np.hstack([modes.vectors * active[:, None], spare])
        rows = np.full((table.height, layout.n_features), np.nan)
        table.fill(rows, self._columns, {"components": loadings.T, **self.recipe.to_store(known)})
        rows[:, np.arange(layout.n_features)[self._columns][~live]] = np.nan
        tables = [
            table_field(rows[:, run].reshape(-1, *layout.feature_shape(field)), (ROW, *layout.feature_dims(field)))
            for field, run in zip(layout.fields, layout.columns(), strict=True)
        ]
        return Loadings(tables, loadings.T @ loadings, loadings, np.eye(modes.number))

    def write_scores(self, short: Array, attrs: dict[str, Any], output: Output) -> None:
        layout, (offset, factor) = self.panels.layout, self.recipe.tail_as_one(self._learnt)
        directions, grid = short * factor[:, None], self.panels.score_grid(short.shape[1])
        sink = output.sink("scores", (*layout.sample_dims, MODE), grid, layout.score_dtype, attrs)
        tiling = self.tiling(Squares(), self._learnt)
        job = ScorePass(self.joined.scan, tiling, directions.astype(self.dtype, order="C"), -offset @ directions, sink)
        output.collect("scores", self.once("scores", lambda: self._run(job, "Scores", "scores")))
