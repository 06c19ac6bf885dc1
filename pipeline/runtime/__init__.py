"""Runs passes over the data as Dask graphs, on this process's threads or on a cluster."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from pipeline.core.memory import Budget
from pipeline.runtime import machine
from pipeline.runtime.scheduling import Runtime
from pipeline.runtime.threads import ThreadRuntime
from pipeline.settings import Resources

if TYPE_CHECKING:
    from distributed import Client

    from pipeline.store.workspace import Workspace

# The modules for clusters are imported late, since importing distributed takes a quarter of a second.


class Host(NamedTuple):
    """The cluster of a submitted job, one of whose workers drives the run."""

    client: "Client"
    published: Callable[["Workspace"], None] = lambda _: None  # called before the workspace is tidied


host: ContextVar[Host | None] = ContextVar("host", default=None)


@contextmanager
def hosted(by: Host) -> Iterator[None]:
    before = host.set(by)
    try:
        yield
    finally:
        host.reset(before)


@contextmanager
def open_runtime(resources: Resources) -> Iterator[Runtime]:
    """On the cluster that the settings name, else on the active Client's, else on threads."""
    if resources.workers:
        from pipeline.runtime.cluster import ClusterRuntime
        from pipeline.runtime.local_workers import local_cluster

        with local_cluster(budget_for(resources)) as (own, workers):
            yield ClusterRuntime(own, None, workers)
        return
    with open_client(resources) as client:
        if client is None:
            yield ThreadRuntime(resources.memory_limit)
        else:
            from pipeline.runtime.cluster import ClusterRuntime

            yield ClusterRuntime(client, resources.memory_limit, drives=bool(host.get()))


def budget_for(resources: Resources) -> Budget:
    """What `open_runtime` would offer. No process is started, and no worker is waited for."""
    if resources.workers:
        return Budget(int(resources.memory_limit or machine.memory_bytes() // resources.workers), 1, resources.workers)
    with open_client(resources) as client:
        if client is None:
            return ThreadRuntime(resources.memory_limit).budget
        from pipeline.runtime.connecting import budget_of, workers_of

        if host.get() and not workers_of(client):  # a job may wait for them, and its driver plans again
            return Budget(int(resources.memory_limit or machine.memory_bytes()), 1, 1, drives=True)
        return replace(budget_of(client, resources.memory_limit), drives=bool(host.get()))


def open_client(resources: Resources) -> AbstractContextManager["Client | None"]:
    if given := host.get():
        return nullcontext(given.client)
    if not resources.scheduler and "distributed" not in sys.modules:  # so no Client can be active
        return nullcontext()
    from pipeline.runtime.connecting import connected

    return connected(resources.scheduler)
