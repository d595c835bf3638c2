"""`Lazy`: a tensor that is computed only when an operation needs its values."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphadv.swap.base import Scope, Unserved
from graphadv.torch_private import empty_subclass


class Lazy(Tensor):
    """Subclasses `defer` the operations that they understand. Any other runs on the real values."""

    dtype: Any = None
    device: Any = None
    layout: Any = torch.strided
    result: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return empty_subclass(cls)

    def __init__(self, scope: Scope, dims: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.scope, self.dims, self.dtype, self.device = scope, dims, dtype, device
        self.with_grad = torch.is_grad_enabled()
        scope.stand_ins.append(weakref.ref(self))

    def compute(self) -> Tensor:
        raise NotImplementedError

    def defer(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation that has this tensor among its arguments, or None to run it as it is."""

    def value(self) -> Tensor:
        if self.result is None:
            self.result = self.compute()
        return self.result

    def release(self) -> Tensor:
        """The value, for code that may keep or change it."""
        return self.value()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("new_zeros", "new_ones", "new_empty", "new_full") and isinstance(args[0], Lazy):
            return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        for arg in args[0] if name == "cat" and args else args:
            if isinstance(arg, Lazy) and arg.scope.stand_ins:
                # That is also how an autograd.Function shows, which would give a stand-in no gradient.
                if arg.with_grad != torch.is_grad_enabled() and arg.dtype.is_floating_point:
                    raise Unserved("it turns gradients on or off between its steps")
                if (out := arg.defer(name, func, args, kwargs)) is not None:
                    return out
        return func(*real(args), **real(kwargs))

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return torch.Size(self.dims)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.dims)

    def dim(self) -> int:
        return len(self.dims)

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.dims[dim] if self.dims[dim] != -1 else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __len__(self) -> int:
        return self.size(0)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.release().__reduce_ex__(protocol)


def is_dense(value: Any) -> bool:
    """Whether it is a tensor that is neither a stand-in nor sparse."""
    return isinstance(value, Tensor) and not isinstance(value, Lazy) and value.layout == torch.strided


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` on each item of nested tuples, lists and dicts. One in which nothing changes stays itself."""
    if type(value) in (tuple, list):
        items = [mapped(function, item) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if type(value) is dict:
        entries = {key: mapped(function, item) for key, item in value.items()}
        return value if all(entries[key] is item for key, item in value.items()) else entries
    return function(value)


def real(value: Any) -> Any:
    """`value` with real tensors in place of lazy ones."""
    return mapped(lambda item: item.release() if isinstance(item, Lazy) else item, value)


def settle(scope: Scope) -> None:
    """Compute the stand-ins that outlive their call, while the parameters are still those of that call."""
    for reference in reversed(scope.stand_ins):
        if (lazy := reference()) is not None and lazy.dtype.is_floating_point:
            lazy.release()
    scope.stand_ins.clear()
