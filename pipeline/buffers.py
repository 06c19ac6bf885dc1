"""Work arrays that a thread reuses, because fresh pages cost a third as much as decoding into them."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from pipeline.grid import Array

_thread = threading.local()


def buffer(name: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """An uninitialised array, valid until this thread asks for the same name again."""
    held: dict[str, Array] | None = getattr(_thread, "held", None)
    if held is None or np.dtype(dtype).kind not in "biuf":
        return np.empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if name not in held or held[name].size < size:
        held.pop(name, None)
        held[name] = np.empty(size, np.uint8)
    return held[name][:size].view(dtype).reshape(shape)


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
