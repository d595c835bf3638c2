"""What the accelerated layers share."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear

from graphadv.swap.graphs import Link
from graphadv_kernels import Graph
from graphadv_kernels.aggregate.sums import sum_rows
from graphadv_kernels.dense import dense

_HOOKS = [
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("", "_pre")
]


class NotAccelerated(UserWarning):
    """Names layers that run as stock PyG, or that a perturbation does not reach, and why."""


def obstacle(layer: Any) -> str | None:
    """Why a layer has to run its own message passing just now."""
    if layer._explain:
        return "it is being explained"
    if any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has hooks on its message passing"
    return None


def unless_obstructed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Runs the stock layer, and says so, on calls that the kernels cannot serve."""

    @functools.wraps(forward)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        reason = obstacle(self)
        if any(type(value).__name__ == "SparseTensor" for value in (*args, *kwargs.values())):
            reason = "its graph is a torch_sparse.SparseTensor; torch's sparse tensors work"
        if reason is None:
            return forward(self, *args, **kwargs)
        warnings.warn(f"{type(self).__name__} runs as stock PyG: {reason}", NotAccelerated, stacklevel=2)
        return type(self).__bases__[0].forward(self, *args, **kwargs)  # type: ignore[attr-defined]

    return guarded


def sides(x: Any, edges: Any, size: Any) -> tuple[Tensor, Tensor | None, tuple[int, int]]:
    """The features that send, those of the root term, and the graph's (sources, targets)."""
    pair = (x, x) if isinstance(x, Tensor) else x
    sources = pair[0].shape[-2]
    if size is not None and size[1] is not None:
        targets = size[1]
    elif pair[1] is not None:
        targets = pair[1].shape[-2]
    elif isinstance(edges, Graph):
        targets = edges.num_targets
    else:
        targets = sources if edges.layout == torch.strided else edges.shape[0]
    return pair[0], pair[1], (sources, targets)


def over_nodes(operation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """PyG keeps nodes in the last dimension but one, after any batch dimensions."""
    if x.dim() == 2:
        return operation(x)
    x = x.movedim(-2, 0)
    return operation(x.flatten(1)).unflatten(1, x.shape[1:]).movedim(0, -2)


def is_plain(layer: nn.Module, x: Tensor) -> bool:
    """Whether calling `layer` on `x` is no more than a product with its weight, plus its bias."""
    if type(layer) not in (Linear, nn.Linear) or layer._forward_pre_hooks or layer._forward_hooks:
        return False
    return x.dim() == 2 and x.layout == torch.strided and not layer._backward_hooks


def project(layer: Any, x: Tensor, backend: str) -> Tensor:
    """`layer(x)`."""
    return product(x, layer.weight, layer.bias, backend) if is_plain(layer, x) else layer(x)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """`dense` is the faster way, once the work outweighs its Python."""
    if x.shape[0] * weight.numel() < 1 << 23:
        return nn.functional.linear(x, weight, bias)
    return dense(x, weight, bias, backend=backend)


def mix_and_project(mix: Callable[[Tensor], Tensor], layer: Any, x: Tensor, backend: str) -> Tensor:
    """`layer(mix(x))` for a linear `mix`, which runs on the narrower side."""
    if not is_plain(layer, x) or layer.weight.shape[0] >= layer.weight.shape[1]:
        return project(layer, over_nodes(mix, x), backend)
    out = mix(product(x, layer.weight, None, backend))
    return out if layer.bias is None else out.add_(layer.bias)


def reducer(graph: Link, aggr: str, by_count: bool) -> Callable[[Tensor], Tensor]:
    """A sum or a mean. The mean divides by the weights' sum or, as PyG does, `by_count`."""
    if aggr != "mean" or not by_count:
        return functools.partial(graph.adjacency.aggregate, norm="row" if aggr == "mean" else None)
    return lambda x: graph.adjacency.aggregate(x) / graph.edge_counts().clamp(min=1)[:, None].to(x.dtype)


def stock_order(graph: Graph, on_edges: Tensor, on_loops: Tensor) -> tuple[Tensor, Tensor]:
    """PyG's layout once it adds loops: the edges that are no loops, then a loop for each node.

    Returns those values, and which of the graph's edges are kept.
    """
    source, target = graph.incoming.ends()
    kept = source != target
    own = on_edges * (~kept).view(-1, *[1] * (on_edges.dim() - 1))
    on_loops = on_loops + sum_rows(own, graph.incoming, graph.backend)
    return torch.cat([on_edges[kept], on_loops[: graph.num_sources]]), kept


def edge_dropout(graph: Graph, on_edges: Tensor, on_loops: Any, rate: float) -> tuple[Tensor, Any]:
    """Dropout on coefficients. It draws the stock layer's mask, so seeded runs stay the same."""
    drop = functools.partial(nn.functional.dropout, p=rate)
    if on_loops is None or torch.compiler.is_compiling():
        return drop(on_edges), None if on_loops is None else drop(on_loops)
    count, both = graph.num_edges, min(graph.num_sources, graph.num_targets)
    if graph.missing_loops.all():
        values = drop(torch.cat([on_edges, on_loops[:both]]))
        on_edges = values[:count]
    else:
        values, kept = stock_order(graph, on_edges, on_loops)
        values, count = drop(values), len(values) - both
        on_edges = torch.zeros_like(on_edges).index_put((kept,), values[:count])
    return on_edges, torch.cat([values[count:], on_loops[both:]])
