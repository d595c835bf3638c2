"""Sums of messages that are elementwise functions of an edge and its two ends."""

from torch import Tensor

from graphadv_kernels.graph import Graph
from graphadv_kernels.graph.checks import check_features, operand, stored_dtype
from graphadv_kernels.messages import reference
from graphadv_kernels.messages.operator import messages_op
from graphadv_kernels.runtime.backends import sum_dtype


def aggregate_messages(
    graph: Graph, x: Tensor, edge: Tensor | None = None, target: Tensor | None = None,
    activation: str | None = None, edge_weight: Tensor | None = None, *, gain: Tensor | None = None,
    value: Tensor | None = None, basis: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """out[i] = Σ w(e) · act(gain[i] · x[j] + edge[e] + target[i]) · value[j] over the edges e from j to i.

    `x` and `value` have a row for each source, `target` and `gain` for each target, and `edge` for
    each edge. All rows have one shape. `edge_weight` has one number for each edge. A missing term is
    0 and a missing factor 1. `activation` is None, "relu", "sigmoid" or "tanh".

    With `basis`, which has a row for each of k edge features, `edge` is edges × k and the edge's term is
    edge[e] · basis. The CPU's kernel takes that product itself, and no back end keeps it for the gradients.

    GINE is `edge` with "relu", a gated layer `target` and `value` with "sigmoid", and FiLM `gain` and
    `target`. The result has the type of `x`, and is differentiable to any order in every tensor.
    """
    check_features("x", x, graph)
    if activation is not None and activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be None, 'relu', 'sigmoid' or 'tanh', not {activation!r}")
    if basis is not None and (edge is None or edge.dim() != 2):
        raise ValueError("basis needs edge, with the shape edges × features")
    stored, real, row = stored_dtype(x, graph), sum_dtype(x.dtype), x.shape[1:]
    term, kind = (row, stored) if basis is None or edge is None else (edge.shape[1:], real)
    inputs = (
        x.to(stored),
        operand("edge", edge, graph, (graph.num_edges, *term), kind),
        operand("target", target, graph, (graph.num_targets, *row), stored),
        operand("gain", gain, graph, (graph.num_targets, *row), stored),
        operand("value", value, graph, (graph.num_sources, *row), stored),
        operand("edge_weight", edge_weight, graph, (graph.num_edges,), real),
        operand("basis", basis, graph, (*term, *row), real),
    )
    if graph.backend == "reference" or 0 in row or 0 in term:
        return reference.messages(graph.incoming, *inputs, activation or "identity").to(x.dtype)
    return messages_op(*inputs, graph.topology, graph.backend, activation or "identity")[0].to(x.dtype)
