"""From a loop to object code that needs nothing but the C library."""

from collections.abc import Iterator
from functools import cache
from itertools import count
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding as llvm
from numba import types
from numba.extending import intrinsic

from pipeline.errors import SettingsError
from pipeline.kernels.compiled import machine_code, vectors
from pipeline.kernels.compiled.loops import ArrayKind, Loop, TupleKind

# Without numba's runtime, code can neither allocate nor count references.
_ALONE: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
_SCALARS = {None: types.none, bool: types.boolean, int: types.int64, float: types.float64}


def object_code(loop: Loop, kind: TupleKind) -> bytes:
    """Its entry follows numba's own calling convention, with one argument: the address of the words."""
    if vars(numba.config)["DISABLE_JIT"]:
        raise SettingsError("NUMBA_DISABLE_JIT is set, but a job of this size needs compiled kernels. Unset it.")
    function, arguments = _dispatcher(loop), _unpacking(_type_of(kind))
    entry: Any = numba.njit(**_ALONE)(lambda words: function(*arguments(words)))
    entry.compile((types.CPointer(types.int64),))
    (compiled,) = entry.overloads.values()
    module = llvm.parse_assembly(entry.inspect_llvm(*entry.signatures))
    for each in module.functions:
        if each.name == compiled.fndesc.mangled_name:
            each.name = machine_code.ENTRY
    return bytes(machine_code.target_machine(*compiled.library.codegen.magic_tuple()[1:]).emit_object(module))


@cache
def _dispatcher(loop: Loop) -> Any:
    """Of a copy of the function, in which other loops and the names in `vectors` are numba's."""
    function = loop.function
    names = vars(vectors) | function.__globals__
    names |= {
        name: _dispatcher(names[name]) for name in function.__code__.co_names if isinstance(names.get(name), Loop)
    }
    return numba.njit(**_ALONE, **loop.options)(FunctionType(function.__code__, names))


def _type_of(kind: Any) -> Any:
    if isinstance(kind, ArrayKind):
        layout: Any = "C" if kind.contiguous else "A"
        return types.Array(
            numba.from_dtype(kind.dtype), kind.ndim, layout, readonly=not kind.writeable, aligned=kind.aligned
        )
    if isinstance(kind, TupleKind):
        return types.BaseTuple.from_types([_type_of(each) for each in kind.items], kind.form)
    return _SCALARS[kind]


def _unpacking(arguments: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, pointers: Any) -> Any:
        words = (builder.load(builder.gep(pointers[0], [context.get_constant(types.intp, i)])) for i in count())
        return _unpacked(context, builder, arguments, words)

    return intrinsic(lambda _, words: (arguments(words), emit))


def _unpacked(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    """It undoes `loops._flatten`."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder)
        start = builder.inttoptr(next(words), array.data.type)
        shape, strides = ([next(words) for _ in range(kind.ndim)] for _ in range(2))
        itemsize = context.get_abi_sizeof(context.get_data_type(kind.dtype))
        context.populate_array(array, data=start, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
        return array._getvalue()
    if items := getattr(kind, "types", None):
        return context.make_tuple(builder, kind, [_unpacked(context, builder, each, words) for each in items])
    if kind == types.none:
        return context.get_dummy_value()
    if kind == types.float64:
        return builder.bitcast(next(words), context.get_value_type(kind))
    return context.cast(builder, next(words), types.int64, kind)
