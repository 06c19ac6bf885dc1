"""The scores of new data as a Dask array."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.commands.baselines import remove_own
from pipeline.commands.scoring import Scoring
from pipeline.core import memory
from pipeline.core.boxes import Array, Axis, Grid, shape_of
from pipeline.linalg.projector import Projector, warn_if_pulled_in
from pipeline.linalg.surveying import Survey
from pipeline.runtime.jobs import Part, Scan, block_bytes
from pipeline.runtime.lazy import as_dask, by_place
from pipeline.runtime.threads import ThreadRuntime

_HELD_MODEL_BYTES = 256_000_000  # it stays in memory for as long as the lazy result does


def lazy_scores(scoring: Scoring, memory_limit: int | None = None) -> Any:
    import dask.array as da

    layout, projector = scoring.data.layout, scoring.projector
    budget = ThreadRuntime(memory_limit).budget
    size, samples = block_bytes(layout.nbytes), layout.sample_chunks()
    columns = [layout.feature_chunks(f).coalesced(size / f.cell_bytes / samples.cells) for f in layout.fields]
    line_bytes = max(grid.cells * f.cell_bytes for f, grid in zip(layout.fields, columns, strict=True))
    rows = samples.coalesced(size / max(line_bytes, 8 * projector.width))
    parts = [
        Part(f, Grid(layout.interleave(f, rows.axes, grid.axes)))
        for f, grid in zip(layout.fields, columns, strict=True)
    ]

    scan = Scan(tuple(parts))
    footprint = memory.Footprint(scan.read_bytes + projector.work_bytes(scan, rows.cells))
    memory.threads_or_refuse([footprint], budget, "This transform")
    fits = memory.threads_within([replace(footprint, shared=projector.model_bytes)], budget) == budget.threads
    projector.holds_model = fits and projector.model_bytes <= _HELD_MODEL_BYTES

    if survey := Survey.for_replay(scoring.data, projector.recipe, all(grid.count == 1 for grid in columns)):
        runtime = ThreadRuntime(memory_limit)
        runtime.threads = memory.threads_or_refuse(survey.footprints, budget, "This transform")
        projector.recipe = replace(projector.recipe, sizes=survey.run(runtime).sizes)

    sums = da.stack([_sums(projector, number, part, rows) for number, part in enumerate(parts)])
    grid = Grid((*rows.axes, Axis.regular(projector.outputs, projector.outputs)))
    dtype, design = scoring.dtype, scoring.own

    def finish(place: tuple[int, ...], block: Array) -> Array:
        warn_if_pulled_in(projector.pulled_in(block))
        return projector.scores(block, rows.box_at(place[:-1]), dtype)

    scores = by_place("scores", finish, grid, dtype, _merged(projector, sums, (0,)))
    if design is None:
        return scores
    shape, marked = (*grid.shape[:-1], len(projector.divisor)), projector.marks_gaps
    one_box = Grid.regular(shape, shape)
    return by_place("anomalies", lambda _, each: remove_own(design, each, marked), one_box, dtype, scores.rechunk(-1))


def _sums(projector: Projector, number: int, part: Part, rows: Grid) -> Any:
    """Samples × sums, over one variable's features."""
    layout, grid = projector.data.layout, part.grid
    field = layout.fields[number]
    sample_axes, feature_axes = layout.split(field, range(len(field.dims)))
    order = (*sample_axes, *feature_axes)
    blocks = as_dask(*part)
    per_box = tuple(Axis.regular(grid.counts[axis], 1) for axis in feature_axes)
    in_field_order = Grid(layout.interleave(field, rows.axes, per_box))

    def project(place: tuple[int, ...], block: Any) -> Array:
        box = grid.box_at(place[1:])
        shape = (*shape_of(layout.split(field, box)[0]), *(1,) * len(per_box))
        sums = projector.sums(number, box, block).T.reshape(-1, *shape)
        return sums.transpose(0, *(1 + np.argsort(order)))

    # Dask lines arrays up from their last dimension, so the sums' own comes first here.
    grid_of_sums = Grid((Axis.regular(projector.width, projector.width), *in_field_order.axes))
    sums = by_place("project", project, grid_of_sums, np.float64, blocks)
    sums = sums.transpose(*(1 + axis for axis in (*feature_axes, *sample_axes)), 0)
    return _merged(projector, sums, tuple(range(len(feature_axes)))) if feature_axes else sums


def _merged(projector: Projector, sums: Any, axes: tuple[int, ...]) -> Any:
    import dask.array as da

    def merge(block: Array, axis: Any, keepdims: bool) -> Array:
        rest = block.shape[len(axes) :]
        merged: Array = functools.reduce(projector.merge, block.reshape(-1, *rest))
        return merged.reshape((1,) * len(axes) * keepdims + rest)

    meta = np.empty((0,) * (sums.ndim - len(axes)))
    return da.reduction(sums, merge, merge, axis=axes, dtype=float, meta=meta)
