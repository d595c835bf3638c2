"""GCN (Kipf and Welling, 2017)."""

from torch import Tensor

from graphadv.nn.stack import Layer, Stack
from graphadv_kernels import Adjacency


class GCNLayer(Layer):
    def aggregate(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        return adjacency.aggregate(x, "sym", True)


class GCN(Stack):
    layer = GCNLayer
