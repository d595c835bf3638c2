"""Layers of the built-in models, each split at its aggregation.

`encode(x)` needs no graph. `forward(encoded, adjacency, relu, dropout)` aggregates, and ends with
the activation so that it can be fused. A layer that narrows by more than a fifth projects first.
"""

from typing import Any

import torch
from torch import Tensor, nn

from graphadv.models.features import Features, linear
from graphadv_kernels import Adjacency
from graphadv_kernels.dense import dense
from graphadv_kernels.edge_softmax import attention
from graphadv_kernels.runtime.backends import sum_dtype


class Layer(nn.Module):
    """A linear layer that ignores the graph. Subclasses give it one through `mix`."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width_out, width_in)))
        self.bias = nn.Parameter(torch.zeros(width_out))

    def encode(self, x: Features, backend: str) -> Any:
        narrows = not isinstance(x, Tensor) or self.weight.shape[0] < 0.8 * self.weight.shape[1]
        return (linear(x, self.weight, None, backend), None) if narrows else (x, self.weight)

    def mix(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        return x

    def forward(self, encoded: Any, adjacency: Adjacency, relu: bool, dropout: float) -> Tensor:
        x, weight = encoded
        return dense(self.mix(x, adjacency), weight, self.bias, relu, dropout, adjacency.graph.backend)


class GCNLayer(Layer):
    """Kipf and Welling (2017)."""

    def mix(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        return adjacency.aggregate(x, "sym", True)


class SAGELayer(Layer):
    """Hamilton, Ying and Leskovec (2017), with the mean."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__(width_in, width_out)
        self.root = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width_out, width_in)))

    def encode(self, x: Features, backend: str) -> Any:
        return super().encode(x, backend), linear(x, self.root, None, backend)

    def mix(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        return adjacency.aggregate(x, "row")

    def forward(self, encoded: Any, adjacency: Adjacency, relu: bool, dropout: float) -> Tensor:
        out = super().forward(encoded[0], adjacency, False, 0.0) + encoded[1]
        return dense(out, None, None, relu, dropout, adjacency.graph.backend)


class GINLayer(Layer):
    """Xu, Hu, Leskovec and Jegelka (2019), with ε = 0."""

    def __init__(self, width_in: int, width_out: int, hidden: int) -> None:
        super().__init__(width_in, hidden)
        self.second = nn.Linear(hidden, width_out)

    def mix(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        return adjacency.aggregate(x, None, x.new_ones(x.shape[0], dtype=sum_dtype(x.dtype)))

    def forward(self, encoded: Any, adjacency: Adjacency, relu: bool, dropout: float) -> Tensor:
        out, second = super().forward(encoded, adjacency, True, 0.0), self.second
        return dense(out, second.weight, second.bias, relu, dropout, adjacency.graph.backend)


class GATLayer(Layer):
    """Veličković et al. (2018), with four heads where they divide the width."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__(width_in, width_out)
        heads = 4 if width_out % 4 == 0 and width_out >= 32 else 1
        self.attend = nn.Parameter(torch.randn(2, heads, width_out // heads) * width_out**-0.5)

    def encode(self, x: Features, backend: str) -> Any:
        return linear(x, self.weight, None, backend), None

    def mix(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        x = x.unflatten(1, self.attend.shape[1:])
        source, target = torch.einsum("nhc,shc->snh", x, self.attend.to(x.dtype))
        on_edges, on_loops = attention(adjacency, source, target, slope=0.2, self_loops=True)
        return Adjacency(adjacency.graph, on_edges).aggregate(x, None, on_loops).flatten(1)
