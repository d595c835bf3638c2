"""The classes that accelerated modules get. Each is its stock class, with a `forward` that wraps the stock one."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from graphadv.swap.compiled import eagerly, under_compiler
from graphadv.swap.graphs import GraphCache
from graphadv.swap.views import View

DROP_WEIGHTS = (pyg.GraphSAGE, pyg.GIN, pyg.GAT)


class Accelerated:
    stock_class: Any
    graphs = GraphCache()  # for a layer that was built from this class, and not taken over

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank, (self.stock_class,), *super().__reduce_ex__(2)[2:]


def blank(stock: type) -> Any:
    return object.__new__(accelerated_class(stock))


@functools.cache
def accelerated_class(stock: Any) -> type:
    run, original = _model_forward if stock in DROP_WEIGHTS else _layer_forward, stock.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run(self, kind, original, args, kwargs)

    # TorchScript and fx compile the stock source, which `wraps` leads them to, and look its names up in these globals.
    names = getattr(original, "__globals__", {})
    wrapper = functools.wraps(original)(FunctionType(forward.__code__, names, closure=forward.__closure__))
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__", "__annotations__")}
    kind = type(stock.__name__, (Accelerated, stock), members | {"forward": wrapper, "stock_class": stock})
    return kind


def _layer_forward(layer: Any, kind: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(layer, View):
        return super(kind, layer).forward(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        return under_compiler(layer, forward, args, kwargs)
    return eagerly(layer, forward, args, kwargs)


class _PassingWeights:
    """One of PyG's ready-made models, as it would be if it knew that its layers take `edge_weight`."""

    supports_edge_weight = True

    def __init__(self, model: Any) -> None:
        self.model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


def _model_forward(model: Any, kind: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    weight = args[2] if len(args) > 2 else kwargs.get("edge_weight")
    return forward(_PassingWeights(model) if isinstance(weight, Tensor) else model, *args, **kwargs)
