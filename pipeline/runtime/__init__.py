"""Runs passes over the data as Dask graphs, on this process's threads or on a cluster."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from pipeline.core.memory import Budget
from pipeline.runtime import machine
from pipeline.runtime.scheduling import Runtime
from pipeline.runtime.threads import ThreadRuntime
from pipeline.settings import Resources

if TYPE_CHECKING:
    from distributed import Client

# The modules for clusters are imported late, since importing distributed takes a quarter of a second.


@contextmanager
def open_runtime(resources: Resources) -> Iterator[Runtime]:
    """On the cluster that the settings name, else on the active Client's, else on threads."""
    if resources.workers:
        from pipeline.runtime.cluster import ClusterRuntime
        from pipeline.runtime.local_workers import local_cluster

        with local_cluster(budget_for(resources)) as (own, workers):
            yield ClusterRuntime(own, None, workers)
        return
    with _client(resources) as client:
        if client is None:
            yield ThreadRuntime(resources.memory_limit)
        else:
            from pipeline.runtime.cluster import ClusterRuntime

            yield ClusterRuntime(client, resources.memory_limit)


def budget_for(resources: Resources) -> Budget:
    """What `open_runtime` would offer. No process is started, and no worker is waited for."""
    if resources.workers:
        return Budget(int(resources.memory_limit or machine.memory_bytes() // resources.workers), 1, resources.workers)
    with _client(resources) as client:
        if client is None:
            return ThreadRuntime(resources.memory_limit).budget
        from pipeline.runtime.connecting import budget_of

        return budget_of(client, resources.memory_limit)


def _client(resources: Resources) -> AbstractContextManager["Client | None"]:
    if not resources.scheduler and "distributed" not in sys.modules:  # so no Client can be active
        return nullcontext()
    from pipeline.runtime.connecting import connected

    return connected(resources.scheduler)
