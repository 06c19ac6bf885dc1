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
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise _unusable(error) from None


def _unusable(error: Exception) -> ResourceError:
    return ResourceError(
        f"device: cuda needs an NVIDIA GPU, and none is usable ({str(error).strip().rstrip('.')}). "
        "Check the driver and CUDA_VISIBLE_DEVICES, or use device: cpu."
    )


def own_card() -> tuple[str, Card]:
    """A name for it that no other GPU has, and what it offers now."""
    with using_card() as cupy:
        try:
            name = _tried_card()
        except (ImportError, OSError, RuntimeError) as error:  # a library of CUDA's is missing, or too old
            raise _unusable(error) from None
        device = cupy.cuda.Device()
        free = device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
        return f"{socket.gethostname()} {device.pci_bus_id}", Card(name, int(free * _SHARE))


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
