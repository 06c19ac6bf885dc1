"""The tasks that fold segments. They are the same on every scheduler."""

import copy
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from dask.task_spec import Task, TaskRef

from pipeline.core.boxes import shape_of
from pipeline.core.buffers import buffer, hold_buffers, holding_buffers
from pipeline.core.location import storage_errors
from pipeline.runtime.jobs import Block, Job, Part
from pipeline.runtime.machine import touch_blas_workspace
from pipeline.sources.arrays import DaskReader, NumpyReader
from pipeline.store.checkpoints import Checkpoints

Graph = dict[Any, Any]
Reads = Generator[tuple[int, list[Block]], None, None]

_FREE_BYTES = 4_000_000  # of a partial that is always saved
_FOLD_SECONDS_PER_BYTE = 25e-9  # 25 times as long as writing a byte takes


class Cancelled(Exception):
    pass


class Gate(Protocol):
    """The scheduler's hold on its running tasks."""

    def __enter__(self) -> object:
        """Wait until this process has memory for one more fold."""

    def __exit__(self, *error: Any) -> None: ...

    def check(self) -> None:
        """Raise Cancelled if the pass has been given up."""


class Work(NamedTuple):
    """What all tasks of a pass share."""

    job: Job[Any]
    checkpoints: Checkpoints
    saved: frozenset[str]  # segments that an earlier run finished
    gate: Gate
    may_repeat: bool = False  # a lost worker may have finished any of the others


def fold_segment(work: Work, segment: range, *supplied: Any) -> Any:
    name = f"{segment.start}-{segment.stop}"
    with work.gate, storage_errors():
        if (work.may_repeat or name in work.saved) and (saved := work.checkpoints.load(name)):
            return saved.value
        touch_blas_workspace()
        start = time.monotonic()
        # NaN and overflow are found by looking, and are reported with their labels.
        with holding_buffers(), np.errstate(all="ignore"), closing(_reads(work, segment, supplied)) as reads:
            partial = work.job.fold(reads)
        work.gate.check()
        if _worth_saving(work.job, time.monotonic() - start):
            work.checkpoints.save(name, partial)
        return partial


def _worth_saving(job: Job[Any], fold_seconds: float) -> bool:
    """Saving the large partials of a quick iteration would cost more than a crash can."""
    size = job.partial_bytes
    return not job.repeats or size <= _FREE_BYTES or fold_seconds >= size * _FOLD_SECONDS_PER_BYTE


def merge_partials(work: Work, first: Any, second: Any) -> Any:
    with np.errstate(all="ignore"):
        return work.job.merge(first, second)


def _reads(work: Work, segment: range, supplied: Sequence[Any]) -> Reads:
    scan = work.job.scan

    def read(number: int, slot: int = 0) -> tuple[int, list[Block]]:
        work.gate.check()
        blocks, given = [], iter(supplied)
        for part, place in scan.places(number):
            field, grid = scan.parts[part]
            box = grid.box_at(place)
            if isinstance(field.reader, _Supplied):
                values = np.asarray(next(given))
            elif field.density is None:
                name = f"block {part if scan.shared else 0} {slot}"
                values = field.read(box, buffer(name, shape_of(box), field.dtype))
            else:
                values = field.read(box)
            blocks.append(Block(part, place, box, values))
        return number, blocks

    if len(segment) == 1 or not any(part.field.reader.cost.remote for part in scan.parts):
        yield from map(read, segment)
        return
    with ThreadPoolExecutor(1, initializer=hold_buffers) as ahead:
        task = copy_context()  # by which the gate knows whose read it is
        pending = ahead.submit(task.run, read, segment[0], segment[0] % 2)
        for number in segment[1:]:
            current, pending = pending.result(), ahead.submit(task.run, read, number, number % 2)
            yield current
        yield pending.result()


class _Supplied(NumpyReader):
    """Stands in for a reader whose blocks reach the task through the graph."""


class SegmentTasks(NamedTuple):
    job: Job[Any]  # to be put into a Work at the graph's `work_key`
    graph: Graph
    keys: list[tuple[str, int]]  # in order


def segment_tasks(job: Job[Any], name: str, work_key: str, ship_arrays: bool) -> SegmentTasks:
    """One task a segment, which reads its own chunks.

    A Dask array instead feeds its blocks through the graph, one to a task. With `ship_arrays` so does an
    array in memory, since otherwise every worker would be sent all of it.
    """
    graph: Graph = {}
    parts, feeds = list(job.scan.parts), {}
    for number, (field, grid) in enumerate(parts):
        reader = field.reader
        if isinstance(reader, DaskReader) or (ship_arrays and isinstance(reader, NumpyReader)):
            import dask.array as da

            chunks = tuple(axis.lengths() for axis in grid.axes)
            if isinstance(reader, DaskReader):
                array = reader.array.rechunk(chunks)
            else:
                array = da.from_array(reader.array, chunks, name=False)
            graph.update(array.__dask_graph__())
            feeds[number] = array.name
            parts[number] = Part(replace(field, reader=_Supplied(np.empty(0))), grid)
    scan = replace(job.scan, parts=tuple(parts))
    job = copy.copy(job)
    job.scan = scan
    segments = [range(i, i + 1) for i in range(scan.count)] if feeds else scan.segments(job.partial_bytes)
    keys = [(name, number) for number in range(len(segments))]
    for key, segment in zip(keys, segments, strict=True):
        fed = [TaskRef((feeds[part], *place)) for part, place in scan.places(segment[0]) if part in feeds]
        graph[key] = Task(key, fold_segment, TaskRef(work_key), segment, *fed)
    return SegmentTasks(job, graph, keys)
