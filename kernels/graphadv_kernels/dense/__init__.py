"""The dense half of a GNN layer: a matrix product, then bias, ReLU and dropout in one pass.

    out = dropout(relu(x · weightᵀ + bias))

Each part is optional. The dropout mask is a function of a key and the position, so it is never
stored, and every back end drops the same elements. The key comes from torch's CPU generator.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv_kernels.dense import reference
from graphadv_kernels.runtime.backends import bodies, sum_dtype
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.operators import is_traced

_CHUNK_ROWS = 4096  # the product of so many rows is still in the cache for the next pass
# For fp32, torch's `mm` calls MKL, which runs at half of oneDNN's speed on AMD's AVX-512 CPUs.
_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def dense(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    relu: bool = False,
    dropout: float = 0.0,
    backend: str = "reference",
) -> Tensor:
    """`x` is rows × width. The product is taken in autocast's type, or else in that of `x`."""
    if weight is not None:
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        weight = weight.to(x.dtype)
    if bias is not None:
        bias = bias.to(sum_dtype(x.dtype))
    if is_traced(x):  # the compiler fuses these by itself
        x = reference.activated(x if weight is None else F.linear(x, weight), bias, relu, 0, 1, 0)
        return F.dropout(x, dropout) if dropout else x
    drop = round(dropout * 2**24)
    if weight is None and bias is None and not relu and not drop:
        return x
    noise = drop, 1 / (1 - dropout), int(torch.randint(2**31, (), device="cpu")) if drop else 0
    if backend == "reference" or x.numel() == 0 or (backend, x.dtype) == ("cpu", torch.float16):
        return reference.activated(x if weight is None else F.linear(x, weight), bias, relu, *noise)
    if torch.is_grad_enabled():
        return _Dense.apply(x, weight, bias, relu, noise, backend)
    return _dense(x, weight, bias, relu, noise, backend)


def _dense(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, relu: bool, noise: Any, backend: str
) -> Tensor:
    activate, x = bodies("dense", backend).activate, x.contiguous()
    out = empty(x.shape if weight is None else (x.shape[0], weight.shape[0]), x)
    if weight is None:
        activate(x, out, bias, None, relu, *noise)
    elif (
        _ONEDNN
        and backend == "cpu"
        and x.dtype == torch.float32
        and x.numel() * len(weight) > 1 << 24
    ):
        weight = weight.contiguous()
        for first in range(0, len(x), _CHUNK_ROWS):
            rows = slice(first, first + _CHUNK_ROWS)
            product = torch.ops.mkldnn._linear_pointwise(x[rows], weight, None, "none", [], "")
            activate(product, out[rows], bias, None, relu, *noise, first)
    else:
        torch.mm(x, weight.t(), out=out)
        if bias is not None or relu or noise[0]:
            activate(out, out, bias, None, relu, *noise)
    return out


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, relu: bool, *rest: Any) -> Tensor:
        out = _dense(x, weight, bias, relu, *rest)
        ctx.noise, ctx.backend = rest
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, out = ctx.saved_tensors
        drop, scale, key = ctx.noise
        higher_order = torch.is_grad_enabled()
        if higher_order:
            grad = reference.activated(grad, None, False, drop, scale, key)
            grad = grad if out is None else grad * (out > 0)
        elif out is not None or drop:  # a dropped output is 0, so after a ReLU it is its own mask
            upstream, grad = grad.contiguous(), empty(grad.shape, grad)
            bodies("dense", ctx.backend).activate(
                upstream, grad, None, out, False, drop if out is None else 0, scale, key
            )
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        dx = grad if weight is None else None
        if wants_x and weight is not None:
            plain = None, False, (0, 1.0, 0), ctx.backend
            dx = grad @ weight if higher_order else _dense(grad, weight.t(), *plain)
        dweight = grad.t() @ x if wants_weight else None
        return dx, dweight, grad.sum(0) if wants_bias else None, None, None, None
