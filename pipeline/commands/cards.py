"""The GPUs of the processes that run a command's tasks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from pipeline.core.memory import Budget, Card
from pipeline.errors import PipelineError, ResourceError
from pipeline.kernels.cuda import card
from pipeline.runtime import host, open_client
from pipeline.settings import Resources

_CONTEXT_BYTES = 700_000_000  # that CUDA takes on the card for each process
_UNSEEN = Card("a GPU that is yet to be seen", 10**10)


def _where_tasks_run(resources: Resources, function: Callable[[], Any]) -> list[Any]:
    """Each process's answer. Local workers see what this process sees, so it answers for them."""
    if resources.workers:
        return [function()] * resources.workers
    with open_client(resources) as client:
        if client is None:
            return [function()]
        from pipeline.runtime.connecting import ask_workers

        answers = ask_workers(client, function)
    for address, answer in answers.items():
        if isinstance(answer, Exception):
            raise ResourceError(f"On the worker {address}: {answer}")
    return list(answers.values())


def with_card(budget: Budget, resources: Resources) -> Budget:
    """Adds what the smallest GPU offers, if one is asked for. Workers that see the same one divide its memory."""
    if resources.device == "cpu":
        return budget
    if not (found := _where_tasks_run(resources, card.own_card)):
        if host.get():  # a job may wait for workers, and its driver plans again
            return replace(budget, card=_UNSEEN)
        raise ResourceError("The cluster has no workers, so it has no GPU. Start some, then run this again.")
    sharing, unstarted = Counter(identity for identity, _ in found), _CONTEXT_BYTES * bool(resources.workers)
    size, name = min((each.memory_bytes // sharing[identity] - unstarted, each.name) for identity, each in found)
    return replace(budget, card=Card(name, max(size, 0)))


@contextmanager
def using_cards(budget: Budget, resources: Resources) -> Iterator[Budget]:
    """Gives the GPUs' memory back afterwards."""
    budget = with_card(budget, resources)
    try:
        yield budget
    finally:
        if budget.card:
            with suppress(PipelineError, OSError):  # the cluster may be gone, and that must not hide why
                _where_tasks_run(resources, card.release_memory)
