"""The GPU of this process: the first that it sees."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from pipeline.core.memory import Card
from pipeline.errors import ResourceError, require

_SHARE = 0.85  # of the free memory; the rest is for CUDA's libraries, and for pieces too small to reuse


@cache
def _stream() -> Any:
    return require("cupy", "cuda").cuda.Stream(non_blocking=True)


@contextmanager
def using_card() -> Iterator[Any]:
    """Around all work on the GPU; gives CuPy. Every thread queues its arithmetic on one stream, so it runs in order."""
    cupy = require("cupy", "cuda")
    try:
        with cupy.cuda.Device(0), _stream():
            yield cupy
    except cupy.cuda.memory.OutOfMemoryError:
        raise ResourceError(
            "The GPU ran out of memory, perhaps because another program took some. Run this again, or use device: cpu."
        ) from None
    except RuntimeError as error:
        if not type(error).__module__.startswith("cupy"):  # it has a class for each of CUDA's libraries
            raise
        raise ResourceError(f"The GPU failed ({_cause(error)}). Run this again, or use device: cpu.") from None


def _cause(error: BaseException) -> str:
    return str(error).strip().rstrip(".")


def own_card() -> tuple[str, Card]:
    """A name for it that no other GPU has, and what it offers now."""
    try:
        with using_card() as cupy:
            name, device = _tried_card(), cupy.cuda.Device()
            free = device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
            return f"{socket.gethostname()} {device.pci_bus_id}", Card(name, int(free * _SHARE))
    except (ResourceError, ImportError, OSError, RuntimeError) as error:  # the last three are of a missing library
        raise ResourceError(
            f"device: cuda needs an NVIDIA GPU, and none is usable ({_cause(error.__context__ or error)}). "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use device: cpu."
        ) from None


@cache
def _tried_card() -> str:
    """Its name, once the driver, the compiler and cuBLAS have all been seen to work."""
    from pipeline.kernels.cuda.matrix import CudaMatrix, multiply
    from pipeline.kernels.cuda.transfer import put

    some = put(np.ones((2, 2)))
    CudaMatrix(multiply(some, some)).sum_of_squares()
    return str(require("cupy", "cuda").cuda.runtime.getDeviceProperties(0)["name"].decode())


def release_memory() -> None:
    """CuPy holds on to what was freed, where no other program can use it."""
    with using_card() as cupy:
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
