"""Labels to rows and columns, and back.

Rows run over the sample dimensions in C order. Columns run over each variable's other dimensions in C
order, one variable after another in name order. Nothing is stacked: a box of a variable is read, and only
that block is reshaped.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from pipeline.core.boxes import Array, Axis, Box, Grid
from pipeline.errors import InputError
from pipeline.labels.areas import origins, with_areas
from pipeline.labels.choosing import choose
from pipeline.labels.curvilinear import MASK
from pipeline.labels.narrowing import Replayed, narrow
from pipeline.labels.selection import extent, label_text, select
from pipeline.settings import Mathematics
from pipeline.sources.arrays import NumpyReader
from pipeline.sources.genotypes import with_sex_chromosomes_told
from pipeline.sources.products import with_one_experiment
from pipeline.sources.source import Field, Source

# Of one variable. Each chunk takes time however small it is, so tiny ones have a lower limit.
MOST_CHUNKS, MOST_TINY_CHUNKS, TINY_BYTES = 5_000_000_000, 100_000_000, 4000


@dataclass(frozen=True)
class Layout:
    """The shape of the matrix, without its labels, so that it travels to the workers cheaply."""

    sample_dims: tuple[str, ...]
    fields: tuple[Field, ...]

    def __post_init__(self) -> None:
        for field in self.fields:
            is_tiny = field.chunks.cells * field.cell_bytes < TINY_BYTES
            limit = MOST_TINY_CHUNKS if is_tiny else MOST_CHUNKS
            if field.reader.cost.in_chunks and field.chunks.count > limit:
                raise InputError(
                    f"{field.name!r} is stored in {field.chunks.count:,} chunks of "
                    f"{' × '.join(map(str, field.chunks.steps))}, and the limit is {limit:,} chunks"
                    f"{' of under 4 kB' * is_tiny}. Store it in larger chunks, or select a part."
                )

    @cached_property
    def sample_shape(self) -> tuple[int, ...]:
        return tuple(self.fields[0].sizes[dim] for dim in self.sample_dims)

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]

    @cached_property
    def n_samples(self) -> int:
        return math.prod(self.sample_shape)

    @cached_property
    def n_features(self) -> int:
        return sum(math.prod(self.feature_shape(field)) for field in self.fields)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(field.dtype for field in self.fields))

    @property
    def score_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64 if self.dtype == np.float64 else np.float32)

    @cached_property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    def feature_dims(self, field: Field) -> tuple[str, ...]:
        return tuple(dim for dim in field.dims if dim not in self.sample_dims)

    def feature_shape(self, field: Field) -> tuple[int, ...]:
        return tuple(field.sizes[dim] for dim in self.feature_dims(field))

    def without_readers(self) -> "Layout":
        """A copy that is cheap to send to workers. A reader may hold a whole array, so only a job's scan has them."""
        nothing = NumpyReader(np.empty(0))
        return replace(self, fields=tuple(replace(field, reader=nothing) for field in self.fields))

    def split(self, field: Field, entries: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The reverse of `interleave`."""
        by_dim = dict(zip(field.dims, entries, strict=True))
        return tuple(map(by_dim.get, self.sample_dims)), tuple(map(by_dim.get, self.feature_dims(field)))

    def columns(self) -> list[slice]:
        """Each variable's run of columns."""
        ends = np.cumsum([0, *(math.prod(self.feature_shape(field)) for field in self.fields)]).tolist()
        return list(map(slice, ends[:-1], ends[1:]))

    def sample_chunks(self) -> Grid:
        """The coarsest of the variables' chunks, so that few are read twice."""
        choices = zip(*(_axes(field, self.sample_dims) for field in self.fields), strict=True)
        return Grid(tuple(max(axes, key=lambda axis: axis.step) for axes in choices))

    def feature_chunks(self, field: Field) -> Grid:
        return Grid(_axes(field, self.feature_dims(field)))

    def interleave(self, field: Field, samples: Sequence[Any], features: Sequence[Any]) -> tuple[Any, ...]:
        """Entries for the sample and the feature dimensions, in the order of the variable's own."""
        dims = (*self.sample_dims, *self.feature_dims(field))
        by_dim = dict(zip(dims, (*samples, *features), strict=True))
        return tuple(by_dim[dim] for dim in field.dims)

    def as_matrix(self, field: Field, block: Any) -> Any:
        order = [field.dims.index(dim) for dim in (*self.sample_dims, *self.feature_dims(field))]
        if field.density is not None:
            return block if order == [0, 1] else block.T
        block = block.transpose(order)
        return block.reshape(math.prod(block.shape[: len(self.sample_dims)]), -1)


def _axes(field: Field, dims: Sequence[str]) -> tuple[Axis, ...]:
    return tuple(field.chunks.axes[field.dims.index(dim)] for dim in dims)


def flat_positions(box: Box, shape: Sequence[int], within: Array) -> Array:
    """The places in the whole array of some of the box's cells, both counted in C order."""
    if not box:
        return within
    place = np.unravel_index(within, [run.stop - run.start for run in box])
    starts = (run.start + each for run, each in zip(box, place, strict=True))
    return np.asarray(np.ravel_multi_index(tuple(starts), tuple(shape)))


def spread(variable: xr.Variable, dims: Sequence[str], box: Box) -> Array:
    """A variable over some of these dimensions, as one value for each cell of the box."""
    part = variable.isel(dict(zip(dims, box, strict=True)), missing_dims="ignore")
    sizes = {dim: run.stop - run.start for dim, run in zip(dims, box, strict=True)}
    return np.ravel(part.compute(scheduler="synchronous").set_dims(sizes).to_numpy())


@dataclass(frozen=True)
class Data:
    """The selected input with its layout."""

    source: Source
    layout: Layout

    def labels(self, dims: Sequence[str]) -> dict[str, xr.Variable]:
        """The coordinates that lie along these dimensions alone."""
        return {name: each for name, each in self.source.coords.items() if set(each.dims) <= set(dims)}

    def unmasked(self, field: Field) -> Array:
        """Whether the mask keeps each of this variable's features. Without a mask, all are kept."""
        kept, dims = self.source.coords.get(MASK), self.layout.feature_dims(field)
        if kept is None or not set(kept.dims) <= set(dims):
            kept = xr.Variable((), True)
        return np.array(kept.set_dims(dict(zip(dims, self.layout.feature_shape(field), strict=True))))

    def locate(self, row: int, column: int) -> str:
        """A cell of the matrix, in the user's labels."""
        layout = self.layout
        field, run = next((f, r) for f, r in zip(layout.fields, layout.columns(), strict=True) if column < r.stop)
        place = layout.interleave(
            field,
            np.unravel_index(row, layout.sample_shape),
            np.unravel_index(column - run.start, layout.feature_shape(field)),
        )
        coords = self.source.coords
        parts = (
            f"{dim}={label_text(coords[dim], i) if dim in coords and coords[dim].dims == (dim,) else i}"
            for dim, i in zip(field.dims, place, strict=True)
        )
        return f"{field.name!r} at {', '.join(parts)}"

    def extents(self, keys: Sequence[str]) -> list[str]:
        """What a selection by these keys left."""
        coords = self.source.coords
        names = dict.fromkeys(key if key in coords else key.rpartition(".")[0] for key in keys)
        return [
            f"Selected {name}: {coords[name].size:,} labels {extent(coords[name])}"
            if coords[name].ndim
            else f"Selected {name}: {label_text(coords[name])}"
            for name in names
            if name in coords and coords[name].ndim < 2
        ]


def arrange(
    source: Source, settings: Mathematics, fitted_dims: Collection[str] = (), fitted: Replayed | None = None
) -> Data:
    """Select, choose the variables and the sample dimensions, then resample and mask.

    The source's notes say what was left out. `fitted` stands in for the settings that it holds.
    """
    named = settings.weights if isinstance(settings.weights, str) else None
    if named == "area" and named not in (*source.coords, *source.fields):
        source = with_areas(select(source, None))
    samples = settings.sample_dims or source.sample_dims or source.sizes
    source, finished = narrow(source, settings, samples, fitted=fitted)
    source = with_sex_chromosomes_told(source, settings.select or {})
    source = with_one_experiment(source, (*fitted_dims, *(settings.sample_dims or ())))
    fields, sample_dims, notes = choose(source, settings)
    _check_sizes_agree(fields)
    source = finished(source, sample_dims, [field.name for field in fields])
    fields = [source.fields[field.name] for field in fields]
    layout = Layout(sample_dims, tuple(sorted(fields, key=lambda field: field.name)))
    if layout.n_samples == 0 or any(0 in field.shape for field in fields):
        raise InputError(f"There are no {'features' if layout.n_samples else 'samples'} in {source.name}.")
    return Data(
        replace(source, sample_dims=sample_dims, notes=(*source.notes, *notes, *origins(source, fields))), layout
    )


def _check_sizes_agree(fields: list[Field]) -> None:
    first: dict[str, Field] = {}
    for field in fields:
        for dim, size in field.sizes.items():
            if (other := first.setdefault(dim, field)).sizes[dim] != size:
                raise InputError(
                    f"{dim!r} has {other.sizes[dim]:,} entries in {other.name!r} but {size:,} in {field.name!r}. "
                    "Choose with the setting variables."
                )
