"""The perturbation of Algorithm 1: the weights of the edges and of freshly drawn absent pairs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graphadv.scene import Scene
from graphadv.settings import AdversarySettings
from graphadv_kernels import Adjacency
from graphadv_kernels.candidates import lay_out, with_candidates
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.step import graph_step_

START = 0.1  # the random start, as a share of ε


def step_fraction(settings: AdversarySettings) -> float:
    """The step as a share of ε. With one ε for each edge, `step_size` goes with the largest."""
    if settings.step_size is None:
        return min(1.5 / max(settings.inner_steps, 1), 1.0)
    largest = _number(settings.eps, torch.max) or settings.candidate_eps
    return settings.step_size / largest if largest else 0.0


def absent_eps(settings: AdversarySettings) -> float:
    return _number(settings.eps, torch.mean) if settings.candidate_eps is None else settings.candidate_eps


def _number(eps: float | Tensor, reduce: object) -> float:
    return float(reduce(eps) if eps.numel() else 0) if isinstance(eps, Tensor) else eps  # type: ignore[operator]


def edge_eps(scene: Scene, settings: AdversarySettings) -> float | Tensor:
    """ε for the edges of `scene.base`. The two directions of an undirected edge share the smaller."""
    assert scene.base is not None
    (graph, weight, symmetric), eps = scene.base, settings.eps
    if isinstance(eps, Tensor):
        eps = scene.on_edges(eps.to(graph.device))
        eps = torch.minimum(eps, eps[graph.outgoing.eid]) if symmetric else eps
    if settings.bounds == "degree" and graph.num_edges:
        # A node with few edges has no others to fall back on. The mean of ε stays as it was.
        degree = (graph.incoming.ptr.diff() + graph.outgoing.ptr.diff()).to(weight.dtype)
        share = degree[graph.edge_index()].amin(0).log1p()
        eps = eps * share / share.mean()
    return eps


class EdgeWeights:
    def __init__(self, scene: Scene, settings: AdversarySettings, key: int, candidates: float) -> None:
        assert scene.base is not None
        self.base = with_candidates(scene.base, candidates, key, scene.batch)
        self.eps, absent = edge_eps(scene, settings), absent_eps(settings)
        if self.base is not scene.base and (isinstance(self.eps, Tensor) or self.eps != absent):
            each = torch.zeros_like(scene.base.weight) + self.eps
            self.eps = lay_out(each, scene.base.graph, self.base.graph, absent)
        self.upper = 1.0 if settings.cap and scene.unweighted else math.inf
        self.fraction = step_fraction(settings)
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

    def apply(self, scene: Scene) -> Scene:
        return replace(scene, adjacency=Adjacency(self.base.graph, self.weight, self.degree))
