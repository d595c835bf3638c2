"""A softmax over each node's incoming edges, with weights and several heads."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from graphadv_kernels.aggregate import Adjacency, check_values
from graphadv_kernels.aggregate.sums import broadcast_rows, sum_rows
from graphadv_kernels.edge_softmax import reference
from graphadv_kernels.graph import Graph
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import bodies, sum_dtype
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.operators import Operator


def edge_softmax(graph: Graph, scores: Tensor, edge_weight: Tensor | None = None) -> Tensor:
    """α(e) = w(e) · exp(s(e)) / Σ w · exp(s) over the edges into the target of e.

    `scores` is edges or edges × heads, and so is the result. Weight 1 gives the plain softmax, and
    weight 0 is a missing edge. Differentiable to any order in the scores and the weights.
    """
    adjacency = Adjacency(graph, edge_weight)
    check_values("scores", scores, graph, graph.num_edges, "edges", (1, 2))
    on_edges, _ = _softmax(adjacency, scores if scores.dim() == 2 else scores[:, None], None)
    return on_edges.view(scores.shape).to(scores.dtype)


def attention(
    adjacency: Adjacency, source: Tensor, target: Tensor | None, slope: float, self_loops: bool,
    edge_scores: Tensor | None = None, loop_scores: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """GAT's coefficients, the softmax of leaky_relu(source[j] + target[i] + edge_scores[e]).

    `source` and `target` are nodes × heads. `self_loops` replaces a graph's loops by one of weight
    1 on every node that is both a source and a target. Returns the edges' and the loops' attention.
    """
    graph, real = adjacency.graph, sum_dtype(source.dtype)
    scores, loops = broadcast_rows(source.to(real), graph.outgoing, graph.backend), None
    if target is not None:
        scores = scores + broadcast_rows(target.to(real), graph.incoming, graph.backend)
    if self_loops:
        both = min(graph.num_sources, graph.num_targets)
        loops = source[:both].to(real)
        for term in (target, loop_scores):
            loops = loops if term is None else loops + term[:both]
        loops = F.pad(F.leaky_relu(loops, slope), (0, 0, 0, graph.num_targets - both), value=-float("inf"))
    return _softmax(adjacency, F.leaky_relu(scores if edge_scores is None else scores + edge_scores, slope), loops)


def _softmax(adjacency: Adjacency, scores: Tensor, loops: Tensor | None) -> tuple[Tensor, Tensor]:
    graph, weight, real = adjacency.graph, adjacency.sparse_weight(), sum_dtype(scores.dtype)
    if weight is not None and weight.dim() != 1:
        raise ValueError(f"edge_weight must have one value for each edge, not {tuple(weight.shape)}")
    inputs = scores.to(real), None if weight is None else weight.to(real), loops
    if graph.backend == "reference":
        on_edges, on_loops = reference.factors(graph.incoming, *inputs)
    else:
        on_edges, on_loops = factors_op(*inputs, list(graph.incoming), graph.backend)
    return on_edges if weight is None else on_edges * weight[:, None].to(real), on_loops


def _factors(
    scores: Tensor, weight: Tensor | None, loops: Tensor | None, csr: list[Tensor | None], backend: str
) -> tuple[Tensor, Tensor]:
    """exp(s(e)) / Σ w · exp(s): the softmax short of the edge's own weight, which may be 0."""
    incoming = CSR._make(csr)
    out = empty(scores.shape, scores), empty((incoming.rows, scores.shape[1]), scores)
    inputs = (None if t is None else t.contiguous() for t in (scores, weight, loops))
    bodies("edge_softmax", backend).fill_factors(incoming, *inputs, *out)
    return out


def _factors_fake(scores: Tensor, weight: Any, loops: Any, csr: Any, backend: str) -> Any:
    return scores.new_empty(scores.shape), scores.new_empty(CSR._make(csr).rows, scores.shape[1])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(inputs[1], *output)
    ctx.rows = CSR._make(inputs[3]), inputs[4]


def _backward(ctx: Any, grad: Tensor, loop_grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, on_edges, on_loops = ctx.saved_tensors
    own = grad * on_edges
    total = sum_rows(own, *ctx.rows) + loop_grad * on_loops
    shared = on_edges * broadcast_rows(total, *ctx.rows)
    return (
        own - (shared if weight is None else shared * weight[:, None]),
        -shared.sum(1) if ctx.needs_input_grad[1] else None,
        on_loops * (loop_grad - total) if ctx.needs_input_grad[2] else None,
        None,
        None,
    )


factors_op = Operator("edge_softmax", _factors, _factors_fake, _save, _backward)
