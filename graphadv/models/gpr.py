"""GPR (Chien, Peng, Li and Milenkovic, 2021): an MLP, then hops with learned weights."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.models.builtin import Blueprint, BuiltIn
from graphadv.models.features import Features, dropped, linear
from graphadv.models.gate import SimilarityGate
from graphadv.scene import Scene
from graphadv_kernels.cross_entropy import softmax

HOPS = 6
_RESTART = 0.2  # the hop weights start as personalised PageRank


class GPR(BuiltIn):
    """Σ γₖ · Âᵏ · MLP(x). The "gated" model first scales each edge by how alike its ends are.

    Â averages, and among classes the MLP's output is passed on as probabilities. So one neighbour
    has one vote, however sure of itself it is.
    """

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        widths = [self.width_in, *[plan.hidden] * (plan.layers - 1), self.width_out]
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(w) for w in widths[1:-1] if plan.batch_norm)
        for layer in self.layers[: len(self.norms)]:  # batch norm cancels a bias
            layer.bias.requires_grad_(False)
        pagerank = _RESTART * (1 - _RESTART) ** torch.arange(HOPS + 1.0)
        pagerank[-1] /= _RESTART
        self.hop_weights = nn.Parameter(pagerank)
        self.gate = SimilarityGate(self.width_in) if plan.model == "gated" else None

    def undecayed(self) -> list[nn.Parameter]:
        return [self.hop_weights, *(() if self.gate is None else self.gate.parameters())]

    def encode(self, x: Features, scene: Scene) -> Any:
        backend, rate = scene.adjacency.graph.backend, self.plan.dropout if self.training else 0.0
        sketch = None if self.gate is None else self.gate.sketch(scene.x, scene.clean)
        x = dropped(x, rate, backend) if self.plan.input_dropout else x
        layers: list[Any] = list(self.layers)
        for index, layer in enumerate(layers[:-1]):
            if self.norms:
                x = self.norms[index](linear(x, layer.weight, layer.bias, backend))
                x = dropped(x.relu(), rate, backend)
            else:
                x = linear(x, layer.weight, layer.bias, backend, True, rate)
        h = linear(x, layers[-1].weight, layers[-1].bias, backend)
        if self.plan.votes:
            h = softmax(h) * (2 + 2 * math.log(h.shape[1]))
        return h, sketch

    def node_outputs(self, encoded: Any, scene: Scene) -> Tensor:
        h, sketch = encoded
        adjacency = scene.adjacency if self.gate is None else self.gate(scene, sketch)
        return adjacency.hops(h, self.hop_weights, "row", True)
