"""`GraphBatch`, the input of a model, and `View`, what one forward pass sees of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.data.checks import check_eps
from graphadv_kernels import Adjacency, Graph, aggregate
from graphadv_kernels.candidates import merge_values
from graphadv_kernels.graph.coalesce import CoalescedGraph, Merge, coalesce
from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.sample import first_targets, trimmed

_USUAL_SIZE = 32  # nodes of a graph; sums are divided by it


class CleanEdges(NamedTuple):
    """The clean graph as an adversary needs it: sorted, and with each pair listed once."""

    base: CoalescedGraph
    merge: Merge | None  # from the caller's edges; None once nothing needs that
    unweighted: bool  # whether the caller's weights are all 1
    eps: Any  # a number, or on the host one for each of the caller's edges


@dataclass(frozen=True, eq=False)
class Hops:
    """How a sampled block is layered. Its nodes, and its edges by their targets, are in the order of the hops."""

    nodes: list[int]  # how many lie within 0, 1, ... hops of the seeds
    edges: list[int]  # how many end at those
    hop: Tensor  # of each node
    graphs: dict[tuple[Graph, int], Graph] = field(default_factory=dict)  # those that have been trimmed


@dataclass(frozen=True, eq=False)
class GraphBatch:
    """One graph, or several end to end. The names are PyG's."""

    x: Any  # in the form that the model reads
    edge_index: Any
    edge_weight: Tensor | None
    edge_attr: Tensor | None
    batch: Tensor | None
    adjacency: Adjacency  # the same edges, sorted for the kernels
    coalesced: CleanEdges | None = None
    known_members: Graph | None = None  # `members`, if the host has made it
    hops: Hops | None = None  # then the model gives outputs for the seeds alone

    def coalesce(self, dtype: torch.dtype, eps: Any) -> "GraphBatch":
        graph, weight = self.adjacency.graph, self.adjacency.weight
        check_eps(eps, graph.num_edges)
        unweighted = weight is None or bool((weight == 1).all())
        weight = torch.ones(graph.num_edges, device=graph.device) if weight is None else weight
        base, merge = coalesce(graph, weight.detach().to(sum_dtype(dtype)))
        coalesced = CleanEdges(base, merge, unweighted, eps.cpu() if isinstance(eps, Tensor) else eps)
        return replace(self, adjacency=Adjacency(base.graph, base.weight, None, base.symmetric), coalesced=coalesced)

    def view(self) -> "View":
        return View(self, self.adjacency)

    @property
    def groups(self) -> Tensor | None:
        """A candidate edge joins two nodes of one group: of one graph, or of one hop of a trimmed block."""
        return self.batch if self.hops is None else self.hops.hop

    def rows(self, later: int) -> int | None:
        """How many nodes a layer has to give outputs for, if `later` layers follow it. None is all."""
        return None if self.hops is None else self.hops.nodes[later]

    @cached_property
    def members(self) -> Graph:
        """From the nodes to the graphs that they belong to."""
        if self.known_members is not None:
            return self.known_members
        graph = self.adjacency.graph
        nodes = torch.arange(graph.num_targets, device=graph.device)
        batch = torch.zeros_like(nodes) if self.batch is None else self.batch
        graphs: Any = (batch.max() if torch.jit.is_tracing() else batch.max().item()) + 1
        return Graph(torch.stack([nodes, batch]), (graph.num_targets, graphs), graph.backend)

    def pooled(self, x: Tensor) -> Tensor:
        """Each graph's mean and sum of rows. The mean alone loses its size, and the sum alone swamps a head."""
        sums = aggregate(self.members, x)
        return (sums[:, None] * self._pooling.to(sums.dtype)).flatten(1)

    @cached_property
    def _pooling(self) -> Tensor:
        sizes = self.members.incoming.degrees().clamp(min=1)
        return F.pad(sizes[:, None, None], (0, 0, 0, 1), value=_USUAL_SIZE).to(sum_dtype(self.x.dtype)).reciprocal()


