"""Draws absent pairs and lays them into a sorted graph, with no sort of the edges.

The nodes of each graph are put on a ring in random order. A node's candidates are the nodes 1 to
`rounds` places ahead of it and behind it. So every pair is equally likely, none comes twice, and
the reverse of a candidate is found by arithmetic. Each row gets `2 · rounds` slots after its own
edges: slot k is `k // 2 + 1` places away, ahead if k is even. A slot is void if its pair is an
edge already, if the ring is too short for it, or if it is beyond the `share` of the last round.
"""

import math

import torch
from torch import Tensor

from graphadv_kernels.graph import MAX_SIZE, Graph, scheduled
from graphadv_kernels.graph.canonical import Canonical
from graphadv_kernels.runtime.backends import bodies
from graphadv_kernels.runtime.noise import mix


def with_candidates(base: Canonical, per_edge: float, key: int, batch: Tensor | None = None) -> Canonical:
    """`base` with `per_edge` random pairs for each of its edges, less those that are edges already.

    Candidates have clean weight 0, and void slots −∞. `batch` gives each node's graph, and no
    candidate joins two graphs.
    """
    graph, nodes = base.graph, base.graph.num_targets
    wanted = min(per_edge * graph.num_edges / max(2 * nodes, 1), nodes // 2)
    if wanted == 0:
        return base
    rank = mix(mix(torch.arange(nodes, device=graph.device) ^ key))  # a bijection, so no ties
    if batch is None:
        ring = rank.argsort()
        first, size = torch.zeros_like(ring), torch.full_like(ring, nodes)
    else:
        ring, sizes = (rank + (batch.long() << 32)).argsort(), batch.bincount()
        first, size = (sizes.cumsum(0) - sizes)[batch], sizes[batch]
    place = torch.empty_like(ring).index_copy_(0, ring, torch.arange(nodes, device=graph.device))
    rounds = math.ceil(wanted)
    if graph.num_edges + 2 * rounds * nodes > MAX_SIZE:
        raise ValueError(f"candidates={per_edge} gives more than {MAX_SIZE} edges")

    lay = bodies("candidates", graph.backend).lay
    layout = ring.int(), place.int(), first.int(), size.int(), rounds, wanted - (rounds - 1)
    col, weight, out_col, out_eid = lay(graph.incoming, graph.outgoing, base.weight, *layout)
    room = torch.arange(nodes + 1, dtype=torch.int32, device=graph.device) * (2 * rounds)
    incoming = scheduled(graph.incoming.ptr + room, col, None, graph.backend)
    if graph.outgoing.col is graph.incoming.col:
        outgoing = incoming._replace(eid=out_eid)
    else:
        outgoing = scheduled(graph.outgoing.ptr + room, out_col, out_eid, graph.backend)
    merged = Graph.from_sorted(incoming, outgoing, graph.missing_loops, graph.backend)
    return Canonical(merged, weight, base.symmetric)


def lay_out(values: Tensor, base: Graph, merged: Graph, fill: float | Tensor) -> Tensor:
    """Values of the edges of `base` in the order of `merged`, with `fill` for the candidates."""
    if merged is base:
        return values
    extra = (merged.num_edges - base.num_edges) // base.num_targets
    backend = "reference" if values.requires_grad and torch.is_grad_enabled() else base.backend
    return bodies("candidates", backend).lay_values(base.incoming, extra, values.contiguous(), fill)
