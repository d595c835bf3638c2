"""PyG's ready-made models that drop `edge_weight`. Accelerated, they hand it to their layers."""

from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor

from graphadv.handover import Handover
from graphadv_kernels import Adjacency, Graph


def _forward(
    self: Any,
    x: Tensor,
    edge_index: Any,
    edge_weight: Tensor | None = None,
    edge_attr: Tensor | None = None,
    batch: Tensor | None = None,
    *rest: Any,
    **named: Any,
) -> Tensor:
    stock = type(self).__bases__[0].forward  # type: ignore[attr-defined]
    if edge_weight is None or hasattr(edge_index, "graphadv_handover"):
        return stock(self, x, edge_index, edge_weight, edge_attr, batch, *rest, **named)
    if isinstance(edge_index, Graph):
        graph, edge_index = edge_index, edge_index.edge_index()
    else:
        graph = self.convs[0].graphs.unweighted(edge_index, edge_index, (len(x), len(x))).graph
    adjacency = Adjacency(graph, edge_weight)
    handover = Handover(adjacency, edge_index, edge_weight)
    out = stock(self, x, handover.alias(), edge_weight, edge_attr, batch, *rest, **named)
    if len(handover.reached) < len(self.convs):
        raise ValueError(f"edge_weight cannot reach every layer of {type(self).__name__} in this call")
    return out


class GraphSAGE(pyg.GraphSAGE):
    forward = _forward


class GIN(pyg.GIN):
    forward = _forward


class GAT(pyg.GAT):
    forward = _forward
