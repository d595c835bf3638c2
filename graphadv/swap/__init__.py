"""Moves stock PyG layers onto the kernels. PyG itself is imported only when that is asked for."""

import warnings
from typing import Any, TypeVar

from torch import nn

from graphadv.swap.graphs import GraphCache

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, backend: str = "auto") -> Model:
    """Run the model's PyG layers on the kernels, in place. Returns the model.

    Each layer becomes an instance of a subclass that differs only in `forward`, so parameters,
    hooks and `state_dict` keys stay as they are. A `NotAccelerated` warning names each
    message-passing layer that is left alone, with the reason.
    """
    from graphadv.swap.base import NotAccelerated

    if left := take_over(model, backend):
        listed = "".join(f"\n  {name}: {reason}" for name, reason in left.items())
        warnings.warn(f"these stay as stock PyG:{listed}", NotAccelerated, stacklevel=2)
    elif not any(hasattr(module, "graphs") for module in model.modules()):
        warnings.warn("the model has no PyG layer to accelerate", NotAccelerated, stacklevel=2)
    return model


def take_over(model: nn.Module, backend: str) -> dict[str, str]:
    """Swap what can be swapped, and return the reason for each layer that cannot."""
    from torch_geometric.nn import MessagePassing

    from graphadv.swap import attention, models, spatial, spectral

    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    ours = [spectral.GCNConv, spectral.SGConv, spectral.APPNP, spectral.GCN2Conv, spectral.LGConv]
    ours += [spatial.SAGEConv, spatial.GraphConv, spatial.GINConv, attention.GATConv]
    layers = {stock: kind for kind in ours for stock in (kind, kind.__bases__[0])}
    ready_made = {kind.__bases__[0]: kind for kind in (models.GraphSAGE, models.GIN, models.GAT)}

    cache, left = GraphCache(backend), {}
    module: Any
    for name, module in model.named_modules():
        if not isinstance(module, MessagePassing):
            continue
        if reason := _refusal(module, layers):
            left[f"{name or 'the model'} ({type(module).__name__})"] = reason
        else:
            module.__class__, module.graphs = layers[type(module)], cache
    for module in model.modules():
        if type(module) in ready_made and all(hasattr(conv, "graphs") for conv in module.convs):
            module.__class__ = ready_made[type(module)]
    return left


def _refusal(layer: Any, layers: dict[type, Any]) -> str | None:
    from graphadv.swap.base import obstacle

    if type(layer) not in layers:
        derived = isinstance(layer, tuple(layers))
        return "it is a subclass, which may compute something else" if derived else "there is no kernel for it"
    name = type(layer).__name__
    allowed = ("add", "sum", "mean") if name in ("SAGEConv", "GraphConv", "GINConv") else ("add", "sum")
    if not isinstance(layer.aggr, str) or layer.aggr not in allowed:
        return f"there is no kernel for aggr={layer.aggr!r}"
    if layer.node_dim != (0 if name == "GATConv" else -2):
        return f"it has node_dim={layer.node_dim}"
    return obstacle(layer)
