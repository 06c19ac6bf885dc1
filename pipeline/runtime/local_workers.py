"""The cluster behind the setting `workers`: a scheduler in this process, and worker processes on loopback.

Dask's own workers start through multiprocessing, which runs an unguarded script again in each of them, and
their nannies write thread limits into the caller's environment. These are plain subprocesses instead.
"""

import asyncio
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import dask
import distributed

from pipeline.core.memory import Budget
from pipeline.core.progress import log
from pipeline.errors import ResourceError
from pipeline.runtime.connecting import quiet_dask, workers_of

_LOOPBACK = "127.0.0.1"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_SPILL_SHARE = 0.85  # of the memory limit


class LocalWorkers:
    def __init__(self, address: str, budget: Budget) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, address, str(budget.memory_bytes)]
        self._processes: list[subprocess.Popen[bytes]] = []
        self.budget, self.losses = budget, 0

    def _start(self) -> subprocess.Popen[bytes]:
        environment = os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        # In a session of its own, so that Ctrl-C reaches the client alone.
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, env=environment, start_new_session=True)

    def replenish(self) -> None:
        """Start workers up to the count, in place of any that were killed."""
        for process in [each for each in self._processes if each.poll() is not None]:
            if process.returncode > 0:
                raise ResourceError(
                    f"A local worker failed with the status {process.returncode}. Its message is above."
                )
            log.warning("A local worker was lost, so another takes its place")
            self.losses += 1
            self._processes.remove(process)
            process.communicate()
        while len(self._processes) < self.budget.workers:
            self._processes.append(self._start())

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()


@contextmanager
def local_cluster(budget: Budget) -> Iterator[tuple[distributed.Client, LocalWorkers]]:
    with (
        quiet_dask(),
        distributed.LocalCluster(
            n_workers=0,
            host=_LOOPBACK,
            protocol="tcp",
            dashboard_address=f"{_LOOPBACK}:0",
            silence_logs=False,
            scheduler_kwargs={"worker_ttl": "1 day"},  # during a long LAPACK call the scheduler hears no worker
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        workers = LocalWorkers(cluster.scheduler_address, budget)
        try:
            while len(workers_of(client)) < budget.workers:
                workers.replenish()
                if workers.losses > 2 * budget.workers:
                    raise ResourceError("The local workers die as they start. Check the memory, or ask for fewer.")
                time.sleep(0.02)
            yield client, workers
        finally:
            workers.close()


def _die_with_client() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the client's end of the pipe closes, however it ends
    os._exit(0)


async def _serve(address: str, memory_bytes: int) -> None:
    # The plan keeps to the limit, and may use all of it. A worker that paused near it would never go on.
    memory = {"target": False, "spill": _SPILL_SHARE, "pause": False}
    dask.config.set({f"distributed.worker.memory.{name}": share for name, share in memory.items()})
    dask.config.set({"distributed.worker.profile.enabled": False})
    async with distributed.Worker(
        address, nthreads=1, memory_limit=memory_bytes, host=_LOOPBACK, dashboard_address=f"{_LOOPBACK}:0"
    ) as worker:
        await worker.finished()


if __name__ == "__main__":
    import logging

    logging.disable(logging.CRITICAL)  # the client reports the errors of tasks
    threading.Thread(target=_die_with_client, daemon=True).start()
    asyncio.run(_serve(sys.argv[1], int(sys.argv[2])))
