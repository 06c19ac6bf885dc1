"""The steps that the settings ask for, in order. Fit, update, transform, reconstruct and the analyses all run this."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, Box
from pipeline.core.names import ANOMALY_MEAN, BASELINE, FACTOR, MEAN, RECENTRED_MEAN, RECENTRED_STD, SLOPES, WEIGHT
from pipeline.errors import SettingsError
from pipeline.kernels.sizes import squares_if_whole
from pipeline.kernels.tile import Tile
from pipeline.labels.design import Design, Rows
from pipeline.prepare.centring import Centre, Spread, Uncentre
from pipeline.prepare.clip import Clip
from pipeline.prepare.filling import Fill
from pipeline.prepare.log1p import Log1p
from pipeline.prepare.normalize import Normalize
from pipeline.prepare.regression import Regression
from pipeline.prepare.scaling import Scale, ScaleVariables, Weigh
from pipeline.prepare.step import Affine, AffineStep, Known, Statistic, Step
from pipeline.settings import Mathematics


@dataclass(frozen=True)
class Recipe:
    steps: tuple[Step, ...]
    center: bool = True
    scale: str = "none"
    missing: str = "error"
    design: Design | None = None
    anomalies: bool = False
    sizes: Array | None = None  # of the samples, in their shape, where a pass has found them for `normalize`

    @classmethod
    def of(cls, settings: Mathematics, design: Design | None) -> "Recipe":
        recipe = cls((), settings.center, settings.scale, settings.missing, design, bool(settings.anomalies))
        restored = ""  # the name of what `center: false` puts back; anomalies from the whole record have no mean
        if not settings.center and settings.base_period:
            restored = ANOMALY_MEAN
        elif not settings.center and not settings.anomalies:
            restored = MEAN

        steps: list[Step] = [Centre()]
        if design:
            steps.append(Regression(design, restored, around_gaps=recipe.fills_gaps and not design.fills_first))
        steps += [Spread(optional=settings.scale not in ("std", "variable")), Uncentre(restored)]
        steps.append(ScaleVariables() if settings.scale == "variable" else Scale(settings.scale))
        if settings.clip:  # which moves the mean and changes the spread
            steps += [Clip(settings.clip), Centre(RECENTRED_MEAN), Spread(RECENTRED_STD)]
            steps.append(Uncentre("" if settings.center else RECENTRED_MEAN))
        steps.append(Weigh())
        if settings.missing == "iterate":
            steps.insert(0, Fill(replace(recipe, steps=tuple(steps))))
        if settings.log1p:
            steps.insert(0, Log1p())
        if settings.normalize:
            steps.insert(0, Normalize(settings.normalize))
        return replace(recipe, steps=tuple(steps))

    @property
    def genotypes(self) -> bool:
        return self.scale == "binomial"

    @property
    def normalize(self) -> Normalize | None:
        return first if isinstance(first := self.steps[0], Normalize) else None

    @property
    def fills_gaps(self) -> bool:
        return self.missing in ("mean", "iterate")

    @property
    def keeps_sparse(self) -> bool:
        return all(step.keeps_sparse for step in self.steps)

    @property
    def keeps_packed(self) -> bool:
        """Whether equal values of a feature stay equal, gaps too."""
        return self.keeps_sparse and self.missing != "iterate" and not self.normalize

    @property
    def format_version(self) -> int:
        return max(step.format_version for step in self.steps)

    @property
    def sparse_copies(self) -> int:
        return max(step.sparse_copies for step in self.steps)

    @property
    def is_linear(self) -> bool:
        """Whether every step after the first centring is linear."""
        return all(isinstance(step, Regression) for step in self.head.steps[self.place_of(MEAN) + 1 :])

    def rows(self, samples: Box) -> Rows | None:
        return self.design.rows(samples) if self.design else None

    def place_of(self, name: str) -> int:
        """The index of the step that learns `name`."""
        return next(i for i, step in enumerate(self.steps) if name in step.gives)

    def keeps_units(self, until: str = "") -> bool:
        """Whether values have the input's units where this is learnt, or by default at the end."""
        return all(step.keeps_units for step in self.steps[: self.place_of(until) if until else None])

    def tile_dtype(self, products: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(np.float64) if any(step.needs_float64 for step in self.steps) else products

    def sizes_if_whole(self, block: Any, products: np.dtype[Any]) -> Array | None:
        """The sizes for `normalize` of a block of whole samples, if they spare the search for gaps and bad values."""
        is_l2 = self.normalize and self.normalize.squared and self.sizes is None and not self.genotypes
        return squares_if_whole(block) if is_l2 and self.tile_dtype(products) == np.float32 else None

    def work_bytes(self, samples: int, features: int) -> int:
        return sum(step.work_bytes(samples, features) for step in self.steps)

    def first(self, count: int) -> "Recipe":
        return replace(self, steps=self.steps[:count])

    @cached_property
    def head(self) -> "Recipe":
        """The steps that must run on the tiles. They leave centred values."""
        return self.first(1 + max(i for i, step in enumerate(self.steps) if not isinstance(step, AffineStep)))

    @cached_property
    def tail(self) -> tuple[Any, ...]:
        """The affine steps after those. The first of them measures the spread."""
        return self.steps[len(self.head.steps) :]

    def tail_as_one(self, known: Known) -> Affine:
        offset, factor = _joined(self.tail, known)
        return Affine(offset + np.zeros_like(factor), factor)

    def tail_factor(self, known: Known) -> Array:
        """The product of the tail's factors. It needs no offsets, so it is known earlier."""
        return math.prod((step.factor(known) for step in self.tail), start=np.ones(len(known[WEIGHT])))

    def _runs(self) -> Iterator[tuple[bool, list[Any]]]:
        return ((affine, list(run)) for affine, run in groupby(self.steps, lambda step: isinstance(step, AffineStep)))

    def apply(self, tile: Tile, known: Known) -> None:
        for affine, run in self._runs():
            if affine:
                tile.scale(*_joined(run, known))
            for step in () if affine else run:
                step.apply(tile, known)

    def learn_and_apply(self, tile: Tile, known: Known, with_optional: bool) -> None:
        """For a tile that holds all the samples of its features. Adds to `known`."""
        for affine, run in self._runs():
            for step in run:
                if not affine:
                    step.learn_and_apply(tile, known)
                elif with_optional or not step.optional:
                    known |= step.learn(known, step.needs and tile.squares())
            if affine:
                tile.scale(*_joined(run, known))

    def learn(self, known: Known, found: Mapping[Statistic, Any]) -> Known:
        """All that is known after a pass has found these statistics for the first step that lacked any."""
        known, found = dict(known), dict(found)
        for step in self.steps[self.count_learnt(known) :]:
            if step.needs is None:
                found.clear()  # the step may change the values, so these statistics do not hold after it
            elif step.needs not in found:
                break
            known |= step.learn(known, step.needs and found.pop(step.needs))
        return known

    def count_learnt(self, known: Known) -> int:
        return next((i for i, step in enumerate(self.steps) if set(step.gives) - known.keys()), len(self.steps))

    def invert(self, values: Array, rows: Rows | None, known: Known) -> None:
        """In place, from prepared values to the input's."""
        for affine, run in reversed(list(self._runs())):
            if affine:
                joined = _joined(run, known)
                values[...] = joined.undone(values) + joined.offset
            for step in () if affine else reversed(run):
                step.invert(values, rows, known)

    def factor(self, known: Known) -> Array:
        """All that multiplies each feature: 0 for one that takes no part."""
        if np.isnan(known[WEIGHT][known["live"]]).any():
            raise SettingsError("weights is NaN for a feature that has values. Give it a weight, or 0 to leave it out.")
        factors = (step.factor(known) for step in self.steps if isinstance(step, AffineStep))
        return math.prod(factors, start=np.asarray(known["live"], float))

    @cached_property
    def replayed(self) -> tuple[str, ...]:
        """The names of the result's variables from which the steps can run again."""
        return (*(name for step in self.steps for name in step.gives), WEIGHT)

    @cached_property
    def stored(self) -> dict[str, int]:
        """Each variable that the result holds for the recipe, and how many numbers of it a feature has."""
        heights = {BASELINE: self.design.groups, SLOPES: self.design.slopes} if self.design else {}
        return {name: heights.get(name, 1) for name in (*self.replayed, FACTOR, BASELINE)}

    def to_store(self, known: Known) -> Known:
        """The values of those variables."""
        return {BASELINE: known[MEAN] * self.center, FACTOR: self.factor(known)} | known


def _joined(steps: Any, known: Known) -> Affine:
    joined = Affine()
    for step in steps:
        joined = joined.then(step, known)
    return joined
