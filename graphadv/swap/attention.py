"""The accelerated GAT layer."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops

from graphadv.swap.base import edge_dropout, product, project, sides, stock_order, unless_obstructed
from graphadv.swap.graphs import Link, link
from graphadv_kernels import Adjacency
from graphadv_kernels.edge_softmax import attention


class GATConv(pyg.GATConv):
    @unless_obstructed
    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
        *,
        edge_weight: Tensor | None = None,
    ) -> Any:
        first, second = (x, x) if isinstance(x, Tensor) else x
        edges = link(self, edge_index, edge_weight, sides(x, edge_index, size)[2])
        adjacency, graph = edges.adjacency, edges.adjacency.graph
        if edges.matrix and edges.handover is None:  # stock GAT ignores a matrix's values
            adjacency = Adjacency(graph)
        residual = None if self.res is None or second is None else self.res(second)

        shared = second is first and self.lin is not None
        first = project(self.lin or self.lin_src, first, graph.backend)
        if second is not None:
            second = first if shared else project(self.lin or self.lin_dst, second, graph.backend)
        source = _score(first, self.att_src, graph.backend)
        target = None if second is None else _score(second, self.att_dst, graph.backend)
        extra = self._edge_scores(edges, edge_attr)
        on_edges, on_loops = attention(adjacency, source, target, self.negative_slope, self.add_self_loops, *extra)
        loops = on_loops if self.add_self_loops else None
        if self.training and self.dropout > 0:
            on_edges, loops = edge_dropout(graph, on_edges, loops, self.dropout)

        out = _attend(Adjacency(graph, on_edges), first.unflatten(1, (self.heads, -1)), loops)
        out = out.flatten(1) if self.concat else out.mean(1)
        for term in (residual, self.bias):
            out = out if term is None else out + term
        if not return_attention_weights:
            return out
        return out, self._coefficients(edges, on_edges, loops)

    def _edge_scores(self, edges: Link, attr: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """What the edges' features add to their scores, and to those of the added loops."""
        if attr is None or self.lin_edge is None:
            return None, None
        graph, backend = edges.adjacency.graph, edges.adjacency.graph.backend
        attr = attr[:, None] if attr.dim() == 1 else attr
        on_edges = edges.handover and edges.handover.on_edges
        listed = on_edges(attr, True).to(attr.dtype) if on_edges else attr
        scores = _score(self.lin_edge(listed), self.att_edge, backend)
        if not self.add_self_loops:
            return scores, None
        both = min(graph.num_sources, graph.num_targets)
        ends = self._edge_index(edges) if edges.handover is None else edges.handover.edge_index
        filled = add_self_loops(*remove_self_loops(ends, attr), self.fill_value, both)[1]
        return scores, _score(self.lin_edge(filled[len(filled) - both :]), self.att_edge, backend)

    def _edge_index(self, edges: Link) -> Tensor:
        ends = edges.adjacency.graph.edge_index()
        return ends.flip(0) if self.flow == "target_to_source" else ends

    def _coefficients(self, edges: Link, on_edges: Tensor, loops: Tensor | None) -> tuple[Tensor, Tensor]:
        ends = self._edge_index(edges)
        if loops is None:
            return ends, on_edges
        values, kept = stock_order(edges.adjacency.graph, on_edges, loops)
        return add_self_loops(ends[:, kept], num_nodes=len(values) - int(kept.sum()))[0], values


def _score(x: Tensor, vector: Tensor, backend: str) -> Tensor:
    """Each head's dot product with its part of `x`, as one product with a block-diagonal matrix."""
    blocks = torch.eye(vector.shape[1], dtype=vector.dtype, device=vector.device)[:, :, None] * vector
    return product(x, blocks.flatten(1), None, backend)


def _attend(adjacency: Adjacency, x: Tensor, loops: Tensor | None) -> Tensor:
    sources, targets = adjacency.graph.num_sources, adjacency.graph.num_targets
    if loops is None or sources == targets:
        return adjacency.aggregate(x, None, False if loops is None else loops)
    own = F.pad(x[:targets], (0, 0, 0, 0, 0, max(targets - sources, 0)))
    return adjacency.aggregate(x) + loops[:, :, None].to(x.dtype) * own
