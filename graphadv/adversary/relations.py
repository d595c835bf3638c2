"""One kind of edge among a model's arguments, in the form that a perturbation works on."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.batch import GraphBatch, View
from graphadv.data.checks import check_eps, check_inputs
from graphadv.edges import same_values, sparse_edges
from graphadv.handover import Handover
from graphadv.memo import Memo
from graphadv.settings import AdversarySettings
from graphadv_kernels import Adjacency, Graph


@dataclass(frozen=True, eq=False)
class Edges:
    """An argument that a layer aggregates over, with what the layer got beside it."""

    given: Tensor  # `edge_index`, or a sparse `adj_t`
    weight: Tensor | None
    size: tuple[int, int]  # how many nodes its first and its second row count
    bipartite: bool
    batches: tuple[Tensor | None, Tensor | None]

    def listed(self) -> tuple[Tensor, Tensor]:
        edge_index, weight = (
            (self.given, self.weight) if self.given.layout == torch.strided else sparse_edges(self.given)
        )
        check_inputs(None, weight := None if weight is None else weight.detach().flatten())
        return edge_index.long(), torch.ones_like(edge_index[0], dtype=torch.float32) if weight is None else weight

    def is_reverse_of(self, other: "Edges") -> bool:
        if not (self.bipartite and other.bipartite and self.size == other.size[::-1]):
            return False
        (ends, weight), (other_ends, other_weight) = self.listed(), other.listed()
        return same_values(ends, other_ends.flip(0)) and same_values(weight, other_weight)


class Relation:
    """Edges within one kind of node are an ordinary graph.

    Those between two kinds become a square graph on both, with their reverse edge type if the model
    has one, so that the two move together. Its candidates are drawn here, as edges of weight 0.
    """

    def __init__(
        self, types: list[Edges], settings: AdversarySettings, dtype: torch.dtype, key: int, memo: Memo
    ) -> None:
        self.types, self.settings, first = types, settings, types[0]
        (ends, weight), nodes, eps = first.listed(), first.size[0], settings.eps
        self.count, self.unweighted = len(weight), bool((weight == 1).all())
        if first.bipartite:
            if settings.candidates == "all":
                raise ValueError("candidates='all' is for edges within one kind of node; give a number")
            check_eps(eps, self.count)
            new = _candidates(first, ends, int(settings.candidates * self.count), key)
            eps = torch.zeros_like(weight) + eps
            absent = eps.mean() if settings.candidate_eps is None else eps.new_tensor(settings.candidate_eps)
            ends = torch.cat([ends, new], 1) + ends.new_tensor([[0], [nodes]])
            ends = torch.cat([ends, ends.flip(0)][: len(types)], 1)
            weight = F.pad(weight, (0, new.shape[1])).repeat(len(types))
            eps = torch.cat([eps, absent.expand(new.shape[1])]).repeat(len(types))
            nodes, self.settings = sum(first.size), replace(settings, candidates=0)

        def build(ends: Tensor, weight: Tensor, batch: Tensor | None, nodes: int, dtype: torch.dtype) -> GraphBatch:
            adjacency = Adjacency(Graph(ends, nodes, settings.backend), weight)
            return GraphBatch(None, ends, weight, None, batch, adjacency).coalesce(dtype, eps)

        graph = (
            build(ends, weight, None, nodes, dtype)
            if first.bipartite
            else memo(build, ends, weight, first.batches[0], nodes, dtype)
        )
        assert graph.coalesced is not None
        self.graph = replace(graph, coalesced=graph.coalesced._replace(unweighted=self.unweighted))
        self.halves = self._halves() if first.bipartite else []

    def _halves(self) -> list[tuple[slice, Graph]]:
        """The square graph is sorted by target, so each edge type is a range of its edges."""
        graph, sources = self.graph.adjacency.graph, self.types[0].size[0]
        ends, cut = graph.edge_index(), int(graph.incoming.ptr[sources])
        parts = (slice(cut, None), [[0], [sources]]), (slice(cut), [[sources], [0]])
        return [
            (at, Graph(ends[:, at] - ends.new_tensor(shift), edges.size, graph.backend))
            for edges, (at, shift) in zip(self.types, parts, strict=False)
        ]

    def handovers(self, view: View) -> list[Handover]:
        """For each edge type, from a perturbed view of `graph`."""

        def handover(edges: Edges, at: slice, graph: Graph | None) -> Handover:
            def on_edges(values: Tensor, mean: bool) -> Tensor:
                missing = self.graph.edge_index.shape[1] // len(self.types) - self.count
                values = torch.cat([values, values.new_zeros(missing, *values.shape[1:])])
                return view.on_edges(torch.cat([values] * len(self.types)), mean)[at]

            adjacency = view.adjacency if graph is None else Adjacency(graph, view.adjacency.sparse_weight()[at])  # type: ignore[index]
            return Handover(adjacency, edges.given, edges.weight, on_edges, self.count, self.unweighted)

        halves: list[Any] = [*self.halves] or [(slice(None), None)]
        return [handover(edges, *half) for edges, half in zip(self.types, halves, strict=True)]


def _candidates(edges: Edges, ends: Tensor, count: int, key: int) -> Tensor:
    """Up to `count` absent pairs, each once, and within one graph of a batch."""
    (sources, targets), (of_source, of_target), device = edges.size, edges.batches, ends.device
    draws = torch.rand(2, count, dtype=torch.float64, generator=torch.Generator().manual_seed(key)).to(device)
    source, target = (draws * draws.new_tensor([[sources], [targets]])).long()
    if of_source is not None and of_target is not None:
        graphs, order = of_target.sort()
        first, stop = (torch.searchsorted(graphs, of_source[source], right=side) for side in (False, True))
        at = first + (draws[1] * (stop - first)).long()
        source, target = source[stop > first], order[at[stop > first]]
    keys = (source * targets + target).unique()
    keys = keys[~torch.isin(keys, ends[0] * targets + ends[1])]
    return torch.stack([keys // targets, keys % targets])
