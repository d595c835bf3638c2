"""How to build and call each of PyG's message-passing layers. The tests walk this list too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

HEADS, EDGE_WIDTH, RELATIONS = 4, 3, 4
NODE, LINK = "node", ("node", "to", "node")


@dataclass
class Inputs:
    x: Tensor
    edge_index: Any
    edge_attr: Tensor
    edge_type: Tensor
    pos: Tensor

    @staticmethod
    def drawn(edge_index: Tensor, nodes: int, width: int, dtype: torch.dtype = torch.float32) -> "Inputs":
        edges, like = edge_index.shape[1], {"dtype": dtype, "device": edge_index.device}
        x, attr, pos = (torch.randn(shape, **like) for shape in ((nodes, width), (edges, EDGE_WIDTH), (nodes, 3)))  # type: ignore[call-overload]
        return Inputs(x, edge_index, attr, torch.randint(RELATIONS, (edges,), device=edge_index.device), pos)


def _plain(layer: Any, given: Inputs) -> Tensor:
    return layer(given.x, given.edge_index)


def _with(*names: str) -> Callable[[Any, Inputs], Tensor]:
    return lambda layer, given: layer(*(getattr(given, name) for name in names))


def _typed(layer: Any, given: Inputs) -> Tensor:
    return layer({NODE: given.x}, {LINK: given.edge_index})[NODE]


def _heat(layer: Any, given: Inputs) -> Tensor:
    return layer(given.x, given.edge_index, given.edge_type.new_zeros(len(given.x)), given.edge_type, given.edge_attr)


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs))


_ATTR, _TYPE = _with("x", "edge_index", "edge_attr"), _with("x", "edge_index", "edge_type")
_START, _POS = _with("x", "x", "edge_index"), _with("x", "pos", "edge_index")
_DEGREES = torch.tensor([1, 4, 3, 2])

Recipe = tuple[Callable[[int], nn.Module], Callable[[Any, Inputs], Tensor]]

# By class name, and then any variant: a layer from and to a width, and its call.
ON_KERNELS: dict[str, Recipe] = {
    "AGNNConv": (lambda w: pyg.AGNNConv(), _plain),
    "APPNP": (lambda w: pyg.APPNP(3, 0.1), _plain),
    "ARMAConv": (lambda w: pyg.ARMAConv(w, w, 2), _plain),
    "ChebConv": (lambda w: pyg.ChebConv(w, w, 3), _plain),
    "ClusterGCNConv": (lambda w: pyg.ClusterGCNConv(w, w, 0.5), _plain),
    "EGConv": (lambda w: pyg.EGConv(w, w, ["symnorm", "max"], HEADS), _plain),
    "FAConv": (lambda w: pyg.FAConv(w), _START),
    "FastRGCNConv": (lambda w: pyg.FastRGCNConv(w, w, RELATIONS), _TYPE),
    "FeaStConv": (lambda w: pyg.FeaStConv(w, w, 2), _plain),
    "FiLMConv": (lambda w: pyg.FiLMConv(w, w), _plain),
    "GATConv": (lambda w: pyg.GATConv(w, w // HEADS, HEADS), _plain),
    "GATv2Conv": (lambda w: pyg.GATv2Conv(w, w // HEADS, HEADS), _plain),
    "GCN2Conv": (lambda w: pyg.GCN2Conv(w, 0.1), _START),
    "GCNConv": (lambda w: pyg.GCNConv(w, w), _plain),
    "GENConv": (lambda w: pyg.GENConv(w, w), _plain),
    "GINConv": (lambda w: pyg.GINConv(mlp(w, w)), _plain),
    "GINEConv": (lambda w: pyg.GINEConv(mlp(w, w), edge_dim=EDGE_WIDTH), _ATTR),
    "GMMConv": (lambda w: pyg.GMMConv(w, w, EDGE_WIDTH, 2), _ATTR),
    "GatedGraphConv": (lambda w: pyg.GatedGraphConv(w, 2), _plain),
    "GeneralConv": (lambda w: pyg.GeneralConv(w, w), _plain),
    "GraphConv": (lambda w: pyg.GraphConv(w, w), _plain),
    "HANConv": (lambda w: pyg.HANConv(w, w, ([NODE], [LINK]), HEADS), _typed),
    "HEATConv": (lambda w: pyg.HEATConv(w, w, 1, RELATIONS, 2, EDGE_WIDTH, 2), _heat),
    "HGTConv": (lambda w: pyg.HGTConv(w, w, ([NODE], [LINK]), HEADS), _typed),
    "HypergraphConv": (lambda w: pyg.HypergraphConv(w, w), _plain),
    "LEConv": (lambda w: pyg.LEConv(w, w), _plain),
    "LGConv": (lambda w: pyg.LGConv(), _plain),
    "MFConv": (lambda w: pyg.MFConv(w, w), _plain),
    "MixHopConv": (lambda w: pyg.MixHopConv(w, w), _plain),
    "PDNConv": (lambda w: pyg.PDNConv(w, w, EDGE_WIDTH, 4), _ATTR),
    "RGCNConv": (lambda w: pyg.RGCNConv(w, w, RELATIONS), _TYPE),
    "ResGatedGraphConv": (lambda w: pyg.ResGatedGraphConv(w, w), _plain),
    "SAGEConv": (lambda w: pyg.SAGEConv(w, w), _plain),
    "SAGEConv max": (lambda w: pyg.SAGEConv(w, w, "max"), _plain),
    "SGConv": (lambda w: pyg.SGConv(w, w, 2), _plain),
    "SGConv cached": (lambda w: pyg.SGConv(w, w, 2, cached=True), _plain),
    "SSGConv": (lambda w: pyg.SSGConv(w, w, 0.1, 2), _plain),
    "SSGConv cached": (lambda w: pyg.SSGConv(w, w, 0.1, 2, cached=True), _plain),
    "SignedConv": (lambda w: pyg.SignedConv(w, w // 2, True), _with("x", "edge_index", "edge_index")),
    "SimpleConv": (lambda w: pyg.SimpleConv("mean", "self_loop"), _plain),
    "SuperGATConv": (lambda w: pyg.SuperGATConv(w, w // HEADS, HEADS).eval(), _plain),
    "TAGConv": (lambda w: pyg.TAGConv(w, w), _plain),
    "TransformerConv": (lambda w: pyg.TransformerConv(w, w // HEADS, HEADS), _plain),
    "WLConvContinuous": (lambda w: pyg.WLConvContinuous(), _plain),
}

# Each runs a network or a product of its own on every edge.
STOCK: dict[str, Recipe] = {
    "CGConv": (lambda w: pyg.CGConv(w, EDGE_WIDTH), _ATTR),
    "DNAConv": (lambda w: pyg.DNAConv(w, 2), lambda layer, given: layer(given.x[:, None], given.edge_index)),
    "EdgeConv": (lambda w: pyg.EdgeConv(mlp(2 * w, w)), _plain),
    "NNConv": (lambda w: pyg.NNConv(w, w, nn.Linear(EDGE_WIDTH, w * w)), _ATTR),
    "PNAConv": (lambda w: pyg.PNAConv(w, w, ["sum", "max"], ["identity", "amplification"], _DEGREES), _plain),
    "PPFConv": (lambda w: pyg.PPFConv(mlp(w + 4, w)), _with("x", "pos", "pos", "edge_index")),
    "PointGNNConv": (lambda w: pyg.PointGNNConv(mlp(w, 3), mlp(w + 3, w), mlp(w, w)), _POS),
    "PointNetConv": (lambda w: pyg.PointNetConv(mlp(w + 3, w)), _POS),
    "PointTransformerConv": (lambda w: pyg.PointTransformerConv(w, w), _POS),
    "RGATConv": (lambda w: pyg.RGATConv(w, w, RELATIONS), _TYPE),
}

# These need pyg-lib, torch-sparse or dgNN to run at all, except the last, which needs the edges of a mesh.
NOT_RUN = ("DynamicEdgeConv", "FusedGATConv", "GravNetConv", "PANConv", "SplineConv", "MeshCNNConv")
