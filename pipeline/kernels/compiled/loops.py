"""Functions that run as machine code, without the GIL.

numba takes half a second to load, which is a large part of many fits. So it only compiles, and later runs call the
cached code without it. A loop therefore cannot allocate, and it gets the names in `vectors` only when it is compiled.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from pipeline.kernels.compiled import machine_code

Function = TypeVar("Function", bound=Callable[..., Any])

_loading = threading.Lock()


class ArrayKind(NamedTuple):
    dtype: np.dtype[Any]
    ndim: int
    contiguous: bool
    writeable: bool
    aligned: bool


class TupleKind(NamedTuple):
    form: type
    items: tuple[Any, ...]


def _flatten(value: Any, words: list[int]) -> Any:
    """Append the value's words, and return its kind. An array's words are its address, shape and strides."""
    if isinstance(value, np.ndarray):
        words += (value.ctypes.data, *value.shape, *value.strides)
        flags = value.flags
        return ArrayKind(value.dtype, value.ndim, flags.c_contiguous, flags.writeable, flags.aligned)
    if isinstance(value, tuple):
        return TupleKind(type(value), tuple([_flatten(each, words) for each in value]))
    if value is None:
        return None
    if isinstance(value, float):
        words.append(int(np.float64(value).view(np.int64)))
        return float
    if isinstance(value, bool | np.bool_):
        words.append(int(value))
        return bool
    words.append(value.__index__())
    return int


class Loop:
    """It is compiled anew for each kind of arguments. It returns an integer, which is 0 for False and None."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.function, self.options = function, options
        self._entries: dict[TupleKind, machine_code.Entry] = {}

    def __call__(self, *arguments: Any) -> int:
        words: list[int] = []
        kind = _flatten(arguments, words)
        entry, result = self._entries.get(kind) or self._load(kind), ctypes.c_int64()
        if entry(ctypes.byref(result), ctypes.byref(ctypes.c_void_p()), (ctypes.c_int64 * len(words))(*words)):
            raise RuntimeError(f"The compiled loop {self.function.__name__} raised an error.")
        return result.value

    def _load(self, kind: TupleKind) -> machine_code.Entry:
        def compile_it() -> bytes:
            from pipeline.kernels.compiled.compiler import object_code

            return object_code(self, kind)

        with _loading:
            if kind not in self._entries:
                name = f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"
                self._entries[kind] = machine_code.load(machine_code.cached(name, repr(kind), compile_it))
        return self._entries[kind]


def compiled(function: Function) -> Function:
    """NaN and infinity keep their meaning."""
    return cast(Function, Loop(function, fastmath={"contract", "nsz"}))


def compiled_sums(function: Function) -> Function:
    """Like `compiled`, and its sums may be reordered, which lets them run in vectors."""
    return cast(Function, Loop(function, fastmath={"contract", "nsz", "reassoc"}))


def inlined(function: Function) -> Function:
    """For other loops to call. Its arguments may be vectors."""
    return cast(Function, Loop(function, inline="always"))
