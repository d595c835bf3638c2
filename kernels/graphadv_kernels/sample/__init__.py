"""Neighbour sampling: the block of a graph around some seeds, hop by hop.

A node with d incoming edges draws n = min(d, fanout) of them, evenly spaced from a random start:

    slot[r] = ptr[node] + (start + r · d) // n,    r < n,    start = ⌊d · hash(key, node) / 2³²⌋

So each edge is equally likely, none comes twice, and every back end draws the same. A drawn edge's
weight is multiplied by d / n, to stand for those left out. Nodes are numbered by the hop that first
reaches them, and draw in that order, so the edges come out sorted by target.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from graphadv_kernels.graph import MAX_SIZE, Graph
from graphadv_kernels.graph.build import scheduled
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import bodies


class Block(NamedTuple):
    """A node on the rim, which has drawn nothing, has one loop in place of its edges."""

    graph: Graph
    weight: Tensor
    nodes: Tensor  # their ids in the whole graph: the seeds, then the new ones of each hop, ascending
    slots: Tensor  # of the drawn edges in the whole graph's incoming CSR. The rim's loops come after them.
    nodes_within: list[int]  # how many nodes lie within 0, 1, ... hops of the seeds
    edges_within: list[int]  # how many edges end at those


class Sampler:
    """For a square graph whose edges are sorted by target. One thread may use it at a time.

    `weight` has a value for each edge, and `rim_weight` one for each node. On a GPU, each hop waits for its sizes.
    """

    def __init__(self, graph: Graph, weight: Tensor, rim_weight: Tensor) -> None:
        if graph.num_sources != graph.num_targets or graph.incoming.eid is not None:
            raise ValueError(f"sampling needs a square graph whose edges are sorted by target, unlike {graph}")
        if (weight.shape, rim_weight.shape) != ((graph.num_edges,), (graph.num_targets,)):
            raise ValueError(f"weight needs a value for each edge of {graph}, and rim_weight one for each node")
        self.graph, self.weight, self.rim_weight = graph, weight.contiguous(), rim_weight.to(weight.dtype)
        self.degrees = graph.incoming.degrees()
        self.local = torch.full_like(self.degrees, -1)  # each node's number in the block that is being drawn

    def block(self, seeds: Tensor, hops: int, fanout: int, key: int) -> Block:
        """`seeds` are distinct nodes."""
        body, local, frontier = bodies("sample", self.graph.backend), self.local, seeds.to(self.local).contiguous()
        levels, counts, drawn, nodes_within, edges_within = [], [], [], [0], [0]

        def number(nodes: Tensor) -> Tensor:
            ids = torch.arange(nodes_within[-1], nodes_within[-1] + len(nodes), dtype=torch.int32, device=local.device)
            local.index_copy_(0, nodes.long(), ids)  # refuses a seed that is out of range
            levels.append(nodes)
            nodes_within.append(nodes_within[-1] + len(nodes))
            return ids

        ids = number(frontier)
        for _ in range(hops):
            counts.append(self.degrees.index_select(0, frontier).clamp_(max=min(fanout, MAX_SIZE)))
            starts = _offsets(counts[-1])
            edges, first = int(starts[-1]), nodes_within[-2]
            slot, source, target, unseen = local.new_empty((4, edges))
            weight = self.weight.new_empty(edges)
            body.draw(
                self.graph.incoming, self.weight, frontier, starts, first, local, key,
                slot, source, target, unseen, weight,
            )  # fmt: skip
            ids = number(frontier := body.distinct(unseen, local))
            drawn.append((slot, local.index_select(0, source), target, weight))
            edges_within.append(edges_within[-1] + edges)
        drawn.append((ids[:0], ids, ids, self.rim_weight.index_select(0, frontier)))
        edges_within.append(edges_within[-1] + len(ids))
        slots, sources, targets, weights = zip(*drawn, strict=True)
        nodes, ends = torch.cat(levels).long(), torch.cat(sources + targets).view(2, -1)
        local.index_fill_(0, nodes, -1)

        backend, ptr = self.graph.backend, _offsets(torch.cat([*counts, torch.ones_like(ids)]))
        missing_loops = bodies("graph", backend).survey(ends, len(nodes), len(nodes))[1]
        graph = _from_incoming(ptr, ends[0], ends[1], missing_loops, backend, None)
        return Block(graph, torch.cat(weights), nodes, torch.cat(slots), nodes_within[1:], edges_within[1:])


def trimmed(graph: Graph, nodes: int, edges: int) -> Graph:
    """The first `edges` edges of a graph that is sorted by target. They lie among its first `nodes` nodes."""
    incoming = CSR(graph.incoming.ptr[: nodes + 1].clamp(max=edges), graph.incoming.col[:edges], None, None)
    parts = incoming.ptr, incoming.col, incoming.row_of_slot(), graph.missing_loops[:nodes]
    return _from_incoming(*parts, graph.backend, graph.max_degree)


def first_targets(graph: Graph, targets: int) -> Graph:
    """As a rectangular graph, one whose edges all end at its first `targets` nodes."""
    ptr, col, eid, _ = graph.incoming
    incoming = scheduled(ptr[: targets + 1], col, eid, graph.backend, graph.max_degree)
    return Graph.from_sorted(incoming, graph.outgoing, graph.missing_loops[:targets], graph.backend, graph.max_degree)


def _from_incoming(
    ptr: Tensor, source: Tensor, target: Tensor, missing_loops: Tensor, backend: str, max_degree: int | None
) -> Graph:
    out_ptr, out_col, eid = bodies("graph", backend).group(source, target, len(ptr) - 1, False)
    incoming = scheduled(ptr, source, None, backend, max_degree)
    outgoing = scheduled(out_ptr, out_col, eid, backend, max_degree)
    return Graph.from_sorted(incoming, outgoing, missing_loops, backend, max_degree)


def _offsets(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts]).cumsum(0, dtype=torch.int32)
