"""LAPACK through ctypes, because SciPy's wrappers for these routines hold the GIL."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import cython_lapack

from pipeline.core.boxes import Array, even_slices

_REFLECTORS = 32  # applied at once


@cache
def _routine(name: str) -> Callable[..., None]:
    capsule = cython_lapack.__pyx_capi__[name]
    pointer, thing, text = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    signature = ctypes.PYFUNCTYPE(text, thing)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = ctypes.PYFUNCTYPE(pointer, thing, text)(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None)(address)


def _call(name: str, *arguments: int | bytes | Array) -> None:
    """Only a wrong argument makes these routines fail, and LAPACK itself reports that."""

    def passed(each: int | bytes | Array) -> object:
        if isinstance(each, np.ndarray):
            return ctypes.c_void_p(each.ctypes.data)
        return each if isinstance(each, bytes) else ctypes.byref(ctypes.c_int(each))

    _routine(name)(*map(passed, arguments))


def packed_size(size: int) -> int:
    """Of a symmetric matrix in LAPACK's rectangular full packed format: half the memory, at full speed."""
    return size * (size + 1) // 2


def packed_scatter(rows: Array, out: Array, add: bool) -> None:
    """Set the packed matrix `out` to rowsᵀ @ rows, or add that to it."""
    rows = rows if rows.flags.f_contiguous else np.ascontiguousarray(rows)
    count, size = rows.shape
    assert out.dtype == rows.dtype and out.shape == (packed_size(size),)
    layout, stride = (b"T", count) if rows.flags.f_contiguous else (b"N", size)
    name, one, keep = "ssfrk" if rows.itemsize == 4 else "dsfrk", np.ones(1, rows.dtype), np.array([add], rows.dtype)
    _call(name, b"N", b"L", layout, size, count, one, rows, stride, keep, out)


def packed_diagonal(packed: Array, size: int) -> Array:
    rectangle = packed.reshape(-1, (size + 1) // 2, order="F")
    if size % 2:
        return np.concatenate([rectangle.diagonal(), rectangle.diagonal(1)])
    return np.concatenate([rectangle.diagonal(-1), rectangle.diagonal()])


def unpacked(packed: Array, size: int) -> Array:
    full = np.zeros((size, size))  # LAPACK's lower triangle is NumPy's upper one
    _call("dtfttr", b"N", b"L", size, packed, full, size, 0)
    for run in even_slices(size, 128):
        full[run.stop :, run] = full[run, run.stop :].T
        full[run, run] += np.triu(full[run, run], 1).T
    return full


def absorb_rows(triangle: Array, rows: Array, rows_are_triangular: bool = False) -> None:
    """Replace `triangle` by the R factor of itself stacked on `rows`, which is destroyed."""
    assert all(each.flags.f_contiguous and each.dtype == np.float64 for each in (triangle, rows))
    count, size = rows.shape
    block = min(_REFLECTORS, size)
    reflectors, work = np.empty(block * size), np.empty(block * size)
    trapezoid = count if rows_are_triangular else 0
    _call("dtpqrt", count, size, trapezoid, block, triangle, size, rows, count, reflectors, block, work, 0)
