"""SIMD vectors as values in compiled code, so that a loop can keep its sums in registers.

LLVM splits a vector into as many of the CPU's registers as it takes. Nothing here checks bounds.
Importing this loads numba, so modules of loops do that only for the type checker.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from pipeline.kernels.compiled.loops import inlined
from pipeline.kernels.compiled.machine_code import LANES, REGISTER_LANES


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{lanes} x {dtype}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))  # type: ignore[no-untyped-call]


def _instruction(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function gets numba's context and its arguments' types. It returns a signature, and what emits the code."""
    return cast(Callable[..., Any], intrinsic(prefer_literal=True)(function))


def _address(context: Any, builder: Any, kind: Any, arguments: Any, vector: Vector) -> Any:
    array, index = arguments[:2]
    start = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [index]), context.get_value_type(vector).as_pointer())


def _lanes(builder: Any, first: Any, second: Any, wanted: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(wanted)), wanted))


@_instruction
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """So many values, from this place in the array's memory on."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, arguments, vector), align=1)

    return vector(array, types.intp, lanes), emit


@_instruction
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, array, arguments, vector), align=1)

    return types.void(array, types.intp, vector), emit


@_instruction
def repeat(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The value at this place in the array's memory, in every lane."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        one = builder.load(_address(context, builder, array, arguments, Vector(array.dtype, 1)), align=1)
        return _lanes(builder, one, one, [0] * vector.lanes)

    return vector(array, types.intp, lanes), emit


@_instruction
def zeros(_: Any, like: Any, lanes: Any) -> Any:
    vector = Vector(like.dtype, lanes.literal_value)
    return vector(like, lanes), lambda context, *_: context.get_constant_null(vector)


@_instruction
def converted(_: Any, vector: Any, like: Any) -> Any:
    """To the floats of this array, which are at least as wide."""
    result = Vector(like.dtype, vector.lanes)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        convert = builder.fpext
        if vector.dtype in types.integer_domain:
            convert = builder.sitofp if vector.dtype.signed else builder.uitofp
        return convert(arguments[0], context.get_value_type(result))

    return result(vector, like), emit


def _define(operation: Any, instruction: str) -> None:
    @_instruction
    def apply(_: Any, first: Any, second: Any) -> Any:
        return first(first, first), lambda _, builder, __, both: getattr(builder, instruction)(
            *both, flags=["contract"]
        )

    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) and a == b else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@_instruction
def times_row(_: Any, vector: Any, factors: Any, row: Any) -> Any:
    """Times `factors[row]`, unless they are None. The product is rounded, so that every sweep sees the same value."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if factors == types.none:
            return arguments[0]
        one = builder.load(_address(context, builder, factors, arguments[1:], Vector(factors.dtype, 1)), align=1)
        # Given no flags, numba would let it be fused with the next addition.
        return builder.fmul(arguments[0], _lanes(builder, one, one, [0] * vector.lanes), flags=["nsz"])

    return vector(vector, factors, types.intp), emit


@_instruction
def where_at_least(_: Any, value: Any, lowest: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane. NaN is not at least anything."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", *arguments[:2]), *arguments[2:])

    return then(value, value, then, then), emit


@_instruction
def add_product(_: Any, total: Any, first: Any, second: Any) -> Any:
    """`total + first * second`. A lane of integers stands for two of 16 bits, and both their products are added."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if isinstance(total.dtype, types.Float):
            return builder.fadd(arguments[0], builder.fmul(*arguments[1:], flags=["contract"]), flags=["contract"])
        halves = (list(range(start, start + REGISTER_LANES)) for start in (0, REGISTER_LANES))
        low, high = (_add_pairs(builder, *(_lanes(builder, each, each, half) for each in arguments)) for half in halves)
        return _lanes(builder, low, high, list(range(LANES)))

    return total(total, total, total), emit


def _add_pairs(builder: Any, total: Any, first: Any, second: Any) -> Any:
    """LLVM joins the two instructions into one where the CPU has VNNI."""
    shorts = ir.VectorType(ir.IntType(16), 2 * REGISTER_LANES)
    name = "llvm.x86.avx512.pmaddw.d.512" if REGISTER_LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(total.type, [shorts, shorts]), name)
    return builder.add(total, builder.call(function, [builder.bitcast(each, shorts) for each in (first, second)]))


@inlined
def add_to(array: Any, index: int, vector: Any, lanes: int) -> None:
    store(array, index, load(array, index, lanes) + converted(vector, array))


@_instruction
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring this place into the cache. It may lie beyond the array."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        address = builder.bitcast(
            _address(context, builder, array, arguments, Vector(array.dtype, 1)), cgutils.voidptr_t
        )
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # to read, near the core, as data

    return types.void(array, types.intp), emit


@_instruction
def count_ones(_: Any, word: Any) -> Any:
    return types.int64(word), lambda _, builder, __, arguments: builder.ctpop(*arguments)


@_instruction
def on_stack(_: Any, dtype: Any, size: Any) -> Any:
    """A small array, uninitialised, that lasts until the loop returns."""
    kind = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        start, itemsize = cgutils.alloca_once(builder, item, size.literal_value), context.get_abi_sizeof(item)
        start.align = 64
        shape, strides = [cgutils.intp_t(size.literal_value)], [cgutils.intp_t(itemsize)]
        context.populate_array(array, data=start, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
        return array._getvalue()

    return kind(dtype, size), emit
