"""Passes on Dask's threaded scheduler."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.threaded
from dask.task_spec import DataNode, Task, TaskRef

from pipeline.buffers import hold_buffers, release_free_memory
from pipeline.plans import Budget
from pipeline.progress import display
from pipeline.runtime import machine
from pipeline.runtime.base import Runtime
from pipeline.runtime.jobs import Job
from pipeline.runtime.segments import Cancelled, Work, merge_partials, segment_tasks
from pipeline.store.checkpoints import Checkpoints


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
            keys = _merge_in_order(graph, segments, threads + (threads > 1), advance)
            try:
                total = dask.threaded.get(graph, keys, pool=pool)[0]
            finally:
                gate.stopped.set()
        release_free_memory()
        return total


def _merge_in_order(
    graph: dict[Any, Any], segments: list[tuple[str, int]], window: int, advance: Callable[[], None]
) -> list[Any]:
    """Add a chain of merges, and hold each fold back until the one `window` places before it is merged.

    A tree would bound memory only softly. The chain also makes the sums independent of the thread count.
    Returns the key of the total, then keys that only report progress.
    """
    total: Any = segments[0]
    for number, key in enumerate(segments):
        if number >= window:
            fold = graph[key]
            graph[key] = Task(key, _after, TaskRef(("merged", number - window)), fold.func, *fold.args)
        if number:
            before, total = total, ("merge", number)
            graph[total] = Task(total, merge_partials, TaskRef("work"), TaskRef(before), TaskRef(key))
        graph["merged", number] = Task(("merged", number), _after, TaskRef(total), advance)
    return [total, *(("merged", number) for number in range(len(segments)))]


def _after(_: object, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
