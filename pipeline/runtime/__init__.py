"""Runs passes over the data as Dask graphs, on this process's threads or on a cluster."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.runtime.base import Runtime
from pipeline.runtime.threads import ThreadRuntime
from pipeline.settings import Resources


@contextmanager
def open_runtime(resources: Resources) -> Iterator[Runtime]:
    # Importing distributed takes a quarter of a second, and there is no Client without it.
    if resources.scheduler or resources.workers or "distributed" in sys.modules:
        from pipeline.runtime.cluster import connect

        with connect(resources) as runtime:
            yield runtime or ThreadRuntime(resources.memory_limit)
    else:
        yield ThreadRuntime(resources.memory_limit)
