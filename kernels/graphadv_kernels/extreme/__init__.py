"""The maximum or minimum over each node's incoming edges."""

from torch import Tensor

from graphadv_kernels.extreme import reference
from graphadv_kernels.extreme.operator import extreme_op
from graphadv_kernels.graph import Graph
from graphadv_kernels.graph.checks import check_features, operand, stored_dtype
from graphadv_kernels.runtime.backends import sum_dtype


def aggregate_extreme(
    graph: Graph, x: Tensor, edge_weight: Tensor | None = None, reduce: str = "max", *, skip_zeros: bool = True
) -> Tensor:
    """out[i] = the elementwise "max" or "min" of w(e) · x[j] over the edges e from j to i, or 0 without any.

    `x` is sources × ..., and `edge_weight` has one number for each edge. Ties share the gradient
    equally. As in PyG on the CPU, a result of exactly 0 counts as one more tie.

    An edge of weight 0 is missing. Its weight's gradient is then that of the step to weight 1: how
    far the edge would move the result. With `skip_zeros=False` it sends zeros instead, as in PyG's
    weighted layers. The result has the type of `x`, and is differentiable to any order.
    """
    check_features("x", x, graph)
    if reduce not in ("max", "min"):
        raise ValueError(f"reduce must be 'max' or 'min', not {reduce!r}")
    weight = operand("edge_weight", edge_weight, graph, (graph.num_edges,), sum_dtype(x.dtype))
    inputs = x.to(stored_dtype(x, graph)), weight
    options = 1 if reduce == "max" else -1, skip_zeros
    if graph.backend == "reference" or 0 in x.shape[1:]:
        return reference.extreme(graph.incoming, *inputs, *options).to(x.dtype)
    return extreme_op(*inputs, graph.topology, graph.backend, *options)[0].to(x.dtype)
