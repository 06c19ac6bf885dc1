"""Passes on a dask.distributed cluster."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import distributed
from dask.task_spec import DataNode, Task, TaskRef

from pipeline.plans import Budget
from pipeline.progress import display
from pipeline.runtime import machine
from pipeline.runtime.base import Runtime
from pipeline.runtime.jobs import Job
from pipeline.runtime.segments import Graph, Work, merge_partials, segment_tasks
from pipeline.settings import Resources
from pipeline.store.checkpoints import Checkpoints

_slots: dict[int, threading.Semaphore] = {}  # of this worker process


class _Gate:
    def __init__(self, threads: int) -> None:
        self.threads = threads

    def __enter__(self) -> None:
        _slots.setdefault(self.threads, threading.Semaphore(self.threads)).acquire()

    def __exit__(self, *error: Any) -> None:
        _slots[self.threads].release()

    def check(self) -> None:
        pass


class ClusterRuntime(Runtime):
    def __init__(self, client: distributed.Client, memory_limit: int | None) -> None:
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        offered = min(int(0.6 * worker["memory_limit"]) or machine.memory_bytes() for worker in workers)
        threads = min(worker["nthreads"] for worker in workers)
        super().__init__(Budget(int(memory_limit or offered), threads, len(workers)))
        self.client = client

    def _execute(self, job: Job[Any], title: str, checkpoints: Checkpoints, saved: frozenset[str]) -> Any:
        token = uuid.uuid4().hex
        work = f"pca-work-{token}"
        job, graph, segments = segment_tasks(job, f"pca-fold-{token}", work, ship_arrays=True)
        graph[work] = DataNode(work, Work(job, checkpoints, saved, _Gate(self.threads)))
        ticks = [(f"pca-tick-{token}", number) for number in range(len(segments))]
        graph.update({tick: Task(tick, _discard, TaskRef(key)) for tick, key in zip(ticks, segments, strict=True)})
        total = _merge_in_pairs(graph, list(segments), f"pca-merge-{token}", work)
        futures = self.client.get(graph, [total, *ticks], sync=False)
        try:
            with display.get()(title, len(segments)) as advance:
                for _ in distributed.as_completed(futures[1:], loop=self.client.loop, with_results=True):
                    advance()
            return futures[0].result()
        finally:
            self.client.cancel(futures)


def _discard(partial: object) -> None:
    pass


def _merge_in_pairs(graph: Graph, keys: list[Any], name: str, work: str) -> Any:
    if len(keys) == 1:
        return keys[0]
    halves = [_merge_in_pairs(graph, half, name, work) for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :])]
    key = (name, keys[0][1], keys[-1][1])
    graph[key] = Task(key, merge_partials, TaskRef(work), *map(TaskRef, halves))
    return key


@contextmanager
def connect(resources: Resources) -> Iterator[ClusterRuntime | None]:
    """The cluster that the settings name, else the active Client's, else none."""
    if resources.workers:
        with (
            distributed.LocalCluster(n_workers=resources.workers, threads_per_worker=1) as cluster,
            distributed.Client(cluster, set_as_default=False) as client,
        ):
            yield ClusterRuntime(client, resources.memory_limit)
    elif resources.scheduler:
        with distributed.Client(resources.scheduler, set_as_default=False) as client:
            yield ClusterRuntime(client, resources.memory_limit)
    else:
        try:
            active = distributed.default_client()
        except ValueError:
            active = None
        yield active and ClusterRuntime(active, resources.memory_limit)
