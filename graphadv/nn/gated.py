"""GPR behind a learned gate, which weakens edges between nodes whose features differ."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphadv.batch import GraphBatch, View, cached
from graphadv.data.dataset import Dataset
from graphadv.loaders.base import Loader
from graphadv.nn.features import Features, linear
from graphadv.nn.gpr import GPR, Encoded, GPRConfig
from graphadv.nn.standardiser import sample, seen_nodes
from graphadv.settings import Settings
from graphadv_kernels import Adjacency
from graphadv_kernels.candidates import merge_values
from graphadv_kernels.runtime.backends import widened

SKETCH = 32  # principal directions
_START = (2.0, 1.0)  # nearly open
_PACE = 5.0  # two numbers have far to go, so they move this much faster than the other weights
_DISGUISED = 0.8  # the similarity of a candidate pair


class SimilarityGate(nn.Module):
    """weight ← weight · sigmoid(a · similarity + b), with a and b learned.

    The similarity is a cosine among the features' leading principal directions. It owes nothing to
    the labels or the edges, so a poisoned graph cannot bend it. A real attacker links nodes that
    look alike, so the adversary's random candidates pass as such, and teach the gate nothing.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.directions = nn.Buffer(torch.eye(min(SKETCH, features), features))
        self.line = nn.Parameter(torch.tensor(_START) / _PACE)

    def fit(self, sample: Tensor) -> None:
        """Find the directions from some nodes' features, apart from the one that they all share."""
        sample = F.normalize(sample.to(self.directions), dim=1)
        mean = sample.mean(0)
        found = torch.svd_lowrank(sample.sub_(mean), min(len(self.directions), len(sample)))[2].t()
        mean = F.normalize(mean, dim=0)
        self.directions.zero_()[: len(found)] = found - torch.outer(found @ mean, mean)

    def strength(self, similarity: Tensor | float) -> Tensor:
        slope, offset = widened(self.line) * _PACE
        return (similarity * slope).add_(offset).sigmoid_()

    def sketch(self, x: Features, clean: Adjacency) -> Tensor:
        backend = clean.graph.backend
        return cached(clean, "sketch", x, lambda: F.normalize(linear(x, self.directions, None, backend), dim=1))

    def forward(self, view: View, sketch: Tensor) -> Adjacency:
        graph, weight, clean = view.adjacency.graph, view.adjacency.sparse_weight(), view.graph.adjacency
        similarity = cached(clean, "similarity", sketch, lambda: clean.edge_dot(sketch, sketch))
        if view.clean:
            gate = self.strength(similarity)
        else:
            with torch.no_grad():
                gate = merge_values(self.strength(similarity), clean.graph, graph, self.strength(_DISGUISED))
        return Adjacency(graph, gate if weight is None else gate * weight)


class Gated(GPR):
    edge_bytes, rescales_edges = 8, True

    def __init__(self, config: GPRConfig, backend: str = "auto") -> None:
        super().__init__(config, backend)
        self.gate = SimilarityGate(self.widths[0])

    @classmethod
    def check(cls, dataset: Dataset, settings: Settings) -> None:
        if dataset.x is None or dataset.graph_level:
            raise ValueError("model='gated' is for one graph whose nodes have features x; use model='gpr'")
        super().check(dataset, settings)

    def fit(self, loader: Loader) -> None:
        super().fit(loader)
        dataset, scale = loader.dataset, 1 if self.standardiser is None else self.standardiser.scale
        assert dataset.x is not None
        self.gate.fit(sample(dataset.x, seen_nodes(dataset, loader.settings)).to(self.center) * scale)
        self.gate.directions.mul_(scale)

    def undecayed(self) -> list[nn.Parameter]:
        return [self.hop_weights, self.gate.line]

    def encode(self, x: Features, graph: GraphBatch) -> Encoded:
        return super().encode(x, graph)._replace(extra=self.gate.sketch(graph.x, graph.adjacency))

    def adjacency(self, view: View) -> Adjacency:
        return self.gate(view, view.encoded.extra)
