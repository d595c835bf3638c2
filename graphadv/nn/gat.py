"""GAT (Veličković et al., 2018), with four heads where they divide the width."""

from typing import Any

import torch
from torch import Tensor, nn

from graphadv.nn.features import Features, linear
from graphadv.nn.stack import Layer, Stack
from graphadv_kernels import Adjacency
from graphadv_kernels.edge_softmax import attention


class GATLayer(Layer):
    def __init__(self, width_in: int, width_out: int, hidden: int) -> None:
        super().__init__(width_in, width_out, hidden)
        heads = 4 if width_out % 4 == 0 and width_out >= 32 else 1
        self.attend = nn.Parameter(torch.randn(2, heads, width_out // heads) * width_out**-0.5)

    def encode(self, x: Features, backend: str, rows: int | None = None) -> Any:
        return linear(x, self.weight, None, backend), None, rows

    def aggregate(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        x = x.unflatten(1, self.attend.shape[1:])
        source, target = torch.einsum("nhc,shc->snh", x, self.attend.to(x.dtype))
        on_edges, on_loops = attention(adjacency, source, target, slope=0.2, self_loops=True)
        return Adjacency(adjacency.graph, on_edges).aggregate(x, None, on_loops).flatten(1)


class GAT(Stack):
    layer, edge_bytes, rescales_edges = GATLayer, 96, True
