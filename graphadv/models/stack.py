"""A stack of message-passing layers: GCN, SAGE, GIN, GAT, or none of them for an MLP."""

from itertools import pairwise, zip_longest
from typing import Any

from torch import Tensor, nn

from graphadv.models.builtin import Blueprint, BuiltIn
from graphadv.models.features import Features, dropped
from graphadv.models.layers import GATLayer, GCNLayer, GINLayer, Layer, SAGELayer
from graphadv.scene import Scene
from graphadv_kernels.dense import dense

_LAYERS = {"gcn": GCNLayer, "sage": SAGELayer, "gat": GATLayer, "mlp": Layer}


class Stack(BuiltIn):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        widths = [self.width_in, *[plan.hidden] * (plan.layers - 1), self.width_out]
        self.layers = nn.ModuleList(
            GINLayer(a, b, plan.hidden) if plan.model == "gin" else _LAYERS[plan.model](a, b)
            for a, b in pairwise(widths)
        )
        activated = widths[1:] if plan.graph_level else widths[1:-1]
        self.activated = len(activated)
        self.norms = nn.ModuleList(nn.BatchNorm1d(w) for w in activated if plan.batch_norm)
        for layer in self.layers[: len(self.norms)]:  # batch norm cancels a bias
            getattr(layer, "second", layer).bias.requires_grad_(False)
        self.bonds = nn.ModuleList(
            nn.Linear(plan.edge_features, w, bias=False) for w in widths[1:] if plan.edge_features
        )

    def encode(self, x: Features, scene: Scene) -> Any:
        backend = scene.adjacency.graph.backend
        if self.training and self.plan.input_dropout:
            x = dropped(x, self.plan.dropout, backend)
        return self.layers[0].encode(x, backend)  # type: ignore[operator]

    def node_outputs(self, encoded: Any, scene: Scene) -> Tensor:
        adjacency, backend = scene.adjacency, scene.adjacency.graph.backend
        bonds = self.edge_summary(scene) if self.bonds else None
        layer: Any
        for index, (layer, norm) in enumerate(zip_longest(self.layers, self.norms)):
            encoded = layer.encode(encoded, backend) if index else encoded
            relu = index < self.activated
            dropout = self.plan.dropout if relu and self.training else 0.0
            if norm is None and bonds is None:
                encoded = layer(encoded, adjacency, relu, dropout)
                continue
            out = layer(encoded, adjacency, False, 0.0)
            out = out if bonds is None else out + self.bonds[index](bonds)
            out = out if norm is None else norm(out)
            encoded = dense(out, None, None, relu, dropout, backend) if dropout or not relu else out.relu_()
        return encoded
