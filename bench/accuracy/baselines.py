"""The paper's baselines and later defences, from their papers. Each passes gradients to the edges."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphadv.adversary.inner import maximise
from graphadv.batch import GraphBatch
from graphadv.data.dataset import is_sparse
from graphadv.nn.base import Prediction
from graphadv.nn.features import SparseFeatures, dropped, linear
from graphadv.objectives.base import Attack
from graphadv.objectives.consistency import Consistency
from graphadv_kernels import Adjacency, Graph


class TwoLayerGCN(nn.Module):
    """The built-in GCN's layers and dropout, over a graph that a subclass has cleaned."""

    def __init__(self, features: int, classes: int, dropout: float, hidden: int = 64) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList([nn.Linear(features, hidden), nn.Linear(hidden, classes)])
        layer: Any
        for layer in self.layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.dropout = dropout
        self.kept: dict[str, tuple[tuple[Tensor, ...], Any]] = {}

    def once(self, name: str, compute: Any, *inputs: Tensor) -> Any:
        """The experiments never write to their tensors, so an address stands for the values."""
        if name not in self.kept or [t.data_ptr() for t in self.kept[name][0]] != [t.data_ptr() for t in inputs]:
            self.kept[name] = inputs, compute()
        return self.kept[name][1]

    def hop(self, x: Tensor, adjacency: Adjacency, edge_index: Tensor) -> Any:
        """A function of (layer's input, its projection) that aggregates the projection."""
        raise NotImplementedError

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        graph = self.once("graph", lambda: Graph(edge_index, len(x)), edge_index)
        hop, rate = (self.hop(x, Adjacency(graph, edge_weight), edge_index), self.dropout * self.training)
        h: Any = self.once("x", lambda: SparseFeatures.of(x, "cpu") if is_sparse(x) else x, x)
        h = (hop(x, linear(dropped(h, rate, "cpu"), self.layers[0].weight, None, "cpu")) + self.layers[0].bias).relu()
        return hop(h, linear(dropped(h, rate, "cpu"), self.layers[1].weight, None, "cpu")) + self.layers[1].bias


def weights_of(adjacency: Adjacency) -> Tensor:
    return torch.ones(adjacency.graph.num_edges) if adjacency.weight is None else adjacency.weight


def jaccard(adjacency: Adjacency, words: Tensor) -> Tensor:
    shared, counts = adjacency.edge_dot(words, words), words.sum(1)
    return shared / (counts[adjacency.graph.edge_index()].sum(0) - shared).clamp(min=1)


class JaccardGCN(TwoLayerGCN):
    """Wu et al. (2019): drops the edges whose ends share too few features."""

    def __init__(self, *sizes: Any, threshold: float) -> None:
        super().__init__(*sizes)
        self.threshold = threshold

    def hop(self, x: Tensor, adjacency: Adjacency, edge_index: Tensor) -> Any:
        words = self.once("words", lambda: (x != 0).float(), x)
        kept = self.once("kept", lambda: jaccard(adjacency, words) >= self.threshold, x, edge_index)
        cleaned = Adjacency(adjacency.graph, weights_of(adjacency) * kept)
        return lambda _, h: cleaned.aggregate(h, "sym", True)


def leading_vectors(edge_index: Tensor, nodes: int, rank: int) -> Tensor:
    """With these as Q, the best rank-k approximation of a symmetric A is (A Q) Qᵀ."""
    if not edge_index.numel():
        return torch.zeros(nodes, rank)
    matrix = sp.csr_array((np.ones(edge_index.shape[1]), edge_index.numpy()), shape=(nodes, nodes))
    start = np.random.default_rng(0).random(nodes)
    return torch.tensor(sp.linalg.eigsh(matrix, rank, v0=start, tol=1e-6)[1], dtype=torch.float32)


class SvdGCN(TwoLayerGCN):
    """Entezari et al. (2020): a GCN on the adjacency's low-rank part, which stays factored.

    Under a gradient attack, the vectors follow the relaxed graph through two differentiable steps
    of subspace iteration from those of the first such graph, which is the clean one.
    """

    def __init__(self, *sizes: Any, rank: int) -> None:
        super().__init__(*sizes)
        self.rank = rank

    def hop(self, x: Tensor, adjacency: Adjacency, edge_index: Tensor) -> Any:
        vectors = partial(leading_vectors, edge_index, len(x), self.rank)
        if adjacency.weight is None:
            right = self.once("vectors", vectors, edge_index)
        else:
            right = self.once("start", vectors)
            for _ in range(2):
                right = adjacency.aggregate(right)
                factor = torch.linalg.cholesky(right.t() @ right + 1e-6 * torch.eye(self.rank))
                right = right @ factor.inverse().t()
        left = adjacency.aggregate(right)
        scale = (left @ right.sum(0) + 1).clamp(min=0.1).rsqrt()[:, None]
        return lambda _, h: scale * (left @ (right.t() @ (scale * h)) + scale * h)


class GNNGuard(TwoLayerGCN):
    """Zhang and Zitnik (2020): each layer weighs its edges by the cosine of their ends' inputs."""

    def __init__(self, *sizes: Any, threshold: float) -> None:
        super().__init__(*sizes)
        self.threshold, self.memory = threshold, nn.Parameter(torch.zeros(()))

    def hop(self, x: Tensor, adjacency: Adjacency, edge_index: Tensor) -> Any:
        graph = adjacency.graph
        earlier: list[Tensor] = []

        def aggregate(inputs: Tensor, h: Tensor) -> Tensor:
            if inputs is x:
                unit = self.once("unit", lambda: F.normalize(x, dim=1), x)
                cosine = self.once("cosine", lambda: adjacency.edge_dot(unit, unit), x, edge_index)
            else:
                cosine = adjacency.edge_dot(*[F.normalize(inputs, dim=1)] * 2)
            kept = weights_of(adjacency) * (cosine >= self.threshold)
            count, total = (torch.zeros(len(x)).index_add(0, edge_index[1], v) for v in (kept, kept * cosine))
            shares: Any = (
                kept * cosine * (count / (count + 1) / total.clamp(min=1e-6))[edge_index[1]],
                1 / (count + 1),
            )
            if earlier:
                shares = tuple(
                    torch.lerp(new, old, self.memory.sigmoid()) for new, old in zip(shares, earlier, strict=True)
                )
            earlier[:] = shares
            return Adjacency(graph, shares[0]).aggregate(h, None, shares[1])

        return aggregate


class GraphDefense(Consistency):
    """Wang, Liu and Hsieh (2019): the warmed-up model labels every node, once. Training goes on
    against continuous changes of the adjacency that raise the loss on those labels."""

    labels: Tensor | None = None

    def attack(self, graph: GraphBatch, task_loss: Any, clean: Prediction | None = None) -> Attack:
        self.calls += 1
        clean = clean or self.teacher.predict(graph)
        self.labels = clean.output.argmax(1) if self.labels is None else self.labels
        loss = partial(F.cross_entropy, target=self.labels)
        return Attack(maximise(self.teacher, clean.view, loss, self.settings, self.key), loss)
