"""What runs inside a cluster's workers, around the folds."""

import threading
import uuid
from collections import Counter
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import distributed

import pipeline
from pipeline.core import records
from pipeline.core.location import Location, storage_errors
from pipeline.errors import PipelineError, ResourceError
from pipeline.runtime import machine

_SHARE_IT = "Use a shared file system that has the same path everywhere, or an object store."


def glimpse(location: Location) -> str:
    """Enough of a file or folder to tell it from a missing one, an empty mount point or an unrelated namesake."""
    if not location.exists():
        return ""
    if not location.is_local:
        return "exists"
    if Path(location.path).is_dir():
        return records.digest(sorted(name for name in location.children() if not name.startswith(".")))
    return str(Path(location.path).stat().st_size)


class Needs(NamedTuple):
    """What a worker must share with the client. Zarr would read an input that is not there as fill values."""

    version: str
    inputs: tuple[tuple[Location, str], ...] = ()  # each with the client's glimpse of it
    markers: tuple[
        tuple[str, Location, Location], ...
    ] = ()  # a setting, its place, and a file that the client put there

    def unmet(self) -> str | None:
        """The rest of a sentence that starts with this worker."""
        if pipeline.__version__ != self.version:
            return f"has pca-pipeline {pipeline.__version__}, not {self.version}. Install the same version everywhere."
        try:
            with storage_errors():
                for location, seen in self.inputs:
                    if glimpse(location) != seen:
                        return f"cannot see the input {location}, or sees something else there. {_SHARE_IT}"
                for role, place, marker in self.markers:
                    if not marker.exists():
                        return (
                            f"cannot see the {role} {place}. Set {role} to a place that the workers share. {_SHARE_IT}"
                        )
                    reply = marker.parent / f"{marker.name}-{uuid.uuid4().hex}"
                    reply.write(b"")
                    reply.fs.rm_file(reply.path)
        except PipelineError as error:
            return f"cannot use the input, output or scratch. {error}"
        return None


class _Process:
    """The folds that run in this process."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.running: Counter[tuple[str, str]] = Counter()  # by worker and pass
        self.approved: Needs | None = None
        self.blas_limit = ExitStack()

    def on(self, worker: str) -> int:
        return sum(count for (each, _), count in self.running.items() if each == worker)


_process = _Process()
_task: ContextVar[tuple[distributed.Worker, Any]] = ContextVar("task")


def unmet(needs: Needs) -> str | None:
    if _process.approved != needs:
        if fault := needs.unmet():
            return fault
        _process.approved = needs
    return None


def folds_running(name: str) -> int:
    with _process.changed:
        return sum(count for (_, each), count in _process.running.items() if each == name)


class WorkerGate(NamedTuple):
    name: str  # of the pass
    folds: int  # at once in one worker
    needs: Needs

    def __enter__(self) -> None:
        worker = distributed.get_worker()
        _task.set((worker, worker.get_current_task()))
        if fault := unmet(self.needs):  # of a worker that joined after the first check
            raise ResourceError(f"The worker {worker.address} {fault}")
        with _process.changed:
            while _process.on(worker.id) >= self.folds:
                _process.changed.wait(0.2)
                self.check()
            if not _process.running:  # threads that the memory leaves idle go to BLAS
                _process.blas_limit.enter_context(
                    machine.blas().limit(limits=max(1, worker.state.nthreads // self.folds))
                )
            _process.running[worker.id, self.name] += 1

    def __exit__(self, *error: Any) -> None:
        with _process.changed:
            _process.running -= Counter({(_task.get()[0].id, self.name): 1})
            if not _process.running:
                _process.blas_limit.close()
            _process.changed.notify_all()

    def check(self) -> None:
        """Dask cannot stop a running task. It marks it, also when the client has died."""
        worker, key = _task.get()
        task = worker.state.tasks.get(key)
        if task is None or task.state == "cancelled" or worker.status.name in ("closing", "closed", "failed"):
            raise distributed.Reschedule  # unlike an error, harmless if the task is wanted again by now
