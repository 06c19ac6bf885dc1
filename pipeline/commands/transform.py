"""`transform`: the scores of new data, lazily or computed now."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pipeline.commands.baselines import remove_own
from pipeline.commands.command import DatasetCommand, OnResult, Written
from pipeline.commands.known_scores import known_scores
from pipeline.commands.lazy_scores import lazy_scores
from pipeline.commands.scoring import Scoring, scoring_of
from pipeline.commands.session import Session, readable
from pipeline.commands.shrinkage import treat_shrinkage
from pipeline.commands.tables.eigenvec import Eigenvec, is_eigenvec
from pipeline.commands.tables.sheets import Sheet
from pipeline.commands.tables.table_output import TableOutput, are_parts
from pipeline.commands.tables.writing import (
    disk_bytes,
    holds_vectors,
    is_table,
    part_bytes,
    sheet_for,
    writing_footprint,
)
from pipeline.core import memory
from pipeline.core.boxes import Array, whole
from pipeline.core.memory import Footprint
from pipeline.core.progress import log
from pipeline.errors import SettingsError
from pipeline.kernels.device import COMPILER_BYTES
from pipeline.labels.conforming import open_like
from pipeline.linalg.panels import Panels
from pipeline.linalg.projector import Projector, warn_if_pulled_in
from pipeline.linalg.surveying import Survey
from pipeline.runtime.copying import copying
from pipeline.runtime.datasets import MemoryOutput, Output, label_footprint
from pipeline.runtime.jobs import Block, Gathering, Job
from pipeline.sources.arrays import field_of
from pipeline.sources.source import Field, Source
from pipeline.store.result import for_users
from pipeline.store.sinks import Piece, Sink

COMPILED_FROM_BYTES = 1_000_000_000  # below this, one pass cannot make up for the time to load the kernels


@dataclass(frozen=True)
class Transform(OnResult, DatasetCommand):
    def __post_init__(self) -> None:
        settings = self.settings
        if settings.vector and not holds_vectors(settings.output):
            raise SettingsError("vector is the type of the numbers in a .parquet or .npy output. Give such an output.")
        if settings.whiten and is_eigenvec(settings.output):
            raise SettingsError("A .eigenvec has plink2's own scale, so whiten does not apply. Write a .tsv.")

    def source(self) -> Source:
        return open_like(self.result, self.settings)

    def _scoring(self, source: Source) -> Scoring:
        scoring = scoring_of(source, self.result, self.settings, only_live=True)
        treat_shrinkage(scoring, self.result, self.settings)
        return scoring

    def lazily(self) -> xr.DataArray:
        scoring = self._scoring(readable(self.source(), self.settings))
        scores = scoring.dims, lazy_scores(scoring, self.settings.memory_limit), scoring.attrs
        coords = xr.Coordinates(scoring.labels, indexes={})
        return for_users(xr.Dataset({"scores": scores}, coords, scoring.dataset_attrs))["scores"]

    def opened(self, written: Written) -> Any:
        """The scores, or the path of the table that they were written to."""
        return str(written) if is_table(self.settings.output) else super().opened(written)["scores"]

    def write(self, session: Session) -> Output:
        scoring, workspace, runtime = self._scoring(session.source), session.workspace, session.runtime
        layout, projector = scoring.data.layout, scoring.projector
        sheets = [self._sheet(scoring)] if is_table(self.settings.output) else []
        if known := known_scores(scoring, self.result, self.settings, session.fingerprint):
            return _write_known(known, scoring, session, sheets)
        way = _choose(scoring, session, sheets)
        projector.holds_model, projector.compiled = way.holds_model, way.compiled

        size = layout.n_samples * projector.outputs * scoring.dtype.itemsize
        parts, written = disk_bytes(sheets, workspace) if sheets else (0, size)
        ragged = workspace.output is not None and not way.stored.wide and not way.stored.grids[0].is_regular
        scratch = layout.nbytes * way.restaged + size * bool(ragged or sheets) * (not way.direct) + parts
        route = f"{way.stored.wide} {way.restaged} {way.direct} {scoring.data.source.selection}"
        output = session.start("This transform", way.footprints, written, scratch, route)
        if way.survey:
            projector.recipe = replace(projector.recipe, sizes=way.survey.run(runtime).sizes)
        output = TableOutput(workspace, runtime, sheets, way.direct) if sheets else output
        _write_scores(
            scoring, way.stored.restage(workspace.spools / "input", runtime) if way.restaged else way.stored, output
        )
        output.describe(scoring.dataset_attrs, scoring.labels)
        return output

    def _sheet(self, scoring: Scoring) -> Sheet:
        """The table to be, with zeros that take no memory in place of the scores."""
        shape = (*scoring.data.layout.sample_shape, len(scoring.projector.divisor))
        scores = field_of("scores", xr.Variable(scoring.dims, np.broadcast_to(scoring.dtype.type(0), shape)))
        if is_eigenvec(self.settings.output):
            return Eigenvec.like(self.result, scores, scoring.labels)
        return sheet_for(self.settings.output, scores, scoring.labels, vector=self.settings.vector)


def _write_known(scores: Field, scoring: Scoring, session: Session, sheets: list[Sheet]) -> Output:
    log.info("These are the fitted files, unchanged, so their scores are taken from the result.")
    workspace = session.workspace
    if sheets:
        sheets = [replace(sheets[0], values=scores)]
        scratch, size = disk_bytes(sheets, workspace)
        session.start("This transform", [writing_footprint(sheets)], size, scratch, "known")
        output: Output = TableOutput(workspace, session.runtime, sheets)
    else:
        in_memory, parts = workspace.output is None, [(scores, scores.chunks)]
        labels = label_footprint(scoring.labels, in_memory)
        footprints = [
            copying(parts, 2 * scores.nbytes * in_memory),
            replace(labels, client=labels.client + scores.nbytes * in_memory),
        ]
        output = session.start("This transform", footprints, scores.nbytes, route="known")
        output.put_fields(parts, "Scores")
    output.describe(scoring.dataset_attrs, scoring.labels)
    return output


class _Way(NamedTuple):
    stored: Panels
    restaged: bool
    holds_model: bool
    footprints: list[Footprint]  # the first is of the projection
    survey: Survey | None
    direct: bool = False  # the projection writes the table's parts itself
    compiled: bool = False


def _choose(scoring: Scoring, session: Session, sheets: list[Sheet]) -> _Way:
    budget, ways = session.runtime.budget, list(_ways(scoring, session, sheets))
    smallest = min(ways, key=lambda way: memory.peak(way.footprints, 1, budget))
    way = next((way for way in ways if memory.threads_within(way.footprints, budget)), smallest)
    threads = max(1, memory.threads_within(way.footprints, budget))
    for hastened in (_compiled, functools.partial(_direct, sheets)):  # each takes memory, and is not worth a thread
        if (faster := hastened(way, scoring)) and memory.threads_within(faster.footprints, budget) >= threads:
            way = faster
    return way


def _compiled(way: _Way, scoring: Scoring) -> _Way | None:
    projector, layout = scoring.projector, scoring.data.layout
    if layout.nbytes < COMPILED_FROM_BYTES or not projector.is_affine or way.stored.sparse:
        return None
    footprints = [replace(each, resident=each.resident + COMPILER_BYTES) for each in way.footprints]
    return way._replace(footprints=footprints, compiled=True)


def _direct(sheets: list[Sheet], way: _Way, scoring: Scoring) -> _Way | None:
    if not sheets or way.stored.wide or way.restaged or scoring.own:
        return None
    if not are_parts(grid := way.stored.score_grid(scoring.projector.outputs), sheets[0]):
        return None
    projecting, *others = way.footprints
    arrow = writing_footprint(sheets).shared * (scoring.data.source.kind != "table")  # a table's reader counts it
    both = replace(projecting, task=projecting.task + part_bytes(sheets[0], grid), shared=projecting.shared + arrow)
    return way._replace(footprints=[both, *others], direct=True)


def _ways(scoring: Scoring, session: Session, sheets: list[Sheet]) -> Iterator[_Way]:
    """The best first."""
    layout, projector, spools = scoring.data.layout, scoring.projector, session.workspace.spools
    in_memory, all_sums = session.workspace.output is None, 8 * layout.n_samples * projector.width
    tall, wide = Panels(layout, False), Panels(layout, True)
    prefers_wide = wide.scan.block_bytes < tall.scan.block_bytes / 2 and all_sums < wide.scan.block_bytes
    order = (wide, tall) if prefers_wide else (tall, wide)
    options = [(each, False, not each.wide) for each in order]
    options += [(each, True, not each.wide) for each in order if each.gains_from_restaging] + [(tall, False, False)]
    for stored, restaged, holds_model in options:
        panels = stored.restaged(spools) if restaged else stored
        gathered = 4 * all_sums * bool(in_memory or panels.wide or scoring.own)
        job = _FeaturePass(panels, projector) if panels.wide else _SamplePass(panels, projector)
        writing = writing_footprint(sheets) if sheets else label_footprint(scoring.labels, in_memory)
        footprints = [
            replace(job.footprint(gathered * (not panels.wide)), shared=projector.model_bytes * holds_model),
            Footprint(client=gathered),
            replace(writing, client=writing.client + gathered // 2),
            *([stored.restaging(spools).footprint()] if restaged else []),
        ]
        survey = Survey.for_replay(scoring.data, projector.recipe, whole_variables=not stored.wide)
        footprints += survey.footprints if survey else []
        resident = max(stored.scan.resident_bytes, panels.scan.resident_bytes)
        resident += 16 * layout.n_samples * bool(survey)
        yield _Way(stored, restaged, holds_model, [replace(each, resident=resident) for each in footprints], survey)


def _write_scores(scoring: Scoring, panels: Panels, output: Output) -> None:
    """Panels of whole samples write their own scores. Panels of whole features add up to all the scores."""
    projector, design, runtime = scoring.projector, scoring.own, output.runtime
    if panels.wide:
        sums = runtime.run_once(_FeaturePass(panels, projector), "Scores", "scores")
        warn_if_pulled_in(projector.pulled_in(sums))
        scores = projector.scores(sums, whole(panels.layout.sample_shape), scoring.dtype)
    else:
        job, held = _SamplePass(panels, projector), MemoryOutput(runtime)
        first = held if design else output
        job.sink = first.sink(
            "scores", scoring.dims, panels.score_grid(projector.outputs), scoring.dtype, scoring.attrs
        )
        found = runtime.run_once(job, "Scores", "scores")
        warn_if_pulled_in(sum(count for count, _ in found))
        first.collect("scores", (piece for _, pieces in found for piece in pieces))
        if design is None:
            return
        scores = held.variables["scores"].to_numpy()
    scores = remove_own(design, scores, projector.marks_gaps) if design else scores
    output.put({"scores": xr.Variable(scoring.dims, scores, scoring.attrs)})


class _SamplePass(Gathering):
    sink: Sink

    def __init__(self, panels: Panels, projector: Projector) -> None:
        self.scan, self.panels, self.projector = panels.scan, panels.without_readers(), projector
        self.work_bytes = projector.work_bytes(panels.scan, panels.lines)

    def each(self, blocks: list[Block]) -> list[tuple[int, tuple[Piece, ...]]]:
        projector = self.projector
        parts = (projector.sums(each.part, each.box, each.values, fleeting=len(blocks) == 1) for each in blocks)
        sums = functools.reduce(projector.merge, parts)
        scores = projector.scores(sums, self.panels.long_box(blocks[0]), self.panels.layout.score_dtype, fleeting=True)
        found = projector.pulled_in(sums), self.sink.put((*self.panels.long_place(blocks[0]), 0), scores)
        return [found] * any(found)


class _FeaturePass(Job[Array]):
    def __init__(self, panels: Panels, projector: Projector) -> None:
        self.scan, self.projector = panels.scan, projector
        self.partial_bytes = 8 * panels.short * projector.width
        self.work_bytes = projector.work_bytes(panels.scan, panels.short)

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> Array:
        return functools.reduce(self.merge, (self.projector.sums(b.part, b.box, b.values) for _, (b,) in reads))

    def merge(self, first: Array, second: Array) -> Array:
        return self.projector.merge(first, second)
