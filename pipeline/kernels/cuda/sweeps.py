"""Runs a line of CUDA C on every cell of a matrix, at the speed of the memory, whichever way the matrix is laid out.

Each thread keeps to one column and takes every n-th row of it. Neighbouring threads get neighbouring addresses.

The line may use `row`, `column`, `rows`, `columns` and the keywords that are passed with it:
- a matrix stands for its cell. One of a single column is repeated across the others;
- a vector stands for its entry in this column, and a number for itself;
- a `Whole` array is a pointer to its first entry.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

_THREADS = 1_000_000  # enough to keep the largest cards busy
_BLOCK, _WARP = 256, 32
_SHORT_COLUMN = 64  # for one thread alone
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
    #pragma unroll 4
    for (count row = lane; row < rows; row += lanes) {{ {line} }}
    {after}
}}
"""


class Whole(NamedTuple):
    array: Any


class Extent(NamedTuple):
    """Stands for the matrix of a sweep that has none."""

    shape: tuple[int, int]
    strides: tuple[int, int]


def is_by_columns(matrix: Any) -> bool:
    return bool(matrix.strides[0] < matrix.strides[1])


def empty_like(matrix: Any, dtype: Any = float) -> Any:
    """In the matrix's own order."""
    return cupy.empty(matrix.shape, dtype, order="F" if is_by_columns(matrix) else "C")


def each(line: str, like: Any, **arguments: Any) -> None:
    """`like` gives the shape, and the order to go in. No two arguments may share memory."""
    _launch(("", line, ""), like, _lanes(like), arguments)


def by_column(like: Any, sums: Sequence[str] = (), maxima: Sequence[str] = (), **arguments: Any) -> Any:
    """A row for each expression, with its sum or its largest value in each column. A maximum passes over NaN.

    Each thread's own results are joined by a further sweep, since atomic additions would round differently each run.
    """
    lanes, columns, names = _lanes(like), like.shape[1], [f"found{i}" for i in range(len(sums) + len(maxima))]
    of_sums, of_maxima = names[: len(sums)], names[len(sums) :]
    before = [f"double {name} = {'0' if name in of_sums else '-INFINITE'};" for name in names]
    line = [f"{name} += {term};" for name, term in zip(of_sums, sums, strict=True)]
    line += [f"{name} = fmax({name}, (double)({term}));" for name, term in zip(of_maxima, maxima, strict=True)]
    after = [f"results[{i} * lanes * columns + thread] = {name};" for i, name in enumerate(names)]
    results = cupy.empty((len(names), lanes * columns))
    _launch(("".join(before), "".join(line), "".join(after)), like, lanes, arguments | {"results": Whole(results)})
    if lanes == 1:
        return results
    shares = (row.reshape(columns, lanes).T if is_by_columns(like) else row.reshape(lanes, columns) for row in results)
    parts = {f"part{i}": share for i, share in enumerate(shares)}
    return by_column(parts["part0"], list(parts)[: len(sums)], list(parts)[len(sums) :], **parts)


def _lanes(like: Any) -> int:
    """The threads that share a column."""
    rows, columns = like.shape
    if rows <= _SHORT_COLUMN:
        return 1
    lanes = max(1, min(rows // 16, _THREADS // columns))
    return int(-(-lanes // _WARP) * _WARP if is_by_columns(like) else lanes)


def _launch(code: tuple[str, str, str], like: Any, lanes: int, arguments: dict[str, Any]) -> None:
    values: list[Any] = [*like.shape, lanes, int(is_by_columns(like))]
    forms = []
    for name, value in arguments.items():
        if isinstance(value, Whole):
            form, passed = "whole", [value.array]
        elif np.isscalar(value):
            form, passed = "number", [np.asarray(value, float if isinstance(value, float) else np.int64)[()]]
        else:
            sizes = zip(value.shape, value.strides, strict=True)
            steps = [stride // value.itemsize * (size > 1) for size, stride in sizes]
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
            parameters.append(f"{kind}* __restrict__ {name}_, count {name}_down, count {name}_across")
            line = f"{kind}& {name} = {name}_[row * {name}_down + column * {name}_across]; {line}"
        elif form == "vector":
            parameters.append(f"const {kind}* {name}_, count {name}_across")
            before = f"const {kind} {name} = {name}_[column * {name}_across]; {before}"
        else:
            parameters.append(f"{kind}{'* __restrict__' * (form == 'whole')} {name}")
    source = _SOURCE.format(parameters=", ".join(parameters), before=before, line=line, after=after)
    return cupy.RawKernel(source, "sweep")
