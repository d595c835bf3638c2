"""A stack of layers. On its own it ignores the graph, and is the MLP."""

from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.batch import GraphBatch, View, cached, first_rows
from graphadv.data.dataset import Dataset
from graphadv.loaders.base import Loader
from graphadv.nn.builtin import BuiltIn, Config
from graphadv.nn.features import Features, Standardised, linear, one_hot
from graphadv.nn.standardiser import Standardiser, seen_edges
from graphadv_kernels import Adjacency
from graphadv_kernels.aggregate.sums import sum_rows
from graphadv_kernels.batch_norm import batch_norm
from graphadv_kernels.dense import dense
from graphadv_kernels.runtime.backends import sum_dtype


class Layer(nn.Module):
    """A linear layer, split where subclasses aggregate. It ends with the activation, so that this can be fused."""

    def __init__(self, width_in: int, width_out: int, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width_out, width_in)))
        self.bias = nn.Parameter(torch.zeros(width_out))

    def narrows(self, nodes: int, rows: int | None) -> bool:
        """Whether it saves a fifth to project before aggregating, for outputs on the first `rows` of the nodes."""
        return self.weight.shape[0] < 0.8 * (1 if rows is None else rows / nodes) * self.weight.shape[1]

    def encode(self, x: Features, backend: str, rows: int | None = None) -> Any:
        """What needs no graph."""
        narrows = not isinstance(x, Tensor) or self.narrows(x.shape[0], rows)
        return (linear(x, self.weight, None, backend), None, rows) if narrows else (x, self.weight, rows)

    def aggregate(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        return x

    def forward(self, encoded: Any, adjacency: Adjacency, relu: bool, dropout: float) -> Tensor:
        x, weight, rows = encoded
        x = first_rows(self.aggregate(x, adjacency), rows)
        return dense(x, weight, self.bias, relu, dropout, adjacency.graph.backend)


class Stack(BuiltIn):
    layer: type[Layer] = Layer
    trims = True

    def __init__(self, config: Config, backend: str = "auto") -> None:
        super().__init__(config, backend)
        widths = self.widths
        self.layers: Any = nn.ModuleList(self.layer(a, b, config.hidden) for a, b in pairwise(widths))
        activated = widths[1:] if config.graph_level else widths[1:-1]
        self.activated = len(activated)
        self.norms: Any = nn.ModuleList(nn.BatchNorm1d(w) for w in activated if config.batch_norm)
        for layer in self.layers[: len(self.norms)]:  # batch norm cancels a bias
            getattr(layer, "second", layer).bias.requires_grad_(False)
        quantities = config.standardise and config.edge_features and not config.edge_categories
        self.edge_standardiser = Standardiser(config.edge_features) if quantities else None
        self.bonds = nn.ModuleList(
            nn.Linear(config.edge_features, w, bias=False) for w in widths[1:] if config.edge_features
        )

    @classmethod
    def reads_edge_attr(cls, dataset: Dataset, module: Any) -> bool:
        return dataset.graph_level and cls.layer is not Layer

    def fit(self, loader: Loader) -> None:
        super().fit(loader)
        if self.edge_standardiser is not None and (attr := loader.dataset.edge_attr) is not None:
            self.edge_standardiser.fit(attr.reshape(len(attr), -1), seen_edges(loader.dataset, loader.settings), False)

    def encode(self, x: Features, graph: GraphBatch) -> Any:
        backend, rows = graph.adjacency.graph.backend, graph.rows(len(self.layers) - 1)
        read = self.prepared(x, backend)
        if isinstance(read, Standardised) and isinstance(x, Tensor) and not self.layers[0].narrows(x.shape[0], rows):
            read = cached(graph.adjacency, "standardised", read.x, read.to_dense)  # it is aggregated first
        return self.layers[0].encode(read, backend, rows)

    def node_outputs(self, view: View) -> Tensor:
        encoded, backend = view.encoded, view.adjacency.graph.backend
        bonds = self._edge_summary(view) if self.bonds else None
        for index, (layer, norm) in enumerate(zip_longest(self.layers, self.norms)):
            later = len(self.layers) - 1 - index
            encoded = layer.encode(encoded, backend, view.graph.rows(later)) if index else encoded
            adjacency, relu = view.trimmed(later), index < self.activated
            dropout = self.config.dropout if relu and self.training else 0.0
            if norm is None and bonds is None:
                encoded = layer(encoded, adjacency, relu, dropout)
                continue
            out = layer(encoded, adjacency, False, 0.0)
            out = out if bonds is None else out + self.bonds[index](bonds)
            if norm is not None:
                out, relu = batch_norm(out, norm, relu, backend), False
            encoded = dense(out, None, None, relu, dropout, backend) if relu or dropout else out
        return encoded

    def _edge_summary(self, view: View) -> Tensor:
        """For each node, the features of its incoming edges, summed by weight."""
        config, attr, graph, weight = self.config, view.graph.edge_attr, view.adjacency.graph, view.adjacency.weight
        if attr is None:
            raise ValueError("edge_attr is missing, but the model was trained with edge features")
        dtype = sum_dtype(self.dtype)
        attr = one_hot(attr, config.edge_categories, dtype) if config.edge_categories else attr
        attr = attr.to(dtype).reshape(-1, config.edge_features)
        attr = view.on_edges(attr if self.edge_standardiser is None else self.edge_standardiser(attr).to_dense())
        attr = attr if weight is None else attr * weight[:, None].to(dtype)
        return sum_rows(attr, graph.incoming, graph.backend).to(self.dtype)
