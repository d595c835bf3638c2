"""A weighted sum of repeated aggregations, as one autograd node.

For narrow features an aggregation's time goes with the edges and not the width. So `NarrowHops` puts all
hops side by side, and takes the weights' gradient from one pass over the edges. For wide ones memory
is the limit, and `WideHops` keeps no hop's state unless the weights need a gradient.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.aggregate.operator import aggregate_backward_op, aggregate_op, scale_gradient
from graphadv_kernels.graph.csr import directions
from graphadv_kernels.runtime.backends import bodies, sum_dtype, widened
from graphadv_kernels.runtime.dispatch import two_way_backward
from graphadv_kernels.runtime.memory import empty

NARROW_WIDTH = 128  # of all hops together


def hop_by_hop(hop: Callable[[Tensor], Tensor], x: Tensor, hop_weights: Tensor) -> Tensor:
    first, *rest = hop_weights.to(x.dtype).unbind()
    out = x * first
    for hop_weight in rest:
        x = hop(x)
        out = torch.addcmul(out, x, hop_weight)
    return out


def _dot(x: Tensor, y: Tensor) -> Tensor:
    """Torch's own is not vectorised for bf16 on a CPU. Products of parts that stay in the cache are."""
    if not x.is_cpu or x.dtype != torch.bfloat16:
        return torch.dot(x, y)
    return torch.stack([(p * q).sum() for p, q in zip(x.split(1 << 19), y.split(1 << 19), strict=True)]).float().sum()


