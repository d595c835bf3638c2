"""The operator of elementwise messages, and its derivatives.

One kernel, `walk`, is both passes. For an edge e from j to i, with z the activation's argument and g
the gradient of out[i], let d = w · value[j] · act′(z). Each pass makes up to three sums over a row:

    over incoming edges   out = Σ w · act · value[j]   Σ d                       Σ d · x[j]
    over outgoing edges   dx = Σ g · d · gain[i]       dvalue = Σ g · w · act

The forward pass keeps its last two sums, as g times them is the gradient of `target` and of `gain`.
The backward pass also writes each edge's dedge = g · d and dw = ⟨g, act · value[j]⟩. With a basis,
g · d gives dedge = ⟨g · d, basis⟩ and dbasis = Σ edge[e] ⊗ g · d instead.
"""

from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.graph.csr import directions
from graphadv_kernels.messages import reference
from graphadv_kernels.runtime.backends import bodies
from graphadv_kernels.runtime.derivatives import contiguous, fused_operator, room_for
from graphadv_kernels.runtime.memory import empty


def _shapes(x: Tensor, target: Any, gain: Any, rows: int) -> list[Any]:
    return [(0,) if t is None else (rows, *x.shape[1:]) for t in (x, target, gain)]


def _messages(
    x: Tensor, edge: Tensor | None, target: Tensor | None, gain: Tensor | None, value: Tensor | None,
    weight: Tensor | None, basis: Tensor | None, topology: list[Tensor | None], backend: str, activation: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs, incoming = contiguous(x, edge, target, gain, value, weight, basis), directions(topology)[0]
    out, by_target, by_gain = (empty(shape, x) for shape in _shapes(x, target, gain, incoming.rows))
    sums = [out, None if target is None else by_target, None if gain is None else by_gain]
    bodies("messages", backend).walk(incoming, activation, inputs, None, sums, None, None, None)
    return out, by_target, by_gain


def _messages_fake(x: Tensor, edge: Any, target: Any, gain: Any, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(shape) for shape in _shapes(x, target, gain, directions(rest[3])[0].rows))


def _gradients(
    grad: Tensor, saved: list[Tensor | None], wanted: list[bool], topology: list[Tensor | None], backend: str,
    activation: str,
) -> list[Tensor]:  # fmt: skip
    grad, *inputs, by_target, by_gain = contiguous(grad, *saved)
    dx, dedge, dtarget, dgain, dvalue, dweight, dbasis = grads = room_for(inputs, wanted)
    outgoing = directions(topology)[1]
    bodies("messages", backend).walk(outgoing, activation, inputs, grad, [dx, dvalue, None], dedge, dweight, dbasis)
    for slopes, out in ((by_target, dtarget), (by_gain, dgain)):
        if out is not None:
            torch.mul(grad, slopes, out=out)
    return [g for g in grads if g is not None]


messages_op = fused_operator("aggregate_messages", 7, _messages, _messages_fake, _gradients, reference.messages)
