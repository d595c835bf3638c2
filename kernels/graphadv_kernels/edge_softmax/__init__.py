"""A softmax over each node's incoming edges, with weights and several heads."""

from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.aggregate import Adjacency, check_values
from graphadv_kernels.aggregate.sums import broadcast_rows, sum_rows
from graphadv_kernels.edge_softmax import reference
from graphadv_kernels.graph import Graph
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import bodies, widened
from graphadv_kernels.runtime.derivatives import contiguous
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.operators import Operator


def edge_softmax(graph: Graph, scores: Tensor, edge_weight: Tensor | None = None) -> Tensor:
    """α(e) = w(e) · exp(s(e)) / Σ w · exp(s) over the edges into the target of e.

    `scores` is edges or edges × heads, and so is the result. Weight 1 gives the plain softmax, and
    weight 0 is a missing edge. Differentiable to any order in the scores and the weights.
    """
    weight = Adjacency(graph, edge_weight).weight
    check_values("scores", scores, graph, graph.num_edges, "edges", (1, 2))
    if weight is not None and weight.dim() != 1:
        raise ValueError(f"edge_weight must have one value for each edge, not {tuple(weight.shape)}")
    columns = widened(scores if scores.dim() == 2 else scores[:, None])
    weight = None if weight is None else weight.to(columns.dtype)
    if graph.backend == "reference":
        every = columns.new_ones(columns.shape[0]) if weight is None else weight
        factors = reference.softmax_factors(columns, every, graph.incoming.ends()[1], graph.num_targets)
    else:
        factors = factors_op(columns, weight, list(graph.incoming), graph.backend)
    return (factors if weight is None else factors * weight[:, None]).view(scores.shape).to(scores.dtype)


def _factors(scores: Tensor, weight: Tensor | None, csr: list[Tensor | None], backend: str) -> Tensor:
    """exp(s(e)) / Σ w · exp(s): the softmax short of the edge's own weight, which may be 0."""
    out = empty(scores.shape, scores)
    bodies("edge_softmax", backend).fill_factors(CSR._make(csr), *contiguous(scores, weight), out)
    return out


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1], output)
    ctx.rows = CSR._make(inputs[2]), inputs[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, factors = ctx.saved_tensors
    own = grad * factors
    sums = broadcast_rows(sum_rows(own, *ctx.rows), *ctx.rows)
    dscores = torch.addcmul(own, factors, sums if weight is None else sums * weight[:, None], value=-1)
    return dscores, -(factors * sums).sum(1) if ctx.needs_input_grad[1] else None, None, None


factors_op = Operator("edge_softmax", _factors, lambda scores, *_: scores.new_empty(scores.shape), _save, _backward)
