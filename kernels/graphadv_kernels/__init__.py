"""Fused graph kernels: Triton on GPUs, Numba on CPUs, and a plain PyTorch reference."""

from graphadv_kernels.aggregate import Adjacency, aggregate
from graphadv_kernels.edge_softmax import edge_softmax
from graphadv_kernels.graph import Graph
from graphadv_kernels.step import sign_step_

__all__ = ["Adjacency", "Graph", "aggregate", "edge_softmax", "sign_step_"]
