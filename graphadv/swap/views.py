"""A layer's view: the same parameters and code, but with PyG's utilities and linear layers steered to the kernels.

A view lives for one call, so the layer and PyG stay as they are. Only this module touches PyG's private parts.
"""

import dis
import functools
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor, nn

from graphadv.swap.base import Scope
from graphadv.swap.edge_lists import Edges
from graphadv.swap.ends import Ends
from graphadv.swap.helpers import STEERED
from graphadv.swap.lazy import Lazy
from graphadv.swap.linear import LINEAR, product
from graphadv.swap.weighted import Weighted, ids_of
from graphadv.torch_private import has_hooks, shallow_copy

_HOOKS = [
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("", "_pre")
]
_CONTAINERS = (nn.Sequential, nn.ModuleList, pyg.MLP)


def obstacle(layer: Any) -> str | None:
    """Why a layer has to run its own message passing just now."""
    if layer.explain:
        return "it is being explained"
    if layer.decomposed_layers != 1:
        return "it has decomposed_layers"
    return "it has hooks on its message passing" if any(map(vars(layer).get, _HOOKS)) else None


@functools.cache
def is_pygs_own(kind: Any) -> bool:
    """Whether a class has only PyG's code for passing messages. PyG writes a `propagate` for each subclass itself."""
    steps = [getattr(kind, step) for step in ("forward", "message", "aggregate", "update", "edge_update")]
    generated = kind.propagate.__module__.endswith("_propagate")
    return all(step.__module__.startswith("torch_geometric.") for step in steps + [kind.propagate] * (not generated))


def is_edge_index(value: Any) -> bool:
    if not isinstance(value, Tensor) or isinstance(value, Lazy) or value.is_nested:
        return False
    return value.dtype.itemsize >= 4 and not value.is_floating_point() and value.dim() == 2 and value.shape[0] == 2


class View:
    graphadv_scope: Scope

    def _ends(self, edge_index: Any) -> Any:
        scope = self.graphadv_scope
        if isinstance(edge_index, Weighted):
            return Ends(Edges(scope, edge_index.ids, edge_index.weight[0]))
        return (
            Ends(Edges(scope, edge_index)) if type(edge_index) is Tensor and is_edge_index(edge_index) else edge_index
        )

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        return super().propagate(self._ends(edge_index), *args, **kwargs)  # type: ignore[misc]

    def edge_updater(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        return super().edge_updater(self._ends(edge_index), *args, **kwargs)  # type: ignore[misc]

    def _check_input(self, edge_index: Any, size: Any) -> Any:
        if not isinstance(edge_index, Ends):
            return super()._check_input(edge_index, size)  # type: ignore[misc]
        return list(edge_index.edges.hint if size is None else size)


class _LinearView:
    def forward(self: Any, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias, self.graphadv_scope.backend)


class _SamplerView:
    """SuperGAT's own loss draws pairs that are no edges, which takes no weights."""

    def negative_sampling(self, edge_index: Any, *args: Any) -> Tensor:
        ids = edge_index.edges.index if isinstance(edge_index, Ends) else ids_of(edge_index)
        return super().negative_sampling(ids, *args)  # type: ignore[misc]


def view(module: Any, scope: Scope) -> Any:
    seen = shallow_copy(module, _view_class(module.__class__), lambda child: child_view(child, scope))
    state = vars(seen)
    state["graphadv_scope"] = scope
    if "propagate" in state and not obstacle(module):  # PyG leaves this behind after explaining
        del state["propagate"]
    return seen


def child_view(module: Any, scope: Scope) -> Any:
    kind = type(module)
    if kind in LINEAR or kind in _CONTAINERS:
        wanted = scope.kernels
    else:
        wanted = isinstance(module, pyg.Aggregation) and kind.__module__.startswith("torch_geometric.")
    return view(module, scope) if wanted and not has_hooks(module) and "forward" not in vars(module) else module


@functools.cache
def _view_class(kind: type) -> type:
    extra = {pyg.MessagePassing: View, LINEAR: _LinearView, pyg.SuperGATConv: _SamplerView}
    mixins = [mixin for base, mixin in extra.items() if issubclass(kind, base)]
    return type(kind.__name__, (*mixins, _steered_class(kind)), {"__module__": kind.__module__})


@functools.cache
def _steered_class(kind: type) -> type:
    """Each base class gets one too, just before itself in the order of lookup, so `super()` finds them."""
    bases = [_steered_class(base) for base in kind.__bases__ if nn.Module in base.__mro__[1:]]
    methods: dict[str, Any] = {"__module__": kind.__module__}
    for name, method in vars(kind).items():
        function = method.__func__ if isinstance(method, staticmethod) else method
        if name != "__init__" and (changed := _steered(function)) is not function:
            methods[name] = staticmethod(changed) if isinstance(method, staticmethod) else changed
    return type(kind.__name__, (kind, *bases), methods)


class _Globals(dict[str, Any]):
    """Some names anew, and the others as their module has them just now."""

    def __init__(self, module: dict[str, Any], names: dict[str, Any]) -> None:
        super().__init__(names, __name__=module.get("__name__"))
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


class _Package:
    """A module of PyG, for code that calls `utils.softmax`."""

    def __init__(self, module: ModuleType) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        return _steered(getattr(self.__module, name))


def _steered(value: Any, callers: tuple[Callable[..., Any], ...] = ()) -> Any:
    """A function anew, if it or one that it calls names a utility that has a steered version."""
    if isinstance(value, ModuleType) and value.__name__ in ("torch_geometric", "torch_geometric.utils"):
        return _Package(value)
    if not isinstance(value, FunctionType) or value in callers or len(callers) > 2:
        return value
    if value in STEERED:
        return STEERED[value]
    known, uses = value.__globals__, _global_uses(value.__code__)
    if str(known.get("__name__")).partition(".")[0] in ("torch", "graphadv", "graphadv_kernels") or uses is None:
        return value
    names = {name: _steered(known[name], (*callers, value)) for name in uses if name in known}
    if not (names := {name: new for name, new in names.items() if new is not known[name]}):
        return value
    copy = FunctionType(value.__code__, _Globals(known, names), value.__name__, value.__defaults__, value.__closure__)
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy


@functools.cache
def _global_uses(code: CodeType) -> frozenset[str] | None:
    """The global names that the code reads; None if it writes one."""
    inner = [_global_uses(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = [step for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    if None in inner or any(step.opname != "LOAD_GLOBAL" for step in steps):
        return None
    return frozenset(step.argval for step in steps).union(*inner)  # type: ignore[arg-type]
