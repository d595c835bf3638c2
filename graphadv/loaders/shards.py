"""An exact pass over one large graph, with its nodes spread over the ranks."""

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

    A model sees only the rows of that range, and `aggregate` fetches the others from their ranks.
    Nodes are numbered round from the range's first, so that a loop has the same number at both ends.
    """

    def __init__(self, edges: SortedEdges, ranks: Ranks, device: torch.device, backend: str) -> None:
        (ptr, col, *_), nodes = edges.graph.incoming, edges.graph.num_targets
        cost = ptr + torch.arange(nodes + 1) * (len(col) // nodes + 1)  # the rows count as much as the edges
        bounds = torch.searchsorted(cost, cost[-1] * torch.arange(ranks.size + 1) // ranks.size)
        self.ranks, self.counts = ranks, bounds.diff().tolist()
        self.first, stop = bounds[ranks.rank : ranks.rank + 2].tolist()
        slots = slice(int(ptr[self.first]), int(ptr[stop]))
        ends = (col[slots] - self.first) % nodes, torch.repeat_interleave(ptr[self.first : stop + 1].diff())
        graph = Graph(torch.stack(ends), (nodes, stop - self.first)).to(device, backend)
        super().__init__(graph, edges.weight[slots].to(device))

    def batch(self, model: Model, x: Any) -> GraphBatch:
        """The input of `model`, from the features of all nodes."""
        own = pick(x, torch.arange(self.first, self.first + self.graph.num_targets)).to(self.graph.device)
        return GraphBatch(model.read(own, self.graph, None), None, None, None, None, self)

    def joined(self, own: Tensor) -> Tensor:
        """Every rank's rows, in this one's numbering."""
        rank, whole = self.ranks.rank, empty((self.graph.num_sources, *own.shape[1:]), own)
        parts = whole.split(self.counts[rank:] + self.counts[:rank])
        parts[0].copy_(own)
        self.ranks.share(parts[-rank:] + parts[:-rank])
        return whole

    def rows(self, own: Tensor, ids: Tensor) -> Tensor:
        """The rows of these nodes, whichever ranks have them."""
        return pick(self.joined(own), (ids - self.first) % self.graph.num_sources)

    def aggregate(self, x: Tensor, norm: str | None = None, self_loops: Any = False) -> Tensor:
        real = sum_dtype(x.dtype)
        scale, loops = None if norm is None else self.scale(norm, self_loops, real), self.loops(self_loops, real)
        if scale is not None and norm == "sym":
            x = (x * scale[:, None]).to(x.dtype)
        out = super().aggregate(self.joined(x))
        if loops is not None:
            out.addcmul_(x, loops[:, None])
        return out if scale is None else out.mul_(scale[:, None])

    def hops(self, x: Tensor, hop_weights: Tensor, norm: str | None, self_loops: bool) -> Tensor:
        return hop_by_hop(lambda x: self.aggregate(x, norm, self_loops), x, hop_weights)
