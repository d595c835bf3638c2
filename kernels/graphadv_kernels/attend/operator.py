"""The attention operator and its derivatives.

All scores have one of two forms, as "additive" is "gatv2" with terms of width 1 and no vector.
For an edge e from j to i, with v = value[j] and g the gradient of out[i], in each head:

    p  = exp(s - top[i]) · inverse[i]       the softmax short of the edge's own weight
    dw = p · (keep · ⟨g, v⟩ - ⟨g, out[i]⟩)
    ds = w · dw

The forward pass keeps `top` and `inverse`, so nothing is stored for an edge. The backward pass walks
the outgoing edges, which gives every gradient that belongs to a source or an edge, and ds. A lighter
walk over the incoming edges turns ds into the gradients of `target` and `vector`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv_kernels.attend import reference
from graphadv_kernels.graph.csr import directions
from graphadv_kernels.runtime.backends import bodies, sum_dtype
from graphadv_kernels.runtime.derivatives import contiguous, fused_operator, room_for
from graphadv_kernels.runtime.memory import empty


class Operands(NamedTuple):
    """The tensors of `attend`, or their gradients. No `source` means that it is `value`."""

    value: Tensor
    source: Tensor | None
    target: Tensor
    vector: Tensor | None
    edge: Tensor | None
    weight: Tensor | None
    keep: Tensor | None


class Form(NamedTuple):
    score: str
    factor: float  # the slope, or the scale of "dot"
    loops: int  # the first nodes, which get a loop in place of their own


def _attend(
    value: Tensor, source: Tensor | None, target: Tensor, vector: Tensor | None, edge: Tensor | None,
    weight: Tensor | None, keep: Tensor | None, topology: list[Tensor | None], backend: str, score: str,
    factor: float, loops: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The result, its unrounded copy, and `top` and `inverse` as targets × 2 × heads."""
    inputs = Operands(*contiguous(value, source, target, vector, edge, weight, keep))
    out, exact, softmax = (empty(shape, value, dtype) for shape, dtype in _outputs(value, target))
    bodies("attend", backend).forward(directions(topology)[0], inputs, Form(score, factor, loops), out, exact, softmax)
    return out, exact, softmax


def _outputs(value: Tensor, target: Tensor) -> list[tuple[tuple[int, ...], torch.dtype]]:
    rows, (_, heads, width), real = target.shape[0], value.shape, sum_dtype(value.dtype)
    return [((rows, heads, width), value.dtype), ((rows, heads, width), real), ((rows, 2, heads), real)]


def _attend_fake(value: Tensor, source: Any, target: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(value.new_empty(shape, dtype=dtype) for shape, dtype in _outputs(value, target))


def _gradients(
    grad: Tensor, saved: list[Tensor | None], wanted: list[bool], topology: list[Tensor | None], backend: str,
    score: str, factor: float, loops: int,
) -> list[Tensor]:  # fmt: skip
    grad, *given, exact, softmax = contiguous(grad, *saved)
    (incoming, outgoing), body = directions(topology), bodies("attend", backend)
    inputs, form, inward = Operands(*given), Form(score, factor, loops), wanted[2] or wanted[3]
    grads = Operands(*room_for(given, [True, True, inward, inward, *wanted[4:]]))
    dscore = empty((incoming.edges + loops, grad.shape[1]), exact) if inward else None
    body.source_gradients(outgoing, inputs, form, grad, exact, softmax, grads, dscore)
    if inward:
        body.target_gradients(incoming, inputs, form, dscore, grads)
    return [g for g, want in zip(grads, wanted, strict=True) if want and g is not None]


attend_op = fused_operator("attend", len(Operands._fields), _attend, _attend_fake, _gradients, reference.attend)
