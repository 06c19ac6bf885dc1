"""Passes on Dask's threaded scheduler."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import dask.threaded
from dask.task_spec import Task, TaskRef

from pipeline.core.buffers import hold_buffers, release_free_memory
from pipeline.core.memory import Budget
from pipeline.core.progress import display
from pipeline.runtime import machine
from pipeline.runtime.jobs import Job
from pipeline.runtime.scheduling import Runtime
from pipeline.runtime.segments import Work, fold_segment, merge_partials, segment_tasks
from pipeline.store.checkpoints import Checkpoints

_LARGE_BYTES = 8_000_000  # freed partials above this size would pile up in the threads' heaps


class ThreadRuntime(Runtime):
    def __init__(self, memory_limit: int | None) -> None:
        super().__init__(Budget(int(memory_limit or machine.memory_bytes()), machine.cores()))

    def _execute(self, job: Job[Any], title: str, checkpoints: Checkpoints, saved: int) -> Any:
        """Partials are merged in order, and a fold starts only when all but a few before it have been merged.

        That bounds the memory, which a tree of merges would not, and the sums do not depend on the number of threads.
        """
        stopped = threading.Event()
        total: list[Any] = []  # kept outside the graph, whose scheduler would keep several running totals alive

        def check() -> None:
            if stopped.is_set():
                raise CancelledError

        def merge(partial: Any, *earlier_merge: None) -> None:
            total[:] = [merge_partials(work, total[0], partial, in_place=True) if total else partial]
            if job.partial_bytes > _LARGE_BYTES:
                release_free_memory()
            advance()

        def fold(*arguments: Any) -> Any:
            return folding.submit(fold_segment, *arguments).result()

        # No fold has to wait for its turn, since the pool has no more threads than the memory allows.
        work = Work(job, checkpoints, may_be_saved=bool(saved), turn=lambda: nullcontext(check))
        graph, folds = segment_tasks(work, "work", ship_arrays=False)
        threads = min(self.threads, len(folds), self.threads if job.scan.remote else self.budget.threads)
        ahead = threads + (threads > 1)
        # Dask's own threads only merge, and queue the next fold, so that no folding thread waits for the scheduler.
        # With a Dask array's tasks in the graph, spare ones would run ahead through those.
        spare = 2 * (threads > 1 and len(graph) == len(folds) + 1)
        for number, key in enumerate(folds):
            turn = [TaskRef(("merge", number - ahead))] * (number >= ahead)  # this argument only makes the fold wait
            graph[key] = Task(key, fold, *graph[key].args, *turn)
            earlier = [TaskRef(("merge", number - 1))] if number else []
            graph["merge", number] = Task(("merge", number), merge, TaskRef(key), *earlier)
        release_free_memory()
        with (
            display.get()(title, len(folds)) as advance,
            machine.blas_threads(1 if self.budget.card else max(1, self.budget.threads // threads)),
            ThreadPoolExecutor(threads, initializer=hold_buffers) as folding,
            ThreadPoolExecutor(threads + spare) as pool,
        ):
            try:
                dask.threaded.get(graph, ("merge", len(folds) - 1), pool=pool)
            finally:
                stopped.set()
        release_free_memory()
        return total.pop()
