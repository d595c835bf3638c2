"""Moves PyG's layers onto the kernels. PyG itself is imported only when that is asked for."""

import importlib
import sys
import warnings
from types import ModuleType
from typing import Any

from torch import nn

from graphadv.swap.base import NotAccelerated
from graphadv.swap.graphs import GraphCache


def accelerate[Model: nn.Module](model: Model, backend: str = "auto") -> Model:
    """Run the model's PyG layers on the kernels, in place. Returns the model.

    Each layer becomes an instance of a subclass that differs only in `forward`, so parameters, hooks and
    `state_dict` keys stay as they are. A layer whose message no kernel computes says so in a `NotAccelerated`
    warning when it first runs.
    """
    if left := take_over(model, backend, warns=True):
        listed = "".join(f"\n  {name}: {reason}" for name, reason in left.items())
        warnings.warn(f"these stay as stock PyG:{listed}", NotAccelerated, stacklevel=2)
    elif not any(isinstance(vars(module).get("graphs"), GraphCache) for module in model.modules()):
        warnings.warn("the model has no PyG layer to accelerate", NotAccelerated, stacklevel=2)
    return model


def take_over(model: nn.Module, backend: str, warns: bool = False) -> dict[str, str]:
    """Take over every message-passing layer, and return the reason for each that is known to stay off the kernels."""
    from torch_geometric.nn import MessagePassing

    from graphadv.swap.classes import DROP_WEIGHTS, Accelerated, accelerated_class
    from graphadv.swap.views import obstacle

    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    layers: dict[str, Any] = {name: one for name, one in model.named_modules() if isinstance(one, MessagePassing)}
    cache, left = GraphCache(backend, max(len(layers), 8), warns), {}
    for name, layer in layers.items():
        if "forward" in vars(layer):
            reason: str | None = "its forward was replaced on the instance"
        elif hasattr(layer, "graphs") and not isinstance(layer.graphs, GraphCache):
            reason = "it has an attribute of its own that is named graphs"
        else:
            layer.__class__ = layer.__class__ if isinstance(layer, Accelerated) else accelerated_class(layer.__class__)
            layer.graphs, reason = cache, obstacle(layer)
        if reason:
            left[f"{name or 'the model'} ({type(layer).__name__})"] = reason
    module: Any
    for module in model.modules():
        if type(module) in DROP_WEIGHTS and all(isinstance(conv, Accelerated) for conv in module.convs):
            module.__class__ = accelerated_class(module.__class__)
    return left


class _Moved(ModuleType):
    """A module in which pickles of version 0.3 look for an accelerated class, by the name of PyG's."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        stock = getattr(importlib.import_module("torch_geometric.nn"), name)
        return importlib.import_module("graphadv.swap.classes").accelerated_class(stock)


for _name in ("spectral", "spatial", "attention", "models"):
    sys.modules[f"{__name__}.{_name}"] = _Moved(f"{__name__}.{_name}")
