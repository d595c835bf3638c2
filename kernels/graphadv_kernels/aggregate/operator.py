"""The aggregation operator and its derivatives.

Both passes are one kernel, `spmm`: a sparse product (SpMM) fused with a sampled dense one (SDDMM).
For each row r of a CSR, over its edges e with other end c:

    out[r]      = row_scale[r] · (Σ weight[e] · col_scale[c] · x[c] + loops[r] · col_scale[r] · x[r])
    edge_dot[e] = row_scale[r] · col_scale[c] · ⟨x[c], partner[r]⟩
    loop_dot[r] = row_scale[r] · col_scale[r] · ⟨x[r], partner[r]⟩
    flow[r]     = Σ weight[e] · edge_dot[e]

`x`, `partner` and `out` are nodes × [heads ×] width; the rest are edges or nodes [× heads]. A
missing weight or scale is 1. `add` may name "out" or "edge_dot", which is then added to.

The forward pass sums features over incoming edges. The backward pass sums the output's gradient
over outgoing edges, with the features as `partner`: `out` is then the features' gradient and
`edge_dot` the weights', from a single read of each neighbour.
"""

from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.aggregate import reference
from graphadv_kernels.graph.csr import CSR, directions
from graphadv_kernels.runtime.backends import bodies, sum_dtype
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.operators import Operator


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _aggregate(
    x: Tensor, weight: Tensor | None, scale: Tensor | None, loops: Tensor | None,
    topology: list[Tensor | None], symmetric: bool, backend: str,
) -> Tensor:  # fmt: skip
    """`scale` multiplies each target's sum and, if `symmetric`, each source's features too."""
    incoming, shape = CSR._make(topology[:4]), list(x.shape)
    x, weight = x.contiguous(), None if weight is None else weight.contiguous()
    if scale is not None or loops is not None:
        scale, loops = _dense(scale, loops)
    shape[0], heads = incoming.rows, shape[1] if len(shape) == 3 else 1
    out = empty(shape, x)
    bodies("aggregate", backend).spmm(incoming, heads, x, weight, scale, scale if symmetric else None, loops, out)
    return out


def _gradient_shapes(
    x: Tensor, scale: Tensor | None, loops: Tensor | None, edges: int, features: bool, weights: bool
) -> list[Any]:
    """Shapes and types of the gradients of x, weight, scale and loops; empty if not wanted."""
    real = sum_dtype(x.dtype)
    return [
        (x.shape if features else (0,), x.dtype),
        ((edges, *x.shape[1:-1]) if weights else (0,), real),
        (scale.shape if weights and scale is not None else (0,), real),
        (loops.shape if weights and loops is not None else (0,), real),
    ]


def _aggregate_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, scale: Tensor | None, loops: Tensor | None,
    topology: list[Tensor | None], symmetric: bool, backend: str, features: bool, weights: bool,
) -> list[Tensor]:  # fmt: skip
    incoming, outgoing = directions(topology)
    body, heads = bodies("aggregate", backend), grad.shape[1] if grad.dim() == 3 else 1
    grad, weight, scale, loops = _dense(grad, weight, scale, loops)
    shapes = _gradient_shapes(x, scale, loops, incoming.edges, features, weights)
    grads = dx, dweight, dscale, dloops = [empty(shape, x, dtype) for shape, dtype in shapes]
    inputs = outgoing, heads, grad, weight, scale if symmetric else None, scale, loops
    if not weights:
        body.spmm(*inputs, dx)
        return grads
    sent = torch.empty_like(dscale) if symmetric else None
    loop_dot = None if loops is None else dloops
    body.spmm(*inputs, dx if features else None, x.contiguous(), dweight, loop_dot, sent)
    if scale is not None:
        scale_gradient(backend, incoming, (weight, scale, loops), grads[1:], sent)
    return grads


def scale_gradient(backend: str, incoming: CSR, factors: Any, grads: Any, sent: Tensor | None) -> None:
    """Fills the scale's gradient from those of the weights and the loops. `sent` is the flow, if symmetric.

    Every term is linear in the scales of its ends, so scale · dscale = Σ weight · dweight.
    """
    (weight, scale, loops), (dweight, dscale, dloops) = factors, grads
    bodies("aggregate", backend).row_sum(incoming, scale.shape[1] if scale.dim() == 2 else 1, dweight, weight, dscale)
    bodies("scale", backend).divide(dscale, sent, loops, None if loops is None else dloops, scale)


