"""A learned gate that weakens edges between nodes whose features differ."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphadv.models.features import Features, linear
from graphadv.scene import Scene, once
from graphadv_kernels import Adjacency
from graphadv_kernels.candidates import lay_out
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

    def sketch(self, x: Features, clean: Adjacency) -> Tensor:
        backend = clean.graph.backend
        return once(clean, "sketch", x, lambda: F.normalize(linear(x, self.directions, None, backend), dim=1))

    def strength(self, similarity: Tensor | float) -> Tensor:
        slope, offset = widened(self.line) * _PACE
        return (similarity * slope).add_(offset).sigmoid_()

    def forward(self, scene: Scene, sketch: Tensor) -> Adjacency:
        graph, weight, clean = scene.adjacency.graph, scene.adjacency.sparse_weight(), scene.clean
        similarity = once(clean, "similarity", sketch, lambda: clean.edge_dot(sketch, sketch))
        if scene.adjacency is clean:
            gate = self.strength(similarity)
        else:
            with torch.no_grad():
                gate = lay_out(self.strength(similarity), clean.graph, graph, self.strength(_DISGUISED))
        return Adjacency(graph, gate if weight is None else gate * weight)
