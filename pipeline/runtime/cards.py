"""The GPU of each process that runs tasks: finding it, and the blocks that stay on it between passes."""

import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from pipeline.core.memory import Budget, Card
from pipeline.errors import PipelineError, ResourceError, require
from pipeline.runtime import open_client
from pipeline.settings import Resources

_SHARE = 0.85  # of the free memory; the rest is for CUDA's libraries, and for pieces too small to reuse


def _own_card() -> tuple[str, Card]:
    """The first GPU that this process sees, and a name for it that no other GPU has."""
    cupy = require("cupy", "cuda")
    try:
        cupy.ones((2, 2)).dot(cupy.ones((2, 2))).get()  # needs the driver, the compiler and cuBLAS
        device = cupy.cuda.Device()
        name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
        free = device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
    except Exception as error:  # CuPy has a class of error for each of CUDA's libraries
        raise ResourceError(
            f"device: cuda needs an NVIDIA GPU, and none is usable ({str(error).strip().rstrip('.')}). "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use device: cpu."
        ) from None
    return f"{socket.gethostname()} {device.pci_bus_id}", Card(name, int(free * _SHARE))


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
    if not (found := _where_tasks_run(resources, _own_card)):
        raise ResourceError("The cluster has no workers, so it has no GPU. Start some, then run this again.")
    sharing = Counter(identity for identity, _ in found)
    shares = (Card(card.name, card.memory_bytes // sharing[identity]) for identity, card in found)
    return replace(budget, card=min(shares, key=lambda card: card.memory_bytes))


@contextmanager
def using_cards(budget: Budget, resources: Resources) -> Iterator[Budget]:
    """Gives the GPUs' memory back afterwards."""
    budget = with_card(budget, resources)
    try:
        yield budget
    finally:
        if budget.card:
            with suppress(PipelineError, OSError):  # the cluster may be gone, and that must not hide why
                _where_tasks_run(resources, _release)


class KeptBlocks:
    """The first blocks to arrive, while there is room. Every pass reads all blocks, so none is a better choice.

    They belong to one fit at a time.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: dict[int, Any] = {}
        self._fit, self._bytes = "", 0

    def get(self, fit: str, number: int) -> Any:
        with self._lock:
            return self._blocks.get(number) if fit == self._fit else None

    def offer(self, fit: str, number: int, block: Any, room: int) -> None:
        with self._lock:
            if fit != self._fit:
                self._fit, self._bytes, self._blocks = fit, 0, {}
            if self._bytes + block.nbytes <= room:
                self._blocks[number] = block
                self._bytes += block.nbytes

    def make_room(self, room: int) -> None:
        """A later pass may need more memory for its own work."""
        with self._lock:
            while self._blocks and self._bytes > room:
                self._bytes -= self._blocks.popitem()[1].nbytes


kept_blocks = KeptBlocks()


def _release() -> None:
    kept_blocks.make_room(0)
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
