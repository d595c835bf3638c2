"""The operator of elementwise messages, and its derivatives.

One kernel, `walk`, is all three passes. For an edge e from j to i, with z the activation's argument
and g the gradient of out[i], dz = w · g · value[j] · act′(z). Each pass makes two sums over a row:

    pass       over      first                        second                       for each edge
    FORWARD    incoming  out = Σ w · act · value[j]
    BY_SOURCE  outgoing  dx = Σ dz · gain[i]          dvalue = Σ w · g · act       dedge = dz, and dw
    BY_TARGET  incoming  dtarget = Σ dz               dgain = Σ dz · x[j]
"""

from typing import Any

from torch import Tensor

from graphadv_kernels.graph.csr import directions
from graphadv_kernels.messages import reference
from graphadv_kernels.runtime.backends import bodies
from graphadv_kernels.runtime.derivatives import contiguous, fused_operator, room_for
from graphadv_kernels.runtime.memory import empty

FORWARD, BY_SOURCE, BY_TARGET = range(3)


def _messages(
    x: Tensor, edge: Tensor | None, target: Tensor | None, gain: Tensor | None, value: Tensor | None,
    weight: Tensor | None, topology: list[Tensor | None], backend: str, activation: str,
) -> Tensor:  # fmt: skip
    incoming, inputs = directions(topology)[0], contiguous(x, edge, target, gain, value, weight)
    out = empty((incoming.rows, *x.shape[1:]), x)
    bodies("messages", backend).walk(incoming, FORWARD, activation, inputs, None, [out, None, None, None])
    return out


def _messages_fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(directions(rest[5])[0].rows, *x.shape[1:])


def _gradients(
    grad: Tensor, saved: list[Tensor | None], wanted: list[bool], topology: list[Tensor | None], backend: str,
    activation: str,
) -> list[Tensor]:  # fmt: skip
    grad, *inputs = contiguous(grad, *saved)
    (incoming, outgoing), walk = directions(topology), bodies("messages", backend).walk
    dx, dedge, dtarget, dgain, dvalue, dweight = grads = room_for(inputs, wanted)
    passes = (outgoing, BY_SOURCE, [dx, dvalue, dedge, dweight]), (incoming, BY_TARGET, [dtarget, dgain, None, None])
    for csr, step, outputs in passes:
        if any(output is not None for output in outputs):
            walk(csr, step, activation, inputs, grad, outputs)
    return [g for g in grads if g is not None]


messages_op = fused_operator("aggregate_messages", 6, _messages, _messages_fake, _gradients, reference.messages)
