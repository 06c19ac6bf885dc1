"""Runs a line of CUDA C on every cell of a matrix, at the speed of the memory, whichever way the matrix is laid out.

Each thread keeps to one column and takes every n-th row of it. Neighbouring threads get neighbouring addresses.
CuPy's own reductions are several times slower along one of the two axes.

The line may use `row`, `column` and the keywords that are passed with it:
- a matrix stands for its cell. One of a single column is repeated across the others;
- a vector stands for its entry in this column, and a number for itself;
- a `Whole` array is a pointer to its first entry.
"""

from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

_THREADS = 400_000  # enough to keep the largest cards busy
_BLOCK, _WARP = 256, 32
_C_TYPES = {"b1": "bool", "f4": "float", "f8": "double"} | {
    f"{kind}{size}": f"{sign} {name}"
    for kind, sign in (("i", "signed"), ("u", "unsigned"))
    for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long long"))
}
_SOURCE = """
typedef long long count;
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)
extern "C" __global__ void sweep(count rows, count columns, count lanes, count by_columns, {parameters}) {{
    count thread = (count)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= lanes * columns) return;
    count column = by_columns ? thread / lanes : thread % columns;
    count lane = by_columns ? thread % lanes : thread / columns;
    {before}
    for (count row = lane; row < rows; row += lanes) {{ {line} }}
    {after}
}}
"""


class Whole(NamedTuple):
    array: Any


def is_by_columns(matrix: Any) -> bool:
    return bool(0 < matrix.strides[0] < matrix.strides[1])


def empty_like(matrix: Any, dtype: Any = float) -> Any:
    """In the matrix's own order."""
    return cupy.empty(matrix.shape, dtype, order="F" if is_by_columns(matrix) else "C")


def each(line: str, like: Any, **arguments: Any) -> None:
    """`like` gives the shape, and the order to go in."""
    _launch(("", line, ""), like, _lanes(like), arguments)


def column_sums(expression: str, like: Any, **arguments: Any) -> Any:
    return _by_lane("0", f"found += {expression};", like, arguments).sum(axis=0)


def column_maxima(expression: str, like: Any, **arguments: Any) -> Any:
    """NaN is passed over."""
    return _by_lane("-INFINITE", f"found = fmax(found, (double)({expression}));", like, arguments).max(axis=0)


def _by_lane(start: str, line: str, like: Any, arguments: dict[str, Any]) -> Any:
    """Each thread's own result. They are joined afterwards, since atomic additions would round differently each run."""
    lanes = _lanes(like)
    results = cupy.empty((lanes, like.shape[1]), float, order="F" if is_by_columns(like) else "C")
    code = (f"double found = {start};", line, "results[thread] = found;")
    _launch(code, like, lanes, arguments | {"results": Whole(results)})
    return results


def _lanes(like: Any) -> int:
    """The threads that share a column."""
    rows, columns = like.shape
    lanes = max(1, min(rows // 8, _THREADS // columns))
    return int(-(-lanes // _WARP) * _WARP if is_by_columns(like) else lanes)


def _launch(code: tuple[str, str, str], like: Any, lanes: int, arguments: dict[str, Any]) -> None:
    values, forms = list(map(np.int64, (*like.shape, lanes, is_by_columns(like)))), []
    for name, value in arguments.items():
        passed: list[Any]
        if isinstance(value, Whole):
            form, passed = "whole", [value.array]
        elif np.isscalar(value):
            form, passed = "number", [np.float64(value)]  # type: ignore[arg-type]
        else:
            sizes = zip(value.shape, value.strides, strict=True)
            steps = [np.int64(stride // value.itemsize * (size > 1)) for size, stride in sizes]
            form, passed = "matrix" if value.ndim == 2 else "vector", [value, *steps]
        forms.append((name, form, passed[0].dtype.str[1:]))
        values += passed
    _compiled(code, tuple(forms))((-(-lanes * like.shape[1] // _BLOCK),), (_BLOCK,), tuple(values))


@cache
def _compiled(code: tuple[str, str, str], forms: tuple[tuple[str, str, str], ...]) -> Any:
    (before, line, after), parameters = code, []
    for name, form, dtype in forms:
        kind = _C_TYPES[dtype]
        if form == "matrix":
            parameters.append(f"{kind}* {name}_, count {name}_down, count {name}_across")
            line = f"{kind}& {name} = {name}_[row * {name}_down + column * {name}_across]; {line}"
        elif form == "vector":
            parameters.append(f"const {kind}* {name}_, count {name}_across")
            before = f"const {kind} {name} = {name}_[column * {name}_across]; {before}"
        else:
            parameters.append(f"{kind}{'*' * (form == 'whole')} {name}")
    source = _SOURCE.format(parameters=", ".join(parameters), before=before, line=line, after=after)
    return cupy.RawKernel(source, "sweep")
