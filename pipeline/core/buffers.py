"""Work arrays that a thread reuses. Fresh memory for every block would add a third to the time of decoding it."""

import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.boxes import Array

CACHE_LINE = 64
_thread = threading.local()


def buffer(name: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """An uninitialised array, valid until this thread asks for the same name again."""
    held: dict[str, Array] | None = getattr(_thread, "held", None)
    if held is None or np.dtype(dtype).kind not in "biuf":
        return np.empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if name not in held or held[name].size < size:
        held.pop(name, None)
        held[name] = pages(size)
    return held[name][:size].view(dtype).reshape(shape)


def buffer_under(array: Array) -> Array | None:
    """The bytes that this thread holds for reuse, if the array lies in some."""
    return next((each for each in (getattr(_thread, "held", None) or {}).values() if each is array.base), None)


def aligned(memory: Array, size: int) -> Array:
    """So many of these bytes, from the start of a cache line. A vector that straddles two loads at half the speed."""
    start: int = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


def pages(size: int) -> Array:
    """Large buffers are mapped directly, so that freeing one returns it to the system and not to malloc's heap."""
    if size < 1_000_000 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned(np.empty(size + CACHE_LINE, np.uint8), size)
    # With headroom, since blocks differ a little in size. Pages that are never touched take no memory.
    mapped = mmap.mmap(-1, size + size // 8, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapped, np.uint8)


def release_free_memory() -> None:
    """glibc holds on to memory that threads have freed, and it would count against `memory_limit` later."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def hold_buffers(hold: bool = True) -> None:
    """Make this thread reuse its buffers from now on, or with False, free them and stop."""
    _thread.held = {} if hold else None
