"""GPR (Chien, Peng, Li and Milenkovic, 2021): an MLP, then hops with learned weights."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphadv.models.builtin import Blueprint, BuiltIn
from graphadv.models.features import Features, dropped, linear
from graphadv.models.gate import SimilarityGate
from graphadv.models.prior import SizePrior, feature_mass, sizes
from graphadv.models.standardiser import Standardiser
from graphadv.scene import Scene
from graphadv_kernels.cross_entropy import softmax

HOPS = 6
_RESTART = 0.2  # the hop weights start as personalised PageRank


class Encoded(NamedTuple):
    passed: Tensor  # what each node passes on
    own: Tensor | None  # the MLP's output, if a loss will be taken on it
    sketch: Tensor | None  # for the gate
    mass: Tensor | None  # for the prior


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
        self.standardiser = Standardiser(self.width_in) if plan.standardise else None
        self.prior = SizePrior(self.width_out) if plan.size_prior else None

    def undecayed(self) -> list[nn.Parameter]:
        return [self.hop_weights, *(() if self.gate is None else self.gate.parameters())]

    def encode(self, x: Features, scene: Scene) -> Encoded:
        backend, rate = scene.adjacency.graph.backend, self.plan.dropout if self.training else 0.0
        sketch = None if self.gate is None else self.gate.sketch(scene.x, scene.clean)
        x = dropped(x, rate, backend) if self.plan.input_dropout else x
        layers: list[Any] = [(layer.weight, layer.bias) for layer in self.layers]
        if self.standardiser is not None:
            layers[0] = self.standardiser(*layers[0])
        for index, (weight, bias) in enumerate(layers[:-1]):
            if self.norms:
                x = dropped(self.norms[index](linear(x, weight, bias, backend)).relu(), rate, backend)
            else:
                x = linear(x, weight, bias, backend, True, rate)
        own = linear(x, layers[-1][0], layers[-1][1], backend)
        passed = self._votes(own, rate * self.plan.vote_dropout) if self.plan.votes else own
        mass = None if self.prior is None else feature_mass(scene.x, scene.clean)
        scored = (self.plan.own_loss or self.plan.distil) and own.requires_grad
        return Encoded(passed, own if scored else None, sketch, mass)

    def _votes(self, logits: Tensor, dropout: float) -> Tensor:
        size = self.plan.vote_size * (2 + 2 * math.log(logits.shape[1]))
        if not dropout:
            return softmax(logits) * size
        return softmax(logits) * F.dropout(logits.new_full((len(logits), 1), size), dropout)

    def node_outputs(self, encoded: Any, scene: Scene) -> Tensor:
        adjacency = scene.adjacency if self.gate is None else self.gate(scene, encoded.sketch)
        out = adjacency.hops(encoded.passed, self.hop_weights, "row", True)
        return out if self.prior is None else self.prior(out, sizes(encoded.mass, scene.clean))

    def supervised(self, task_loss: Callable[[Tensor], Tensor], out: Tensor, encoded: Any) -> Tensor:
        """Through the hops, a poisoned edge teaches a neighbour the wrong label. The MLP's own loss sees no edge."""
        loss = task_loss(out)
        own = encoded.own if self.plan.own_loss else None
        return loss if own is None else loss.lerp(task_loss(own), self.plan.own_loss)

    def consistent(self, distance: Callable[[Tensor], Tensor], out: Tensor, encoded: Any) -> Tensor:
        """The MLP learns the target too, as if every edge were cut. A new node's own vote is better for it."""
        loss = distance(out)
        own = encoded.own if self.plan.distil and encoded is not None else None
        return loss if own is None else loss + self.plan.distil * distance(own)
