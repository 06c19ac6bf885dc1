"""`transform`: the scores of new data, lazily or computed now."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from pipeline.applying.lazy_scores import lazy_scores
from pipeline.applying.projection import Projection, prepare, remove_climatology
from pipeline.applying.projector import Projector
from pipeline.core import memory
from pipeline.core.boxes import Array, Axis, Grid, whole
from pipeline.core.memory import Phase
from pipeline.exports.sheets import Sheet
from pipeline.exports.table_output import TableOutput
from pipeline.exports.writing import disk_bytes, is_table, writing_phase
from pipeline.labels.conforming import open_like
from pipeline.linalg.panels import Panels, restage
from pipeline.runtime.datasets import MemoryOutput, Output, StoreOutput, label_phase
from pipeline.runtime.jobs import Block, Job
from pipeline.runtime.threads import ThreadRuntime
from pipeline.session import Session, open_session, scratch_until_exit
from pipeline.settings import Settings
from pipeline.sources.arrays import field_of
from pipeline.sources.zarr_store import open_location
from pipeline.store.result import Result, for_users
from pipeline.store.sinks import Piece, Sink


def transform(result: Result, settings: Settings) -> xr.DataArray | str:
    """The scores, or the path of the table that they were written to."""
    source = open_like(result, settings)
    if not (settings.output or settings.scheduler or settings.workers):
        projection = prepare(source.stage(scratch_until_exit(settings)) if source.stage else source, result, settings)
        scores = (
            projection.dims,
            lazy_scores(projection, ThreadRuntime(settings.memory_limit).budget),
            projection.attrs,
        )
        coords = xr.Coordinates(projection.labels, indexes={})
        return for_users(xr.Dataset({"scores": scores}, coords, projection.dataset_attrs))["scores"]

    work = json.dumps(
        ["transform", result.dataset.attrs["id"], settings.saved(), "missing" in settings.model_fields_set]
    )
    with open_session(source, settings, work, [result.location] if result.location else []) as session:
        if not session.workspace.is_published:
            projection = prepare(session.source, result, settings)
            output = _compute(projection, session, _sheet(projection) if is_table(settings.output) else None)
            if isinstance(output, MemoryOutput):
                return for_users(output.dataset("", projection.labels, projection.dataset_attrs))["scores"]
            output.publish(projection.dataset_attrs, projection.labels)
        assert session.workspace.output is not None
        if is_table(settings.output):
            return str(session.workspace.output)
        written = open_location(session.workspace.output)
    return for_users(written.set_coords([name for name in written.data_vars if name != "scores"]))["scores"]


def _sheet(projection: Projection) -> Sheet:
    """The table to be, with zeros that take no memory in place of the scores."""
    shape = (*projection.data.layout.sample_shape, projection.projector.modes)
    scores = xr.Variable(projection.dims, np.broadcast_to(projection.dtype.type(0), shape))
    return Sheet.of(field_of("scores", scores), projection.labels)


@dataclass(frozen=True)
class _Way:
    """Panels of whole samples write their own scores. Panels of whole features add up to all the scores."""

    stored: Panels
    panels: Panels
    holds_model: bool
    phases: list[Phase]

    @property
    def restaged(self) -> bool:
        return self.panels is not self.stored


def _ways(projection: Projection, session: Session, sheet: Sheet | None) -> Iterator[_Way]:
    """The best first."""
    layout, projector = projection.data.layout, projection.projector
    in_memory = session.workspace.output is None
    all_sums = 8 * layout.n_samples * projector.width
    tall, wide = Panels(layout, False), Panels(layout, True)
    order = (
        (wide, tall)
        if wide.scan.block_bytes < tall.scan.block_bytes / 2 and all_sums < wide.scan.block_bytes
        else (tall, wide)
    )
    options = [(each, False, not each.wide) for each in order]
    options += [(each, True, not each.wide) for each in order if each.gains_from_restaging] + [(tall, False, False)]
    for stored, restaged, holds_model in options:
        panels = stored.restaged(session.workspace.spools / "input") if restaged else stored
        gathered = 4 * all_sums * bool(in_memory or panels.wide or projection.own_climatology)
        resident = max(stored.scan.resident_bytes, panels.scan.resident_bytes)
        fold = projection.fold_bytes(panels.scan, layout.n_samples if panels.wide else panels.lines)
        shared = resident + projection.model_bytes * holds_model
        phases = [
            Phase(fold, all_sums * panels.wide, shared, gathered * (not panels.wide)),
            Phase(client=resident + gathered),
        ]
        writing = writing_phase([sheet]) if sheet else label_phase(projection.labels, in_memory)
        phases.append(replace(writing, shared=writing.shared + resident, client=writing.client + gathered // 2))
        if restaged:
            phases.append(Phase(stored.restaging_scan.read_bytes + stored.restaging_scan.block_bytes, shared=resident))
        yield _Way(stored, panels, holds_model, phases)


def _compute(projection: Projection, session: Session, sheet: Sheet | None) -> MemoryOutput | StoreOutput:
    layout, projector, runtime = projection.data.layout, projection.projector, session.runtime
    ways = list(_ways(projection, session, sheet))
    smallest = min(ways, key=lambda way: memory.peak(way.phases, 1, runtime.budget))
    way = next((way for way in ways if memory.threads_within(way.phases, runtime.budget)), smallest)
    runtime.threads = memory.threads_or_refuse(way.phases, runtime.budget, "This transform")
    projector.holds_model = way.holds_model
    size = layout.n_samples * projector.modes * projection.dtype.itemsize
    ragged = session.workspace.output is not None and not way.panels.wide and not way.panels.grids[0].is_regular
    cut = f"{way.stored.wide} {way.restaged} {projection.data.source.selection}"
    parts, written = disk_bytes([sheet], session.workspace) if sheet else (0, size)
    output = session.start(cut, layout.nbytes * way.restaged + size * bool(ragged or sheet) + parts, written)
    if sheet:
        output = TableOutput(session.workspace, runtime, sheet)

    panels = restage(way.stored, session.workspace.spools / "input", runtime) if way.restaged else way.stored
    design = projection.own_climatology
    if panels.wide:
        sums = runtime.once("scores", lambda: runtime.run(_FeaturePass(panels, projector), "Scores", "scores"))
        scores = projector.scores(sums, whole(layout.sample_shape)).astype(projection.dtype)
    else:
        first: Output = MemoryOutput() if design else output
        grid = Grid((*panels.grids[0].axes, Axis.regular(projector.modes, projector.modes)))
        job = _SamplePass(
            panels, projector, first.sink("scores", projection.dims, grid, projection.dtype, projection.attrs)
        )
        first.collect("scores", runtime.once("scores", lambda: runtime.run(job, "Scores", "scores")))
        scores = first.variables["scores"].to_numpy() if design and isinstance(first, MemoryOutput) else np.empty(0)
    if scores.size:
        scores = remove_climatology(design, scores) if design else scores
        output.put({"scores": xr.Variable(projection.dims, scores, projection.attrs)})
    output.put(projection.labels)
    session.check_input_unchanged()
    return output


class _SamplePass(Job[tuple[Piece, ...]]):
    def __init__(self, panels: Panels, projector: Projector, sink: Sink) -> None:
        self.scan, self.panels, self.projector, self.sink = (
            panels.scan,
            panels.without_readers(),
            projector,
            sink,
        )

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> tuple[Piece, ...]:
        pieces: list[Piece] = []
        for _, blocks in reads:
            sums = (self.projector.sums(block.part, block.box, block.values) for block in blocks)
            scores = self.projector.scores(
                functools.reduce(self.projector.merge, sums), self.panels.long_box(blocks[0])
            )
            pieces += self.sink.put((*self.panels.long_place(blocks[0]), 0), scores)
        return tuple(pieces)

    def merge(self, first: tuple[Piece, ...], second: tuple[Piece, ...]) -> tuple[Piece, ...]:
        return first + second


class _FeaturePass(Job[Array]):
    def __init__(self, panels: Panels, projector: Projector) -> None:
        self.scan, self.projector = panels.scan, projector
        self.partial_bytes = 8 * panels.short * projector.width

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> Array:
        return functools.reduce(self.merge, (self.projector.sums(b.part, b.box, b.values) for _, (b,) in reads))

    def merge(self, first: Array, second: Array) -> Array:
        return self.projector.merge(first, second)
