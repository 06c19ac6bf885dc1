"""Work arrays that a thread reuses, because fresh pages cost a third as much as decoding into them."""

import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.boxes import Array

_thread = threading.local()


def buffer(name: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """An uninitialised array, valid until this thread asks for the same name again."""
    held: dict[str, Array] | None = getattr(_thread, "held", None)
    if held is None or np.dtype(dtype).kind not in "biuf":
        return np.empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if name not in held or held[name].size < size:
        held.pop(name, None)
        held[name] = _pages(size)
    return held[name][:size].view(dtype).reshape(shape)


def _pages(size: int) -> Array:
    """Straight from the system, so that they go back to it and not into the allocator's heap."""
    if size < 1_000_000 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(size, np.uint8)
    # With headroom, since blocks differ a little in size. Pages that are never touched take no memory.
    pages = mmap.mmap(-1, size + size // 8, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def release_free_memory() -> None:
    """glibc keeps what each thread frees, and that would count against the next phase's limit."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def hold_buffers() -> None:
    """Reuse buffers for as long as this thread lives."""
    _thread.held = {}


@contextmanager
def holding_buffers() -> Iterator[None]:
    """Reuse buffers within this block, on a thread that outlives the work."""
    before = getattr(_thread, "held", None)
    _thread.held = {} if before is None else before
    try:
        yield
    finally:
        _thread.held = before
