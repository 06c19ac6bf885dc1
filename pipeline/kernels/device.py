"""Where a pass keeps its tiles and does its arithmetic."""

from typing import Any, Generic

import numpy as np

from pipeline.core.boxes import Array
from pipeline.kernels.totals import Kernel, Total


class Summing(Generic[Total]):
    """A kernel's total, while one fold adds to it."""

    def __init__(self, kernel: Kernel[Total], size: int) -> None:
        self._kernel, self._total = kernel, kernel.start(size)

    def add(self, rows: Any) -> None:
        self._kernel.add(self._total, rows)

    def on_host(self) -> Total:
        return self._total


class Device:
    """The host itself, where nothing has to be moved. `kernels.cuda.device` has the other one."""

    def put(self, array: Array) -> Any:
        """The array as a tile's operand can be multiplied by it."""
        return array

    def get(self, array: Any) -> Array:
        return np.asarray(array)

    def zeros(self, shape: tuple[int, ...]) -> Any:
        return np.zeros(shape)

    def summing(self, kernel: Kernel[Total], size: int) -> Summing[Total]:
        return Summing(kernel, size)
