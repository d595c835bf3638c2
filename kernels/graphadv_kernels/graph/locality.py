"""An order of the nodes that keeps neighbours close in memory."""

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.aggregate import Adjacency
from graphadv_kernels.graph import Graph

_BITS, _HOPS = 32, 10  # in bf16, a node's signals fill one cache line
_EDGES_FOR_EACH_NODE = 8  # a sample of so many shows the communities as well as all do


def community_order(edge_index: Tensor, nodes: int) -> Tensor:
    """All node ids, on the CPU. Numbered in this order, gathers miss the cache less.

    Random signals are averaged over neighbours until only the graph's slowest modes are left, which
    are nearly constant within a community. Sorting by their signs then bisects the graph again and again.
    """
    sample = edge_index[:, :: max(edge_index.shape[1] // (_EDGES_FOR_EACH_NODE * nodes), 1)].cpu()
    adjacency = Adjacency(Graph(torch.cat([sample, sample.flip(0)], 1), nodes))
    signals = torch.rand(nodes, _BITS, generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16) - 0.5
    for _ in range(_HOPS):
        signals = adjacency.aggregate(signals, "row", True)
        signals -= signals[:: max(nodes // 1000, 1)].mean(0)
    codes = np.packbits((signals > 0).numpy(), axis=1).view(">u4")[:, 0]
    return torch.from_numpy(codes.astype(np.int64)).argsort(stable=True)
