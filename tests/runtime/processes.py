"""Real clients, schedulers and workers that can be killed at a chosen point.

They are forked from a server that has the imports done, so each costs milliseconds instead of seconds.
"""

import asyncio
import importlib
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import dask
import distributed
import psutil
from aiobotocore.client import AioBaseClient

import pipeline
from pipeline.cli import main

THOROUGH = bool(os.environ.get("PCA_THOROUGH"))  # more points of killing; CI sets it
LOOPBACK = "127.0.0.1"
_CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")

_context = multiprocessing.get_context("forkserver")


def preload(*more):
    """Of use only before the first process is started."""
    own = ["pipeline.api", "pipeline.runtime.cluster", "pipeline.commands.submit", "dask.array", "s3fs", __name__]
    _context.set_forkserver_preload([*own, *more])


preload()


def start(function, *arguments, **keywords):
    process = _context.Process(target=function, args=arguments, kwargs=keywords, daemon=True)
    process.start()
    return process


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)


def pause(processes):
    """Returns once they have all stopped, or ended."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            (found := psutil.Process(process.pid)).suspend()
            wait_until(lambda found=found: found.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE), pause=0.001)


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def is_chunk(step, store="in.zarr"):
    return step.startswith("open") and f"/{store}/" in step and "/c/" in step


def watch(folder, journal, kill_at=None, only=None, delay=0, freeze=False):
    """Log each step that this process takes on files in the folder or on S3, and SIGKILL it before one of them.

    `kill_at` is the number of a step, or text in it. With `only`, the steps are the reads of that store's chunks.
    """
    log, numbers = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT), itertools.count()
    frozen = []

    def step(text):
        if only and not is_chunk(text, only):
            return
        if (kill_at in text if isinstance(kill_at, str) else kill_at == next(numbers)) and not frozen:
            frozen.append(True)
            # Sent to the whole process, it might reach this thread only after the step.
            signal.raise_signal(signal.SIGSTOP if freeze else signal.SIGKILL)
        os.write(log, f"{text}\n".encode())
        if delay:
            time.sleep(delay)

    on_steps(folder, step)


def on_steps(folder, step):
    def audit(event, arguments):
        # Removing a tree names its files relative to their folders.
        if event in _CHANGES and (str(folder) in str(arguments[0]) or event in ("os.remove", "os.rmdir")):
            step(f"{event} {arguments[0]} {arguments[1]}")

    sys.addaudithook(audit)
    call = AioBaseClient._make_api_call

    async def watched(self, operation, parameters):
        if operation in ("PutObject", "CopyObject", "DeleteObject", "DeleteObjects"):
            step(f"{operation} {parameters.get('Key')}")
        return await call(self, operation, parameters)

    AioBaseClient._make_api_call = watched


def patch(patches):
    for name, value in patches.items():
        module, _, attribute = name.rpartition(".")
        setattr(importlib.import_module(module), attribute, value)


def _command(main, arguments, stderr, watching, patches, prepare):
    prepare()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    dask.config.set(num_workers=2)  # so that a kill loses the same work on any machine
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Path(stderr).open("w") as file:
        os.dup2(file.fileno(), 2)
    with Path(stderr).with_suffix(".stdout").open("w") as file:
        os.dup2(file.fileno(), 1)
    patch(patches)
    watch(**watching)
    main(arguments)


def _pca(arguments):
    main(arguments)


class Command:
    """`pca` in a process of its own. Keywords go to `watch`; `patches` sets constants of the package."""

    _numbers = itertools.count()

    def __init__(self, folder, *arguments, patches=None, prepare=int, main=_pca, **watching):
        logs = Path(f"{folder}-logs")
        logs.mkdir(exist_ok=True)
        number = next(self._numbers)
        self._journal, self._stderr = logs / f"{number}.steps", logs / f"{number}.stderr"
        watching |= {"folder": f"{folder}/", "journal": self._journal}
        self.process = start(_command, main, list(map(str, arguments)), self._stderr, watching, patches or {}, prepare)

    def ended(self, status=0):
        self.process.join(180)
        assert status is None or self.process.exitcode == status, self.stderr
        assert "Traceback" not in self.stderr, self.stderr
        return self

    def send(self, number):
        os.kill(self.process.pid, number)

    def wait_until_frozen(self):
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    @property
    def steps(self):
        return lines(self._journal)

    @property
    def stderr(self):
        return "\n".join(lines(self._stderr))

    @property
    def stdout(self):
        return "\n".join(lines(self._stderr.with_suffix(".stdout")))


def _serve(make):
    async def serve():
        async with make() as server:
            await server.finished()

    for name in ("asyncio", "distributed", "tornado"):
        logging.getLogger(name).handlers, logging.getLogger(name).propagate = [logging.NullHandler()], False
    asyncio.run(serve())


def _scheduler(file, config):
    dask.config.set(config)
    _serve(lambda: distributed.Scheduler(host=LOOPBACK, dashboard_address=f"{LOOPBACK}:0", scheduler_file=file))


def _worker(file, watching, prepare, options):
    if watching:
        watch(**watching)
    if prepare:
        prepare()
    options = {"nthreads": 1, "memory_limit": "2GB", "local_directory": Path(file).parent, **options}
    _serve(lambda: distributed.Worker(scheduler_file=file, host=LOOPBACK, dashboard_address=f"{LOOPBACK}:0", **options))


class Cluster:
    def __init__(self, folder, config=None):
        self.file = str(folder / "scheduler.json")
        self.scheduler, self.workers = start(_scheduler, self.file, config or {}), []
        self.client = distributed.Client(scheduler_file=self.file, set_as_default=False)
        self.address = self.client.scheduler.address

    def add(self, watching=None, prepare=None, wait=True, **options):
        name = f"worker-{len(self.workers)}"
        self.workers.append(start(_worker, self.file, watching, prepare, {"name": name, **options}))
        if wait:
            wait_until(lambda: name in [each["name"] for each in self.client.scheduler_info(-1)["workers"].values()])
        return self.workers[-1]

    def close(self):
        self.client.close()
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.join()


def _no_bytes():
    return 0


def _restaged_if_any(routes):
    return max(routes, key=lambda route: route.restaged)


# Makes a small matrix that is chunked along its short side go through scratch, as a large one does.
RESTAGING = {"pipeline.runtime.jobs.LARGEST_BLOCK": 100_000, "pipeline.linalg.planner._cheapest": _restaged_if_any}
RESTAGING["pipeline.runtime.machine.spare_bytes"] = _no_bytes


def restage(monkeypatch):
    for name, value in RESTAGING.items():
        monkeypatch.setattr(name, value)


def have_another_version():
    pipeline.__version__ = "0.0.1"


def lack_the_package():
    sys.modules["pipeline"] = None


def lack_the_mount(name):
    """As on a machine that does not share the folders with this in their paths."""
    from pipeline.core.location import Location

    exists = Location.exists
    Location.exists = lambda self: name not in self.url and exists(self)
