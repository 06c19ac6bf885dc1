"""The arithmetic of `transform` and `reconstruct` on one block, with the model read a slice at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, Box, Grid, Positions, even_slices, shape_of, whole
from pipeline.core.buffers import buffer
from pipeline.core.names import STATE
from pipeline.errors import InputError
from pipeline.kernels import sparse
from pipeline.kernels.dense import BadValueError, Gaps, find_gaps, subtract, tile_length
from pipeline.labels.design import Design, Rows
from pipeline.labels.layout import Data, flat_positions
from pipeline.linalg.operator import bad_value
from pipeline.prepare import regression
from pipeline.prepare.filling import overlap_in_gaps
from pipeline.sources.source import Field
from pipeline.store.result import Result

SLICE_BYTES = 8_000_000


class Slice(NamedTuple):
    """The model of a run of features. Those missing throughout the fit have zeros."""

    live: Array
    components: Array  # features × modes
    factor: Array
    mean: Array
    baseline: Array  # groups × features
    slope: Array


@dataclass(frozen=True)
class VariableModel:
    components: Field
    mean: Field
    factor: Field
    baseline: Field
    slope: Field | None
    unmixing: Array | None = None  # turns rotated components back into orthonormal ones

    @classmethod
    def of(cls, result: Result, variable: str, indexers: Mapping[str, Positions]) -> "VariableModel":
        def field(name: str) -> Field:
            return result.field(name, variable).isel(indexers)

        slope = field(f"{STATE}/slope") if result.settings.detrend else None
        return cls(
            field("components"),
            field("feature_mean"),
            field(f"{STATE}/factor"),
            field(f"{STATE}/baseline"),
            slope,
        )

    @property
    def feature_bytes(self) -> int:
        return 8 * (self.components.shape[0] + self.baseline.shape[0] + 4)

    @property
    def nbytes(self) -> int:
        return self.feature_bytes * math.prod(self.mean.shape)

    @property
    def read_bytes(self) -> int:
        """Of one thread that reads a slice."""
        return (
            4 * min(SLICE_BYTES, self.nbytes)
            + self.components.reader.cost.work_bytes
            + self.baseline.reader.cost.work_bytes
        )

    def runs(self, box: Box) -> Iterator[tuple[slice, Box]]:
        """The box in slices: each one's columns among the box's, and its own box."""
        grid, start = Grid.of_cells(shape_of(box), max(1, SLICE_BYTES // self.feature_bytes)), 0
        for number in range(grid.count):
            inner = grid.box(number)
            count = math.prod(shape_of(inner))
            yield (
                slice(start, start + count),
                tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(box, inner, strict=True)),
            )
            start += count

    def read(self, box: Box) -> Slice:
        def rows(field: Field) -> Array:
            values = field.read((*whole(field.shape[: len(field.shape) - len(box)]), *box))
            return np.nan_to_num(np.reshape(values, (-1, math.prod(shape_of(box)))))

        live = ~np.isnan(self.mean.read(box)).ravel()
        slope = np.zeros(len(live)) if self.slope is None else rows(self.slope)[0]
        components = rows(self.components).T
        return Slice(
            live,
            components if self.unmixing is None else components @ self.unmixing,
            rows(self.factor)[0],
            rows(self.mean)[0],
            rows(self.baseline),
            slope,
        )


class Projector:
    """Blocks of new data to scores. A sample's blocks may be projected apart, and their sums `merge`d.

    A sample's sums are its scores, its count of values, its count of gaps, one gap's column (plus 1), and,
    when gaps are filled from the modes, the components' Gram matrix over those gaps.
    """

    takes_sparse = True

    def __init__(
        self,
        data: Data,
        models: tuple[VariableModel, ...],
        design: Design | None,
        missing: str,
        genotypes: bool,
        dtype: np.dtype[Any],
        shrinkage: Array,
        flipped: Array | None = None,
    ) -> None:
        self.data = Data(replace(data.source, fields={}, stage=None), data.layout.without_readers())
        self.models, self.design, self.missing, self.genotypes = models, design, missing, genotypes
        self.dtype, self.shrinkage, self.flipped = dtype, shrinkage, flipped
        self.modes = models[0].components.shape[0]
        self.outputs = self.modes  # numbers that `scores` gives for each sample
        self.width = self.modes + 3 + self.modes**2 * (missing == "iterate")
        self.absent_gram = np.zeros((self.modes, self.modes))  # over fitted features that the data lacks
        self.holds_model = False
        self._slices: dict[tuple[int, str], tuple[Slice, Array]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_slices": {}}

    def _slice(self, part: int, box: Box) -> tuple[Slice, Array]:
        if (held := self._slices.get((part, str(box)))) is None:
            model = self.models[part].read(box)
            directions = (model.components * model.factor[:, None]).astype(self.dtype, order="C")
            held = model if self.missing == "iterate" else model._replace(components=np.empty(0)), directions
            if self.holds_model:
                self._slices[part, str(box)] = held
        return held

    def sums(self, part: int, box: Box, values: Any) -> Array:
        layout = self.data.layout
        field = layout.fields[part]
        samples, features = layout.split(field, box)
        block = layout.as_matrix(field, values)
        rows = self.design.rows(samples) if self.design else None
        sums = np.zeros((block.shape[0], self.width))
        plain = self.takes_sparse and rows is None and self.flipped is None
        stays_sparse = plain and sparse.stays_sparse(block, self.genotypes)
        for run, inner in self.models[part].runs(features):
            model, directions = self._slice(part, inner)
            some = block if run.stop - run.start == block.shape[1] else block[:, run]
            if stays_sparse:
                sums[:, : self.modes] += sparse.CentredSparse.of(some, model.baseline[0], self.dtype) @ directions
                sums[:, self.modes] += model.live.sum()
                continue
            columns = flat_positions(inner, layout.feature_shape(field), np.arange(len(model.live)))
            some = some.tocsr() if hasattr(some, "tocsr") else some
            for lines in even_slices(len(sums), tile_length(len(columns), 8)):
                raw = some[lines].toarray() if hasattr(some, "toarray") else some[lines]
                try:
                    gaps = find_gaps(raw, self.genotypes)
                except BadValueError as error:
                    row = flat_positions(samples, layout.sample_shape, np.array([lines.start + error.args[0]]))[0]
                    column = layout.columns()[part].start + columns[error.args[1]]
                    raise bad_value(self.data, BadValueError(row, column, error.args[2])) from None
                if self.flipped is not None:
                    raw = np.where(self.flipped[columns], 2 - raw, raw)
                numbers = columns + layout.columns()[part].start + 1
                self._add(sums[lines], raw, gaps, model, directions, rows and rows.part(lines), numbers)
        return sums

    def _add(
        self,
        sums: Array,
        raw: Array,
        gaps: Gaps,
        model: Slice,
        directions: Array,
        rows: Rows | None,
        numbers: Array,
    ) -> Array:
        """Returns the tile without its baseline."""
        values = buffer("tile", raw.shape, self.dtype)
        subtract(raw, model.mean, gaps, values)  # so a gap holds the mean
        level = model.baseline - model.mean
        if rows is not None:
            regression.remove(rows, values, level, model.slope)
        elif level.any():
            values -= level
        holes = (gaps.columns if gaps.cells is None else gaps.cells) & model.live
        modes, absent = self.modes, holes.sum(axis=-1)
        sums[:, modes] += model.live.sum() - absent
        if holes.any():
            sums[:, modes + 1] += absent
            sums[:, modes + 2] = np.maximum(sums[:, modes + 2], numbers[holes.argmax(axis=-1)] * (absent > 0))
            if self.missing == "iterate":
                holes = np.broadcast_to(holes, raw.shape)
                values[holes] = 0
                overlap = overlap_in_gaps(holes, model.components, model.components)
                sums[:, modes + 3 : modes + 3 + modes**2] += overlap.reshape(len(raw), -1)
        sums[:, :modes] += values @ directions
        return values

    def merge(self, first: Array, second: Array) -> Array:
        merged: Array = first + second
        merged[..., self.modes + 2] = np.maximum(first[..., self.modes + 2], second[..., self.modes + 2])
        return merged

    def scores(self, sums: Array, samples: Box) -> Array:
        """From the sums over all features, for this box of samples."""
        sums = sums.reshape(-1, self.width)
        absent = self._left_out(sums, samples)
        scores = self._solve(sums)
        scores[absent] = np.nan
        return scores.reshape(*shape_of(samples), self.outputs)

    def _left_out(self, sums: Array, samples: Box) -> Array:
        modes = self.modes
        empty = sums[:, modes] == 0
        gappy = (sums[:, modes + 1] > 0) & ~empty
        if self.missing == "error" and gappy.any():
            first = np.flatnonzero(gappy)[:1]
            row = flat_positions(samples, self.data.layout.sample_shape, first)[0]
            where = self.data.locate(int(row), int(sums[first[0], modes + 2]) - 1)
            raise InputError(
                f"The data has at least {int(sums[gappy, modes + 1].sum()):,} gaps where the fit had values, such as "
                f"in {where}. Set missing to mean, drop or iterate."
            )
        left_out: Array = empty | (gappy & (self.missing == "drop"))
        return left_out

    def _solve(self, sums: Array) -> Array:
        modes = self.modes
        scores = sums[:, :modes].copy()
        # Least squares on the features present, so that scores do not shrink with the absent ones.
        present = np.eye(modes) - self.absent_gram
        if self.missing == "iterate":
            system = present - sums[:, modes + 3 :].reshape(-1, modes, modes) * self.shrinkage
            scores = np.linalg.solve(system, scores[:, :, None])[:, :, 0]
        elif self.absent_gram.any():
            scores = scores @ np.linalg.pinv(present, rcond=1e-10, hermitian=True)
        unmixing = self.models[0].unmixing
        return scores if unmixing is None else scores @ unmixing.T


class ErrorProjector(Projector):
    """In place of a sample's scores, its squared distance from the modes, over the features that it has.

    That is its sum of squares less that of its projection, so the data is read once, in any order.
    """

    takes_sparse = False

    def __init__(self, like: Projector) -> None:
        # No fill is wanted, only the Gram matrix over the gaps that `iterate` gathers.
        missing = "iterate" if like.missing == "mean" else like.missing
        double = np.dtype(np.float64)
        super().__init__(
            like.data, like.models, like.design, missing, like.genotypes, double, like.shrinkage, like.flipped
        )
        self.absent_gram, self.outputs, self.width = like.absent_gram, 1, self.width + 1

    def _add(self, sums: Array, raw: Array, gaps: Gaps, model: Slice, *rest: Any) -> Array:
        values = super()._add(sums, raw, gaps, model, *rest)
        sums[:, -1] += np.square(values, out=values) @ model.factor**2
        return values

    def _solve(self, sums: Array) -> Array:
        modes = self.modes
        products, present = sums[:, :modes], np.eye(modes) - self.absent_gram
        scores = products @ np.linalg.pinv(present, rcond=1e-10, hermitian=True)
        if self.missing == "iterate":
            gappy = sums[:, modes + 1] > 0
            systems = present - sums[gappy, modes + 3 : -1].reshape(-1, modes, modes)
            inverses = np.linalg.pinv(systems, rcond=1e-10, hermitian=True)
            scores[gappy] = np.einsum("ijk,ik->ij", inverses, products[gappy])
        errors: Array = np.maximum(sums[:, -1] - np.einsum("ij,ij->i", products, scores), 0)
        return errors[:, None]


def reconstructed(model: VariableModel, scores: Array, rows: Rows | None, features: Box, out: Array) -> None:
    """Fill `out`, samples × features, with what these scores stand for in the input's units."""
    for run, box in model.runs(features):
        part = model.read(box)
        # A feature of weight 0 left no trace in the modes, and comes back as its baseline.
        patterns = part.components.T / np.where(part.factor == 0, np.inf, part.factor)
        baseline = np.where(part.live, part.baseline, np.nan)
        for lines in even_slices(len(out), tile_length(len(part.live), 8)):
            values = scores[lines].astype(float) @ patterns
            if rows is None:
                values += baseline
            else:
                regression.remove(rows.part(lines), values, -baseline, -part.slope)
            out[lines, run] = values
