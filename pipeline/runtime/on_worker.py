"""What runs inside a cluster's workers, around the folds."""

import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import distributed
from dask.typing import Key

import pipeline
from pipeline.core import records
from pipeline.core.buffers import hold_buffers
from pipeline.core.location import Location, storage_errors
from pipeline.errors import PipelineError, ResourceError
from pipeline.runtime import machine
from pipeline.runtime.segments import Check

_INPUTS_CHECKED = 8  # of many files; any other that is missing is an error when it is read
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
    markers: tuple[tuple[str, Location], ...] = ()  # a setting, and a file that the client put in its folder


def needs_of(inputs: Sequence[Location], markers: Mapping[str, Location], also: Sequence[Location] = ()) -> Needs:
    some = {*inputs[:: max(1, len(inputs) // _INPUTS_CHECKED)], *inputs[-2:], *also}
    return Needs(pipeline.__version__, tuple((each, glimpse(each)) for each in some), tuple(markers.items()))


_approved: list[Needs] = []  # the last that this process was found to meet
_running: list[tuple[str, str]] = []  # the worker and the pass of each fold in this process
_running_changed = threading.Condition()
_blas_limit = ExitStack()


def unmet(needs: Needs) -> str | None:
    """What this worker lacks, as the rest of a sentence that starts with its name."""
    if needs in _approved:
        return None
    if pipeline.__version__ != needs.version:
        return f"has pca-pipeline {pipeline.__version__}, not {needs.version}. Install the same version everywhere."
    try:
        with storage_errors():
            for location, seen in needs.inputs:
                if glimpse(location) != seen:
                    return f"cannot see the input {location}, or sees something else there. {_SHARE_IT}"
            for role, marker in needs.markers:
                if not marker.exists():
                    return f"cannot see the {role} {marker.parent}. Set {role} to a place that is shared. {_SHARE_IT}"
                reply = marker.parent / f"{marker.name}-{uuid.uuid4().hex}"
                reply.write(b"")
                reply.fs.rm_file(reply.path)
    except PipelineError as error:
        return f"cannot use the input, output or scratch. {error}"
    _approved[:] = [needs]
    return None


def is_running(name: str) -> bool:
    with _running_changed:
        return any(each == name for _, each in _running)


def is_leaving(worker: distributed.Worker) -> bool:
    return worker.status.name in ("closing", "closed", "failed")


def is_unwanted(worker: distributed.Worker, key: Key) -> bool:
    """Dask cannot stop a running task. It only marks it as cancelled, also when the client has died."""
    task = worker.state.tasks.get(key)
    return task is None or task.state == "cancelled" or is_leaving(worker)


@contextmanager
def turn(name: str, folds: int, needs: Needs) -> Iterator[Check]:
    """Around one fold of the pass `name`. It waits until its worker runs fewer than `folds` others."""
    worker = distributed.get_worker()
    key = worker.get_current_task()

    def check() -> None:
        if is_unwanted(worker, key):
            raise distributed.Reschedule  # unlike an error, harmless if the task is wanted again by now

    if fault := unmet(needs):  # the worker may have joined after the client's own check
        raise ResourceError(f"The worker {worker.address} {fault}")
    with _running_changed:
        while sum(each == worker.id for each, _ in _running) >= folds:
            _running_changed.wait(0.2)
            check()
        if not _running:  # threads for which there is no memory to fold are given to BLAS
            _blas_limit.enter_context(machine.blas_threads(max(1, worker.state.nthreads // folds)))
        _running.append((worker.id, name))
    try:
        hold_buffers()
        yield check
    finally:
        hold_buffers(False)  # the worker's thread goes on to other people's tasks
        with _running_changed:
            _running.remove((worker.id, name))
            if not _running:
                _blas_limit.close()
            _running_changed.notify_all()
