"""Accelerated layers that join a node's own features to a sum or mean of its neighbours'."""

from typing import Any

import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from graphadv.swap.base import mix_and_project, over_nodes, project, reducer, sides, unless_obstructed
from graphadv.swap.graphs import link


class SAGEConv(pyg.SAGEConv):
    @unless_obstructed
    def forward(self, x: Any, edge_index: Any, size: Any = None, *, edge_weight: Tensor | None = None) -> Tensor:
        if self.project:
            x = (x, x) if isinstance(x, Tensor) else x
            x = self.lin(x[0]).relu(), x[1]
        sent, root, size = sides(x, edge_index, size)
        graph = link(self, edge_index, edge_weight, size)
        backend = graph.adjacency.graph.backend
        mix = reducer(graph, self.aggr, by_count=graph.matrix and graph.weighted)
        out = mix_and_project(mix, self.lin_l, sent, backend)
        if self.root_weight and root is not None:
            own = project(self.lin_r, root, backend)
            out = out.add_(own) if out.dtype == own.dtype else out + own
        return F.normalize(out, dim=-1) if self.normalize else out


class GraphConv(pyg.GraphConv):
    @unless_obstructed
    def forward(self, x: Any, edge_index: Any, edge_weight: Tensor | None = None, size: Any = None) -> Tensor:
        sent, root, size = sides(x, edge_index, size)
        graph = link(self, edge_index, edge_weight, size)
        backend = graph.adjacency.graph.backend
        out = mix_and_project(reducer(graph, self.aggr, graph.weighted), self.lin_rel, sent, backend)
        return out if root is None else out + project(self.lin_root, root, backend)


class GINConv(pyg.GINConv):
    @unless_obstructed
    def forward(self, x: Any, edge_index: Any, size: Any = None, *, edge_weight: Tensor | None = None) -> Tensor:
        sent, root, size = sides(x, edge_index, size)
        graph = link(self, edge_index, edge_weight, size)
        if root is sent and sent.dim() == 2 and size[0] == size[1] and self.aggr != "mean":
            return self.nn(graph.adjacency.aggregate(sent, None, (1 + self.eps).expand(size[0])))
        out = over_nodes(reducer(graph, self.aggr, by_count=graph.matrix and graph.weighted), sent)
        return self.nn(out if root is None else out + (1 + self.eps) * root)
