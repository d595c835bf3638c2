"""A forward and a backward pass of accelerated models and layers."""

from typing import ClassVar

from bench.speed import swap
from bench.speed.graphs import DEVICE, tiny
from bench.suite.job import Measured

# One for each kernel and each way into it.
_LAYERS = ["GATv2Conv", "TransformerConv", "SAGEConv max", "GINEConv", "ResGatedGraphConv", "RGCNConv", "TAGConv"]


class Accelerated(Measured):
    param_names: ClassVar = ["model", "graph"]
    params: ClassVar = [["GIN"], ["molecules"]] if tiny() else [list(swap.MODELS), swap.GRAPHS]

    def setup(self, kind: str, name: str) -> None:
        self.warm(swap.accelerated_pass(kind, name, DEVICE))


class Layer(Accelerated):
    params: ClassVar = [_LAYERS[:1], ["cora"]] if tiny() else [_LAYERS, ["cora", "amazon_computers", "arxiv"]]
