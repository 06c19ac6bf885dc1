"""From blocks of new data to scores."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, Box, shape_of
from pipeline.core.buffers import buffer
from pipeline.core.names import WEIGHT
from pipeline.errors import GapError, PipelineWarning
from pipeline.kernels.cutting import cached_tile_length, cut, tile_length
from pipeline.kernels.device import device_of
from pipeline.kernels.sizes import sizes_of
from pipeline.kernels.tile import BadValueError, Tile, Window
from pipeline.labels.layout import Data, flat_positions
from pipeline.linalg.stored import StoredModel
from pipeline.prepare import filling
from pipeline.prepare.recipe import Recipe
from pipeline.prepare.step import Known
from pipeline.runtime.jobs import Scan

_TILE_WORK = 60_000_000
_GATHERED_CELLS = 250_000
_EXACT_IN_FLOAT32 = 2**24 - 3


class _Slice(NamedTuple):
    """A prepared tile's scores are `tile @ directions + offset`."""

    known: Known
    needed: Array  # the features that had values, and a weight
    directions: Array
    offset: Array
    columns: Array | None  # the features that all this is of, where a filter left few


class Projector:
    """A sample's blocks may be projected apart, and their sums `merge`d.

    A sample's sums are its scores, its count of values, its count of gaps, one gap's column (plus 1) or under
    `mark_gaps` the sum of them all, and, when gaps are filled from the modes, the components' Gram matrix over those
    gaps.
    """

    def __init__(
        self,
        data: Data,
        models: tuple[StoredModel, ...],
        recipe: Recipe,
        dtype: np.dtype[Any],
        shrinkage: Array,
        flipped: Array | None = None,
    ) -> None:
        self.data = Data(replace(data.source, fields={}, stage=None), data.layout.without_readers())
        self.models, self.recipe, self.dtype, self.shrinkage, self.flipped = models, recipe, dtype, shrinkage, flipped
        self.modes = self.outputs = models[0].modes  # outputs: the numbers that `scores` gives for each sample
        self.fills = recipe.missing in ("iterate", "project")
        self.width = self.modes + 3 + self.modes**2 * self.fills
        self.takes_sparse = recipe.keeps_sparse and flipped is None
        self.folds_tail = not self.fills  # into the directions, which spares a sweep of each tile
        self.absent_gram = np.zeros((self.modes, self.modes))  # over fitted features that the data lacks
        self.gain = np.ones(self.modes)  # multiplies the principal scores
        self.divisor = np.ones(self.modes)  # of the result's own scores, as far as they are given out
        self.holds_model = self.marks_gaps = self.compiled = False
        self._slices: dict[tuple[int, str], _Slice] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_slices": {}}

    def give_out(self, divisor: Array) -> None:
        """Only this many leading scores, each over its number."""
        self.divisor, self.outputs = divisor, len(divisor)

    def mark_gaps(self) -> None:
        """After each sample's scores, give a number that differs between samples whose gaps are in other places."""
        self.marks_gaps, self.outputs = True, len(self.divisor) + 1

    @property
    def is_affine(self) -> bool:
        """Whether a tile is only scaled, centred and multiplied, which the compiled kernels do in fewer sweeps."""
        return (
            self.dtype == self.recipe.tile_dtype(self.dtype) == np.float32 and self.folds_tail and self.flipped is None
        )

    @property
    def model_bytes(self) -> int:
        return sum(model.nbytes for model in self.models)

    def work_bytes(self, scan: Scan, rows: int) -> int:
        """Of one thread that projects this scan's blocks, which have up to this many samples."""
        cells = max(part.grid.cells for part in scan.parts)
        # A tile of float32 takes a copy or two and three masks. It has at most 2 million cells, or 8 rows.
        tile = min(_TILE_WORK // (2 if self.is_affine else 1), 24 * cells) + filling.WORK_BYTES * self.fills
        reshaped = any(len(field.dims) > 2 or field.density is not None for field, _ in scan.parts)
        copies = reshaped + self.recipe.sparse_copies * any(field.density is not None for field, _ in scan.parts)
        return (
            copies * scan.block_bytes
            + tile
            + max(model.read_bytes for model in self.models)
            + (24 if self.is_affine else 32) * rows * self.width
        )

    def _slice(self, part: int, box: Box) -> _Slice:
        if (held := self._slices.get((part, str(box)))) is None:
            live, directions, known = self.models[part].read(box)
            columns = np.flatnonzero(live) if 0 < live.mean() < 0.3 else None
            if columns is not None:
                live, directions = live[columns], directions[columns]
                known = {name: each[..., columns] for name, each in known.items()}
            offset, factor = self.recipe.tail_as_one(known)
            directions = directions * factor[:, None] if self.folds_tail else directions
            offset = -offset @ directions if self.folds_tail else np.zeros(self.modes)
            held = _Slice(known, live & (known[WEIGHT] != 0), directions.astype(self.dtype, order="C"), offset, columns)
            if self.holds_model:
                self._slices[part, str(box)] = held
        return held

    def sums(self, part: int, box: Box, values: Any, fleeting: bool = False) -> Array:
        """If `fleeting`, they last only until this thread's next block. That is for a pass's own tasks alone, since
        a lazy array may be computed in the middle of one.
        """
        layout, recipe = self.data.layout, self.recipe
        samples, features = layout.split(layout.fields[part], box)
        block = layout.as_matrix(layout.fields[part], values)
        shape = (block.shape[0], self.width)
        sums = buffer("projected", shape, float) if fleeting else np.empty(shape)
        sums.fill(0)
        sizes, is_whole = self._sizes(block, part, samples, features)
        for run, inner in self.models[part].runs(features):
            model, window = self._slice(part, inner), Window.of(layout, recipe.design, samples, part, inner)
            window = window._replace(sizes=sizes)
            if model.columns is not None:
                some, window = block[:, run.start + model.columns], window.of_columns(model.columns)
            else:
                some = block if run.stop - run.start == block.shape[1] else block[:, run]
            dtype, length = recipe.tile_dtype(self.dtype), tile_length(some.shape[1], 8)
            if self.compiled and not is_whole:  # the search for gaps leaves it in the cache
                length = min(length, cached_tile_length(some.shape[1], square=False))
            tiles = cut(
                some,
                window,
                dtype,
                length,
                by_rows=True,
                genotypes=recipe.genotypes,
                sparse=self.takes_sparse,
                device=device_of(self.compiled),
                whole=is_whole,
            )
            try:
                for lines, tile in tiles:
                    self._add(sums[lines], tile, model)
            except BadValueError as error:
                raise error.explained(self.data) from None
        return sums

    def _sizes(self, block: Any, part: int, samples: Box, features: Box) -> tuple[Array | None, bool]:
        """For `normalize`, and whether they show the block whole. Unless the recipe has them, it has all features."""
        if not (step := self.recipe.normalize):
            return None, False
        if self.recipe.sizes is not None:
            return self.recipe.sizes[samples].ravel(), False
        assert block.shape[1] == self.data.layout.n_features
        if (sizes := self.recipe.sizes_if_whole(block, self.dtype)) is not None:
            return sizes, True
        window = Window.of(self.data.layout, None, samples, part, features)
        try:
            return sizes_of(block, step.squared, window, self.dtype == np.float32), False
        except BadValueError as error:
            raise error.explained(self.data) from None

    def _add(self, sums: Array, tile: Tile, model: _Slice) -> None:
        modes, holes = self.modes, tile.gaps.mask & model.needed
        tile.live = np.ones_like(tile.live)  # a sample without values here may have some in other features
        if self.flipped is not None:
            flipped = self.flipped[tile.window.column_numbers(np.arange(len(model.needed)))]
            tile.values = np.where(flipped, 2 - tile.values, tile.values)
        (self.recipe.head if self.folds_tail else self.recipe).apply(tile, model.known)
        absent = holes.sum(axis=-1)
        sums[:, modes] += (model.needed.sum() - absent) * tile.live
        if holes.any():
            sums[:, modes + 1] += absent
            if self.recipe.missing == "error":  # whose message alone names a gap
                first = tile.window.column_numbers(holes.argmax(axis=-1)) + 1
                sums[:, modes + 2] = np.maximum(sums[:, modes + 2], first * (absent > 0))
            elif self.marks_gaps:
                sums[:, modes + 2] += holes @ (tile.window.column_numbers(np.arange(holes.shape[-1])) + 1)
            if self.fills:
                holes = np.broadcast_to(holes, tile.values.shape)
                np.copyto(tile.values, 0, where=holes)
                counts = np.broadcast_to(absent, len(sums))
                _add_gram_over_gaps(sums[:, modes + 3 : modes + 3 + modes**2], holes, counts, model.directions)
        operand = tile.operand(self.dtype)
        device_of(self.compiled).project(operand, model.directions, model.offset, sums[:, :modes], adds=True)

    def merge(self, first: Array, second: Array) -> Array:
        merged: Array = first + second
        if not self.marks_gaps:
            merged[..., self.modes + 2] = np.maximum(first[..., self.modes + 2], second[..., self.modes + 2])
        return merged

    def scores(self, sums: Array, samples: Box, dtype: np.dtype[Any], fleeting: bool = False) -> Array:
        """From the sums over all features, for this box of samples."""
        sums = sums.reshape(-1, self.width)
        absent = self._left_out(sums, samples)
        shape = (len(sums), self.outputs)
        scores = buffer("scores", shape, dtype) if fleeting else np.empty(shape, dtype)
        self._solve(sums, scores[:, : self.outputs - self.marks_gaps])
        if self.marks_gaps:
            scores[:, -1] = sums[:, self.modes + 2] % _EXACT_IN_FLOAT32
        scores[absent] = np.nan
        return scores.reshape(*shape_of(samples), self.outputs)

    def pulled_in(self, sums: Array) -> int:
        """The samples with so many gaps that filling them with the mean pulls their scores well towards 0."""
        values, gaps = sums[..., self.modes], sums[..., self.modes + 1]
        return int(((gaps >= np.maximum(values / 2, 10)) & (values > 0)).sum()) * (self.recipe.missing == "mean")

    def _left_out(self, sums: Array, samples: Box) -> Array:
        modes = self.modes
        empty = sums[:, modes] == 0
        gappy = (sums[:, modes + 1] > 0) & ~empty
        if self.recipe.missing == "error" and gappy.any():
            first = np.flatnonzero(gappy)[:1]
            row = flat_positions(samples, self.data.layout.sample_shape, first)[0]
            where = self.data.locate(int(row), int(sums[first[0], modes + 2]) - 1)
            raise GapError(
                f"The data has at least {int(sums[gappy, modes + 1].sum()):,} gaps where the fit had values, such as "
                f"in {where}. Set missing to project, mean, drop or iterate."
            )
        left_out: Array = empty | (gappy & (self.recipe.missing == "drop"))
        return left_out

    def _solve(self, sums: Array, out: Array) -> None:
        modes = self.modes
        scores = sums[:, :modes]
        # Least squares on the features present, so that scores do not shrink with the absent ones.
        present = np.eye(modes) - self.absent_gram
        if self.recipe.missing == "project":
            system = present - sums[:, modes + 3 :].reshape(-1, modes, modes)
            scores = np.einsum("ijk,ik->ij", np.linalg.pinv(system, rcond=1e-10, hermitian=True), scores)
        elif self.fills:
            system = present - sums[:, modes + 3 :].reshape(-1, modes, modes) * self.shrinkage
            scores = np.linalg.solve(system, scores[:, :, None])[:, :, 0]
        elif self.absent_gram.any():
            scores = scores @ np.linalg.pinv(present, rcond=1e-10, hermitian=True)
        unmixing, given = self.models[0].unmixing, slice(len(self.divisor))
        if unmixing is None:
            np.multiply(scores[:, given], self.gain[given] / self.divisor, out=out)
        else:
            out[...] = scores @ (unmixing[given] * self.gain / self.divisor[:, None]).T


def _add_gram_over_gaps(grams: Array, holes: Array, counts: Array, directions: Array) -> None:
    """Only the directions at the gaps are touched, so a few gaps cost little.

    Samples with like counts of gaps are padded to one length, and multiplied at once.
    """
    modes, waiting = directions.shape[1], np.argsort(-counts)[: np.count_nonzero(counts)]
    while len(waiting):
        most = counts[waiting[0]]
        some, waiting = np.split(waiting, [max(1, _GATHERED_CELLS // (modes * max(most, modes)))])
        gathered = np.zeros((len(some), most, modes))
        gathered[np.arange(most) < counts[some, None]] = directions[np.flatnonzero(holes[some]) % len(directions)]
        grams[some] += (gathered.transpose(0, 2, 1) @ gathered).reshape(len(some), -1)


def warn_if_pulled_in(count: int) -> None:
    if count:
        message = (
            "Some samples lack a third or more of their values, and missing: mean pulls their scores towards 0 by as "
            "much. Use missing: project, which fits each sample by the values that it has."
        )
        warnings.warn(message, PipelineWarning, stacklevel=2)


class ErrorProjector(Projector):
    """In place of a sample's scores, its squared distance from the modes, over the features that it has.

    That is its sum of squares less that of its projection, so the data is read once, in any order.
    """

    def __init__(self, like: Projector) -> None:
        # No fill is wanted, only the Gram matrix over the gaps that `iterate` gathers.
        recipe = replace(like.recipe, missing="iterate") if like.recipe.fills_gaps else like.recipe
        super().__init__(like.data, like.models, recipe, np.dtype(np.float64), like.shrinkage, like.flipped)
        self.absent_gram, self.outputs, self.width = like.absent_gram, 1, self.width + 1
        self.takes_sparse = self.folds_tail = False

    def _add(self, sums: Array, tile: Tile, model: _Slice) -> None:
        super()._add(sums, tile, model)
        sums[:, -1] += np.einsum("ij,ij->i", tile.values, tile.values)

    def _solve(self, sums: Array, out: Array) -> None:
        modes = self.modes
        products, present = sums[:, :modes], np.eye(modes) - self.absent_gram
        scores = products @ np.linalg.pinv(present, rcond=1e-10, hermitian=True)
        if self.fills:
            gappy = sums[:, modes + 1] > 0
            systems = present - sums[gappy, modes + 3 : -1].reshape(-1, modes, modes)
            inverses = np.linalg.pinv(systems, rcond=1e-10, hermitian=True)
            scores[gappy] = np.einsum("ijk,ik->ij", inverses, products[gappy])
        out[:, 0] = np.maximum(sums[:, -1] - np.einsum("ij,ij->i", products, scores), 0)
