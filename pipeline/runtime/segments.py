"""The tasks that fold segments. They are the same on every scheduler."""

import copy
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from pipeline.core.boxes import shape_of
from pipeline.core.buffers import buffer, hold_buffers
from pipeline.core.location import storage_errors
from pipeline.errors import PipelineWarning
from pipeline.runtime.jobs import Block, Job, Part
from pipeline.runtime.machine import touch_blas_workspace
from pipeline.sources.arrays import DaskReader, NumpyReader
from pipeline.store.checkpoints import Checkpoints, worth_saving

Graph = dict[Any, Any]
Check = Callable[[], None]  # raises if the pass has been cancelled
Reads = Generator[tuple[int, list[Block]], None, None]

_DAMAGED = "damaged"


class Work(NamedTuple):
    """What all tasks of a pass share."""

    job: Job[Any]
    checkpoints: Checkpoints
    may_be_saved: bool  # whether a task should look for its checkpoint first
    turn: Callable[[], AbstractContextManager[Check]]  # waits until this process has memory for one more fold


def fold_segment(work: Work, segment: range, *supplied: Any) -> Any:
    name = f"{segment.start}-{segment.stop}"
    with work.turn() as check, storage_errors():
        try:
            if work.may_be_saved and (saved := work.checkpoints.read(name)):
                return saved.value
        except ValueError:  # a warning on a worker would not reach the user, so the client is left a note
            work.checkpoints.within(_DAMAGED).save(name, None)
        touch_blas_workspace()
        start = time.monotonic()
        # NumPy's warnings are off because the jobs look for NaN and overflow, and report them with their labels.
        job = work.job
        with np.errstate(all="ignore"), job.around(), closing(_reads(job, segment, supplied, check)) as reads:
            partial = job.fold(reads)
        check()
        if worth_saving(job.partial_bytes, time.monotonic() - start):
            work.checkpoints.save(name, partial)
        return partial


def count_saved(checkpoints: Checkpoints) -> int:
    return sum(name.replace("-", "").isdigit() for name in checkpoints.names())


def warn_of_damage(checkpoints: Checkpoints, title: str) -> None:
    notes = checkpoints.within(_DAMAGED)
    if count := count_saved(notes):
        notes.clear()
        message = (
            f"Checkpoints in {checkpoints.folder} were damaged, so {count} of the segments of {title!r} ran again."
        )
        warnings.warn(message, PipelineWarning, stacklevel=2)


def merge_partials(work: Work, first: Any, second: Any, in_place: bool = False) -> Any:
    with np.errstate(all="ignore"):
        return (work.job.absorb if in_place else work.job.merge)(first, second)


def _reads(job: Job[Any], segment: range, supplied: Sequence[Any], check: Check) -> Reads:
    scan = job.scan

    def read(number: int, slot: int = 0) -> tuple[int, list[Block]]:
        check()
        blocks, given = [], iter(supplied)
        for part, place in scan.places(number):
            field, grid = scan.parts[part]
            box = grid.box_at(place)
            if isinstance(field.reader, _Supplied):
                values: Any = np.asarray(next(given))
            elif scan.packed:
                values = field.reader.read_packed(box)
            elif field.fills_out:
                name = f"block {part if scan.shared else 0} {slot}"
                values = field.read(box, buffer(name, shape_of(box), field.dtype))
            else:
                values = field.read(box)
            blocks.append(Block(part, place, box, values))
        return number, blocks

    if len(segment) == 1 or not scan.remote:
        yield from map(read, segment)
        return

    def read_ahead(number: int) -> tuple[int, list[Block]]:
        with job.around():
            return read(number, number % 2)

    with ThreadPoolExecutor(1, initializer=hold_buffers) as ahead:  # fetches a block while the last is folded
        pending = ahead.submit(read_ahead, segment[0])
        for number in segment[1:]:
            current, pending = pending.result(), ahead.submit(read_ahead, number)
            yield current
        yield pending.result()


class _Supplied(NumpyReader):
    """Stands in for a reader whose blocks reach the task through the graph."""


def segment_tasks(work: Work, name: str, ship_arrays: bool) -> tuple[Graph, list[tuple[str, int]]]:
    """A graph with `work` under the key `name`, and the keys of its tasks: one a segment, which reads its own chunks.

    A Dask array instead feeds its blocks through the graph, one to a task. With `ship_arrays` so does an
    array in memory, since otherwise every worker would be sent all of it.
    """
    graph: Graph = {}
    parts, feeds = list(work.job.scan.parts), {}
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
    job = copy.copy(work.job)
    job.scan = scan = replace(job.scan, parts=tuple(parts))
    graph[name] = DataNode(name, work._replace(job=job))
    segments = [range(i, i + 1) for run in job.segments() for i in run] if feeds else job.segments()
    keys = [(f"fold-{name}", number) for number in range(len(segments))]
    for key, segment in zip(keys, segments, strict=True):
        fed = [TaskRef((feeds[part], *place)) for part, place in scan.places(segment[0]) if part in feeds]
        graph[key] = Task(key, fold_segment, TaskRef(name), segment, *fed)
    return graph, keys
