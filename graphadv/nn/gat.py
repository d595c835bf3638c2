"""GAT (Veličković et al., 2018), with four heads where they divide the width."""

from typing import Any

import torch
from torch import Tensor, nn

from graphadv.nn.features import Features, linear
from graphadv.nn.stack import Layer, Stack
from graphadv_kernels import Adjacency, attend
from graphadv_kernels.dense import dense


class GATLayer(Layer):
    def __init__(self, width_in: int, width_out: int, hidden: int) -> None:
        super().__init__(width_in, width_out, hidden)
        heads = 4 if width_out % 4 == 0 and width_out >= 32 else 1
        self.attend = nn.Parameter(torch.randn(2, heads, width_out // heads) * width_out**-0.5)

    def encode(self, x: Features, backend: str, rows: int | None = None) -> Any:
        return linear(x, self.weight, None, backend), None, rows

    def aggregate(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        # Each head's dot products, as one product with a block-diagonal matrix.
        blocks = torch.eye(self.attend.shape[1], device=x.device)[:, :, None] * self.attend[:, :, None]
        source, target = dense(x, blocks.reshape(-1, x.shape[1]), backend=adjacency.graph.backend).chunk(2, 1)
        x = x.unflatten(1, self.attend.shape[1:])
        graph, weight = adjacency.graph, adjacency.sparse_weight()
        return attend(graph, x, source, target, "additive", edge_weight=weight, self_loops=True).flatten(1)


class GAT(Stack):
    layer, edge_bytes, rescales_edges = GATLayer, 16, True
