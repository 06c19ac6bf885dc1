"""This process's share of its machine."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import dask
import dask.system
import numpy as np
import psutil
import scipy.linalg  # noqa: F401 - SciPy loads its own BLAS, which the controller must find
from threadpoolctl import ThreadpoolController

_SHARE = 0.75  # of the memory; the rest is for the page cache and other programs
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(min(limits) * _SHARE)


def cores() -> int:
    return int(dask.config.get("num_workers", None) or dask.system.CPU_COUNT)


@cache
def blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def touch_blas_workspace() -> None:
    """OpenBLAS's AVX2 kernels can run narrow products at a third of their speed until a wider one has been run.

    The likely cause is prefetching from pages of its workspace that are not mapped yet. Concurrent calls take
    separate workspaces, so every task does this. It takes under a millisecond.
    """
    np.ones((128, 128), np.float32) @ np.ones((128, 768), np.float32)
