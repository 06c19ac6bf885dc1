"""A is features × samples. Nothing the size of the features is ever held."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pipeline.core.boxes import Array, Axis, Grid, whole
from pipeline.core.names import MEAN, MODE, STD
from pipeline.kernels.totals import Kernel, ProductSum, Squares, Total
from pipeline.linalg.matrix import Facts, Loadings, Matrix, Modes
from pipeline.linalg.wide_passes import LoadingPass, SumPass, VariancePass
from pipeline.prepare.filling import FeatureFill
from pipeline.runtime.datasets import Output, table_grid
from pipeline.runtime.jobs import Job
from pipeline.store.schema import ROW, FeatureTable


class WideMatrix(Matrix):
    @property
    def _counts_first(self) -> bool:
        """Whether a first pass must find which samples take part, since one panel cannot tell."""
        recipe = self.recipe
        only_centred = recipe.center and MEAN in recipe.head.steps[-1].gives
        return recipe.missing == "drop" or (recipe.fills_gaps and (self._balances or not only_centred))

    @property
    def _balances(self) -> bool:
        return self.recipe.scale == "variable"

    def _balancing(self) -> VariancePass:
        measuring = self.recipe.first(self.recipe.place_of(STD) + 1)
        tiling = replace(self.tiling(Squares()), recipe=measuring)
        return VariancePass(self.joined.scan, tiling, self.weights)

    def _counting(self) -> SumPass[Array]:
        centring = replace(self.recipe.first(self.recipe.place_of(MEAN) + 1), design=None)
        tiling = replace(self.tiling(Squares()), recipe=centring)
        return SumPass(self.joined.scan, tiling, self.weights, Squares())

    def _summing(self, kernel: Kernel[Total]) -> SumPass[Total]:
        with_squares = self.known.facts is None and bool(kernel.width)  # other totals hold them
        return SumPass(self.joined.scan, self.tiling(kernel), self.weights, kernel, with_squares)

    def passes(self, kernel: Kernel[Any]) -> list[Job[Any]]:
        balancing = [self._balancing()] if self._balances else []
        return [*[self._counting()] * self._counts_first, *balancing, self._summing(kernel)]

    def known_bytes(self, modes: int) -> int:
        filled = 4 * (modes + sum(self.recipe.stored.values())) * (self.recipe.missing == "iterate")
        return 8 * self.panels.short * (24 + filled)

    def _get_ready(self) -> None:
        if self.known.census is None and self._counts_first:
            self.once(
                f"{self.attempt}-census", lambda: self._take_census(self._run(self._counting(), "Gaps", "census")[0])
            )
            self._check_samples(int(self.live.sum()))
        if self._balances and self.known.learnt is None:
            found = self.once(f"{self.attempt}-scale", lambda: self._run(self._balancing(), "Variances", "scale"))
            self.known = self.known._replace(learnt={"variances": found})

    def sampled(self, kernel: Kernel[Total], some: slice) -> Total:
        self._get_ready()
        total: Total = self._run_on_some(self._summing(kernel), some).total
        return total

    def summed(self, kernel: Kernel[Total], name: str) -> Total:
        self._get_ready()
        guessed = self.known.census is None and self.recipe.fills_gaps
        census, (features, active, removed, squares), summed = self._run(self._summing(kernel), kernel.title, name)
        total: Total = kernel.collect(summed)
        self._take_census(census)
        samples = int(self.live.sum())
        if self.known.facts is None and (of_samples := kernel.squares(total)) is not None:
            squares = of_samples.sum()
        # Tiles that did not know of the empty samples divided by a standard deviation over all of them.
        gain = (samples - 1) / (self.panels.short - 1) if guessed and self.recipe.scale == "std" else 1
        if gain != 1:
            kernel.multiply(total, gain)
        if self.known.facts is None:
            self._take_facts(Facts(samples, int(features), int(active), gain * float(squares), samples * removed))
        return total

    def fill_from(self, vectors: Array, shrinkage: Array) -> None:
        rows = self.recipe.rows(whole(self.panels.layout.sample_shape))
        self.known = self.known._replace(
            fill=FeatureFill.of(vectors, vectors * shrinkage, self.recipe, rows, self.live)
        )

    def closing(self, table: FeatureTable, scores: bool) -> tuple[list[Job[Any]], int, int]:
        basis = np.broadcast_to(0.0, (self.panels.short, table.modes))
        job = LoadingPass(self.joined.scan, self.tiling(Squares()), self.weights, basis, table)
        return [job], 32 * basis.size, 8 * self.panels.long * table.height

    def _loading(self, basis: Array, table: FeatureTable, name: str, joined: bool = False) -> LoadingPass:
        """The loadings go to a buffer first, since their signs depend on all of them."""
        panels, tiling = self.joined if joined else self.panels, self.tiling(Squares(), joined=joined)
        scan = replace(panels.scan, at_once=self.joined.scan.at_once)
        job = LoadingPass(scan, tiling, self.weights, basis, table, table.modes > self.facts.n_active)
        written = [Grid((Axis.regular(table.height, table.height), *grid.axes)) for grid in panels.grids]
        job.sinks = [self._output.buffer(f"{name}-{i}", grid, table_grid(grid.shape)) for i, grid in enumerate(written)]
        return job

    def _projecting(self, block: Array) -> LoadingPass:
        table = FeatureTable(block.shape[1], self.recipe.stored)
        return self._loading(block.astype(self.dtype, order="C"), table, "projection")

    def projected(self, block: Array) -> ProductSum:
        summed = self._run(self._projecting(block), "Proof and components", "projection")
        self.known = self.known._replace(projected=(block, summed))
        return ProductSum(summed.scores.copy(), None, np.array([summed.peak]), summed.gram.diagonal())

    def loadings(self, modes: Modes, table: FeatureTable) -> Loadings:
        basis = modes.vectors / np.sqrt(modes.values)
        if self.known.projected and modes.number == len(modes.values):
            block, summed = self.known.projected
            job, mixing = self._projecting(block), block.T @ basis
        else:
            # Modes beyond the rank are drawn for each block, and must be the same in a rerun on another device.
            lines = self.joined.joined_lines * (modes.number == len(modes.values))
            cut = f"-{lines}" * bool(lines)
            job = self._loading(basis.astype(self.dtype, order="C"), table, f"table{cut}", joined=bool(lines))
            summed = self.once(f"loadings{cut}", lambda: self._run(job, "Components", "loadings"))
            mixing = np.eye(table.modes)
        layout, tables = self.panels.layout, []
        for i, (field, sink) in enumerate(zip(layout.fields, job.sinks, strict=True)):
            pieces = (piece for part, piece in summed.pieces if part == i)
            tables.append(self._output.buffered(sink, pieces, (ROW, *layout.feature_dims(field))))
        return Loadings(tables, summed.gram, summed.scores, mixing)

    def write_scores(self, short: Array, attrs: dict[str, Any], output: Output) -> None:
        layout = self.panels.layout
        scores = np.where(self.live[:, None], short, np.nan).astype(layout.score_dtype)
        output.put(
            {"scores": xr.Variable((*layout.sample_dims, MODE), scores.reshape(*layout.sample_shape, -1), attrs)}
        )
