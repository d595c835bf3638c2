"""PyG's graph utilities, for the stand-in tensors. On any other input each is PyG's own."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.utils as stock
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm as stock_gcn_norm

from graphadv.swap.base import Unserved
from graphadv.swap.confirm import confirm
from graphadv.swap.edge_lists import Edges
from graphadv.swap.ends import Ends
from graphadv.swap.forms import extreme, total
from graphadv.swap.lazy import real
from graphadv.swap.loops import Looped, Loopless
from graphadv.swap.messages import Message, Weights
from graphadv.swap.route import Route
from graphadv.swap.weighted import Weighted
from graphadv_kernels.edge_softmax.reference import softmax_factors
from graphadv_kernels.runtime.backends import widened


def _route(index: Any, targets: int | None) -> Route | None:
    if isinstance(index, Weighted) and index.dim() == 1:
        index = Ends(Edges(index.scope, index.ids.expand(2, -1), index.weight), 1)
    if not isinstance(index, Ends) or index.row is None:
        return None
    edges = index.edges
    edges.scope.weights_used |= edges.weighted
    if targets is None:
        targets = int(edges.index[index.row].max()) + 1 if edges.count else 0
    return Route(edges, index.row, targets)


def scatter(src: Any, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum") -> Tensor:
    how = {"add": "sum", "amax": "max", "amin": "min"}.get(reduce, reduce)
    if how not in ("sum", "mean", "max", "min") or (route := _route(index, dim_size)) is None:
        return stock.scatter(real(src), real(index), dim, dim_size, reduce)
    axis, route.mean, scope = dim % src.dim(), how == "mean", route.edges.scope
    if isinstance(src, Message) and src.edges is route.edges and src.axis == axis:
        if route.edges.values is not None:
            src = src * route.edges.values.view(-1, *[1] * (src.dim() - axis - 1))
        scope.fused = bool(scope.fused)
        src.check_inputs()
        out = total(src, route, []) if how in ("sum", "mean") else extreme(src, route, how)
        if out is not None:
            confirm(src, route, how, out)
            return out.to(src.dtype)
    elif src.dim() > 1:
        scope.fused = bool(scope.fused)
    if not route.edges.weighted:
        return stock.scatter(real(src), route.edges.index[route.into], dim, route.targets, reduce)
    return route.of_edges(real(src), axis, []) if how in ("sum", "mean") else route.extreme(real(src), axis, how)


def softmax(src: Tensor, index: Any = None, ptr: Any = None, num_nodes: int | None = None, dim: int = 0) -> Tensor:
    """Short of the edges' own weights, which the sum that follows applies."""
    if ptr is not None or dim % src.dim() != 0 or (route := _route(index, num_nodes)) is None:
        return stock.softmax(real(src), real(index), ptr, num_nodes, dim)
    edges = route.edges

    def shares(scores: Tensor, into: int) -> Tensor:
        if edges.weight is None:
            return stock.softmax(scores, edges.index[into], None, route.targets)
        columns = widened(scores.reshape(scores.shape[0], math.prod(scores.shape[1:])))
        return (
            softmax_factors(columns, edges.weight, edges.index[into].long(), route.targets)
            .view(scores.shape)
            .to(scores.dtype)
        )

    if not isinstance(src, Message) or src.edges is not edges or src.axis != 0:
        return shares(real(src), route.into)
    return Message(edges, "softmax", src.dims, src.dtype, shares, src, route.into)


def _whole(edge_index: Any) -> bool:
    return isinstance(edge_index, Ends) and edge_index.row is None