def _aggregate_backward_fake(
    grad: Tensor, x: Tensor, weight: Any, scale: Any, loops: Any, topology: Any, *flags: Any
) -> list[Tensor]:
    shapes = _gradient_shapes(x, scale, loops, directions(topology)[0].edges, *flags[2:])
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in shapes]


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, weight, scale, loops, *ctx.rest = inputs
    ctx.weights = any(t is not None and t.requires_grad for t in (weight, scale, loops))
    ctx.shape = x.shape
    ctx.save_for_backward(x if ctx.weights else None, weight, scale, loops)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, *factors = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:4]
    (topology, symmetric, backend), scale = ctx.rest, factors[1]
    if not ctx.weights and (symmetric or scale is None):  # the same operator, the other way
        return aggregate_op(grad, *factors, topology[4:] + topology[:4], symmetric, backend), *[None] * 6
    if torch.is_grad_enabled():
        grads = _differentiable_backward(grad, x, factors, wanted, *ctx.rest)
    else:
        if x is None:  # only its shape is used
            x = grad.new_empty(()).expand(ctx.shape)
        grads = aggregate_backward_op(grad, x, *factors, *ctx.rest, wanted[0], ctx.weights)
    return *(g if want else None for g, want in zip(grads, wanted, strict=True)), None, None, None


def _differentiable_backward(
    grad: Tensor, x: Tensor, factors: list[Any], wanted: Any, topology: list[Any], symmetric: bool,
    backend: str,
) -> list[Tensor | None]:  # fmt: skip
    """The same gradients from `aggregate` and `edge_dot`, which are each other's derivative."""
    incoming, outgoing = directions(topology)
    # Fresh aliases keep these partial derivatives apart, as `scale` is a function of `weight`.
    weight, scale, loops = factors = [None if t is None else t.view_as(t) for t in factors]
    real = sum_dtype(grad.dtype)
    if weight is None:
        weight = grad.new_ones((incoming.edges, *grad.shape[1:-1]), dtype=real)
    on_edges, on_loops = reference.coefficients(incoming, weight, scale, loops, symmetric)
    dx = aggregate_op(grad, on_edges, None, on_loops, [*outgoing, *incoming], False, backend)
    outputs, dots = [], []
    if on_edges.requires_grad:
        outputs.append(on_edges)
        dots.append(edge_dot_op(x, grad, topology, backend))
    if on_loops is not None and on_loops.requires_grad:
        outputs.append(on_loops)
        dots.append((x.to(real) * grad).sum(-1))
    inputs = [t for t, want in zip(factors, wanted[1:], strict=True) if want]
    found = iter(torch.autograd.grad(outputs, inputs, dots, create_graph=True) if inputs else ())
    return [dx, *(next(found) if want else None for want in wanted[1:])]


def _edge_dot(x: Tensor, y: Tensor, topology: list[Tensor | None], backend: str) -> Tensor:
    """⟨x[source], y[target]⟩ for each edge."""
    return _aggregate_backward(y, x, None, None, None, topology, False, backend, False, True)[1]


def _edge_dot_fake(x: Tensor, y: Tensor, topology: Any, backend: str) -> Tensor:
    return x.new_empty((directions(topology)[0].edges, *x.shape[1:-1]), dtype=sum_dtype(x.dtype))


def _edge_dot_save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.topology, ctx.backend = inputs[2:]


def _edge_dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, y = ctx.saved_tensors
    transposed = ctx.topology[4:] + ctx.topology[:4]
    dx = aggregate_op(y, grad, None, None, transposed, False, ctx.backend)
    return dx, aggregate_op(x, grad, None, None, ctx.topology, False, ctx.backend), None, None


def _aggregate_fake(x: Tensor, weight: Any, scale: Any, loops: Any, topology: Any, *_: Any) -> Tensor:
    return x.new_empty(directions(topology)[0].rows, *x.shape[1:])


def _aggregate_reference(x: Tensor, weight: Any, scale: Any, loops: Any, topology: Any, *flags: Any) -> Tensor:
    return reference.aggregate(directions(topology)[0], x, weight, scale, loops, flags[0])


def _edge_dot_reference(x: Tensor, y: Tensor, topology: Any, backend: str) -> Tensor:
    return reference.edge_dot(directions(topology)[0], x, y)


aggregate_op = Operator("aggregate", _aggregate, _aggregate_fake, _save, _backward, reference=_aggregate_reference)
aggregate_backward_op = Operator("aggregate_backward", _aggregate_backward, _aggregate_backward_fake)
edge_dot_op = Operator(
    "edge_dot", _edge_dot, _edge_dot_fake, _edge_dot_save, _edge_dot_backward, reference=_edge_dot_reference
)
