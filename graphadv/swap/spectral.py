"""Accelerated layers that use GCN's symmetric normalisation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from graphadv.edges import same_values
from graphadv.swap.base import edge_dropout, mix_and_project, over_nodes, project, unless_obstructed
from graphadv.swap.graphs import Link, link
from graphadv_kernels import Adjacency
from graphadv_kernels.aggregate.reference import coefficients
from graphadv_kernels.runtime.backends import sum_dtype


def _hop(layer: Any, x: Tensor, edges: Any, weight: Tensor | None) -> tuple[Link, Any, Callable[[Tensor], Tensor]]:
    """The layer's graph, the loops that `gcn_norm` would add to it, and one propagation."""
    if not isinstance(x, Tensor):
        raise ValueError(f"{type(layer).__name__} does not take bipartite input")
    graph = link(layer, edges, weight, (x.shape[-2], x.shape[-2]))
    normalize = getattr(layer, "normalize", True)
    loops: Any = 0.0
    if normalize and getattr(layer, "add_self_loops", False):
        # PyG ignores `improved` without weights, and adds a matrix's loops on top of its own.
        loops = 2.0 if getattr(layer, "improved", False) and graph.weighted else 1.0
        if graph.matrix:
            loops = torch.full((x.shape[-2],), 1.0 + getattr(layer, "improved", False), device=x.device)
    return (graph, loops, partial(graph.adjacency.aggregate, norm="sym" if normalize else None, self_loops=loops))


class GCNConv(pyg.GCNConv):
    @unless_obstructed
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        graph, _, hop = _hop(self, x, edge_index, edge_weight)
        if isinstance(self.lin, pyg.Linear) and x.layout == torch.strided and x.shape[-1] <= self.out_channels:
            out = mix_and_project(hop, self.lin, x, graph.adjacency.graph.backend)
        else:
            out = over_nodes(hop, project(self.lin, x, graph.adjacency.graph.backend))
        if self.bias is None:
            return out
        return out.add_(self.bias) if out.dtype == self.bias.dtype else out + self.bias


class SGConv(pyg.SGConv):
    @unless_obstructed
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        graph, _, hop = _hop(self, x, edge_index, edge_weight)
        adjacency = graph.adjacency

        def hops(x: Tensor) -> Tensor:
            for _ in range(self.K):
                x = hop(x)
            return x

        inputs = x, adjacency.weight
        fixed = graph.handover is None and not any(t is not None and t.requires_grad for t in inputs)
        if not (self.cached and fixed) or torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
            return mix_and_project(hops, self.lin, x, adjacency.graph.backend)
        kept = self.graphs.results.get(id(self))
        if kept is None or kept[0] is not adjacency.graph or not all(map(same_values, kept[1], inputs)):
            copies = [None if t is None else t.clone() for t in inputs]
            kept = self.graphs.results[id(self)] = adjacency.graph, copies, over_nodes(hops, x)
        return self.lin(kept[2])


class APPNP(pyg.APPNP):
    @unless_obstructed
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        link, loops, hop = _hop(self, x, edge_index, edge_weight)
        graph, start, dropping = link.adjacency.graph, x, self.training and self.dropout > 0
        if dropping:
            adjacency, real = link.adjacency, sum_dtype(x.dtype)
            weight = adjacency.sparse_weight()
            weight = x.new_ones(graph.num_edges, dtype=real) if weight is None else weight.to(real)
            scale = adjacency.scale("sym", loops, real) if self.normalize else None
            factors = coefficients(graph.incoming, weight, scale, adjacency.loops(loops, real), True)
        for _ in range(self.K):
            if dropping:
                factors = edge_dropout(graph, *factors, self.dropout)
                own = False if factors[1] is None else factors[1]
                hop = partial(Adjacency(graph, factors[0]).aggregate, self_loops=own)
            x = torch.lerp(over_nodes(hop, x), start, self.alpha)
        return x


class GCN2Conv(pyg.GCN2Conv):
    @unless_obstructed
    def forward(self, x: Tensor, x_0: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        x = _hop(self, x, edge_index, edge_weight)[2](x) * (1 - self.alpha)
        x_0 = self.alpha * x_0[: len(x)]

        def near_identity(x: Tensor, weight: Tensor) -> Tensor:
            return torch.addmm(x, x, weight, beta=1 - self.beta, alpha=self.beta)

        if self.weight2 is None:
            return near_identity(x + x_0, self.weight1)
        return near_identity(x, self.weight1) + near_identity(x_0, self.weight2)


class LGConv(pyg.LGConv):
    @unless_obstructed
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        return over_nodes(_hop(self, x, edge_index, edge_weight)[2], x)
