"""Conversions between the forms that edges come in."""

import torch
from torch import Tensor

from graphadv_kernels import Graph
from graphadv_kernels.graph.coalesce import merge_repeats
from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.runtime.dispatch import is_recorded


def sparse_edges(adj_t: Tensor) -> tuple[Tensor, Tensor]:
    """The edges and weights of a sparse matrix with a row for each target."""
    adj_t = adj_t.to_sparse_coo().coalesce()
    return adj_t.indices().flip(0), adj_t.values()


def both_ways(graph: Graph, weight: Tensor | None, attr: Tensor | None) -> tuple[Graph, Tensor | None, Tensor | None]:
    """Add each edge's reverse. A pair that has both directions already gets their mean weight."""
    edge_index, count = graph.edge_index(), graph.num_edges
    graph = Graph(torch.cat([edge_index, edge_index.flip(0)], 1), graph.num_targets, graph.backend)
    given = torch.ones_like(edge_index[0], dtype=torch.float32) if weight is None else weight
    given = given.to(sum_dtype(given.dtype))
    if is_recorded():  # shapes may not depend on the ids there, so repeats stay, and add up later
        given = given / torch.where(_has_reverse(edge_index, given > 0, graph.num_targets), 2, 1)
        return graph, torch.cat([given, given]), None if attr is None else torch.cat([attr, attr])
    graph, merge = merge_repeats(graph)
    forward = merge(torch.cat([given, torch.zeros_like(given)]))
    back = forward.index_select(0, graph.outgoing.eid)  # type: ignore[arg-type]
    merged = (forward + back) / torch.where((forward > 0) & (back > 0), 2, 1)
    if attr is not None:
        first = merge.order if merge.runs is None else merge.order[merge.runs.ptr[:-1]]
        attr = attr[first % max(count, 1)]
    return graph, None if weight is None and bool((merged == 1).all()) else merged, attr


def _has_reverse(edge_index: Tensor, present: Tensor, nodes: int) -> Tensor:
    source, target = edge_index[0], edge_index[1]
    keys, order = (source.minimum(target) * nodes + source.maximum(target)).sort()
    run = torch.cat([keys[:1] * 0, (keys[1:] != keys[:-1]).long()]).cumsum(0)
    pair = torch.zeros_like(run).scatter(0, order, run)
    up, down = (
        torch.zeros_like(run).scatter_add(0, pair, (way & present).long())
        for way in (source <= target, source >= target)
    )
    return (up * down)[pair] > 0


def same_values(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    if any(getattr(first, name) != getattr(second, name) for name in ("shape", "dtype", "device", "layout")):
        return False
    if first.layout != torch.strided:
        return all(map(same_values, sparse_edges(first), sparse_edges(second)))
    if first.is_cpu and not first.is_floating_point():
        return bool((first.numpy() == second.numpy()).all())  # vectorised, unlike torch.equal
    return torch.equal(first, second)