def _differentiable_backward(ctx: Any, inputs: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:5]
    x, hop_weights, *factors = inputs = [None if t is None else t.view_as(t) for t in inputs]
    out = hop_by_hop(lambda x: aggregate_op(x, *factors, *ctx.rest), x, hop_weights)
    leaves = [t for t, want in zip(inputs, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(out, leaves, grad, create_graph=True))
    return tuple(next(found) if want else None for want in ctx.needs_input_grad)


class NarrowHops(torch.autograd.Function):
    """After `x` and `hop_weights`, come the aggregation operator's arguments, and the states' padded width."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, hop_weights: Tensor, weight: Any, scale: Any, loops: Any, *rest: Any) -> Tensor:
        (topology, symmetric, backend), shape = rest[:3], (x.shape[0], rest[3])
        ctx.rest, body, incoming = rest[:3], bodies("aggregate", backend), directions(topology)[0]
        states = empty((len(hop_weights), *shape), x)
        each = states.unbind()
        body.combine(x, None, each[0])
        for before, after in pairwise(each):
            body.spmm(incoming, 1, before, weight, scale, scale if symmetric else None, loops, after)
        ctx.save_for_backward(x, hop_weights, weight, scale, loops, states)
        return body.combine(states, hop_weights, empty(x.shape, x))

    @staticmethod
    @two_way_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, states = ctx.saved_tensors
        wanted, (topology, symmetric, backend) = ctx.needs_input_grad[:5], ctx.rest
        x, hop_weights, weight, scale, loops = inputs
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, inputs, grad)
        body, outgoing = bodies("aggregate", backend), directions(topology)[1]
        grad = grad if grad.shape == states.shape[1:] else body.combine(grad, None, empty(states.shape[1:], grad))
        grads = torch.mul(hop_weights.to(grad.dtype)[:, None, None], grad, out=empty(states.shape, states))
        each, scales = grads.unbind(), (scale if symmetric else None, scale)
        for hop in range(len(each) - 1, 0 if wanted[0] else 1, -1):
            body.spmm(outgoing, 1, each[hop], weight, *scales, loops, each[hop - 1], add="out")
        result = [
            each[0][:, : x.shape[1]],
            widened(states.flatten(1)) @ widened(grad.flatten()) if wanted[1] else None,
            None,
            None,
            None,
        ]
        if any(wanted[2:]):
            sides = (t.transpose(0, 1).flatten(1) for t in (grads[1:], states[:-1]))
            result[2:] = aggregate_backward_op(*sides, weight, scale, loops, *ctx.rest, False, True)[1:]
        return (*(g if want else None for g, want in zip(result, wanted, strict=True)), None, None, None, None)


def _horner(x: Tensor, hop_weights: Tensor, factors: Any, rest: Any, keep: bool) -> list[Tensor]:
    """y[K − 1] down to y[0] as `WideHops` defines them, or without `keep` only y[0]."""
    (weight, scale, loops), (topology, symmetric, backend) = factors, rest
    spmm, incoming = bodies("aggregate", backend).spmm, directions(topology)[0]
    *earlier, last = hop_weights.to(x.dtype).unbind()
    states: list[Tensor] = []
    state = torch.mul(x, last, out=empty(x.shape, x))
    for hop_weight in reversed(earlier):
        before, state = state, empty(x.shape, x)
        spmm(incoming, 1, before, weight, scale, scale if symmetric else None, loops, state)
        state.addcmul_(x, hop_weight)
        states = [*states, state] if keep else [state]
    return states


class WideHops(torch.autograd.Function):
    """By Horner's rule: y[K] = γ[K] · x and y[k] = γ[k] · x + Â · y[k + 1], down to the output y[0].

    The gradient of y[k] is t[k] = (Âᵀ)ᵏ · grad. So x gets Σ γ[k] · t[k], γ[k] gets ⟨x, t[k]⟩, and Â gets
    Σ t[k − 1] · y[k]ᵀ. The backward pass frees each y[k] as it goes, and a second one computes them again.
    The arguments are those of `NarrowHops`, and then `Adjacency.mirrored`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, hop_weights: Tensor, weight: Any, scale: Any, loops: Any, *rest: Any) -> Tensor:
        ctx.rest, ctx.mirrored = rest[:3], rest[3]
        ctx.save_for_backward(x, hop_weights, weight, scale, loops)
        *ctx.states, out = _horner(x, hop_weights, (weight, scale, loops), ctx.rest, any(ctx.needs_input_grad[2:5]))
        return out

    @staticmethod
    @two_way_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hop_weights, weight, scale, loops = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, saved, grad)
        wanted, (topology, symmetric, backend), last = ctx.needs_input_grad[:5], ctx.rest, len(hop_weights) - 1
        body, (incoming, outgoing), real = bodies("aggregate", backend), directions(topology), sum_dtype(x.dtype)
        # On a CPU, finding an edge's values through its id misses the cache. That is done once, and not at every hop.
        eid, in_slots = outgoing.eid if backend == "cpu" else None, weight
        if eid is not None:
            outgoing = outgoing._replace(eid=None)
            if weight is not None and not ctx.mirrored:
                in_slots = body.permute(eid, weight, False, empty(weight.shape, weight))
        factors = in_slots, scale if symmetric else None, scale, loops
        if on_edges := any(wanted[2:]):
            states, ctx.states = ctx.states or _horner(x, hop_weights, saved[2:], ctx.rest, True)[:-1], None
            dweight, on_nodes = empty((incoming.edges,), x, real), empty((2, len(x)), x, real)
            sums = torch.zeros_like(on_nodes)  # of the dot products on the loops, and of the flow

        arriving: Any = grad.contiguous()
        dx, dots = empty(x.shape, x).zero_() if wanted[0] else None, []
        for hop, hop_weight in enumerate(hop_weights.to(x.dtype).unbind()):
            if hop:
                before, arriving = arriving, empty(x.shape, x) if hop < last or any(wanted[:2]) else None
            if hop and on_edges:
                state = states.pop() if hop < last else torch.mul(x, hop_weight, out=empty(x.shape, x))
                add = "edge_dot" if hop > 1 else ""
                body.spmm(outgoing, 1, before, *factors, arriving, state, dweight, *on_nodes, add)
                sums += on_nodes
            elif hop:
                body.spmm(outgoing, 1, before, *factors, arriving)
            before = state = None  # their memory serves the next hop
            if dx is not None:
                dx.addcmul_(arriving, hop_weight)
            if wanted[1]:
                dots.append(_dot(x.reshape(-1), arriving.view(-1)))
        result = [dx, torch.stack(dots) if dots else None, None, None, None]
        if on_edges:
            dweight = dweight if eid is None else body.permute(eid, dweight, True, empty(dweight.shape, dweight))
            result[2:] = dweight, on_nodes[0], sums[0]
            if scale is not None:
                scale_gradient(backend, incoming, (weight, scale, loops), result[2:], sums[1] if symmetric else None)
        return (*(g if want else None for g, want in zip(result, wanted, strict=True)), None, None, None, None)
