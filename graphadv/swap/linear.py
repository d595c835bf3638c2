"""Products with a layer's weights, on whichever side of its aggregations is narrower."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.swap.base import Scope
from graphadv.swap.lazy import Lazy, real
from graphadv_kernels.dense import dense

Hop = Callable[[Tensor], Tensor]


class Deferred(Lazy):
    """`hops` of `x` and a product with `weight`, which commute, and then `bias`.

    Only layers that are known to use each such tensor once defer, so sums are taken in place.
    """

    def __init__(
        self, scope: Scope, x: Tensor, rows: int, hops: tuple[Hop, ...] = (), weight: Any = None, bias: Any = None
    ) -> None:
        mixed = weight is not None and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
        dims = rows, x.shape[1] if weight is None else weight.shape[0]
        super().__init__(scope, dims, torch.get_autocast_dtype(x.device.type) if mixed else x.dtype, x.device)
        self.x, self.hops, self.weight, self.bias = x, hops, weight, bias

    def compute(self) -> Tensor:
        x, weight = self.x, self.weight
        if early := weight is not None and bool(self.hops) and weight.shape[0] < weight.shape[1]:
            x = product(x, weight, None, self.scope.backend)
        for hop in self.hops:
            x = hop(x)
        if early:
            return x if self.bias is None else x.add_(self.bias)
        return x if weight is None else product(x, weight, self.bias, self.scope.backend)

    def defer(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if args[0] is not self or kwargs or name not in ("add", "mul"):
            return None
        out, other = self.value(), real(args[1])
        if isinstance(other, Tensor) and (name == "mul" or other.dtype != out.dtype or other.dim() > 2):
            return None
        return Deferred(self.scope, getattr(out, f"{name}_")(other), len(out))


def hop(scope: Scope, x: Tensor, rows: int, aggregation: Hop) -> Tensor:
    """`aggregation(x)`, which is linear and has `rows` rows."""
    if not scope.defers or x.dim() != 2:
        return aggregation(real(x))
    if isinstance(x, Deferred) and x.result is None and x.bias is None:
        return Deferred(scope, x.x, rows, (*x.hops, aggregation), x.weight)
    return Deferred(scope, real(x), rows, (aggregation,))


def linear(scope: Scope, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(x, Deferred):
        if x.result is None and x.weight is None:
            return Deferred(scope, x.x, x.dims[0], x.hops, weight, bias)
        x = x.value()
    if isinstance(x, Lazy) or x.dim() != 2 or x.layout != torch.strided or not x.is_floating_point():
        return F.linear(x, weight, bias)
    if scope.defers and bias is None:
        return Deferred(scope, x, x.shape[0], (), weight)
    return product(x, weight, bias, scope.backend)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """`dense` is the faster way, once the work outweighs its Python."""
    if x.shape[0] * weight.numel() < 1 << 23:
        return F.linear(x, weight, bias)
    return dense(x, weight, bias, backend=backend)
