"""The perturbation of Algorithm 1: the weights of the edges and of freshly drawn absent pairs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graphadv.batch import GraphBatch, View
from graphadv.settings import AdversarySettings
from graphadv_kernels import Adjacency
from graphadv_kernels.candidates import merge_values, with_candidates
from graphadv_kernels.graph.coalesce import CoalescedGraph
from graphadv_kernels.runtime.memory import empty, moved
from graphadv_kernels.step import graph_step_

START = 0.1  # the random start, as a fraction of ε


def step_fraction(settings: AdversarySettings, eps: float | Tensor) -> float:
    """The step as a fraction of ε. With one ε for each edge, `step_size` goes with the largest."""
    if settings.step_size is None:
        return min(1.5 / max(settings.inner_steps, 1), 1.0)
    largest = _number(eps, torch.max) or settings.candidate_eps
    return settings.step_size / largest if largest else 0.0


def absent_eps(settings: AdversarySettings, eps: float | Tensor) -> float:
    return _number(eps, torch.mean) if settings.candidate_eps is None else settings.candidate_eps


def _number(eps: float | Tensor, reduce: object) -> float:
    return float(reduce(eps) if eps.numel() else 0) if isinstance(eps, Tensor) else eps  # type: ignore[operator]


def edge_eps(view: View, base: CoalescedGraph, eps: float | Tensor, settings: AdversarySettings) -> float | Tensor:
    """ε for the coalesced edges. The two directions of an undirected edge get the smaller of theirs."""
    graph, weight, symmetric = base
    if isinstance(eps, Tensor):
        eps = view.on_edges(moved(eps, graph.device))
        eps = torch.minimum(eps, eps[graph.outgoing.eid]) if symmetric else eps
    if settings.bounds == "degree" and graph.num_edges:
        # A node with few edges has no others to fall back on. The mean of ε stays as it was.
        degree = (graph.incoming.ptr.diff() + graph.outgoing.ptr.diff()).to(weight.dtype)
        size = degree[graph.edge_index()].amin(0).log1p()
        eps = eps * size / size.mean()
    return eps


class EdgeWeights:
    def __init__(self, graph: GraphBatch, settings: AdversarySettings, key: int, candidates: float) -> None:
        assert graph.coalesced is not None
        base, _, unweighted, eps = graph.coalesced
        self.base = with_candidates(base, candidates, key, graph.groups)
        self.eps, absent = edge_eps(graph.view(), base, eps, settings), absent_eps(settings, eps)
        if self.base is not base and (isinstance(self.eps, Tensor) or self.eps != absent):
            each = torch.zeros_like(base.weight) + self.eps
            self.eps = merge_values(each, base.graph, self.base.graph, absent)
        self.upper = 1.0 if settings.cap and unweighted else math.inf
        self.fraction = step_fraction(settings, eps)
        self.weight = empty(self.base.weight.shape, self.base.weight)
        noise = settings.attack == "noise"
        self.degree = graph_step_(
            self.base, self.weight, self.eps, 1.0 if noise else START, self.upper, key=key, corners=noise
        )

    def leaves(self) -> list[Tensor]:
        return [self.weight, self.degree]

    def ascend(self, grads: Sequence[Tensor | None]) -> None:
        both = torch.zeros_like(self.weight) if grads[0] is None else grads[0], grads[1]
        self.degree = graph_step_(self.base, self.weight, self.eps, self.fraction, self.upper, both)

    def apply(self, view: View) -> View:
        return replace(view, adjacency=Adjacency(self.base.graph, self.weight, self.degree, self.base.symmetric))
