"""Checks of the tensors that an operation takes with a graph."""

import torch
from torch import Tensor

from graphadv_kernels.graph import Graph

_FLOATS = (torch.float32, torch.bfloat16, torch.float64, torch.float16)


def check_features(name: str, x: Tensor, graph: Graph) -> None:
    """Refuse anything but a graph, and dense floats on its device with a row for each source."""
    if not isinstance(graph, Graph):
        raise ValueError(f"graph must be a Graph, not {type(graph).__name__}")
    check_floats(name, x, graph)
    if x.dim() == 0 or (not torch.jit.is_tracing() and x.shape[0] != graph.num_sources):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but the graph has {graph.num_sources} source nodes")


def operand(
    name: str, values: Tensor | None, graph: Graph, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor | None:
    """`values` as `dtype`, if they are dense floats of this shape on the graph's device. None passes."""
    if values is None:
        return None
    check_floats(name, values, graph)
    if not torch.jit.is_tracing() and values.shape != shape:
        raise ValueError(f"{name} must have shape {shape} on {graph}, not {tuple(values.shape)}")
    return values if values.dtype == dtype else values.to(dtype)


def stored_dtype(x: Tensor, graph: Graph) -> torch.dtype:
    """The type in which the graph's kernels read `x`. Numba has no fp16."""
    return torch.float32 if x.dtype == torch.float16 and graph.backend == "cpu" else x.dtype


def check_floats(name: str, values: Tensor, graph: Graph) -> None:
    """Refuse anything but a dense float tensor on the graph's device."""
    if not isinstance(values, Tensor) or values.layout != torch.strided:
        kind = values.layout if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{name} must be a dense tensor, not {kind}")
    if values.dtype not in _FLOATS:
        raise ValueError(f"{name} must be floating point, not {values.dtype}")
    if values.device != graph.device:
        raise ValueError(f"{name} is on {values.device}, but the graph is on {graph.device}")
