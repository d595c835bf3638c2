"""Accelerated layers under `torch.compile`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.swap.base import Scope
from graphadv.swap.call import REGULAR, Call, uncached
from graphadv.swap.views import obstacle
from graphadv.torch_private import traced_by_running
from graphadv_kernels import Graph
from graphadv_kernels.graph.csr import directions
from graphadv_kernels.runtime.backends import resolve_backend


class _Parts(NamedTuple):
    """A `Graph` as the tensors that a compiler can follow."""

    topology: list[Any]
    missing_loops: Tensor
    backend: str


def under_compiler(layer: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The kernels join the compiled graph where shapes allow. The compiler gets any other layer as stock."""
    items = [item for value in (*args, *kwargs.values()) for item in _items(value)]
    tensors = [item for item in items if isinstance(item, Tensor)]
    if any(hasattr(item, "graphadv_handover") or item.layout != torch.strided for item in tensors):
        return _eagerly(layer, forward, args, kwargs)
    special = any(isinstance(item, Graph) for item in items)
    special |= kwargs.get("edge_weight") is not None and "edge_weight" not in forward.__code__.co_varnames
    regular = forward in REGULAR and layer.stock_class.forward is forward and obstacle(layer) is None
    regular &= not any(item is True for item in items) and all(type(item) in _TYPES for item in tensors)
    if (regular and not torch.compiler.is_exporting()) or (special and torch.compiler.is_exporting()):
        named = {name: _packed(value) for name, value in kwargs.items()}
        modes = tuple(module.training for module in layer.modules())
        return _traced(layer, _packed(args), named, modes)
    if special:
        return _eagerly(layer, forward, args, kwargs)
    if "edge_weight" not in forward.__code__.co_varnames:
        kwargs = {name: value for name, value in kwargs.items() if name != "edge_weight" or value is not None}
    return uncached(layer, forward, args, kwargs)


_TYPES = (Tensor, torch.nn.Parameter)


def _items(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else list(value) if isinstance(value, tuple) else [value]


def _packed(value: Any) -> Any:
    """In the types that a traced function takes. An empty tuple stands for None."""
    if isinstance(value, Graph):
        return _Parts(_packed(value.topology), value.missing_loops, value.backend)
    if isinstance(value, (tuple, list)):
        return [_packed(item) for item in value]
    return () if value is None else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, _Parts):
        return Graph.from_sorted(*directions(_unpacked(value.topology)), value.missing_loops, value.backend)
    if isinstance(value, list):
        return tuple(_unpacked(item) for item in value)
    return None if isinstance(value, tuple) else value


@torch.compiler.disable
def _eagerly(layer: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return Call(layer, forward, args, kwargs).run()


@traced_by_running
def _traced(layer: Any, args: Any, kwargs: dict[str, Any], modes: tuple[bool, ...]) -> Any:
    """Traced by running it. `modes` is here so that a change between training and evaluation compiles again."""
    named = {name: _unpacked(value) for name, value in kwargs.items()}
    call = Call(layer, layer.stock_class.forward, _unpacked(args), named)
    backend = resolve_backend(layer.graphs.backend, call.tensors[0].device)
    return call.steered(Scope(layer.graphs, backend, not torch.compiler.is_exporting(), static=True))
