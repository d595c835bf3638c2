"""A weighted sum of repeated aggregations, as one autograd node, for narrow features.

There an aggregation's time goes with the edges and not the width. So the backward pass puts all
hops side by side, and takes the weights' gradient from one pass over the edges.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.aggregate.operator import aggregate_backward_op, aggregate_op
from graphadv_kernels.graph.csr import directions
from graphadv_kernels.runtime.backends import bodies, widened
from graphadv_kernels.runtime.dispatch import two_way_backward
from graphadv_kernels.runtime.memory import empty

FUSED_WIDTH = 128  # of all hops together


def hop_by_hop(hop: Callable[[Tensor], Tensor], x: Tensor, hop_weights: Tensor) -> Tensor:
    first, *rest = hop_weights.to(x.dtype).unbind()
    out = x * first
    for hop_weight in rest:
        x = hop(x)
        out = torch.addcmul(out, x, hop_weight)
    return out


class FusedHops(torch.autograd.Function):
    """After `x` and `hop_weights`, the arguments are those of the aggregation operator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, hop_weights: Tensor, weight: Any, scale: Any, loops: Any, *rest: Any) -> Tensor:
        topology, symmetric, backend = ctx.rest = rest
        spmm, incoming = bodies("aggregate", backend).spmm, directions(topology)[0]
        states = empty((len(hop_weights), *x.shape), x)
        each = states.unbind()
        each[0].copy_(x)
        for before, after in pairwise(each):
            spmm(incoming, 1, before, weight, scale, scale if symmetric else None, loops, after)
        ctx.save_for_backward(x, hop_weights, weight, scale, loops, states)
        return torch.mm(hop_weights[None].to(x.dtype), states.flatten(1)).view(x.shape)

    @staticmethod
    @two_way_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, states = ctx.saved_tensors
        wanted, (topology, symmetric, backend) = ctx.needs_input_grad[:5], ctx.rest
        if torch.is_grad_enabled():
            x, hop_weights, *factors = inputs = [None if t is None else t.view_as(t) for t in inputs]
            out = hop_by_hop(lambda x: aggregate_op(x, *factors, *ctx.rest), x, hop_weights)
            leaves = [t for t, want in zip(inputs, wanted, strict=True) if want]
            found = iter(torch.autograd.grad(out, leaves, grad, create_graph=True))
            return *(next(found) if want else None for want in wanted), None, None, None

        _, hop_weights, weight, scale, loops = inputs
        spmm, outgoing = bodies("aggregate", backend).spmm, directions(topology)[1]
        grads = torch.mul(hop_weights.to(grad.dtype)[:, None, None], grad, out=empty(states.shape, states))
        each, arriving = grads.unbind(), empty(grad.shape, states)
        for hop in range(len(each) - 1, 0 if wanted[0] else 1, -1):
            spmm(outgoing, 1, each[hop], weight, scale if symmetric else None, scale, loops, arriving)
            each[hop - 1].add_(arriving)
        result = [
            each[0],
            widened(states.flatten(1)) @ widened(grad.flatten()) if wanted[1] else None,
            None,
            None,
            None,
        ]
        if any(wanted[2:]):
            sides = (t.transpose(0, 1).flatten(1) for t in (grads[1:], states[:-1]))
            result[2:] = aggregate_backward_op(*sides, weight, scale, loops, *ctx.rest, False, True)[1:]
        return (*(g if want else None for g, want in zip(result, wanted, strict=True)), None, None, None)
