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
from graphadv_kernels.runtime.memory import empty, padded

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
    return *(next(found) if want else None for want in wanted), None, None, None


class NarrowHops(torch.autograd.Function):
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
        out = x.new_empty(x.shape)  # given `out`, autocast leaves the product in the type of `x`
        torch.mm(hop_weights[None].to(x.dtype), states.flatten(1), out=out.view(1, -1))
        return out

    @staticmethod
    @two_way_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, states = ctx.saved_tensors
        wanted, (topology, symmetric, backend) = ctx.needs_input_grad[:5], ctx.rest
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, inputs, grad)
        _, hop_weights, weight, scale, loops = inputs
        spmm_add, outgoing = bodies("aggregate", backend).spmm_add, directions(topology)[1]
        grads = torch.mul(hop_weights.to(grad.dtype)[:, None, None], grad, out=empty(states.shape, states))
        each = grads.unbind()
        for hop in range(len(each) - 1, 0 if wanted[0] else 1, -1):
            spmm_add(outgoing, 1, each[hop], weight, scale if symmetric else None, scale, loops, each[hop - 1])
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


class WideHops(torch.autograd.Function):
    """By Horner's rule: y[K] = γ[K] · x and y[k] = γ[k] · x + Â · y[k + 1], down to the output y[0].

    The gradient of y[k] is t[k] = (Âᵀ)ᵏ · grad. So x gets Σ γ[k] · t[k], γ[k] gets ⟨x, t[k]⟩, and Â gets
    Σ t[k − 1] · y[k]ᵀ. Rows are padded once for all hops. The arguments are those of `NarrowHops`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, hop_weights: Tensor, weight: Any, scale: Any, loops: Any, *rest: Any) -> Tensor:
        topology, symmetric, backend = ctx.rest = rest
        body, incoming, width = bodies("aggregate", backend), directions(topology)[0], x.shape[1]
        reads = incoming.edges * len(hop_weights)
        ctx.pitch = body.row_pitch(x, reads) if backend == "cpu" else width + -width % (16 // x.element_size())
        wide, (*earlier, last), states = padded(x, ctx.pitch), hop_weights.to(x.dtype).unbind(), []
        state = torch.mul(wide, last, out=empty(wide.shape, x))
        for hop_weight in reversed(earlier):
            states += [state] if any(ctx.needs_input_grad[2:5]) else []
            before, state = state, empty(wide.shape, x)
            body.spmm(incoming, 1, before, weight, scale, scale if symmetric else None, loops, state)
            state.addcmul_(wide, hop_weight)
        ctx.save_for_backward(x, hop_weights, weight, scale, loops, *reversed(states))
        return padded(state, width)

    @staticmethod
    @two_way_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hop_weights, weight, scale, loops, *states = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, saved[:5], grad)
        wanted, (topology, symmetric, backend) = ctx.needs_input_grad[:5], ctx.rest
        body, (incoming, outgoing), real = bodies("aggregate", backend), directions(topology), sum_dtype(x.dtype)
        # On a CPU, finding an edge's values through its id misses the cache. That is done once, and not at every hop.
        eid, in_slots = outgoing.eid if backend == "cpu" else None, weight
        if eid is not None:
            outgoing = outgoing._replace(eid=None)
            in_slots = None if weight is None else body.permute(eid, weight, False, empty(weight.shape, weight))
        factors = in_slots, scale if symmetric else None, scale, loops
        sizes = incoming.edges, len(x), len(x)  # of the dot products on edges and on loops, and of the flow
        sums, terms = ([empty((size,), x, real) for size in sizes] if states else [] for _ in range(2))

        arriving, wide = padded(grad, ctx.pitch), padded(x, ctx.pitch) if wanted[1] else None
        dx, dots = empty(arriving.shape, x).zero_() if wanted[0] else None, []
        for hop, hop_weight in enumerate(hop_weights.to(x.dtype).unbind()):
            if hop:
                before, arriving = arriving, empty(arriving.shape, x)
                products = (states[hop - 1], *(sums if hop == 1 else terms)) if states else ()
                body.spmm(outgoing, 1, before, *factors, arriving, *products)
                for total, term in zip(sums, terms, strict=True) if hop > 1 else ():
                    total += term
            if dx is not None:
                dx.addcmul_(arriving, hop_weight)
            if wide is not None:
                dots.append(_dot(wide.view(-1), arriving.view(-1)))
        result = [None if dx is None else padded(dx, x.shape[1]), torch.stack(dots) if dots else None, None, None, None]
        if states:
            dweight = sums[0] if eid is None else body.permute(eid, sums[0], True, terms[0])
            result[2:] = dweight, terms[1], sums[1]
            if scale is not None:
                scale_gradient(body, incoming, (weight, scale, loops), result[2:], sums[2] if symmetric else None)
        return (*(g if want else None for g, want in zip(result, wanted, strict=True)), None, None, None)
