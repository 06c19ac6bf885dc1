"""This process's share of its machine."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

import dask
import dask.system
import numpy as np
import proclimits
import psutil
import scipy.linalg  # noqa: F401 - SciPy loads its own BLAS, which the controller must find
from threadpoolctl import ThreadpoolController

_SHARE = 0.75  # of the memory; the rest is for the page cache and other programs
_MOST_ON_ONE_THREAD = 1500  # the side of an eigenproblem that takes about a tenth of a second
_limits: dict[object, int] = {}  # on BLAS's threads, that are in force; the last one counts
_changing_limits, _restoring = threading.Lock(), ExitStack()


def memory_bytes() -> int:
    """The default `memory_limit`. distributed has such a function, but misses nested cgroups and is slow to import."""
    limits = [psutil.virtual_memory().total]
    if cgroup := proclimits.get_memory_budget():
        limits.append(cgroup.limit)
    if sys.platform != "win32":
        import resource

        limits += resource.getrlimit(resource.RLIMIT_RSS)
    return int(min(limit for limit in limits if limit > 0) * _SHARE)


def spare_bytes() -> int:
    """What a run may take for data that it could also read again. Other programs may want memory too."""
    return int(psutil.virtual_memory().available) // 2


def cores() -> int:
    return int(dask.config.get("num_workers", None) or dask.system.CPU_COUNT)


@cache
def blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """The limit is the whole process's. Fits that overlap may end in any order, and the last restores the caller's."""
    with _changing_limits:
        limit = blas().limit(limits=count)
        if not _limits:
            _restoring.enter_context(limit)
        _limits[key := object()] = count
    try:
        yield
    finally:
        with _changing_limits:
            del _limits[key]
            if _limits:
                blas().limit(limits=next(reversed(_limits.values())))
            else:
                _restoring.close()


def blas_for(size: int) -> AbstractContextManager[None]:
    """For the algebra between passes, on matrices of this many rows.

    After each call OpenBLAS's threads spin for a tenth of a second. That takes more from the next pass than they
    save on a small problem.
    """
    return blas_threads(1) if size <= _MOST_ON_ONE_THREAD else nullcontext()


def touch_blas_workspace() -> None:
    """Run one wide product, which takes under a millisecond.

    Until then OpenBLAS's AVX2 kernels can run narrow products at a third of their speed, probably because they
    prefetch from pages of their workspace that are not mapped yet. Each thread has its own, so every task does this.
    """
    if _has_avx2_blas():
        np.ones((128, 128), np.float32) @ np.ones((128, 768), np.float32)


@cache
def _has_avx2_blas() -> bool:
    return any(each.get("architecture") in ("Haswell", "Zen") for each in blas().info())
