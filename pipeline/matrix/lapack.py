"""LAPACK through ctypes, because SciPy's wrappers for these routines hold the GIL."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import cython_lapack

from pipeline.grid import Array

_REFLECTORS = 32  # applied at once


@cache
def _routine(name: str) -> Callable[..., None]:
    capsule = cython_lapack.__pyx_capi__[name]
    pointer, thing, text = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    signature = ctypes.PYFUNCTYPE(text, thing)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = ctypes.PYFUNCTYPE(pointer, thing, text)(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None)(address)


def _call(name: str, *arguments: int | Array) -> None:
    info = ctypes.c_int()
    passed = (
        ctypes.byref(ctypes.c_int(each)) if isinstance(each, int) else ctypes.c_void_p(each.ctypes.data)
        for each in arguments
    )
    _routine(name)(*passed, ctypes.byref(info))
    if info.value:
        raise np.linalg.LinAlgError(f"{name} failed with info = {info.value}")


def absorb_rows(triangle: Array, rows: Array, rows_are_triangular: bool = False) -> None:
    """Replace `triangle` by the R factor of itself stacked on `rows`, which is destroyed."""
    assert all(each.flags.f_contiguous and each.dtype == np.float64 for each in (triangle, rows))
    count, size = rows.shape
    block = min(_REFLECTORS, size)
    reflectors, work = np.empty(block * size), np.empty(block * size)
    trapezoid = count if rows_are_triangular else 0
    _call("dtpqrt", count, size, trapezoid, block, triangle, size, rows, count, reflectors, block, work)
