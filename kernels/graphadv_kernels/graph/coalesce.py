"""The form of a weighted graph that an adversary works on."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphadv_kernels.aggregate.sums import sum_rows
from graphadv_kernels.graph import Graph
from graphadv_kernels.graph.build import moved_csr, scheduled
from graphadv_kernels.graph.csr import CSR, EdgeList
from graphadv_kernels.runtime.backends import bodies, resolve_backend
from graphadv_kernels.runtime.memory import empty, moved


class CoalescedGraph(NamedTuple):
    """Each ordered pair at most once, sorted by target, so that weights are read in sequence.

    If `symmetric`, each edge has a reverse of the same weight, and `graph.outgoing.eid` finds it.
    """

    graph: Graph
    weight: Tensor
    symmetric: bool

    def to(self, device: torch.device, backend: str = "auto") -> "CoalescedGraph":
        """Coalescing reads sizes from the device. A batch that is coalesced on the CPU and moved never waits."""
        return CoalescedGraph(self.graph.to(device, backend), moved(self.weight, device), self.symmetric)


class Merge(NamedTuple):
    """Adds up values of the given edges into values of the coalesced ones, differentiably."""

    order: Tensor
    runs: CSR | None
    backend: str

    def __call__(self, values: Tensor) -> Tensor:
        if self.runs is None:
            return values.index_select(0, self.order)
        return sum_rows(values, self.runs, self.backend)

    def to(self, device: torch.device, backend: str = "auto") -> "Merge":
        backend = resolve_backend(backend, device)
        runs = None if self.runs is None else moved_csr(self.runs, device, backend, None)
        return Merge(moved(self.order, device), runs, backend)


def _take(values: Tensor, ids: Tensor, backend: str) -> Tensor:
    """`values[ids]`, which torch does on one CPU thread."""
    if backend != "cpu" or values.element_size() == 2:
        return values.index_select(0, ids)
    return bodies("aggregate", backend).permute(ids.contiguous(), values.contiguous(), False, empty(ids.shape, values))


def merge_repeats(graph: Graph) -> tuple[Graph, Merge]:
    """A square graph with its edges sorted by target and source, and each pair listed once."""
    nodes, backend, outgoing = graph.num_targets, graph.backend, graph.outgoing
    group, longest = bodies("graph", backend).group, graph.max_degree
    if isinstance(outgoing, EdgeList):
        outgoing = CSR(*group(outgoing.row, outgoing.col, nodes, False), None)  # type: ignore[call-arg]
    ptr, source, order = group(outgoing.col, outgoing.row_of_slot(), nodes, False)
    if outgoing.eid is not None:
        order = _take(outgoing.eid, order, backend)

    starts, runs = source.new_ones(len(source) + 1, dtype=torch.bool), None  # of runs of one pair, and the end
    torch.ne(source[1:], source[:-1], out=starts[1:-1])
    if not starts.index_fill_(0, ptr.long(), True).all():
        first = starts.nonzero()[:, 0].int()
        runs = scheduled(first, order, order, backend, longest)
        source, ptr = _take(source, first[:-1], backend), torch.searchsorted(first, ptr, out_int32=True)

    incoming = scheduled(ptr, source, None, backend, longest)
    out_ptr, out_col, mirror = group(source, incoming.row_of_slot(), nodes, False)
    if torch.equal(ptr, out_ptr) and torch.equal(source, out_col):
        outgoing = incoming._replace(eid=mirror)
    else:
        outgoing = scheduled(out_ptr, out_col, mirror, backend, longest)
    merged = Graph.from_sorted(incoming, outgoing, graph.missing_loops, backend, longest)
    return merged, Merge(order, runs, backend)


def coalesce(graph: Graph, weight: Tensor) -> tuple[CoalescedGraph, Merge]:
    graph, merge = merge_repeats(graph)
    weight, (_, col, mirror, _) = merge(weight), graph.outgoing
    assert mirror is not None
    symmetric = col is graph.incoming.col and torch.equal(weight, _take(weight.detach(), mirror, graph.backend))
    return CoalescedGraph(graph, weight, symmetric), merge
