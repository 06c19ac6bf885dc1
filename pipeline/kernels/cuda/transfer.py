"""Copies from the host to the GPU. They run on a stream of their own, beside the arithmetic."""

import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

import cupy
import numpy as np

from pipeline.core.boxes import Array, even_slices
from pipeline.core.buffers import buffer_under
from pipeline.kernels.device import PINNED_BYTES

_PIECE_BYTES = PINNED_BYTES // 2  # an array that is not pinned passes through two such buffers in turn
_pinned: set[int] = set()


@cache
def _copying() -> Any:
    return cupy.cuda.Stream(non_blocking=True)


def as_sent(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The nearest type that a GPU has."""
    return dtype.newbyteorder("=") if dtype.itemsize <= 8 else np.dtype(float)


def upload(array: Any) -> Any:
    """In the array's own type and order. It is complete on return, so the caller may overwrite the array."""
    if not isinstance(array, np.ndarray):
        return array
    if array.ndim == 2 and _is_by_columns(array):
        return upload(array.T).T
    _copy(array, sent := cupy.empty(array.shape, as_sent(array.dtype)))
    return sent


def upload_to(place: Any, array: Array) -> None:
    if place.flags.c_contiguous and not (array.ndim == 2 and _is_by_columns(array)):
        _copy(array, place)
    else:
        place[...] = upload(array)


def put(array: Any, dtype: Any = float) -> Any:
    """Numbers that the host has worked out. A few go with the arithmetic's own stream, for which nothing waits."""
    array = np.asarray(array, dtype)
    return upload(array) if array.nbytes > _PIECE_BYTES else cupy.asarray(array)


def _is_by_columns(matrix: Array) -> bool:
    return abs(matrix.strides[0]) < abs(matrix.strides[1])


def _copy(array: Array, place: Any) -> None:
    stream = _copying()
    stream.wait_event(cupy.cuda.get_current_stream().record())  # queued arithmetic may still use what `place` held
    if array.flags.c_contiguous and array.dtype == place.dtype and (buffer := buffer_under(array)) is not None:
        _pin(buffer)
        place.set(array, stream)
        stream.record(_sleeping_event()).synchronize()
    else:
        _copy_in_pieces(array, place, stream)


def _sleeping_event() -> Any:
    """A thread that waits for it leaves its core to those that decode."""
    return cupy.cuda.Event(block=True, disable_timing=True)


def _pin(buffer: Array) -> None:
    """For as long as it lasts. The GPU then fetches each block from where it was decoded."""
    if (address := buffer.ctypes.data) not in _pinned:
        cupy.cuda.runtime.hostRegister(address, buffer.nbytes, 0)
        _pinned.add(address)
        weakref.finalize(buffer, _unpin, address)


def _unpin(address: int) -> None:
    _pinned.remove(address)
    cupy.cuda.runtime.hostUnregister(address)


def _copy_in_pieces(array: Array, place: Any, stream: Any) -> None:
    cells = _PIECE_BYTES // place.itemsize
    buffers = [np.frombuffer(cupy.cuda.alloc_pinned_memory(_PIECE_BYTES), place.dtype, cells) for _ in range(2)]
    copied = [_sleeping_event() for _ in buffers]
    flat, start = place.reshape(-1), 0
    for number, piece in enumerate(_pieces(array, cells)):
        pinned, event = buffers[number % 2][: piece.size], copied[number % 2]
        event.synchronize()
        np.copyto(pinned.reshape(piece.shape), piece)
        flat[start : start + piece.size].set(pinned, stream)
        event.record(stream)
        start += piece.size
    for event in copied:
        event.synchronize()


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
