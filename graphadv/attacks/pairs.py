"""A graph as attacks see it: a set of pairs that can be flipped."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.loaders.base import pick
from graphadv_kernels import Graph
from graphadv_kernels.graph.coalesce import coalesce
from graphadv_kernels.runtime.backends import widened
from graphadv_kernels.runtime.noise import mix

_CHUNK = 1 << 22  # edges whose temporaries are held at a time


class Edges(NamedTuple):
    edge_index: Tensor
    edge_weight: Tensor | None = None
    edge_attr: Tensor | None = None

    def at(self, ids: Tensor) -> "Edges":
        return Edges(self.edge_index[:, ids], pick(self.edge_weight, ids), pick(self.edge_attr, ids))

    def joined(self, other: "Edges") -> "Edges":
        values = (None if a is None else torch.cat([a, b]) for a, b in zip(self[1:], other[1:], strict=True))  # type: ignore[list-item]
        return Edges(torch.cat([self.edge_index, other.edge_index], 1), *values)


class Pairs:
    """A flip removes an edge with its repeats, or adds one. Self-loops are never flipped.

    In a symmetric graph a flip covers both directions, and counts once. A pair is known by its key,
    `source · nodes + target`. A new edge has `new_weight`, by default the heaviest there is, and the
    features of some existing edge. All other edges stay exactly as they were listed. `limit` is
    the most flips that may touch a node: one number, or one for each.
    """

    def __init__(
        self, edges: Edges, nodes: int, new_weight: float | None = None, limit: int | Tensor | None = None
    ) -> None:
        if edges.edge_weight is None and new_weight not in (None, 1):
            edges = edges._replace(edge_weight=torch.ones_like(edges.edge_index[0], dtype=torch.float32))
        self.edges, self.nodes, (edge_index, given, _) = edges, nodes, edges
        weight = torch.ones_like(edge_index[0], dtype=torch.float32) if given is None else widened(given)
        (graph, summed, self.symmetric), _ = coalesce(Graph(edge_index, nodes), weight)
        source, target, summed = graph.outgoing.row_of_slot(), graph.outgoing.col, summed[graph.outgoing.eid]
        own = (source < target if self.symmetric else source != target) & (summed > 0)
        self.keys, self.weights = source[own].long().mul_(nodes).add_(target[own]), summed[own]
        weight = weight[edge_index[0] != edge_index[1]]
        self.new_weight = new_weight or (float(weight.max()) if len(self.keys) else 1.0)
        self.limit = None if limit is None else torch.as_tensor(limit, device=source.device).expand(nodes)

    @cached_property
    def of_edge(self) -> Tensor:
        """For each listed edge, the position of its pair in `keys`. A self-loop gets the one past the end."""
        found = (find(self.keys, self.keys_of(ends)) for ends in self.edges.edge_index.split(_CHUNK, 1))
        return torch.cat([torch.where(known, at, len(self.keys)).int() for known, at in found])

    @cached_property
    def degree(self) -> Tensor:
        """How many other nodes each one hears from."""
        return self.ends_of(self.keys)[int(not self.symmetric) :].flatten().bincount(minlength=self.nodes)

    def within_limit(self, ends: Tensor, made: Tensor | None = None) -> Tensor:
        """Which of these pairs fit the nodes' limit, earlier ones first, once the keys in `made` are flipped."""
        if self.limit is None:
            return torch.ones_like(ends[0]).bool()
        room = torch.cat([self.room(self.keys[:0] if made is None else made), ends.new_full((1,), ends.numel())])
        return fitting(ends.clamp(max=self.nodes), room)  # new nodes have no limit

    def room(self, made: Tensor) -> Tensor:
        """How many more flips may touch each node."""
        limit = 2 * self.nodes if self.limit is None else self.limit
        return limit - self.ends_of(made).flatten().bincount(minlength=self.nodes)

    def keys_of(self, ends: Tensor) -> Tensor:
        source, target = (ends[0].minimum(ends[1]), ends[0].maximum(ends[1])) if self.symmetric else ends
        return source * self.nodes + target

    def ends_of(self, keys: Tensor, both_ways: bool = False) -> Tensor:
        ends = torch.stack([keys // self.nodes, keys % self.nodes])
        return torch.cat([ends, ends.flip(0)], 1) if both_ways and self.symmetric else ends

    def has(self, keys: Tensor) -> Tensor:
        return find(self.keys, keys)[0]

    def weight_of(self, keys: Tensor) -> Tensor:
        """The summed weight of each pair's edges, or 0."""
        known, at = find(self.keys, keys)
        return self.weights[at] * known if len(self.keys) else known.float()

    def flips_to(self, ends: Tensor) -> Tensor:
        """The keys in which the graph with these edges differs from this one."""
        keys = self.keys_of(ends[:, ends[0] != ends[1]]).unique()
        return torch.cat([self.keys[~find(keys, self.keys)[0]], keys[~self.has(keys)]])

    def flipped(self, keys: Tensor) -> Edges:
        known, at = find(self.keys, keys)
        if not known.any():
            return self.added(keys)
        stays = known.new_ones(len(self.keys) + 1).index_fill_(0, at[known], False).index_select(0, self.of_edge)
        return self.edges.at(stays.nonzero()[:, 0]).joined(self.new_pairs(self.ends_of(keys[~known])))

    def added(self, absent: Tensor) -> Edges:
        """`flipped`, for keys that are all absent. It searches and sorts nothing."""
        return self.edges.joined(self.new_pairs(self.ends_of(absent)))

    def relaxed(self, ends: Tensor, presence: Tensor) -> Edges:
        """The graph in which these directed pairs are partly present, and no others but the loops."""
        (source, target), weight = self.edges.edge_index, self.edges.edge_weight
        keys, order = (ends[0] * self.nodes + ends[1]).sort()
        listed, at = find(keys, source * self.nodes + target)
        factor = torch.where(listed, presence[order[at]], source == target) if len(keys) else 1.0 * (source == target)
        absent = ~self.has(self.keys_of(ends))
        old = self.edges._replace(edge_weight=factor if weight is None else factor * weight)
        return old.joined(self.new(ends[:, absent])._replace(edge_weight=presence[absent] * self.new_weight))

    def new_pairs(self, ends: Tensor) -> Edges:
        return self.new(torch.cat([ends, ends.flip(0)], 1) if self.symmetric else ends)

    def new(self, ends: Tensor) -> Edges:
        _, weight, attr = self.edges
        weight = None if weight is None else weight.new_full(ends.shape[1:], self.new_weight)
        if attr is not None and ends.shape[1]:
            attr = attr[mix(self.keys_of(ends) & 0xFFFFFFFF) % len(attr)]
        return Edges(ends, weight, None if attr is None else attr[: ends.shape[1]])


def find(ascending: Tensor, keys: Tensor) -> tuple[Tensor, Any]:
    """Whether each key is in the list, and if so its position."""
    flat, order = keys.flatten().sort()  # in order, searches follow each other through the cache
    at = torch.empty_like(order).scatter_(0, order, torch.searchsorted(ascending, flat)).view(keys.shape)
    at.clamp_(max=len(ascending) - 1)
    return (ascending[at] == keys if len(ascending) else torch.zeros_like(keys).bool()), at


def fitting(ids: Tensor, room: Tensor) -> Tensor:
    """The columns of `ids` in which each id has come up fewer than `room[id]` times before."""
    flat, order = ids.t().flatten().sort(stable=True)
    before = torch.arange(len(flat), device=flat.device) - torch.searchsorted(flat, flat)
    return torch.empty_like(flat).bool().scatter_(0, order, before < room[flat]).view(-1, len(ids)).all(1)
