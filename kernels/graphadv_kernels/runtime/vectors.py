"""A vector type for Numba kernels, which LLVM maps onto whatever SIMD registers the CPU has.

A row of a feature matrix is one vector, so a sum over neighbours stays in registers. Widths are
compile-time constants. A vector is padded with zeros to a power of two, and the padding is never
read from memory or written to it. Vectors take the arithmetic, bit and ordering operators, with
each other or with a scalar, which is converted to the vector's type. A vector may hold several
heads, which lie side by side in memory and are each padded on their own; see `heads.py`.
"""

import math
import operator
from collections.abc import Container
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

BLOCK = 32  # elements at a time, in kernels that are not compiled for each width
_ROUNDER = 1.5 * 2**23  # adding this to an fp32 number rounds it to an integer
_REGISTER = 16  # lanes; a vector that fits takes one masked load
_I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int, heads: int = 1) -> None:
        self.dtype, self.width, self.heads = dtype, width, heads
        self.span = padded(width)  # the lanes of one head
        self.lanes = max(4, self.span * padded(heads))
        super().__init__(f"Vector({dtype}, {width}, {heads})")


def padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _call(builder: Any, name: str, result: Any, args: list[Any], **flags: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **flags)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _constant(element: Any, lanes: int, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def _mask(kind: Vector, heads: Container[int] | None = None) -> Any:
    heads = range(kind.heads) if heads is None else heads
    flags = [lane % kind.span < kind.width and lane // kind.span in heads for lane in range(kind.lanes)]
    return ir.Constant(ir.VectorType(ir.IntType(1), kind.lanes), flags)


def _broadcast(context: Any, builder: Any, value: Any, given: Any, kind: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    blank = ir.Constant(context.get_value_type(kind), ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, given, kind.dtype), _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, kind.lanes), None))


def _loaded_type(pointer: Any) -> Any:
    return types.float32 if pointer.dtype == types.uint16 else pointer.dtype


def _access(context: Any, builder: Any, kind: Vector, count: Any, access: Any) -> None:
    """Call `access(mask, shift)`. A run-time count masks only a row's last vector, as few CPUs can."""
    if kind.width < kind.span and count is None:
        for head in range(kind.heads):  # each from an address that puts it into its own lanes
            access(_mask(kind, [head]), head * (kind.width - kind.span))
        return
    if count is None:
        access(_mask(kind))
        return
    with builder.if_else(builder.icmp_signed(">=", count, count.type(kind.width))) as (whole, part):
        with whole:
            access(_mask(kind))
        with part:
            limit = _broadcast(context, builder, count, types.int64, Vector(types.int32, kind.width))
            access(builder.icmp_signed("<", ir.Constant(limit.type, [*range(kind.lanes)]), limit))


def _address(builder: Any, args: Any, shift: int, stored: Any) -> Any:
    offset = builder.add(args[1], args[1].type(shift))
    return builder.bitcast(builder.gep(args[0], [offset]), stored.as_pointer())


def _read_exactly(builder: Any, args: Any, kind: Vector, element: Any) -> Any:
    """A row with padding, by two plain loads that may overlap. Several masked ones can cost twice as much."""
    size = kind.width * kind.heads
    first = 1 << (size.bit_length() - 1)
    second = padded(size - first)
    parts = [
        builder.load(_address(builder, args, start, ir.VectorType(element, count)), align=1)
        for start, count in ((0, first), (size - second, second))
    ]
    tail = shuffled(builder, parts[1], parts[1], [lane % second for lane in range(first)])
    row = shuffled(builder, parts[0], tail, [*range(first), *range(2 * first + second - size, first + second)])
    places = [divmod(lane, kind.span) for lane in range(kind.lanes)]
    order = [head * kind.width + at if head < kind.heads and at < kind.width else size for head, at in places]
    return shuffled(builder, row, ir.Constant(row.type, None), order)


