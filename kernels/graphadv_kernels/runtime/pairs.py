"""A cheaper way to widen a long row of bf16, for sums and dot products, which do not mind the order of the lanes.

A 32-bit word holds two values. A shift gives the even one and a mask the odd one, so no value changes its lane.
For other types, and for rows that fit one register, the order stays as it is.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from graphadv_kernels.runtime.vectors import Vector, shuffled


def _has_pairs(pointer: Any, vector: Vector) -> bool:
    return pointer.dtype == types.uint16 and vector.lanes > 16


def _unchanged(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return args[1]


@intrinsic
def evens_first(typing: Any, pointer: Any, vector: Any) -> Any:
    """A vector that was just loaded from `pointer`, as its even lanes and then its odd ones, padding included."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = vector.lanes
        wide, words = ir.VectorType(ir.IntType(32), lanes), ir.VectorType(ir.IntType(32), lanes // 2)
        stored = builder.lshr(builder.bitcast(args[1], wide), wide([16] * lanes))  # LLVM cancels this with the widening
        pairs = builder.bitcast(builder.trunc(stored, ir.VectorType(ir.IntType(16), lanes)), words)
        halves = builder.shl(pairs, words([16] * words.count)), builder.and_(pairs, words([-1 << 16] * words.count))
        return builder.bitcast(shuffled(builder, *halves, [*range(lanes)]), args[1].type)

    return Vector(vector.dtype, vector.lanes)(pointer, vector), emit if _has_pairs(pointer, vector) else _unchanged


@intrinsic(prefer_literal=True)
def in_order(typing: Any, pointer: Any, vector: Any, width: Any) -> Any:
    """Undoes `evens_first` for a row of `width` values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        order = [lane // 2 + lane % 2 * vector.lanes // 2 for lane in range(vector.lanes)]
        return shuffled(builder, args[1], args[1], order)

    signature = Vector(vector.dtype, width.literal_value)(pointer, vector, width)
    return signature, emit if _has_pairs(pointer, vector) else _unchanged
