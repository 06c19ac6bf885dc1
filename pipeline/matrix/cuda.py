"""`device: cuda`: the kernels on an NVIDIA GPU, through CuPy.

Reading and preparing stay on the CPU's threads. Each thread has its own stream and a pinned buffer, so a
tile's transfer and products overlap with the thread's next tile and with all other threads. Products are
always in float64, so the GPU adds no rounding of its own to float32 tiles.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pipeline.errors import ResourceError, require
from pipeline.grid import Array
from pipeline.matrix.kernels import Kernel, Product, Scatter, ScatterSum, Squares, Total

RESIDENT_BYTES = 1_700_000_000  # of the host's memory, for CUDA's context and libraries
SPEED_UP = 50  # of arithmetic, over one core

_thread = threading.local()


def _cupy() -> Any:
    return require("cupy", "cuda")


def free_bytes() -> int:
    cupy = _cupy()
    try:
        return int(cupy.cuda.runtime.memGetInfo()[0]) + int(cupy.get_default_memory_pool().free_bytes())
    except RuntimeError as error:
        raise ResourceError(f"device: cuda found no usable GPU ({error}). Use device: cpu.") from None


@contextmanager
def _stream() -> Iterator[Any]:
    cupy = _cupy()
    try:
        if not hasattr(_thread, "stream"):
            _thread.stream, _thread.sent = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event(block=True)
            _thread.pinned = np.empty(0, np.uint8)
        with _thread.stream as stream:
            yield stream
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise ResourceError(f"The GPU's memory is full ({error}). Free some, or use device: cpu.") from None
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise ResourceError(f"The GPU failed ({error}). Check its driver, or use device: cpu.") from None


def _upload(tile: Array, stream: Any) -> Any:
    """In float64. Returns as soon as the tile may be overwritten."""
    cupy = _cupy()
    if tile.strides[0] < tile.strides[1]:
        return _upload(tile.T, stream).T
    _thread.sent.synchronize()
    if _thread.pinned.size < tile.nbytes:
        _thread.pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(tile.nbytes), np.uint8)
    staged = _thread.pinned[: tile.nbytes].view(tile.dtype).reshape(tile.shape)
    staged[...] = tile
    uploaded = cupy.empty(tile.shape, tile.dtype)
    uploaded.set(staged, stream)
    _thread.sent.record(stream)
    return uploaded.astype(np.float64, copy=False)


def _each_array(total: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(total, tuple):
        return type(total)(*(_each_array(each, function) for each in total))
    return None if total is None else function(total)


def _download(total: Any) -> Any:
    return _each_array(total, lambda array: array if isinstance(array, np.ndarray) else array.get(order="A"))


class OnDevice(Kernel[Total]):
    """Runs another kernel's sums on the GPU.

    With `resident`, partials stay there until the last merge. On a cluster they return to the host after
    each segment, since they travel between machines.
    """

    def __init__(self, kernel: Kernel[Total], resident: bool) -> None:
        self.kernel, self.resident, self.title = kernel, resident, kernel.title
        self._block: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OnDevice, (self.kernel, self.resident)

    def total_bytes(self, size: int) -> int:
        return self.kernel.total_bytes(size)

    def start(self, size: int) -> Total:
        cupy = _cupy()
        zeros: Any = self.kernel.start(size)  # never touched, so they take no memory
        if isinstance(zeros, ScatterSum):  # cuBLAS has no packed format
            zeros = zeros._replace(matrix=np.zeros((size, size)))
        with _stream():
            total: Total = _each_array(zeros, lambda z: cupy.zeros(z.shape, order="F" if np.isfortran(z) else "C"))
        return total

    def add(self, total: Any, tile: Array) -> None:
        if isinstance(total[0] if isinstance(total, tuple) else total, np.ndarray):
            self.kernel.add(total, tile)
            return
        cupy = _cupy()
        with _stream() as stream:
            rows = _upload(tile, stream)
            if isinstance(self.kernel, Scatter):
                total[0][...] += rows.T @ rows
            elif isinstance(self.kernel, Product):
                if self._block is None:
                    block = cupy.asarray(self.kernel.block).astype(np.float64)
                    stream.synchronize()  # other threads' streams will read it
                    self._block = block
                total[0][...] += rows.T @ (rows @ self._block)
                if total.squares is not None:
                    total.squares[...] += (rows * rows).sum(axis=0)
            else:
                total[...] = cupy.linalg.qr(cupy.vstack([total, rows]), mode="r")

    def finish(self, total: Total) -> Total:
        with _stream() as stream:
            stream.synchronize()
            finished: Total = total if self.resident else _download(total)
        return finished

    def merge(self, first: Total, second: Total) -> Total:
        if not self.resident:
            return self.kernel.merge(first, second)
        cupy = _cupy()
        with _stream() as stream:
            first, second = _each_array(first, cupy.asarray), _each_array(second, cupy.asarray)  # from checkpoints
            if isinstance(self.kernel, Scatter | Product):
                total: Total = self.kernel.merge(first, second)  # type: ignore[arg-type,assignment]
            else:
                total = cupy.asfortranarray(cupy.linalg.qr(cupy.vstack([first, second]), mode="r"))
            stream.synchronize()
        return total

    def collect(self, total: Total) -> Total:
        collected: Total = _download(total)
        if self.resident:  # each stream has a pool of its own, and this pass's threads are gone
            _cupy().get_default_memory_pool().free_all_blocks()
        return collected

    def squares(self, total: Total) -> Array | None:
        return self.kernel.squares(total)

    def scale(self, total: Total, factors: Array) -> None:
        self.kernel.scale(total, factors)


def on_device(kernel: Kernel[Total], resident: bool) -> Kernel[Total]:
    """Sums of squares alone cost less than their transfer would."""
    return kernel if isinstance(kernel, Squares) else OnDevice(kernel, resident)


class DeviceEigenproblem:
    def __init__(self, scatter: Array) -> None:
        cupy = _cupy()
        with _stream() as stream:
            self._values, self._vectors = cupy.linalg.eigh(cupy.asarray(scatter))
            stream.synchronize()

    def values(self) -> Array:
        values: Array = self._values.get()[::-1]
        return values

    def leading(self, count: int) -> tuple[Array, Array]:
        return self.values()[:count].copy(), self._vectors[:, -count:].get()[:, ::-1].copy()
