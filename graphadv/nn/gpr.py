"""GPR (Chien, Peng, Li and Milenkovic, 2021): an MLP, then hops with learned weights."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphadv.batch import GraphBatch, View
from graphadv.data.dataset import Dataset
from graphadv.loaders.base import Loader, pick
from graphadv.nn.base import Model
from graphadv.nn.builtin import BuiltIn, Config
from graphadv.nn.features import Features, dropped, linear
from graphadv.nn.prior import SizePrior, feature_mass, sizes
from graphadv.presets import BATCH_NORM, Formula, traits
from graphadv.settings import Settings
from graphadv.tasks.base import Loss
from graphadv.training.footprint import Size
from graphadv_kernels import Adjacency
from graphadv_kernels.batch_norm import batch_norm
from graphadv_kernels.cross_entropy import softmax

HOPS = 6
_RESTART = 0.2  # the hop weights start as personalised PageRank


@dataclass(frozen=True)
class GPRConfig(Config):
    votes: bool = False  # nodes pass on probabilities
    vote_size: float = 4.0  # a factor on them, and so on the pace at which the hop weights move the output
    vote_dropout: float = 0.25  # the fraction of `dropout` with which a node loses its whole vote
    own_loss: float = 0.0  # these three are the settings of the same names
    distil: float = 0.0
    size_prior: bool = False
    adjusted: bool = False  # the MLP's losses add the classes' log frequencies, so its votes need not name the largest


class Encoded(NamedTuple):
    passed: Tensor  # what each node passes on
    own: Tensor | None  # the MLP's output, if a loss will be taken on it
    mass: Tensor | None  # for the prior
    extra: Any = None  # for a subclass


class GPR(BuiltIn):
    """Σ γₖ · Âᵏ · MLP(x).

    Â averages, and among classes the MLP's output is passed on as probabilities. So one neighbour
    has one vote, however sure of itself it is.
    """

    config_type = GPRConfig
    presets: ClassVar = {
        "nodes": {"dropout": 0.3},  # with more, a node leans on its neighbours, whom an attacker picks
        "node classes": {
            "eps": 0.3,  # with more, a node leans on its own features, which an attacker can edit
            "lam": Formula("supervision, within 0.3 and 0.6", lambda run: min(max(run.supervision, 0.3), 0.6)),
            "dropout": 0.55,
            "own_loss": 0.5,
            "distil": Formula("supervision, at most 1", lambda run: min(run.supervision, 1.0)),
            **{"ramp": True, "size_prior": True, "average": 0.95},
        },
        "node classes, many labels": {"dropout": 0.35},
        # A rare class is soon learned by heart, and an MLP that learns the clean prediction forgets what that misses.
        "node classes, skewed classes": {"dropout": 0.7, "distil": 0.0},
        # Dense features get no dropout, so an MLP that is pressed as hard just learns the nodes by heart.
        "node classes, dense features": {"dropout": 0.35, "own_loss": 0.4, "distil": 0.0, "ramp": False},
        **BATCH_NORM,
    }

    def __init__(self, config: GPRConfig, backend: str = "auto") -> None:
        super().__init__(config, backend)
        widths = self.widths
        self.layers: Any = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.norms: Any = nn.ModuleList(nn.BatchNorm1d(w) for w in widths[1:-1] if config.batch_norm)
        for layer in self.layers[: len(self.norms)]:  # batch norm cancels a bias
            layer.bias.requires_grad_(False)
        pagerank = _RESTART * (1 - _RESTART) ** torch.arange(HOPS + 1.0)
        pagerank[-1] /= _RESTART
        self.hop_weights = nn.Parameter(pagerank)
        self.prior = SizePrior(widths[-1]) if config.size_prior else None
        self.log_frequency = nn.Buffer(torch.zeros(widths[-1]), persistent=False)

    @classmethod
    def create(cls, dataset: Dataset, settings: Settings, config: dict[str, Any]) -> Model:
        found = traits(dataset, settings)
        votes = "node classes" in found
        own = {"votes": votes, "adjusted": votes and "skewed classes" in found}
        return super().create(dataset, settings, own | config)

    @classmethod
    def activations(cls, size: Size, settings: Settings, passes: int) -> float:
        states = size.outputs * ((HOPS + 1) * passes + 5)  # freed before the MLP's backward pass
        return settings.hidden * (settings.layers - 1) + max(states, 2 * settings.hidden)

    def fit(self, loader: Loader) -> None:
        super().fit(loader)
        if self.config.adjusted:
            counts = pick(loader.dataset.y, loader.labelled["train"]).bincount(minlength=self.widths[-1])
            self.log_frequency.copy_(counts.log1p().log_softmax(0))
        if (prior := self.prior) is not None:
            ids = loader.labelled["train"]

            def fitted() -> Tensor:
                graph, rows = loader.whole(ids)
                return prior.fitted(sizes(self._mass(graph), graph.adjacency), rows, pick(loader.dataset.y, ids))

            prior.weight.copy_(loader.ranks.first(fitted))

    def _mass(self, graph: GraphBatch) -> Tensor:
        return feature_mass(graph.x, self.feature_scale, graph.adjacency)

    def undecayed(self) -> list[nn.Parameter]:
        return [self.hop_weights]

    def encode(self, x: Features, graph: GraphBatch) -> Encoded:
        config, backend = self.config, graph.adjacency.graph.backend
        rate = config.dropout if self.training else 0.0
        x = self.prepared(x, backend)
        *hidden, last = self.layers
        for index, layer in enumerate(hidden):
            if self.norms:
                x = batch_norm(linear(x, layer.weight, layer.bias, backend), self.norms[index], True, backend)
                x = dropped(x, rate, backend)
            else:
                x = linear(x, layer.weight, layer.bias, backend, True, rate)
        own = linear(x, last.weight, last.bias, backend)
        passed = self._votes(own, rate * config.vote_dropout) if config.votes else own
        mass = None if self.prior is None else self._mass(graph)
        own = own + self.log_frequency.to(own.dtype) if config.adjusted else own
        return Encoded(passed, own if (config.own_loss or config.distil) and own.requires_grad else None, mass)

    def _votes(self, logits: Tensor, dropout: float) -> Tensor:
        size = self.config.vote_size * (2 + 2 * math.log(logits.shape[1]))
        return softmax(logits) * (F.dropout(logits.new_full((len(logits), 1), size), dropout) if dropout else size)

    def adjacency(self, view: View) -> Adjacency:
        return view.adjacency

    def node_outputs(self, view: View) -> Tensor:
        out = self.adjacency(view).hops(view.encoded.passed, self.hop_weights, "row", True)
        if self.prior is None:
            return out
        return self.prior(out, sizes(view.encoded.mass, view.graph.adjacency), view.adjacency.graph.backend)

    def task_loss(self, loss: Loss, out: Tensor, view: View) -> Tensor:
        """Through the hops, a poisoned edge teaches a neighbour the wrong label. The MLP's own loss sees no edge."""
        own = view.encoded.own if self.config.own_loss else None
        return loss(out) if own is None else loss(out).lerp(loss(own), self.config.own_loss)

    def consistency_loss(self, distance: Loss, out: Tensor, view: View) -> Tensor:
        """The MLP learns the target too, as if every edge were cut. A new node's own vote is better for it."""
        own = view.encoded.own if self.config.distil else None
        return distance(out) if own is None else distance(out).add(distance(own), alpha=self.config.distil)