def remove_self_loops(edge_index: Any, edge_attr: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    if not _whole(edge_index):
        return stock.remove_self_loops(edge_index, edge_attr)
    edges = Loopless(edge_index.edges)
    return Ends(edges), None if edge_attr is None else edges.select(real(edge_attr))


def add_self_loops(edge_index: Any, edge_attr: Any = None, fill_value: Any = None, num_nodes: Any = None) -> Any:
    if not _whole(edge_index) or num_nodes is None:
        return stock.add_self_loops(edge_index, edge_attr, fill_value, num_nodes)
    nodes = min(num_nodes) if isinstance(num_nodes, (tuple, list)) else num_nodes
    if edge_attr is not None:
        edge_attr, fused = real(edge_attr), edge_index.scope.fused
        if isinstance(fill_value, str):
            on_loops, edge_index.scope.fused = scatter(edge_attr, edge_index[1], 0, nodes, fill_value), fused
        else:
            on_loops = stock.loop.compute_loop_attr(edge_index, edge_attr, nodes, False, fill_value)
        edge_attr = torch.cat([edge_attr, on_loops])
    return Ends(Looped(edge_index.edges, nodes)), edge_attr


def add_remaining_self_loops(
    edge_index: Any, edge_attr: Any = None, fill_value: Any = None, num_nodes: Any = None
) -> Any:
    if not _whole(edge_index) or (edge_attr is not None and edge_index.edges.has_loops()):
        return stock.add_remaining_self_loops(edge_index, edge_attr, fill_value, num_nodes)
    edges = edge_index.edges
    if num_nodes is None:
        num_nodes = edges.kept("nodes", lambda: stock.num_nodes.maybe_num_nodes(edges.index))
    return add_self_loops(Ends(Loopless(edges)), edge_attr, fill_value, num_nodes)


def gcn_norm(
    edge_index: Any, edge_weight: Any = None, num_nodes: int | None = None, improved: bool = False,
    add_self_loops: bool = True, flow: str = "source_to_target", dtype: torch.dtype | None = None,
) -> Any:  # fmt: skip
    if not _whole(edge_index) or num_nodes is None or not edge_index.scope.kernels:
        if _whole(edge_index) and edge_index.edges.matrix:
            raise Unserved("its graph is a sparse matrix")
        return stock_gcn_norm(real(edge_index), real(edge_weight), num_nodes, improved, add_self_loops, flow, dtype)
    given, into = edge_index.edges, int(flow == "source_to_target")
    dtype = edge_weight.dtype if edge_weight is not None else dtype or torch.get_default_dtype()
    if isinstance(edge_weight, Weights) and edge_weight.op == "weights" and edge_weight.normalisation is None:
        source = edge_weight.source
    else:
        source = given if edge_weight is None else given.times(real(edge_weight))
    # PyG ignores `improved` without weights, and adds a matrix's loops on top of its own.
    loops: Any = 0.0 if not add_self_loops else 2.0 if improved and edge_weight is not None else 1.0
    edges = inner = Loopless(given) if add_self_loops and not given.matrix else given
    if add_self_loops:
        edges = Looped(inner, num_nodes)
        loops = torch.full((num_nodes,), 1.0 + improved, device=given.device) if given.matrix else loops

    def normalised() -> Tensor:
        adjacency = source.adjacency((num_nodes, num_nodes), into)
        scale, values = adjacency.scale("sym", loops, widened(torch.empty(0, dtype=dtype)).dtype), real(edge_weight)
        if isinstance(inner, Loopless) and values is not None:
            values = inner.select(values)
        out = scale.index_select(0, inner.index[0]) * scale.index_select(0, inner.index[1])
        out = out if values is None else out * values
        if add_self_loops:
            on_loops: Any = adjacency.loops(loops, scale.dtype)
            if isinstance(inner, Loopless) and (given.scope.static or inner.ids is not None):
                own = (given.index[0] == given.index[1]) * (1.0 if source.weight is None else source.weight)
                on_loops = on_loops.index_add(0, given.index[0], own.to(scale.dtype))
            out = torch.cat([out, on_loops * scale.square()])
        return out.to(dtype)

    return Ends(edges), Weights(edges, dtype, normalised, source, "sym", loops, into)


STEERED: dict[Any, Callable[..., Any]] = {
    stock.scatter: scatter,
    stock.softmax: softmax,
    stock.remove_self_loops: remove_self_loops,
    stock.add_self_loops: add_self_loops,
    stock.add_remaining_self_loops: add_remaining_self_loops,
    stock_gcn_norm: gcn_norm,
}
