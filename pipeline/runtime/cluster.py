"""Passes on a dask.distributed cluster."""

import asyncio
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import cycle
from typing import Any

import dask
import distributed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef
from dask.utils import parse_timedelta
from distributed.comm.core import CommClosedError

import pipeline
from pipeline.core.location import Location, storage_errors
from pipeline.core.memory import Budget, format_bytes
from pipeline.core.progress import display, log
from pipeline.errors import PipelineError, ResourceError
from pipeline.runtime import on_worker
from pipeline.runtime.connecting import ask_workers, budget_of, check_package, workers_of
from pipeline.runtime.jobs import Job
from pipeline.runtime.local_workers import LocalWorkers
from pipeline.runtime.on_worker import Needs, WorkerGate
from pipeline.runtime.scheduling import Runtime
from pipeline.runtime.segments import Graph, Work, merge_partials, segment_tasks
from pipeline.store.checkpoints import Checkpoints

_POLL_SECONDS = 0.2
_ROLL_CALL_SECONDS = 2.0
_REMINDER_SECONDS = 300.0
_DRAIN_SECONDS = 2.0
_INPUTS_CHECKED = 8  # of many files; any other that is missing is an error when it is read


class ClusterRuntime(Runtime):
    def __init__(
        self, client: distributed.Client, given: Budget | int | None, local: LocalWorkers | None = None
    ) -> None:
        """`given` is the budget of local workers, or else the setting `memory_limit`."""
        self.client, self._local = client, local
        self._needs = Needs(pipeline.__version__)
        self._known: set[str] = set()  # the workers at the last roll call
        self._idle_since: float | None = None
        self._reminders = 0
        with self._explaining():
            self._wait_for_workers()
            if local is None:
                check_package(client)
            super().__init__(given if isinstance(given, Budget) else budget_of(client, given))
        workers, threads, memory = self.budget.workers, self.budget.threads, format_bytes(self.budget.memory_bytes)
        log.info(
            "Workers: %d, each with %s and %d %s", workers, memory, threads, "threads" if threads > 1 else "thread"
        )
        with suppress(KeyError):  # a scheduler without one
            log.info("Dashboard: %s", client.dashboard_link)

    def _wait_for_workers(self) -> None:
        if self._local:
            while len(workers_of(self.client)) < self._local.count:
                self._local.replenish()
                if self._local.losses > 2 * self._local.count:
                    raise ResourceError("The local workers die as they start. Check the memory, or ask for fewer.")
                time.sleep(0.02)
        elif not workers_of(self.client):
            self._roll_call()
            self._await(self.client.submit(int, pure=False))  # a task, since an adaptive cluster grows only for one
        self._known = set(workers_of(self.client))

    def _roll_call(self) -> None:
        workers = workers_of(self.client)
        if self._known - set(workers) and self._local is None:
            log.info("Lost %d of the workers. Their tasks run again", len(self._known - set(workers)))
        if set(workers) - self._known and self._local is None:
            check_package(self.client)
        self._known = set(workers)
        if workers or self._local:
            self._idle_since, self._reminders = None, 0
            return
        self._idle_since = self._idle_since or time.monotonic()
        waited = time.monotonic() - self._idle_since
        patience = parse_timedelta(dask.config.get("distributed.scheduler.no-workers-timeout", None))
        if patience is not None and waited > patience:
            raise ResourceError(f"The cluster has had no workers for {patience:g} s. Start some, then run this again.")
        if waited >= self._reminders * _REMINDER_SECONDS:
            self._reminders += 1
            log.warning("The cluster has no workers. Waiting for queued ones to start")

    def _await(self, future: "distributed.Future[Any]", poll: Callable[[], None] = lambda: None) -> Any:
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        called = time.monotonic()
        while not done.wait(_POLL_SECONDS):
            poll()
            if self._local:
                self._local.replenish()
            if time.monotonic() - called > _ROLL_CALL_SECONDS:
                self._roll_call()
                called = time.monotonic()
        return future.result()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except PipelineError:
            raise
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
                raise
            raise ResourceError(
                "The connection to the scheduler was lost, or the work was cancelled there. "
                "Once the cluster is back, run the same command again."
            ) from None

    def check_visible(self, inputs: tuple[Location, ...], writable: Mapping[str, Location]) -> None:
        if self._local:
            return
        some = {*inputs[:: max(1, len(inputs) // _INPUTS_CHECKED)], *inputs[-2:]}
        markers = []
        for role, folder in writable.items():
            marker = folder / f"client-{uuid.uuid4().hex}"
            with storage_errors(folder):
                marker.write(b"")
            markers.append((role, folder, marker))
        glimpses = tuple((each, on_worker.glimpse(each)) for each in some)
        self._needs = Needs(pipeline.__version__, glimpses, tuple(markers))
        with self._explaining():
            for address, fault in ask_workers(self.client, on_worker.unmet, self._needs).items():
                if isinstance(fault, Exception):  # such as a dependency that is missing there
                    raise ResourceError(f"The worker {address} cannot run pca-pipeline: {fault}. Install it there.")
                if fault:
                    raise ResourceError(f"The worker {address} {fault}")

    def _execute(self, job: Job[Any], title: str, checkpoints: Checkpoints, saved: frozenset[str]) -> Any:
        """Dask gives up on a task that was there when several workers died. On pre-empted machines that proves
        nothing against the task, so the pass goes on for as long as it gets further."""
        while True:
            try:
                with self._explaining():
                    return self._attempt(job, title, checkpoints, saved)
            except distributed.KilledWorker as error:
                before, saved = saved, frozenset(each for each in checkpoints.names() if "." not in each)
                if len(saved) <= len(before):
                    raise ResourceError(
                        f"Workers keep dying in the pass {title!r}, last {error.last_worker.address}. If their logs "
                        f"show a lack of memory, set memory_limit below {format_bytes(self.budget.memory_bytes)}. "
                        "If they were pre-empted, run the same command again."
                    ) from None
                log.warning("Workers keep dying. Going on from %d finished segments", len(saved))

    def _attempt(self, job: Job[Any], title: str, checkpoints: Checkpoints, saved: frozenset[str]) -> Any:
        token = uuid.uuid4().hex
        work = f"pca-work-{token}"
        job, graph, segments = segment_tasks(job, f"pca-fold-{token}", work, ship_arrays=True)
        placing = self._placing(segments) if len(graph) == len(segments) else {}
        folds = MaterializedLayer({key: graph.pop(key) for key in segments}, annotations=placing)
        gate = WorkerGate(token, self.threads, self._needs)
        graph[work] = DataNode(work, Work(job, checkpoints, saved, gate, may_repeat=True))
        # A future would keep a fold's partial in memory, so progress is read from a task that follows it.
        ticks = [(f"pca-tick-{token}", number) for number in range(len(segments))]
        graph.update({tick: Task(tick, _discard, TaskRef(key)) for tick, key in zip(ticks, segments, strict=True)})
        root = _merge_in_pairs(graph, list(segments), f"pca-merge-{token}", work)
        layers = HighLevelGraph({"folds": folds, "rest": graph}, {"folds": set(), "rest": set()})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # Dask's remedy, scattering, dies with a worker
            total, *waiting = self.client.get(layers, [root, *ticks], sync=False)
        try:
            with display.get()(title, len(segments)) as advance:

                def count_finished() -> None:
                    unfinished = [tick for tick in waiting if tick.status != "finished"]
                    for _ in range(len(waiting) - len(unfinished)):
                        advance()
                    waiting[:] = unfinished

                result = self._await(total, count_finished)
                for _ in waiting:
                    advance()
                return result
        except BaseException:
            self._cancel([total, *waiting], token)
            raise

    def _placing(self, segments: list[tuple[str, int]]) -> dict[str, Any]:
        """The scheduler spreads tasks only if they far outnumber the threads. Fewer would all go to one worker."""
        if not self._known or len(segments) > 2 * len(self._known) * self.budget.threads:
            return {}
        homes = {key: [address] for key, address in zip(segments, cycle(sorted(self._known)))}
        return {"workers": homes.get, "allow_other_workers": True}

    def _cancel(self, futures: list["distributed.Future[Any]"], token: str) -> None:
        """Wait briefly for running folds to stop, since their folders may be removed next."""
        if self.client.status != "running":
            return
        deadline = time.monotonic() + _DRAIN_SECONDS

        async def cancel_and_drain() -> None:
            await self.client.cancel(futures, asynchronous=True)
            while time.monotonic() < deadline:
                counts = await self.client.run(on_worker.folds_running, token, on_error="ignore")
                if not any(counts.values()):
                    return
                await asyncio.sleep(0.02)

        with suppress(OSError, CancelledError):
            self.client.sync(cancel_and_drain, callback_timeout=_DRAIN_SECONDS)


def _discard(partial: object) -> None:
    pass


def _merge_in_pairs(graph: Graph, keys: list[Any], name: str, work: str) -> Any:
    """The tree follows the segments alone, so the sums do not depend on which workers there are."""
    if len(keys) == 1:
        return keys[0]
    halves = [_merge_in_pairs(graph, half, name, work) for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :])]
    key = (name, keys[0][1], keys[-1][1])
    graph[key] = Task(key, merge_partials, TaskRef(work), *map(TaskRef, halves))
    return key
