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
from pipeline.kernels.compiled.machine_code import REGISTER_LANES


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


def _repeated(context: Any, builder: Any, array: Any, arguments: Any, lanes: int, ahead: int = 0) -> Any:
    place = builder.add(arguments[1], cgutils.intp_t(ahead))
    one = builder.load(_address(context, builder, array, (arguments[0], place), Vector(array.dtype, 1)), align=1)
    return _lanes(builder, one, one, [0] * lanes)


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
        return _repeated(context, builder, array, arguments, vector.lanes)

    return vector(array, types.intp, lanes), emit


@_instruction
def zeros(_: Any, like: Any, lanes: Any) -> Any:
    vector = Vector(like.dtype, lanes.literal_value)
    return vector(like, lanes), lambda context, *_: context.get_constant_null(vector)


@_instruction
def converted(_: Any, vector: Any, like: Any) -> Any:
    """To the floats of this array. A vector that has its type already stays as it is."""
    result = Vector(like.dtype, vector.lanes)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        convert = builder.fpext if like.dtype.bitwidth >= vector.dtype.bitwidth else builder.fptrunc
        if vector.dtype in types.integer_domain:
            convert = builder.sitofp if vector.dtype.signed else builder.uitofp
        return convert(arguments[0], context.get_value_type(result))

    return result(vector, like), emit


def _define(operation: Any, instruction: str) -> None:
    """Lane by lane. The second operand may be one integer. Integers wrap around."""

    @_instruction
    def apply(_: Any, first: Any, second: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            vector, other = arguments
            if second != first:
                one = builder.insert_element(
                    vector, context.cast(builder, other, second, first.dtype), cgutils.int32_t(0)
                )
                other = _lanes(builder, one, one, [0] * first.lanes)
            if isinstance(first.dtype, types.Float):
                return getattr(builder, f"f{instruction}")(vector, other, flags=["contract"])
            return getattr(builder, instruction)(vector, other)

        return first(first, second), emit

    def implement(a: Any, b: Any) -> Any:
        return (
            (lambda a, b: apply(a, b)) if isinstance(a, Vector) and (a == b or isinstance(b, types.Integer)) else None
        )

    implement.__annotations__ = {}  # numba wants the same signature as the lambda's
    overload(operation)(implement)


_define(operator.add, "add")
_define(operator.sub, "sub")
_define(operator.mul, "mul")
_define(operator.and_, "and_")
_define(operator.or_, "or_")
_define(operator.xor, "xor")
_define(operator.lshift, "shl")
_define(operator.rshift, "lshr")


@_instruction
def times_row(_: Any, vector: Any, factors: Any, row: Any) -> Any:
    """Times `factors[row]`, unless they are None. The product is rounded, so that every sweep sees the same value."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if factors == types.none:
            return arguments[0]
        factor = _repeated(context, builder, factors, arguments[1:], vector.lanes)
        # Given no flags, numba would let it be fused with the next addition.
        return builder.fmul(arguments[0], factor, flags=["nsz"])

    return vector(vector, factors, types.intp), emit


@_instruction
def where_at_least(_: Any, value: Any, lowest: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane. NaN is not at least anything."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", *arguments[:2]), *arguments[2:])

    return then(value, value, then, then), emit


def _registers(builder: Any, vector: Any, lanes: int = REGISTER_LANES) -> list[Any]:
    return [_lanes(builder, vector, vector, list(range(i, i + lanes))) for i in range(0, vector.type.count, lanes)]


def _joined(builder: Any, registers: list[Any]) -> Any:
    while len(registers) > 1:
        pairs = zip(registers[::2], registers[1::2], strict=True)
        registers = [_lanes(builder, a, b, list(range(2 * a.type.count))) for a, b in pairs]
    return registers[0]


@_instruction
def add_products(_: Any, total: Any, first: Any, second: Any) -> Any:
    """Lane by lane. An int32 stands for two integers of 16 bits and a uint32 for four bytes, which all count."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        operands = zip(*(_registers(builder, each) for each in arguments), strict=True)
        return _joined(builder, [_add_products(builder, total.dtype, *each) for each in operands])

    return total(total, total, total), emit


@_instruction
def add_outer_product(_: Any, total: Any, array: Any, index: Any, vector: Any) -> Any:
    """`total` is several rows as long as the vector. Each gains the vector times a value, from this place on."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        lanes = min(REGISTER_LANES, vector.lanes)
        sums, columns = _registers(builder, arguments[0], lanes), _registers(builder, arguments[3], lanes)
        for i in range(len(sums)):
            row = _repeated(context, builder, array, arguments[1:3], lanes, i // len(columns))
            sums[i] = _add_products(builder, total.dtype, sums[i], columns[i % len(columns)], row)
        return _joined(builder, sums)

    return total(total, array, types.intp, vector), emit


@_instruction
def add_paired_product(
    _: Any, total: Any, array: Any, index: Any, next_index: Any, vector: Any, next_vector: Any
) -> Any:
    """Two of those outer products in one, as in `winograd`: each row gains (x₀ + y₁)(x₁ + y₀)."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        sums, first, second = (_registers(builder, arguments[i]) for i in (0, 4, 5))
        for i in range(len(sums)):
            row, column = divmod(i, len(first))
            x = [_repeated(context, builder, array, (arguments[1], k), REGISTER_LANES, row) for k in arguments[2:4]]
            pair = _added(builder, total.dtype, x[0], second[column]), _added(builder, total.dtype, x[1], first[column])
            sums[i] = _add_products(builder, total.dtype, sums[i], *pair)
        return _joined(builder, sums)

    return total(total, array, types.intp, types.intp, vector, vector), emit


def _shorts(builder: Any, register: Any) -> Any:
    return builder.bitcast(register, ir.VectorType(ir.IntType(16), 2 * REGISTER_LANES))


def _added(builder: Any, dtype: Any, first: Any, second: Any) -> Any:
    if isinstance(dtype, types.Float):
        return builder.fadd(first, second, flags=["nsz"])
    return builder.bitcast(builder.add(_shorts(builder, first), _shorts(builder, second)), first.type)


def _add_products(builder: Any, dtype: Any, total: Any, first: Any, second: Any) -> Any:
    def call(name: str, *operands: Any) -> Any:
        kind = ir.FunctionType(total.type, [each.type for each in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}"), operands)

    if isinstance(dtype, types.Float):
        return builder.fadd(total, builder.fmul(first, second, flags=["contract"]), flags=["contract"])
    if dtype == types.uint32:  # the second's bytes are signed
        return call(f"avx512.vpdpbusd.{32 * REGISTER_LANES}", total, first, second)
    shorts = _shorts(builder, first), _shorts(builder, second)
    # LLVM joins these two instructions into one where the CPU has VNNI.
    return builder.add(total, call("avx512.pmaddw.d.512" if REGISTER_LANES == 16 else "avx2.pmadd.wd", *shorts))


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
def bit_length(_: Any, vector: Any) -> Any:
    """Of the largest of these unsigned integers."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        (whole,), bits = arguments, vector.dtype.bitwidth
        kind, name = ir.FunctionType(whole.type.element, [whole.type]), f"llvm.vector.reduce.or.v{vector.lanes}i{bits}"
        used = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [whole])
        leading = context.cast(builder, builder.ctlz(used, cgutils.false_bit), vector.dtype, types.intp)
        return builder.sub(cgutils.intp_t(bits), leading)

    return types.intp(vector), emit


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
