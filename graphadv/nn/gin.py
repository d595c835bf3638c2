"""GIN (Xu, Hu, Leskovec and Jegelka, 2019), with ε = 0."""

from typing import Any

from torch import Tensor, nn

from graphadv.nn.stack import Layer, Stack
from graphadv_kernels import Adjacency
from graphadv_kernels.dense import dense


class GINLayer(Layer):
    def __init__(self, width_in: int, width_out: int, hidden: int) -> None:
        super().__init__(width_in, hidden, hidden)
        self.second = nn.Linear(hidden, width_out)

    def aggregate(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        return adjacency.aggregate(x, None, "all")

    def forward(self, encoded: Any, adjacency: Adjacency, relu: bool, dropout: float) -> Tensor:
        out, second = super().forward(encoded, adjacency, True, 0.0), self.second
        return dense(out, second.weight, second.bias, relu, dropout, adjacency.graph.backend)


class GIN(Stack):
    layer, layer_outputs = GINLayer, 3
