"""When a kernel may run, and on which tensors.

A kernel reads raw memory, so torch cannot see what it does. A call therefore takes one of three paths:

- `needs_reference`: plain PyTorch, which every transform and exporter understands.
- `is_traced`: the operator that is registered with `torch.library`, for `torch.compile`.
- Otherwise the kernel, with its tensors passed through `materialised`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from graphadv_kernels.runtime.torch_private import (
    has_storage,
    in_fx_trace,
    in_jit_trace,
    in_transform,
    is_intercepted,
    is_zero_tensor,
)

ORDINARY = frozenset([Tensor, torch.nn.Parameter])
_NOT_TENSORS = frozenset([type(None), bool, int, float, str, list, tuple])


def needs_reference(*values: Any) -> bool:
    """Whether a call on `values` must run as plain PyTorch. Nothing that it makes may be cached.

    That is so under `torch.func`, forward-mode differentiation, `torch.jit.trace` and `torch.export`,
    and for meta tensors and the batched gradients of `is_grads_batched`.
    """
    if is_compiling():
        return in_transform() or is_recorded()
    for value in values:
        if type(value) in ORDINARY and (value.is_meta or not has_storage(value)):
            return True
    return in_transform() or in_jit_trace()


def eager_tensors(values: Iterable[Any]) -> list[Tensor] | None:
    """The tensors among `values`, or None if `needs_reference` or `is_traced` may hold. It is one quick pass."""
    if is_compiling() or is_intercepted():
        return None
    tensors = []
    for value in values:
        if (kind := type(value)) not in _NOT_TENSORS:
            if kind not in ORDINARY or value.is_meta or not has_storage(value):
                return None
            tensors.append(value)
    return tensors


def is_plain(*values: Any) -> bool:
    """Whether an operation that registers no operator must run as plain PyTorch."""
    return eager_tensors(values) is None and (needs_reference(*values) or is_traced(*values))


def is_recorded() -> bool:
    """Whether `torch.jit.trace` or `torch.export` is recording a program that must run without us."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


def is_traced(*values: Any) -> bool:
    """Whether a compiler is tracing, or any of `values` is a tensor subclass, which may have no memory."""
    if is_compiling():
        return True
    for value in values:
        if type(value) not in _NOT_TENSORS and type(value) not in ORDINARY and isinstance(value, Tensor):
            return True
    return in_fx_trace()


def materialised(value: Any) -> Any:
    """`value`, or a copy if its memory does not hold its values. A tensor that has no values is refused."""
    if type(value) not in ORDINARY:
        if type(value) in _NOT_TENSORS or isinstance(value, tuple) or not isinstance(value, Tensor):
            return value
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"a kernel cannot read a {type(value).__name__}; use backend='reference'")
    if value.is_meta:
        raise TypeError("a kernel cannot read a meta tensor; use backend='reference'")
    if is_zero_tensor(value):
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    return value.resolve_neg() if value.is_neg() else value


def two_way_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward pass that is fused with gradients disabled, and made of operators otherwise.

    A transform can begin after the forward pass. Its gradients are sent the second way.
    """

    @functools.wraps(backward)
    def wrapped(ctx: Any, *grads: Any) -> Any:
        if needs_reference(*grads):
            with torch.enable_grad():
                return backward(ctx, *grads)
        return backward(ctx, *grads)

    return wrapped
