"""What the built-in models share: reading features, pooling graphs, and the plan that rebuilds them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.edges import both_ways
from graphadv.models.features import SPARSE_BELOW, Features, SparseFeatures, linear, one_hot
from graphadv.models.network import Network
from graphadv.scene import Scene
from graphadv_kernels import Graph, aggregate
from graphadv_kernels.aggregate.sums import sum_rows
from graphadv_kernels.runtime.backends import resolve_backend, sum_dtype

DEGREE_CLASSES = 64  # graphs without features get their nodes' degrees, one-hot, up to this


@dataclass(frozen=True)
class Blueprint:
    """Everything that is needed to build a model again. It is stored with the weights."""

    model: str
    features: int  # columns of x
    outputs: int
    hidden: int
    layers: int
    dropout: float
    batch_norm: bool = False
    input_dropout: bool = False
    votes: bool = False  # GPR passes on probabilities
    vote_size: float = 1.0  # a factor on them, and so on the pace at which the hop weights move the output
    vote_dropout: float = 0.0  # the share of `dropout` with which a node loses its whole vote
    undirected: bool = False
    featureless: bool = False  # nodes are known by their ids, or in graph tasks by their degrees
    graph_level: bool = False
    categories: list[int] | None = None  # sizes of the integer columns of x
    edge_features: int = 0
    edge_categories: list[int] | None = None
    probe: int = 0  # outputs of a linear probe on top of contrastive embeddings
    own_loss: float = 0.0  # the share of the task's loss that GPR takes before its hops
    distil: float = 0.0  # the weight of a consistency loss there, beside 1 after them
    size_prior: bool = False
    standardise: bool = False


class BuiltIn(Network):
    """Subclasses map `width_in` features of each node to `width_out`, in `encode` and `node_outputs`."""

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan.undirected)
        self.plan = plan
        self.width_in = plan.hidden if plan.categories else plan.features
        self.width_out = plan.hidden if plan.graph_level else plan.outputs
        if plan.categories:
            self.embedding = nn.Linear(sum(plan.categories), plan.hidden, bias=False)
        if plan.graph_level:
            self.head = nn.Sequential(
                nn.Linear(2 * plan.hidden, plan.hidden), nn.ReLU(), nn.Linear(plan.hidden, plan.outputs)
            )
        # Regression is learned on standardised labels.
        self.center = nn.Buffer(torch.zeros(plan.probe or plan.outputs))
        self.spread = nn.Buffer(torch.ones(plan.probe or plan.outputs))

    def undecayed(self) -> list[nn.Parameter]:
        """Parameters that weight decay leaves alone."""
        return []

    def read(self, x: Any, edge_index: Any, batch: Tensor | None) -> Features:
        plan, dtype = self.plan, self.dtype
        if x is None:
            if not plan.featureless:
                raise ValueError(f"x is missing, but the model was trained on {plan.features} features")
            x = self._stand_in(edge_index, batch)
        x = x[:, None] if x.dim() == 1 else x
        if x.dim() != 2 or x.shape[1] != plan.features:
            raise ValueError(f"x must be nodes × {plan.features}, not {tuple(x.shape)}")
        if plan.categories:
            return one_hot(x, plan.categories, dtype)
        if x.layout == torch.strided:
            return x.to(dtype).contiguous()
        return SparseFeatures.of(x.to(dtype), self.backend)

    def scene(self, *inputs: Any) -> Scene:
        scene = super().scene(*inputs)
        if not self.plan.graph_level:
            return scene
        nodes = torch.arange(scene.x.shape[0], device=self.center.device)
        batch = torch.zeros_like(nodes) if scene.batch is None else scene.batch
        members = Graph(torch.stack([nodes, batch]), (len(nodes), int(batch.max()) + 1), self.backend)
        # The mean alone loses a graph's size, and the sum alone swamps the head on large graphs.
        mean = members.incoming.ptr.diff().clamp(min=1).to(self.dtype).reciprocal()
        return replace(scene, pooling=(members, torch.stack([mean, torch.full_like(mean, 1 / 32)], 1)[:, :, None]))

    def node_ids(self) -> Tensor:
        """The features of nodes that have none: a sparse identity matrix."""
        ids = torch.arange(self.plan.features, device=self.center.device)
        size = (len(ids), len(ids))
        return torch.sparse_coo_tensor(ids.expand(2, -1), torch.ones_like(ids), size, check_invariants=False)

    def _stand_in(self, edge_index: Any, batch: Tensor | None) -> Tensor:
        if not self.plan.graph_level:
            return self.node_ids()
        if batch is None:
            raise ValueError("batch is needed to count the nodes of graphs without features")
        graph = edge_index if isinstance(edge_index, Graph) else Graph(edge_index, len(batch))
        degree = graph.incoming.ptr.diff()
        if self.undirected:
            degree = both_ways(graph, None, None)[0].incoming.ptr.diff()
        return one_hot(degree.clamp(max=DEGREE_CLASSES - 1), [DEGREE_CLASSES], self.dtype)

    def embed(self, x: Features) -> Features:
        if not self.plan.categories:
            return x
        weight = self.embedding.weight
        return linear(x, weight, None, resolve_backend(self.backend, weight.device))

    def node_outputs(self, encoded: Any, scene: Scene) -> Tensor:
        raise NotImplementedError

    def propagate(self, encoded: Any, scene: Scene) -> Tensor:
        out = self.node_outputs(encoded, scene)
        if not self.plan.graph_level:
            return out
        assert scene.pooling is not None
        members, factors = scene.pooling
        return self.head((aggregate(members, out)[:, None] * factors).flatten(1))

    def edge_summary(self, scene: Scene) -> Tensor:
        """For each node, the features of its incoming edges, summed by weight."""
        plan, attr, (graph, weight) = (self.plan, scene.edge_attr, (scene.adjacency.graph, scene.adjacency.weight))
        if attr is None:
            raise ValueError("edge_attr is missing, but the model was trained with edge features")
        dtype = sum_dtype(self.dtype)
        attr = one_hot(attr, plan.edge_categories, dtype) if plan.edge_categories else attr
        attr = scene.on_edges(attr.to(dtype).reshape(len(attr), plan.edge_features))
        attr = attr if weight is None else attr * weight[:, None].to(dtype)
        return sum_rows(attr, graph.incoming, graph.backend).to(self.dtype)

    def output(self, out: Tensor) -> Tensor:
        return torch.addcmul(self.center, super().output(out), self.spread)


def is_sparse(x: Tensor) -> bool:
    """Whether few enough entries are non-zero, whatever the layout."""
    values = x if x.layout == torch.strided else x.to_sparse_coo().coalesce().values()
    return int(values.count_nonzero()) < SPARSE_BELOW * x.numel()
