"""Three LAPACK routines, called through ctypes because SciPy's Python wrappers for them hold the GIL.

Their addresses come from `__pyx_capi__`, which is a detail of Cython and may go away. The wrappers then give the
same results, but one thread at a time.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import cython_lapack, lapack

from pipeline.core.boxes import Array, even_slices

_REFLECTORS = 32  # Householder reflections that are applied as one block


def _has_address(name: str) -> bool:
    return name in getattr(cython_lapack, "__pyx_capi__", ())


@cache
def _routine(name: str) -> Callable[..., None]:
    capsule = cython_lapack.__pyx_capi__[name]
    pointer, thing, text = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    signature = ctypes.PYFUNCTYPE(text, thing)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = ctypes.PYFUNCTYPE(pointer, thing, text)(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None)(address)


def _call(name: str, *arguments: int | bytes | Array) -> None:
    """The status is not read: only a wrong argument makes these routines fail, and LAPACK prints that itself."""

    def passed(each: int | bytes | Array) -> object:
        if isinstance(each, np.ndarray):
            return ctypes.c_void_p(each.ctypes.data)
        return each if isinstance(each, bytes) else ctypes.byref(ctypes.c_int(each))

    _routine(name)(*map(passed, arguments))


def packed_size(size: int) -> int:
    """The length of a symmetric matrix in LAPACK's rectangular full packed format: half the memory, at full speed."""
    return size * (size + 1) // 2


def packed_scatter(rows: Array, out: Array, add: bool) -> None:
    """Set the packed matrix `out` to rowsᵀ @ rows, or add that to it."""
    rows = rows if rows.flags.f_contiguous else np.ascontiguousarray(rows)
    count, size = rows.shape
    assert out.dtype == rows.dtype and out.shape == (packed_size(size),)
    layout, matrix = (b"T", rows) if rows.flags.f_contiguous else (b"N", rows.T)
    name = "ssfrk" if rows.itemsize == 4 else "dsfrk"
    if _has_address(name):
        one, keep = np.ones(1, rows.dtype), np.array([add], rows.dtype)
        _call(name, b"N", b"L", layout, size, count, one, matrix, len(matrix), keep, out)
    else:
        out[:] = getattr(lapack, name)(size, count, 1, matrix, add, out, uplo=b"L", trans=layout, overwrite_c=True)


def packed(symmetric: Array) -> Array:
    return np.asarray(lapack.dtrttf(symmetric, uplo=b"L")[0])


def packed_diagonal(packed: Array, size: int) -> Array:
    rectangle = packed.reshape(-1, (size + 1) // 2, order="F")
    if size % 2:
        return np.concatenate([rectangle.diagonal(), rectangle.diagonal(1)])
    return np.concatenate([rectangle.diagonal(-1), rectangle.diagonal()])


def unpacked(packed: Array, size: int) -> Array:
    if _has_address("dtfttr"):
        full = np.zeros((size, size))  # LAPACK's lower triangle is NumPy's upper one
        _call("dtfttr", b"N", b"L", size, packed, full, size, 0)
    else:
        full = lapack.dtfttr(size, packed, uplo=b"L")[0].T
    for run in even_slices(size, 128):  # mirror the triangle in strips, which needs no second matrix
        full[run.stop :, run] = full[run, run.stop :].T
        full[run, run] += np.triu(full[run, run], 1).T
    return full


def absorb_rows(triangle: Array, rows: Array, rows_are_triangular: bool = False) -> None:
    """Replace `triangle` by the R factor of itself stacked on `rows`, which is destroyed."""
    assert all(each.flags.f_contiguous and each.dtype == np.float64 for each in (triangle, rows))
    count, size = rows.shape
    block, trapezoid = min(_REFLECTORS, size), count if rows_are_triangular else 0
    if _has_address("dtpqrt"):
        reflectors, work = np.empty(block * size), np.empty(block * size)
        _call("dtpqrt", count, size, trapezoid, block, triangle, size, rows, count, reflectors, block, work, 0)
    else:
        triangle[...] = lapack.dtpqrt(trapezoid, block, triangle, rows, overwrite_a=True, overwrite_b=True)[0]