def shuffled(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """The given lanes of two vectors that are laid end to end."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _load(context: Any, builder: Any, signature: Any, args: Any, count: Any = None) -> Any:
    dtype, kind = signature.args[0].dtype, signature.return_type
    stored = ir.VectorType(context.get_value_type(dtype), kind.lanes)
    result = cgutils.alloca_once(builder, stored)
    builder.store(ir.Constant(stored, None), result)

    def read(mask: Any, shift: int = 0) -> None:
        operands = [_address(builder, args, shift, stored), _I32(1), mask, builder.load(result)]
        name = f"llvm.masked.load.{_suffix(stored)}.p0"
        builder.store(_call(builder, name, stored, operands), result)

    if count is None and kind.lanes > max(kind.width * kind.heads, _REGISTER):
        builder.store(_read_exactly(builder, args, kind, stored.element), result)
    else:
        _access(context, builder, kind, count, read)
    if dtype != types.uint16:
        return builder.load(result)
    bits = builder.zext(builder.load(result), ir.VectorType(_I32, kind.lanes))
    bits = builder.shl(bits, _constant(_I32, kind.lanes, 16))
    return builder.bitcast(bits, context.get_value_type(kind))


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def _to_bf16(context: Any, builder: Any, value: Any) -> Any:
    lanes = value.type.count
    halves = ir.VectorType(ir.IntType(16), lanes)
    if "+avx512bf16" in context.codegen().magic_tuple()[2]:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(_BFloat(), lanes)), halves)
    bits, shift = builder.bitcast(value, ir.VectorType(_I32, lanes)), _constant(_I32, lanes, 16)
    odd = builder.and_(builder.lshr(bits, shift), _constant(_I32, lanes, 1))
    bits = builder.add(builder.add(bits, _constant(_I32, lanes, 0x7FFF)), odd)
    nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(nan, _constant(_I32, lanes, 0x7FC0), builder.lshr(bits, shift)), halves)


def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    value, kind = args[2], signature.args[2]
    if signature.args[0].dtype == types.uint16:
        value = _to_bf16(context, builder, value)

    def write(mask: Any, shift: int = 0) -> None:
        name = f"llvm.masked.store.{_suffix(value.type)}.p0"
        _call(builder, name, ir.VoidType(), [value, _address(builder, args, shift, value.type), _I32(1), mask])

    _access(context, builder, kind, args[3] if len(args) > 3 else None, write)


@intrinsic(prefer_literal=True)
def load(typing: Any, pointer: Any, offset: Any, width: Any) -> Any:
    """`pointer[offset : offset + width]`, with bf16 widened to fp32."""
    return Vector(_loaded_type(pointer), width.literal_value)(pointer, types.int64, width), _load


@intrinsic
def load_like(typing: Any, pointer: Any, offset: Any, like: Any) -> Any:
    """`load` of a vector with the width and the heads of `like`."""
    return like(pointer, types.int64, like), _load


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    """Write a vector at `pointer[offset]`. bf16 rounds to the nearest even value and keeps NaN."""
    return types.void(pointer, types.int64, vector), _store


@intrinsic
def load_block(typing: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """`load` of BLOCK elements, of which only the first `count` are read."""
    signature = Vector(_loaded_type(pointer), BLOCK)(pointer, types.int64, types.int64)
    return signature, lambda *emit: _load(*emit, count=emit[3][2])  # type: ignore[misc]


@intrinsic
def store_block(typing: Any, pointer: Any, offset: Any, vector: Any, count: Any) -> Any:
    """`store` of at most `count` elements."""
    return types.void(pointer, types.int64, vector, types.int64), _store


@intrinsic(prefer_literal=True)
def zeros(typing: Any, pointer: Any, width: Any) -> Any:
    """Zeros of the type that `load(pointer, ...)` gives."""
    kind = Vector(_loaded_type(pointer), width.literal_value)
    return kind(pointer, width), lambda context, *_: ir.Constant(context.get_value_type(kind), None)


@intrinsic(prefer_literal=True)
def count_from(typing: Any, start: Any, width: Any) -> Any:
    """`start, start + 1, ...` as 32-bit unsigned integers."""
    kind = Vector(types.uint32, width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        steps = ir.Constant(context.get_value_type(kind), list(range(kind.lanes)))
        return builder.add(_broadcast(context, builder, args[0], start, kind), steps)

    return kind(start, width), emit


@intrinsic
def convert(typing: Any, vector: Any, pointer: Any) -> Any:
    """Integers in [0, 2³¹) as the floats that `pointer` holds, or such floats as its integers."""
    kind = Vector(pointer.dtype, vector.width)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, words = context.get_value_type(kind), ir.VectorType(_I32, kind.lanes)
        if isinstance(kind.dtype, types.Float):
            return builder.sitofp(builder.zext(args[0], words), result)
        return builder.trunc(builder.fptosi(args[0], words), result)

    return kind(vector, pointer), emit


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of a vector's elements, in an order that is fixed at compile time."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.select(_mask(vector), args[0], ir.Constant(args[0].type, None))
        element = value.type.element
        name = f"llvm.vector.reduce.fadd.{_suffix(value.type)}"
        flags = ("reassoc", "contract", "nsz")
        return _call(builder, name, element, [element(-0.0), value], fastmath=flags)

    return vector.dtype(vector), emit


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    """The largest element of a vector that has no NaN and no padding."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fmax.{_suffix(args[0].type)}"
        return _call(builder, name, args[0].type.element, [args[0]], fastmath=("nnan",))

    return vector.dtype(vector), emit


@intrinsic
def exp(typing: Any, vector: Any) -> Any:
    """eˣ for x ≤ 80. In fp32 it is 2ⁿ times a polynomial, as libm would take one element at a time."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, kind = args[0], args[0].type
        if vector.dtype == types.float64:
            return _call(builder, f"llvm.exp.{_suffix(kind)}", kind, [x])

        def fma(a: Any, b: Any, c: Any) -> Any:
            operands = [_constant(kind.element, kind.count, v) if isinstance(v, float) else v for v in (a, b, c)]
            return _call(builder, f"llvm.fmuladd.{_suffix(kind)}", kind, operands)

        vanishes = builder.fcmp_ordered("<", x, _constant(kind.element, kind.count, -80.0))
        shifted = fma(x, 1 / math.log(2), _ROUNDER + 127)  # n + 127 lands in the lowest bits
        n = builder.fsub(shifted, _constant(kind.element, kind.count, _ROUNDER + 127))
        rest = fma(n, 0.693359375 - math.log(2), fma(n, -0.693359375, x))
        series: Any = 1 / math.factorial(7)
        for degree in reversed(range(7)):
            series = fma(series, rest, 1 / math.factorial(degree))
        power = builder.shl(builder.bitcast(shifted, ir.VectorType(_I32, kind.count)), _constant(_I32, kind.count, 23))
        return builder.select(vanishes, ir.Constant(kind, None), builder.fmul(series, builder.bitcast(power, kind)))

    return vector(vector), emit


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """Element by element, `chosen if condition else other`. Scalars work too, without a branch."""
    kind = chosen if isinstance(chosen, Vector) else other
    if not isinstance(kind, Vector):
        return kind(types.boolean, kind, kind), lambda _, builder, __, args: builder.select(*args)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _broadcast(context, builder, args[1], chosen, kind)
        return builder.select(args[0], first, _broadcast(context, builder, args[2], other, kind))

    return kind(condition, chosen, other), emit


def _prefetcher(locality: int) -> Any:
    @intrinsic(prefer_literal=True)
    def prefetch(typing: Any, pointer: Any, offset: Any, width: Any) -> Any:
        """Ask for the lines of `pointer[offset : offset + width]`. A vector stands for its size."""
        size = pointer.dtype.bitwidth // 8
        span = (width.width * width.heads if isinstance(width, Vector) else width.literal_value) * size
        starts = [*range(0, span, 64)] + ([span - size] if (span - 1) % 64 >= math.gcd(span, 64) else [])

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            base = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
            for start in starts:
                operands = [builder.gep(base, [_I32(start)]), _I32(0), _I32(locality), _I32(1)]
                _call(builder, "llvm.prefetch.p0", ir.VoidType(), operands)

        return types.void(pointer, types.int64, width), emit

    return prefetch


prefetch = _prefetcher(2)  # into L2, which can wait for far more lines at once than L1
prefetch_near = _prefetcher(3)  # into L1, for lines that some cache holds already


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, number: Any, count: Any) -> Any:
    """A pointer to room for `count` values of the type of `number`, which lasts until the kernel returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Numba would fill an array type with zeros, which takes LLVM minutes for a large one.
        room = cgutils.alloca_once(builder, args[0].type, count.literal_value)
        room.align = 64
        return room

    return types.CPointer(number)(number, count), emit


@intrinsic
def given(typing: Any, pointer: Any) -> Any:
    """Whether the caller passed a tensor for this argument, rather than None."""
    return types.boolean(pointer), lambda _, builder, __, args: cgutils.is_not_null(builder, args[0])


def _define(operation: Any, on_floats: str, on_integers: str) -> None:
    compares = on_floats in ("<", ">", "<=", ">=", "==")

    @type_callable(operation)
    def infer(context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            kind = left if isinstance(left, Vector) else right
            if isinstance(kind, Vector):
                return Vector(types.boolean, kind.width, kind.heads) if compares else kind
            return None

        return result

    @lower_builtin(operation, Vector, Vector)
    @lower_builtin(operation, Vector, types.Number)
    @lower_builtin(operation, types.Number, Vector)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = next(arg for arg in signature.args if isinstance(arg, Vector))
        pairs = zip(args, signature.args, strict=True)
        left, right = (_broadcast(context, builder, *pair, kind) for pair in pairs)
        floats = isinstance(kind.dtype, types.Float)
        if compares:
            compare = builder.fcmp_ordered if floats else builder.icmp_unsigned
            return compare(on_floats, left, right)
        if floats:
            return getattr(builder, on_floats)(left, right, flags=("contract",))
        return getattr(builder, on_integers)(left, right)


for _row in (
    (operator.add, "fadd", "add"),
    (operator.iadd, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", ""),
    (operator.xor, "", "xor"),
    (operator.and_, "", "and_"),
    (operator.rshift, "", "lshr"),
    (operator.lt, "<", ""),
    (operator.gt, ">", ""),
    (operator.le, "<=", ""),
    (operator.ge, ">=", ""),
    (operator.eq, "==", ""),
):
    _define(*_row)
