"""Vectors with several heads, and the moves between a head's elements and one number for each head."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from graphadv_kernels.runtime.vectors import Vector, padded, shuffled


def _pick(builder: Any, value: Any, lanes: Iterable[int]) -> Any:
    return shuffled(builder, value, value, list(lanes))


@intrinsic(prefer_literal=True)
def zero_heads(typing: Any, number: Any, width: Any, heads: Any) -> Any:
    """Zeros in `heads` heads of `width`, of the type of `number`."""
    kind = Vector(number, width.literal_value, heads.literal_value)
    return kind(number, width, heads), lambda context, *_: ir.Constant(context.get_value_type(kind), None)


@intrinsic
def head_totals(typing: Any, vector: Any) -> Any:
    """The sum of each head, as a vector of width 1. The padding must be zero."""
    kind = Vector(vector.dtype, 1, vector.heads)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, span = args[0], vector.span
        while span > 1:
            span //= 2
            lower = [lane for lane in range(value.type.count) if not lane & span]
            halves = _pick(builder, value, lower), _pick(builder, value, (lane + span for lane in lower))
            value = builder.fadd(*halves, flags=("contract",))
        return _pick(builder, value, (lane % value.type.count for lane in range(kind.lanes)))

    return kind(vector), emit


@intrinsic
def over_heads(typing: Any, numbers: Any, like: Any) -> Any:
    """Each head's number in all of that head's lanes of a vector like `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _pick(builder, args[0], (lane // like.span for lane in range(like.lanes)))

    return like(numbers, like), emit


@intrinsic
def repeated(typing: Any, numbers: Any, like: Any) -> Any:
    """The numbers of all heads, padded to a power of two, again and again in a vector like `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _pick(builder, args[0], (lane % padded(numbers.heads) for lane in range(like.lanes)))

    return like(numbers, like), emit
