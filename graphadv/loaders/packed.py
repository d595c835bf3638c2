"""Mini-batches are cut on the host from edges that were sorted once, so no step waits for a device's sizes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.batch import CachedAdjacency, CleanEdges, GraphBatch, Hops
from graphadv.edges import both_ways
from graphadv.loaders.base import Loader, pick
from graphadv.training.memory import cores
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.graph.coalesce import CoalescedGraph, Merge, coalesce
from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.runtime.memory import moved


@dataclass(frozen=True, eq=False)
class SortedEdges:
    """Edges on the host, sorted by target, with their values in that order."""

    graph: Graph
    weight: Tensor
    attr: Tensor | None
    eps: Any
    weighted: bool  # whether the model is given `weight`
    unweighted: bool  # whether the caller's weights are all 1
    symmetric: bool
    coalesced: bool  # if not, each batch is coalesced on its own

    @classmethod
    def of(
        cls, loader: Loader, nodes: int, edge_index: Tensor, weight: Tensor | None, attr: Tensor | None
    ) -> "SortedEdges":
        """Repeated edges are merged now, unless the model or the adversary can tell them apart."""
        weight, attr, eps = (t.cpu() if isinstance(t, Tensor) else t for t in (weight, attr, loader.settings.eps))
        graph, built_in = Graph(edge_index.cpu(), nodes), loader.model.built_in
        if weight is not None and loader.model.weight_unit != 1:
            weight = weight / loader.model.weight_unit
        if loader.settings.undirected:
            graph, weight, attr = both_ways(graph, weight, attr)
        weighted, unweighted = weight is not None, weight is None or bool((weight == 1).all())
        weight = (torch.ones(graph.num_edges) if weight is None else weight.detach()).to(sum_dtype(loader.model.dtype))
        base, merge = coalesce(graph, weight)
        coalesced = merge.runs is None or (built_in and attr is None and not isinstance(eps, Tensor))
        if not coalesced:
            graph, weight = Graph(graph.edge_index()[:, merge.order], graph.num_targets), pick(weight, merge.order)
        edges = base[:2] if coalesced else (graph, weight)
        values = pick(attr, merge.order), pick(eps, merge.order)
        return cls(*edges, *values, weighted, unweighted, base.symmetric, coalesced)

    def coalesce(self) -> CleanEdges:
        if not self.coalesced:
            return CleanEdges(*coalesce(self.graph, self.weight), self.unweighted, self.eps)
        same = Merge(torch.arange(self.graph.num_edges, dtype=torch.int32), None, "cpu")
        return CleanEdges(CoalescedGraph(self.graph, self.weight, self.symmetric), same, self.unweighted, self.eps)


class Packed(NamedTuple):
    """A mini-batch on the host. All that is left to do is to move it."""

    x: Tensor | None
    edges: SortedEdges
    coalesced: CleanEdges
    batch: Tensor | None = None
    members: Graph | None = None
    hops: Hops | None = None

    def deliver(self, loader: Loader, final: bool = False) -> GraphBatch:
        """The `final` scores are taken in full precision."""
        (base, merge, unweighted, eps), edges = self.coalesced, self.edges
        device, backend, hops = loader.device, loader.model.backend, self.hops
        assert merge is not None
        base = base.to(device, backend)
        given = base[:2] if edges.coalesced else (edges.graph.to(device, backend), moved(edges.weight, device))
        x, attr, batch = (moved(t, device) for t in (self.x, edges.attr, self.batch))
        make = loader.graph if final else loader.training_graph
        graph = make(x, given[0], given[1] if edges.weighted else None, attr, batch, as_given=True)
        adjacency = Adjacency(base.graph, base.weight)
        return replace(
            graph, adjacency=CachedAdjacency(adjacency, graph.x) if loader.model.built_in else adjacency,
            coalesced=CleanEdges(base, merge.to(device, backend), unweighted, eps),
            known_members=self.members and self.members.to(device, backend),
            hops=hops and replace(hops, hop=moved(hops.hop, device)),
        )  # fmt: skip


def prefetched(loader: Loader, pack: Callable[[int], Packed], count: int) -> Iterator[GraphBatch]:
    """So many batches. A thread packs the next while this one is in use, unless torch takes every core.

    `pack` must not draw from torch's global generator.
    """
    if loader.device.type == "cpu" and torch.get_num_threads() >= cores():
        yield from (pack(step).deliver(loader) for step in range(count))
        return
    with ThreadPoolExecutor(1, "graphadv loader") as pool:
        following = pool.submit(pack, 0)
        for step in range(1, count + 1):
            packed = following.result()
            if step < count:
                following = pool.submit(pack, step)
            yield packed.deliver(loader)
