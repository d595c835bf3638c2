"""Attention over each node's incoming edges: scores, softmax and sum in one pass."""

from torch import Tensor

from graphadv_kernels.attend import reference
from graphadv_kernels.attend.operator import attend_op
from graphadv_kernels.graph import Graph
from graphadv_kernels.graph.checks import check_features, operand, stored_dtype
from graphadv_kernels.runtime.backends import sum_dtype

MAX_WIDTH = 2048  # of a head, which the kernels hold in registers


def attend(
    graph: Graph, value: Tensor, source: Tensor, target: Tensor | None, score: str, *,
    vector: Tensor | None = None, slope: float = 0.2, scale: float = 1.0, edge: Tensor | None = None,
    edge_weight: Tensor | None = None, self_loops: bool = False, keep: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """out[i] = Σ keep[e] · α(e) · value[j] over the edges e from j to i, with α = w · exp(s) / Σ w · exp(s).

    `value` is sources × heads × width, and the result targets × heads × width, of the same type.

        score       s(e)                                                    source, target, edge
        "additive"  leaky_relu(source[j] + target[i] + edge[e])             rows × heads
        "gatv2"     ⟨vector, leaky_relu(source[j] + target[i] + edge[e])⟩   rows × heads × width
        "dot"       scale · ⟨source[j] + edge[e], target[i]⟩                rows × heads × width

    `vector` is heads × width. "dot" adds `edge` to the value too, as TransformerConv does. A missing
    `target` or `edge` is zero. If `source` is `value`, each neighbour is read once. `edge_weight` has
    one w ≥ 0 for each edge: 1 is the plain softmax, and 0 a missing edge that still gets a gradient.
    A target without edges gives 0. `keep`, edges × heads, is dropout's factor.

    `self_loops` replaces the graph's loops by one of weight 1 on each of the first min(sources,
    targets) nodes. `edge` and `keep` then have one more row for each of them, after the edges' rows.
    The result is differentiable to any order in every tensor. Heads wider than MAX_WIDTH run as plain PyTorch.
    """
    check_features("value", value, graph)
    if value.dim() != 3:
        raise ValueError(f"value must be sources × heads × width, not {tuple(value.shape)}")
    if score not in ("additive", "gatv2", "dot"):
        raise ValueError(f"score must be 'additive', 'gatv2' or 'dot', not {score!r}")
    if (vector is not None) != (score == "gatv2"):
        raise ValueError("score='gatv2' needs a vector, and the other scores take none")
    if source is None:
        raise ValueError("source must be a dense tensor, not None")
    (sources, heads, width), targets = value.shape, graph.num_targets
    stored, real = stored_dtype(value, graph), sum_dtype(value.dtype)
    term, kind = ((heads,), real) if score == "additive" else ((heads, width), stored)
    loops = min(sources, targets) if self_loops else 0
    shared = source is value and score != "additive"
    target = value.new_zeros(targets, *term) if target is None else target
    inputs = (
        value.to(stored),
        None if shared else operand("source", source, graph, (sources, *term), kind),
        operand("target", target, graph, (targets, *term), kind),
        operand("vector", vector, graph, (heads, width), real),
        operand("edge", edge, graph, (graph.num_edges + loops, *term), kind),
        operand("edge_weight", edge_weight, graph, (graph.num_edges,), real),
        operand("keep", keep, graph, (graph.num_edges + loops, heads), real),
    )
    options = score, float(scale if score == "dot" else slope), loops
    if graph.backend == "reference" or heads == 0 or not 0 < width <= MAX_WIDTH:
        return reference.attend(graph.incoming, *inputs, *options).to(value.dtype)  # type: ignore[arg-type]
    return attend_op(*inputs, graph.topology, graph.backend, *options)[0].to(value.dtype)
