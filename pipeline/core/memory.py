"""The arithmetic behind `memory_limit`. Each pass states its footprint, and every command adds them up here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.errors import ResourceError

# Python with xarray, Dask, Zarr, SciPy and their optional companions imported, and the allocator's slack.
PROCESS_BYTES = 285_000_000
_DISTRIBUTED_BYTES = 40_000_000
_THREAD_BYTES = 24_000_000  # a thread's stack, heap arena and BLAS buffers
_FOLDS_A_CORE = 3


def format_bytes(count: float) -> str:
    for unit, size in (("EB", 1e18), ("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g} {unit}"
    return f"{count:.0f} B"


@dataclass(frozen=True)
class Card:
    """A GPU."""

    name: str
    memory_bytes: int  # that one process may use


@dataclass(frozen=True)
class Budget:
    """What the machine or the cluster offers."""

    memory_bytes: int  # peak resident memory of one process
    threads: int  # of one process
    workers: int = 0  # none: the tasks run in the client's own threads
    drives: bool = False  # one of the workers also does the client's part, as in a submitted job
    card: Card | None = None  # with `device: cuda`


@dataclass(frozen=True)
class Footprint:
    """The memory of one pass, or of other work between passes, in bytes of one process."""

    task: int = 0  # of each running fold
    partial: int = 0  # of one segment's result
    shared: int = 0  # once in each process that runs tasks
    client: int = 0  # in the process that drives the run
    resident: int = 0  # in every process: the libraries that read the input
    waits: bool = False  # its folds spend part of their time waiting for a store
    card_task: int = 0  # of each running fold, in the GPU's memory
    card_shared: int = 0  # there, once in each process

    def peak(self, threads: int, on_cluster: bool, drives: bool = False) -> int:
        # Those being folded or awaiting their turn, the running total, and the merge that replaces it.
        partials = threads + (threads > 1) + 2
        if on_cluster:  # a tree keeps more alive, and some are in transit
            partials = 2 * threads + 4
        tasks = self.shared + threads * (self.task + _THREAD_BYTES * bool(self.task)) + partials * self.partial
        if on_cluster:
            client = self.client + 2 * (self.partial + self.shared)
            held = tasks + self.shared + client + _THREAD_BYTES if drives else max(tasks + self.shared, client)
            return PROCESS_BYTES + _DISTRIBUTED_BYTES + self.resident + held
        return PROCESS_BYTES + self.resident + tasks + self.client


def peak(footprints: Sequence[Footprint], threads: int, budget: Budget) -> int:
    return max(each.peak(threads, bool(budget.workers), budget.drives) for each in footprints)


def card_peak(footprints: Sequence[Footprint], threads: int) -> int:
    return max(each.card_shared + threads * each.card_task for each in footprints)


def threads_within(footprints: Sequence[Footprint], budget: Budget) -> int:
    """The most folds at once that stay within the limit, or 0."""
    card = budget.card.memory_bytes if budget.card else 0
    fitting = (n for n in range(budget.threads, 0, -1) if peak(footprints, n, budget) <= budget.memory_bytes)
    return next((n for n in fitting if card_peak(footprints, n) <= card), 0)


def folds_at_once(footprints: Sequence[Footprint], budget: Budget) -> int:
    """Like `threads_within`, but with spare folds to use the cores while others wait. A worker's threads are fixed."""
    waits = not budget.workers and any(each.waits for each in footprints)
    return threads_within(footprints, replace(budget, threads=budget.threads * (_FOLDS_A_CORE if waits else 1)))


def limit_text(size: int) -> str:
    """Rounded up, so that a user can paste it into `memory_limit`."""
    unit = 10 ** max(6, len(str(size)) - 3)
    return format_bytes(math.ceil(size / unit) * unit)


def refusal(needed: int, budget: Budget, work: str, cause: str = "") -> ResourceError:
    if budget.card and needed <= budget.memory_bytes:
        return ResourceError(
            f"{work} needs more memory on the GPU than the {format_bytes(budget.card.memory_bytes)} that it has for "
            "each process. Free some, use fewer workers or modes, or use device: cpu."
        )
    return ResourceError(
        f"{work} needs a memory_limit of at least {limit_text(needed)}, and the limit is "
        f"{format_bytes(budget.memory_bytes)}. {cause or 'Raise memory_limit.'}"
    )


def threads_or_refuse(footprints: Sequence[Footprint], budget: Budget, work: str) -> int:
    if threads := folds_at_once(footprints, budget):
        return threads
    raise refusal(peak(footprints, 1, budget), budget, work)
