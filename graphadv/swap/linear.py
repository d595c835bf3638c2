"""Products with a layer's weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

from graphadv.swap.lazy import Lazy
from graphadv.torch_private import has_hooks
from graphadv_kernels.dense import dense

LINEAR = (nn.Linear, pyg.Linear)


def is_plain(module: nn.Module) -> bool:
    """Whether calling the module is no more than a product with its weight, plus its bias."""
    return type(module) in LINEAR and not has_hooks(module) and "forward" not in vars(module)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """`dense` is the faster way, once the work outweighs its Python."""
    if isinstance(x, Lazy) or x.dim() != 2 or x.shape[0] * weight.numel() < 1 << 23:
        return F.linear(x, weight, bias)
    fits = x.layout == torch.strided and x.is_floating_point() and type(weight) in (Tensor, nn.Parameter)
    return dense(x, weight, bias, backend=backend) if fits else F.linear(x, weight, bias)


def project(module: Any, x: Tensor, backend: str) -> Tensor:
    """`module(x)`."""
    return product(x, module.weight, module.bias, backend) if is_plain(module) else module(x)


def hop_and_project(hop: Callable[[Tensor], Tensor], module: Any, x: Tensor, backend: str) -> Tensor:
    """`module(hop(x))` for a linear `hop`, which runs on the narrower side."""
    if not is_plain(module) or (weight := module.weight).shape[0] >= weight.shape[1]:
        return project(module, hop(x), backend)
    return added(hop(product(x, weight, None, backend)), module.bias)


def added(fresh: Tensor, other: Tensor | None) -> Tensor:
    """Their sum, in the memory of the first if the type allows."""
    return fresh if other is None else fresh.add_(other) if fresh.dtype == other.dtype else fresh + other