@dataclass(frozen=True, eq=False)
class View:
    graph: GraphBatch
    adjacency: Adjacency  # what the layers aggregate over: the clean edges, or perturbed ones
    shift: Tensor | None = None  # added to the features
    encoded: Any = None  # what the model computed before its first aggregation, if a pass has done that

    @property
    def clean(self) -> bool:
        return self.adjacency is self.graph.adjacency

    def trimmed(self, later: int) -> Adjacency:
        """The edges that a layer needs if `later` layers follow it, among the nodes that it has inputs for."""
        hops, whole = self.graph.hops, self.adjacency
        if hops is None:
            return whole
        graph, weight = whole.graph, whole.weight
        assert weight is not None
        candidates = (graph.num_edges - hops.edges[-1]) // graph.num_targets  # after each node's own edges
        rows, nodes = hops.nodes[later : later + 2]
        edges = hops.edges[later] + candidates * rows
        if (graph, later) not in hops.graphs:
            hops.graphs[graph, later] = trimmed(graph, nodes, edges)
        return Trimmed(hops.graphs[graph, later], weight[:edges], whole.in_degree(weight.dtype)[:nodes], rows)

    def on_edges(self, values: Tensor, mean: bool = True) -> Tensor:
        """Values of the caller's edges, for the edges of `adjacency`.

        Repeated edges give their sum or their mean by weight, and candidates get 0.
        """
        if self.graph.coalesced is None:
            return values
        (base, merge, *_), weight = self.graph.coalesced, self.graph.edge_weight
        assert merge is not None
        values = values.to(base.weight.dtype)
        if merge.runs is None or not mean:
            values = merge(values)
        else:
            weight = torch.ones_like(merge.order) if weight is None else weight
            weight = weight.to(values.dtype).clamp(min=1e-30).view(-1, *[1] * (values.dim() - 1))
            values = merge(values * weight) / merge(weight)
        return merge_values(values, base.graph, self.adjacency.graph, 0)


class Trimmed(Adjacency):
    """A square graph whose edges all end at its first `rows` nodes. `aggregate` may leave the other rows out."""

    def __init__(self, graph: Graph, weight: Tensor, degree: Tensor, rows: int) -> None:
        super().__init__(graph, weight, degree)
        self.rows = rows

    def aggregate(self, x: Tensor, norm: str | None = None, self_loops: Any = False) -> Tensor:
        if norm == "sym" or self_loops is not False:  # these need the square
            return super().aggregate(x, norm, self_loops)
        degree = self.in_degree(sum_dtype(x.dtype))[: self.rows]
        return Adjacency(first_targets(self.graph, self.rows), self.weight, degree).aggregate(x, norm)


def first_rows(x: Tensor, rows: int | None) -> Tensor:
    """`x[:rows]`, with no cost to the backward pass if that is all of it."""
    return x if rows is None or rows == len(x) else x[:rows]


def with_first_rows(x: Tensor, rows: int | None) -> tuple[Tensor, Tensor]:
    """`x` and `x[:rows]`. The second's gradient is added to the first's in place, so nothing else may hold that."""
    return (x, x) if rows is None or rows == len(x) else _Fork.apply(x, rows) if x.requires_grad else (x, x[:rows])


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        return x.view_as(x), x[:rows]

    @staticmethod
    def backward(ctx: Any, whole: Tensor, first: Tensor) -> tuple[Tensor, None]:
        whole[: len(first)].add_(first)
        return whole, None


class CachedAdjacency(Adjacency):
    """A built-in model's clean graph. It keeps what is computed from it and the unchanging features."""

    def __init__(self, clean: Adjacency, features: Any) -> None:
        super().__init__(clean.graph, clean.weight, None, clean.mirrored)
        self.kept: dict[Any, Any] = {"features": features}

    def in_degree(self, dtype: torch.dtype) -> Tensor:
        if (key := ("degree", dtype)) not in self.kept:
            self.kept[key] = super().in_degree(dtype)
        return self.kept[key]

    def aggregate(self, x: Tensor, norm: str | None = None, self_loops: Any = False) -> Tensor:
        compute = partial(super().aggregate, x, norm, self_loops)
        return compute() if isinstance(self_loops, Tensor) else cached(self, (norm, self_loops), x, compute)


def cached(adjacency: Adjacency, name: Any, source: Any, compute: Callable[[], Tensor]) -> Tensor:
    """`compute()`, which depends on `source` and the graph alone. It is kept if neither ever changes."""
    if not isinstance(adjacency, CachedAdjacency) or not any(source is v for v in adjacency.kept.values()):
        return compute()
    if (key := (name, id(source))) not in adjacency.kept:
        adjacency.kept[key] = compute()
    return adjacency.kept[key]
