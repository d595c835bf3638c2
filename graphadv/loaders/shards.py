"""An exact pass over one large graph, with its nodes spread over the ranks."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from graphadv.batch import GraphBatch
from graphadv.loaders.base import pick
from graphadv.loaders.packed import SortedEdges
from graphadv.nn.base import Model
from graphadv.training.ranks import Ranks
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.aggregate.hops import hop_by_hop
from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.runtime.memory import empty


class Shard(Adjacency):
    """The edges that end at this rank's range of the nodes, for passes without gradients.

    A model sees only the rows of that range, and `graph` has the edges among them. In `aggregate` each
    rank in turn sends its rows, and the others add what their edges from those nodes bring.
    """

    def __init__(self, edges: SortedEdges, ranks: Ranks, device: torch.device, backend: str) -> None:
        (ptr, col, *_), nodes = edges.graph.incoming, edges.graph.num_targets
        cost = ptr + torch.arange(nodes + 1) * (len(col) // nodes + 1)  # the rows count as much as the edges
        bounds = torch.searchsorted(cost, cost[-1] * torch.arange(ranks.size + 1) // ranks.size).tolist()
        self.ranks, (self.first, self.stop) = ranks, bounds[ranks.rank : ranks.rank + 2]
        slots = slice(int(ptr[self.first]), int(ptr[self.stop]))
        source, target = col[slots], torch.repeat_interleave(ptr[self.first : self.stop + 1].diff())

        def block(low: int, high: int) -> Adjacency:
            kept = (source >= low) & (source < high)
            graph = Graph(torch.stack([source[kept] - low, target[kept]]), (high - low, self.stop - self.first))
            return Adjacency(graph.to(device, backend), edges.weight[slots][kept].to(device))

        self.blocks = [block(low, high) for low, high in pairwise(bounds)]
        own, degrees = self.blocks[ranks.rank], [each.in_degree(edges.weight.dtype) for each in self.blocks]
        super().__init__(own.graph, own.weight, torch.stack(degrees).sum(0))

    def batch(self, model: Model, x: Any) -> GraphBatch:
        """The input of `model`, from the features of all nodes."""
        own = x[self.first : self.stop] if x.layout == torch.strided else pick(x, torch.arange(self.first, self.stop))
        return GraphBatch(model.read(own.to(self.graph.device), self.graph, None), None, None, None, None, self)

    def rows(self, own: Tensor, ids: Tensor) -> Tensor:
        """The rows of these nodes, whichever ranks have them."""
        here = ((ids >= self.first) & (ids < self.stop)).nonzero()[:, 0]
        places, rows = zip(*self.ranks.each(lambda: (here, pick(own, ids[here] - self.first))), strict=True)
        return pick(torch.cat(rows), torch.cat(places).argsort())

    def aggregate(self, x: Tensor, norm: str | None = None, self_loops: Any = False) -> Tensor:
        out = super().aggregate(x, norm, self_loops)
        scale = x.new_ones(1) if norm is None else self.scale(norm, self_loops, sum_dtype(x.dtype))[:, None]
        for rank, block in enumerate(self.blocks):
            if rank == self.ranks.rank:
                self.ranks.send((x * scale if norm == "sym" else x).to(x.dtype).contiguous(), rank)
            else:
                sent = self.ranks.send(empty((block.graph.num_sources, x.shape[1]), x), rank)
                out.addcmul_(block.aggregate(sent), scale)
        return out

    def sparse_weight(self) -> Tensor:
        raise NotImplementedError("a model that reads each edge has to set rescales_edges")

    def hops(self, x: Tensor, hop_weights: Tensor, norm: str | None, self_loops: bool) -> Tensor:
        return hop_by_hop(lambda x: self.aggregate(x, norm, self_loops), x, hop_weights)
