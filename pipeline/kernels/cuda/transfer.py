"""Copies from the host to the GPU. They run on a stream of their own, beside the arithmetic."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import cupy
import numpy as np

from pipeline.core.boxes import Array, even_slices

_PIECE_BYTES = 2**22  # pinning memory is slow, so an array passes through two small buffers in turn


@cache
def _copying() -> Any:
    return cupy.cuda.Stream(non_blocking=True)


def upload(array: Array) -> Any:
    """In the array's own type and order, and complete on return, so that the caller may overwrite it."""
    if array.ndim == 2 and abs(array.strides[0]) < abs(array.strides[1]):
        return upload(array.T).T
    dtype = array.dtype.newbyteorder("=") if array.itemsize <= 8 else np.dtype(float)
    sent, stream, cells = cupy.empty(array.shape, dtype), _copying(), _PIECE_BYTES // dtype.itemsize
    stream.wait_event(cupy.cuda.Stream.null.record())  # queued arithmetic may still use this memory's old contents
    buffers = [np.frombuffer(cupy.cuda.alloc_pinned_memory(_PIECE_BYTES), dtype, cells) for _ in range(2)]
    copied = [cupy.cuda.Event(block=True, disable_timing=True) for _ in buffers]
    flat, start = sent.reshape(-1), 0
    for number, piece in enumerate(_pieces(array, cells)):
        pinned, event = buffers[number % 2][: piece.size], copied[number % 2]
        event.synchronize()
        np.copyto(pinned.reshape(piece.shape), piece)
        flat[start : start + piece.size].set(pinned, stream)
        event.record(stream)
        start += piece.size
    for event in copied:
        event.synchronize()
    return sent


def _pieces(array: Array, cells: int) -> Iterator[Array]:
    """Views of at most so many cells, in C order."""
    if array.size == 0:
        return
    array = array.reshape(-1) if array.flags.c_contiguous else array
    if (row := array.size // len(array)) > cells:
        for each in array:
            yield from _pieces(each, cells)
    else:
        yield from (array[run] for run in even_slices(len(array), cells // row))


def put(array: Any, dtype: Any = float) -> Any:
    """Numbers that the host has worked out. Few of them go with the arithmetic's own stream, which does not wait."""
    array = np.asarray(array, dtype)
    return upload(array) if array.nbytes > _PIECE_BYTES else cupy.asarray(array)
