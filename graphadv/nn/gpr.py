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
from graphadv.nn.standardiser import Standardiser
from graphadv.presets import Formula, traits
from graphadv.settings import Settings
from graphadv.tasks.base import Loss
from graphadv.training.footprint import Size
from graphadv_kernels import Adjacency
from graphadv_kernels.cross_entropy import softmax

HOPS = 6
_RESTART = 0.2  # the hop weights start as personalised PageRank
_SAMPLE = 4096  # nodes that the features' statistics are taken from


@dataclass(frozen=True)
class GPRConfig(Config):
    votes: bool = False  # nodes pass on probabilities
    vote_size: float = 4.0  # a factor on them, and so on the pace at which the hop weights move the output
    vote_dropout: float = 0.25  # the fraction of `dropout` with which a node loses its whole vote
    own_loss: float = 0.0  # these four are the settings of the same names
    distil: float = 0.0
    size_prior: bool = False
    standardise: bool = False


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
            "eps": 0.9,
            "lam": Formula("supervision, within 0.3 and 0.6", lambda run: min(max(run.supervision, 0.3), 0.6)),
            "dropout": 0.5,
            "own_loss": 0.5,
            "distil": Formula("supervision, at most 1", lambda run: min(run.supervision, 1.0)),
            **{"ramp": True, "size_prior": True, "standardise": True, "average": 0.95},
        },
        "node classes, many labels": {"dropout": 0.35},
        "node classes, no features": {"standardise": False},
        # Dense features get no dropout, so an MLP that is pressed as hard just learns the nodes by heart.
        "node classes, dense features": {"eps": 0.5, "dropout": 0.35, "own_loss": 0.4, "distil": 0.0, "ramp": False},
        "batch norm": {"average": 0.0},  # its running statistics are those of the latest weights
    }

    def __init__(self, config: GPRConfig, backend: str = "auto") -> None:
        super().__init__(config, backend)
        widths = self.widths
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(w) for w in widths[1:-1] if config.batch_norm)
        for layer in self.layers[: len(self.norms)]:  # batch norm cancels a bias
            layer.bias.requires_grad_(False)
        pagerank = _RESTART * (1 - _RESTART) ** torch.arange(HOPS + 1.0)
        pagerank[-1] /= _RESTART
        self.hop_weights = nn.Parameter(pagerank)
        self.standardiser = Standardiser(widths[0]) if config.standardise else None
        self.prior = SizePrior(widths[-1]) if config.size_prior else None

    @classmethod
    def create(cls, dataset: Dataset, settings: Settings, config: dict[str, Any]) -> Model:
        return super().create(dataset, settings, {"votes": "node classes" in traits(dataset, settings)} | config)

    @classmethod
    def check(cls, dataset: Dataset, settings: Settings) -> None:
        super().check(dataset, settings)
        if settings.standardise and dataset.x is None:
            raise ValueError("standardise needs features x")

    @classmethod
    def activations(cls, size: Size, settings: Settings, passes: int) -> float:
        states = size.outputs * ((HOPS + 1) * passes + 5)  # freed before the MLP's backward pass
        return settings.hidden * (settings.layers - 1) + max(states, 2 * settings.hidden)

    def fit(self, loader: Loader) -> None:
        super().fit(loader)
        self.fit_features(loader, None)
        if (prior := self.prior) is not None:
            ids = loader.labelled["train"]
            prior.weight.copy_(
                loader.ranks.first(lambda: prior.fitted(*loader.whole(ids), pick(loader.dataset.y, ids)))
            )

    def fit_features(self, loader: Loader, sample: Tensor | None) -> None:
        if self.standardiser is not None:
            self.standardiser.fit(feature_sample(loader) if sample is None else sample, not loader.dataset.sparse)

    def undecayed(self) -> list[nn.Parameter]:
        return [self.hop_weights]

    def encode(self, x: Features, graph: GraphBatch) -> Encoded:
        config, backend = self.config, graph.adjacency.graph.backend
        rate = config.dropout if self.training else 0.0
        x = dropped(x, rate, backend) if config.input_dropout else x
        layers: list[Any] = [(layer.weight, layer.bias) for layer in self.layers]
        if self.standardiser is not None:
            layers[0] = self.standardiser(*layers[0])
        for index, (weight, bias) in enumerate(layers[:-1]):
            if self.norms:
                x = dropped(self.norms[index](linear(x, weight, bias, backend)).relu(), rate, backend)
            else:
                x = linear(x, weight, bias, backend, True, rate)
        own = linear(x, layers[-1][0], layers[-1][1], backend)
        passed = self._votes(own, rate * config.vote_dropout) if config.votes else own
        mass = None if self.prior is None else feature_mass(graph.x, graph.adjacency)
        return Encoded(passed, own if (config.own_loss or config.distil) and own.requires_grad else None, mass)

    def _votes(self, logits: Tensor, dropout: float) -> Tensor:
        size = self.config.vote_size * (2 + 2 * math.log(logits.shape[1]))
        return softmax(logits) * (F.dropout(logits.new_full((len(logits), 1), size), dropout) if dropout else size)

    def adjacency(self, view: View) -> Adjacency:
        return view.adjacency

    def node_outputs(self, view: View) -> Tensor:
        out = self.adjacency(view).hops(view.encoded.passed, self.hop_weights, "row", True)
        return out if self.prior is None else self.prior(out, sizes(view.encoded.mass, view.graph.adjacency))

    def task_loss(self, loss: Loss, out: Tensor, view: View) -> Tensor:
        """Through the hops, a poisoned edge teaches a neighbour the wrong label. The MLP's own loss sees no edge."""
        own = view.encoded.own if self.config.own_loss else None
        return loss(out) if own is None else loss(out).lerp(loss(own), self.config.own_loss)

    def consistency_loss(self, distance: Loss, out: Tensor, view: View) -> Tensor:
        """The MLP learns the target too, as if every edge were cut. A new node's own vote is better for it."""
        own = view.encoded.own if self.config.distil else None
        return distance(out) if own is None else distance(out) + self.config.distil * distance(own)


def feature_sample(loader: Loader) -> Tensor:
    """The features of some of the nodes that training may see, in random order."""
    dataset, order = loader.dataset, torch.randperm(loader.dataset.nodes)
    assert dataset.x is not None
    if loader.settings.inductive:
        order = order[~torch.isin(order, dataset.split["test"])]
    x = dataset.x if dataset.x.layout == torch.strided else dataset.x.to_sparse_coo()
    return pick(x, order[: min(_SAMPLE, max((1 << 25) // x.shape[1], 64))]).to_dense()
