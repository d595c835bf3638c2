"""Draws absent pairs and merges them into a sorted graph, with no sort of the edges.

The nodes of each graph are put on a ring in random order. A node's candidates are the nodes 1 to
`rounds` places ahead of it and behind it. So every pair is equally likely, none comes twice, and
the reverse of a candidate is found by arithmetic. Each row gets `2 · rounds` slots after its own
edges: slot k is `k // 2 + 1` places away, ahead if k is even. A slot is void if its pair is an
edge already, if the ring is too short for it, or if it is beyond the `fraction` of the last round.
"""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from graphadv_kernels.graph import MAX_SIZE, Graph
from graphadv_kernels.graph.build import scheduled
from graphadv_kernels.graph.coalesce import CoalescedGraph
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import bodies
from graphadv_kernels.runtime.dispatch import is_plain

_rows: WeakKeyDictionary[Graph, tuple[int, list[Any]]] = WeakKeyDictionary()


def with_candidates(base: CoalescedGraph, per_edge: float, key: int, batch: Tensor | None = None) -> CoalescedGraph:
    """`base` with `per_edge` random pairs for each of its edges, less those that are edges already.

    Candidates have clean weight 0, and void slots −∞. `batch` gives each node's graph, and no
    candidate joins two graphs.
    """
    graph, nodes = base.graph, base.graph.num_targets
    wanted = min(per_edge * graph.num_edges / max(2 * nodes, 1), nodes // 2)
    if wanted == 0:
        return base
    rounds = math.ceil(wanted)
    if graph.num_edges + 2 * rounds * nodes > MAX_SIZE:
        raise ValueError(f"candidates={per_edge} gives more than {MAX_SIZE} edges")

    body, backend = bodies("candidates", graph.backend), graph.backend
    layout = *body.rings(nodes, key, batch, base.weight), rounds, wanted - (rounds - 1)
    col, weight, out_col, out_eid = body.merge(graph.incoming, graph.outgoing, base.weight, *layout)
    max_degree = None if graph.max_degree is None else graph.max_degree + 2 * rounds
    (ptr, plan), (out_ptr, out_plan) = _widened(graph, col, 2 * rounds, max_degree)
    incoming = CSR(ptr, col, None, plan)
    outgoing = CSR(out_ptr, col if graph.outgoing.col is graph.incoming.col else out_col, out_eid, out_plan)
    merged = Graph.from_sorted(incoming, outgoing, graph.missing_loops, backend, max_degree)
    return CoalescedGraph(merged, weight, base.symmetric)


def _widened(graph: Graph, col: Tensor, extra: int, max_degree: int | None) -> list[Any]:
    """`ptr` and `plan` of both directions, with `extra` more slots in each row. They are the same at every draw."""
    if (kept := _rows.get(graph)) is None or kept[0] != extra:
        room = torch.arange(0, extra * graph.num_targets + 1, extra, dtype=torch.int32, device=graph.device)
        sides = [graph.incoming] if graph.outgoing.col is graph.incoming.col else [graph.incoming, graph.outgoing]
        found = [scheduled(csr.ptr + room, col, None, graph.backend, max_degree)[::3] for csr in sides]
        kept = extra, [found[0], found[-1]]
        if not is_plain(col) and not torch.is_inference_mode_enabled():
            _rows[graph] = kept
    return kept[1]


def merge_values(values: Tensor, base: Graph, merged: Graph, fill: float | Tensor) -> Tensor:
    """Values of the edges of `base` in the order of `merged`, with `fill` for the candidates."""
    if merged is base:
        return values
    extra = (merged.num_edges - base.num_edges) // base.num_targets
    backend = "reference" if values.requires_grad and torch.is_grad_enabled() else base.backend
    return bodies("candidates", backend).merge_values(base.incoming, extra, values.contiguous(), fill)
