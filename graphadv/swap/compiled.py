"""Accelerated layers under `torch.compile`."""

from collections.abc import Callable
from inspect import CO_VARKEYWORDS
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.handover import Handover
from graphadv.swap.base import Scope
from graphadv.swap.call import REGULAR, Call
from graphadv.swap.graphs import uncached
from graphadv.swap.views import obstacle
from graphadv.torch_private import traced_by_running
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.graph.csr import directions
from graphadv_kernels.runtime.backends import resolve_backend

_TYPES = (Tensor, torch.nn.Parameter)


class _Parts(NamedTuple):
    """A `Graph` as the tensors that a compiler can follow."""

    topology: list[Any]
    missing_loops: Tensor
    backend: str


class _Handed(NamedTuple):
    """The same for a `Handover`."""

    adjacency: list[Any]
    edge_index: Tensor
    edge_weight: Any


def under_compiler(layer: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The kernels join the compiled graph where shapes allow. The compiler gets any other layer as stock."""
    items = [item for value in (*args, *kwargs.values()) for item in _items(value)]
    tensors = [item for item in items if isinstance(item, Tensor)]
    if any(item.layout != torch.strided for item in tensors):
        return eagerly(layer, forward, args, kwargs)
    handovers = [item.graphadv_handover for item in tensors if hasattr(item, "graphadv_handover")]
    takes_weight = "edge_weight" in forward.__code__.co_varnames or bool(forward.__code__.co_flags & CO_VARKEYWORDS)
    if not takes_weight and kwargs.get("edge_weight") is None:
        kwargs = {name: value for name, value in kwargs.items() if name != "edge_weight"}
    special = bool(handovers) or any(isinstance(item, Graph) for item in items)
    special = special or ("edge_weight" in kwargs and not takes_weight)
    regular = forward in REGULAR and obstacle(layer) is None and not any(item is True for item in items)
    regular = regular and all(type(item) in _TYPES for item in tensors)
    if regular and handovers:
        regular = _is_simple(handovers[0], layer, dict(zip(forward.__code__.co_varnames[1:], args)) | kwargs)  # noqa: B905
    if torch.compiler.is_exporting():  # the program must run without the kernels, so only weights need tracing
        regular = special and not handovers
    if regular:
        for handover in handovers:
            handover.reached.append(layer)
        return _traced(layer, _packed(args), {name: _packed(value) for name, value in kwargs.items()}, _settings(layer))
    return eagerly(layer, forward, args, kwargs) if special else uncached(layer, forward, args, kwargs)


def _is_simple(handover: Handover, layer: Any, named: dict[str, Any]) -> bool:
    """Whether the adjacency is all that the layer needs, and no value of the caller's edges."""
    weight = named.get("edge_weight")
    summed = weight is None or (
        weight is handover.edge_weight and (handover.unweighted or layer.aggr in ("add", "sum"))
    )
    return summed and type(handover.adjacency) is Adjacency and named.get("edge_attr") is None


def _settings(layer: Any) -> list[str]:
    """An argument that makes the compiler start again after `train()`, `eval()` or a change of an option."""
    values = [value for module in layer.modules() for value in module.__dict__.values()]
    return [str(value) for value in values if isinstance(value, (int, float, str))]


def _items(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else list(value) if isinstance(value, tuple) else [value]


def _packed(value: Any) -> Any:
    """In the types that a traced function takes. An empty tuple stands for None."""
    if isinstance(value, Graph):
        return _Parts(_packed(value.topology), value.missing_loops, value.backend)
    if isinstance(value, Tensor) and hasattr(value, "graphadv_handover"):
        adjacency, weight = value.graphadv_handover.adjacency, value.graphadv_handover.edge_weight
        return _Handed(_packed((adjacency.graph, adjacency.weight, adjacency.degree)), value, _packed(weight))
    if isinstance(value, (tuple, list)):
        return [_packed(item) for item in value]
    return () if value is None else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, _Parts):
        return Graph.from_sorted(*directions(_unpacked(value.topology)), value.missing_loops, value.backend)
    if isinstance(value, _Handed):
        adjacency = Adjacency(*_unpacked(value.adjacency))
        return Handover(adjacency, value.edge_index, _unpacked(value.edge_weight), unweighted=True).alias()
    if isinstance(value, list):
        return tuple(_unpacked(item) for item in value)
    return None if isinstance(value, tuple) else value


@torch.compiler.disable
def eagerly(layer: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Even where the compiler gives a layer's frame up, it would still trace the functions that this calls."""
    return Call(layer, forward, args, kwargs).run()


@traced_by_running
def _traced(layer: Any, args: Any, kwargs: dict[str, Any], settings: list[str]) -> Any:
    named = {name: _unpacked(value) for name, value in kwargs.items()}
    call = Call(layer, layer.stock_class.forward, _unpacked(args), named)
    backend = resolve_backend(layer.graphs.backend, call.tensors[0].device)
    return call.steered(Scope(layer.graphs, backend, not torch.compiler.is_exporting(), static=True))
