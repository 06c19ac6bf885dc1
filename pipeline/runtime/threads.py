"""Passes on Dask's threaded scheduler."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.threaded
from dask.task_spec import DataNode, Task, TaskRef

from pipeline.core.buffers import hold_buffers, release_free_memory
from pipeline.core.memory import Budget
from pipeline.core.progress import display
from pipeline.runtime import machine
from pipeline.runtime.jobs import Job
from pipeline.runtime.scheduling import Runtime
from pipeline.runtime.segments import Cancelled, Work, merge_partials, segment_tasks
from pipeline.store.checkpoints import Checkpoints

_LARGE_BYTES = 8_000_000  # of a partial, from which those freed in each thread's heap add up


class _Gate:
    def __init__(self) -> None:
        self.stopped = threading.Event()

    def __enter__(self) -> None:
        pass  # the pool has no more threads than the memory allows

    def __exit__(self, *error: Any) -> None:
        pass

    def check(self) -> None:
        if self.stopped.is_set():
            raise Cancelled


class ThreadRuntime(Runtime):
    def __init__(self, memory_limit: int | None) -> None:
        super().__init__(Budget(int(memory_limit or machine.memory_bytes()), machine.cores()))

    def _execute(self, job: Job[Any], title: str, checkpoints: Checkpoints, saved: frozenset[str]) -> Any:
        job, graph, segments = segment_tasks(job, "fold", "work", ship_arrays=False)
        gate = _Gate()
        graph["work"] = DataNode("work", Work(job, checkpoints, saved, gate))
        threads = min(self.threads, len(segments))
        release_free_memory()
        with (
            display.get()(title, len(segments)) as advance,
            machine.blas().limit(limits=max(1, self.budget.threads // threads)),
            ThreadPoolExecutor(threads, initializer=hold_buffers) as pool,
        ):
            total = _Total(advance)
            last = _merge_in_order(graph, segments, threads + (threads > 1), total)
            try:
                dask.threaded.get(graph, last, pool=pool)
            finally:
                gate.stopped.set()
        release_free_memory()
        value, total.value = total.value, None
        return value


class _Total:
    """Held outside the graph, whose scheduler would keep several running totals alive."""

    def __init__(self, advance: Callable[[], None]) -> None:
        self.advance = advance
        self.value: Any = None

    def take(self, work: Work, partial: Any, *earlier: None) -> None:
        self.value = merge_partials(work, self.value, partial) if earlier else partial
        if work.job.partial_bytes > _LARGE_BYTES:
            release_free_memory()
        self.advance()


def _merge_in_order(graph: dict[Any, Any], segments: list[tuple[str, int]], window: int, total: _Total) -> Any:
    """Add a chain of merges, and hold each fold back until the one `window` places before it is merged.

    A tree would bound memory only softly. The chain also makes the sums independent of the thread count.
    Returns the last merge's key.
    """
    for number, key in enumerate(segments):
        if number >= window:
            fold = graph[key]
            graph[key] = Task(key, _after, TaskRef(("merge", number - window)), fold.func, *fold.args)
        earlier = [TaskRef(("merge", number - 1))] if number else []
        graph["merge", number] = Task(("merge", number), total.take, TaskRef("work"), TaskRef(key), *earlier)
    return "merge", len(segments) - 1


def _after(_: object, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
