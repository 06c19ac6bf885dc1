"""A result's model of one variable, read a slice of features at a time, so that it need not fit in memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.core.boxes import Array, Box, Grid, Positions, even_slices, shape_of, whole
from pipeline.core.names import LEADING_DIMS, MEAN
from pipeline.kernels.cutting import tile_length
from pipeline.labels.design import Rows
from pipeline.prepare.recipe import Recipe
from pipeline.prepare.step import Known
from pipeline.sources.source import Field
from pipeline.store.result import Result

SLICE_BYTES = 8_000_000


class Slice(NamedTuple):
    """Of a run of features. Those that were missing throughout the fit have zeros."""

    live: Array
    components: Array  # features × modes
    known: Known


@dataclass(frozen=True)
class StoredModel:
    fields: Mapping[str, Field]  # the components, and what the recipe learnt
    unmixing: Array | None  # turns the stored components into the principal ones

    @classmethod
    def of(
        cls, result: Result, recipe: Recipe, variable: str, indexers: Mapping[str, Positions], principal: bool
    ) -> "StoredModel":
        names = [name for name in ("components", *recipe.replayed) if result.holds(name, variable)]
        fields = {name: result.field(name, variable).isel(indexers) for name in names}
        return cls(fields, result.unmixing if principal else None)

    @property
    def modes(self) -> int:
        return self.fields["components"].shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the features."""
        return self.fields[MEAN].shape

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields.values()) + 16 * math.prod(self.shape)

    @property
    def read_bytes(self) -> int:
        """Of one thread that reads a slice."""
        return 4 * min(SLICE_BYTES, self.nbytes) + sum(field.reader.cost.work_bytes for field in self.fields.values())

    def runs(self, box: Box) -> Iterator[tuple[slice, Box]]:
        """The box in slices: each one's columns among the box's, and its own box."""
        grid, start = Grid.of_cells(shape_of(box), max(1, SLICE_BYTES * math.prod(self.shape) // self.nbytes)), 0
        for inner in map(grid.box, range(grid.count)):
            count = math.prod(shape_of(inner))
            own = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(box, inner, strict=True))
            yield slice(start, start + count), own
            start += count

    def read(self, box: Box) -> Slice:
        known = {}
        for name, field in self.fields.items():
            leading = field.shape[: name in LEADING_DIMS]
            known[name] = np.reshape(field.read((*whole(leading), *box)), (*leading, -1))
        live, known = ~np.isnan(known[MEAN]), {name: np.nan_to_num(each) for name, each in known.items()}
        components = known.pop("components").T
        return Slice(live, components if self.unmixing is None else components @ self.unmixing, known)

    def expand(self, recipe: Recipe, scores: Array, rows: Rows | None, features: Box, out: Array) -> None:
        """Fill `out`, samples × features, with what these scores stand for in the input's units."""
        for run, box in self.runs(features):
            live, components, known = self.read(box)
            tail = recipe.tail_as_one(known)
            patterns, offset = tail.undone(components.T), np.where(live, tail.offset, np.nan)
            for lines in even_slices(len(out), tile_length(len(live), 8)):
                values = scores[lines].astype(float) @ patterns
                values += offset
                recipe.head.invert(values, rows and rows.part(lines), known)
                out[lines, run] = values
