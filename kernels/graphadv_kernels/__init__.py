"""Fused graph kernels: Triton on GPUs, Numba on CPUs, and a plain PyTorch reference."""

from graphadv_kernels.aggregate import Adjacency, aggregate
from graphadv_kernels.attend import attend
from graphadv_kernels.edge_softmax import edge_softmax
from graphadv_kernels.extreme import aggregate_extreme
from graphadv_kernels.graph import Graph
from graphadv_kernels.messages import aggregate_messages
from graphadv_kernels.step import sign_step_
from graphadv_kernels.typed import TypedEdges, aggregate_typed

__all__ = [
    "Adjacency",
    "Graph",
    "TypedEdges",
    "aggregate",
    "aggregate_extreme",
    "aggregate_messages",
    "aggregate_typed",
    "attend",
    "edge_softmax",
    "sign_step_",
]
