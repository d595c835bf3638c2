"""GraphSAGE (Hamilton, Ying and Leskovec, 2017), with the mean."""

from typing import Any

import torch
from torch import Tensor, nn

from graphadv.batch import first_rows, with_first_rows
from graphadv.nn.features import Features, linear
from graphadv.nn.stack import Layer, Stack
from graphadv_kernels import Adjacency
from graphadv_kernels.dense import dense


class SAGELayer(Layer):
    def __init__(self, width_in: int, width_out: int, hidden: int) -> None:
        super().__init__(width_in, width_out, hidden)
        self.root = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width_out, width_in)))

    def encode(self, x: Features, backend: str, rows: int | None = None) -> Any:
        x, first = with_first_rows(x, rows) if isinstance(x, Tensor) else (x, x)
        own = linear(first, self.root, None, backend)
        return *super().encode(x, backend, rows), first_rows(own, rows)

    def aggregate(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        return adjacency.aggregate(x, "row")

    def forward(self, encoded: Any, adjacency: Adjacency, relu: bool, dropout: float) -> Tensor:
        x, weight, rows, own = encoded
        x = first_rows(self.aggregate(x, adjacency), rows)
        return dense(x, weight, self.bias, relu, dropout, adjacency.graph.backend, own)


class SAGE(Stack):
    layer, layer_outputs = SAGELayer, 2.5
