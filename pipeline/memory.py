"""The arithmetic behind `memory_limit`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.errors import ResourceError
from pipeline.plans import PROCESS_BYTES, Budget, format_bytes
from pipeline.runtime.jobs import Scan

_DISTRIBUTED_BYTES = 40_000_000
_THREAD_BYTES = 24_000_000  # a thread's stack, heap arena and BLAS buffers


@dataclass(frozen=True)
class Phase:
    """One step of a run, in bytes of one process."""

    task: int = 0  # of each running fold
    partial: int = 0
    shared: int = 0  # once in each process that runs tasks
    client: int = 0

    def peak(self, threads: int, on_cluster: bool) -> int:
        # Those being folded or awaiting their turn, the running total, and the merge that replaces it.
        partials = threads + (threads > 1) + 2
        if on_cluster:  # a tree keeps more alive, and some are in transit
            partials = 2 * threads + 4
        tasks = self.shared + threads * (self.task + _THREAD_BYTES * bool(self.task)) + partials * self.partial
        if on_cluster:
            client = self.client + 2 * (self.partial + self.shared)
            return PROCESS_BYTES + _DISTRIBUTED_BYTES + max(tasks + self.shared, client)
        return PROCESS_BYTES + tasks + self.client


def copying(scan: Scan, client: int = 0) -> Phase:
    """Reading blocks and writing them out, with an encoder's copies."""
    dense = max(grid.cells * max(field.dtype.itemsize, 4) for field, grid in scan.parts)
    return Phase(task=scan.read_bytes + 3 * dense, shared=scan.resident_bytes, client=client)


def peak(phases: Sequence[Phase], threads: int, budget: Budget) -> int:
    return max(phase.peak(threads, bool(budget.workers)) for phase in phases)


def threads_within(phases: Sequence[Phase], budget: Budget) -> int:
    """The most folds at once that keep the promise, or 0."""
    fitting = (n for n in range(budget.threads, 0, -1) if peak(phases, n, budget) <= budget.memory_bytes)
    return next(fitting, 0)


def limit_text(size: int) -> str:
    """Rounded up, so that a user can paste it into `memory_limit`."""
    unit = 10 ** max(6, len(str(size)) - 3)
    return format_bytes(math.ceil(size / unit) * unit)


def refusal(needed: int, budget: Budget, work: str, cause: str = "") -> ResourceError:
    return ResourceError(
        f"{work} needs a memory_limit of at least {limit_text(needed)}, and the limit is "
        f"{format_bytes(budget.memory_bytes)}. {cause or 'Raise memory_limit.'}"
    )


def threads_or_refuse(phases: Sequence[Phase], budget: Budget, work: str) -> int:
    if threads := threads_within(phases, budget):
        return threads
    raise refusal(peak(phases, 1, budget), budget, work)
