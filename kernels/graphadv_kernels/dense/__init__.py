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

_CHUNK_BYTES = 3 << 20  # so much of a product is still in the cache for the next pass over it
# For fp32, torch's `mm` calls MKL, which runs at half of oneDNN's speed on AMD's AVX-512 CPUs.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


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
        bias = bias.to(sum_dtype(x.dtype)).contiguous()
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


def _chunks(x: Tensor, width: int, backend: str) -> list[slice]:
    rows = max(_CHUNK_BYTES // (width * x.element_size()), 512) if backend == "cpu" else len(x)
    return [slice(first, first + rows) for first in range(0, len(x), rows)]


def _product(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """x · weightᵀ, which is either `out` or a temporary."""
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) > 1 << 23:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return torch.mm(x, weight.t(), out=out)


def _dense(x: Tensor, weight: Tensor | None, bias: Tensor | None, relu: bool, noise: Any, backend: str) -> Tensor:
    activate, x = bodies("dense", backend).activate, x.contiguous()
    out = empty(x.shape if weight is None else (x.shape[0], weight.shape[0]), x)
    if weight is None:
        activate(x, out, bias, None, relu, *noise, 0)
        return out
    weight = weight.contiguous()
    for rows in _chunks(x, out.shape[1], backend):
        part = out[rows]
        product = _product(x[rows], weight, part)
        if bias is not None or relu or noise[0] or product is not part:
            activate(product, part, bias, None, relu, *noise, rows.start)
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
        if not torch.is_grad_enabled():
            return *_fused_backward(ctx, grad.contiguous(), x, weight, out), None, None, None
        grad = reference.activated(grad, None, False, *ctx.noise)
        grad = grad if out is None else grad * (out > 0)
        dx, dweight = grad if weight is None else grad @ weight, None if x is None else grad.t() @ x
        return dx, dweight, grad.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


def _fused_backward(ctx: Any, grad: Tensor, x: Any, weight: Any, out: Any) -> tuple[Any, Any, Any]:
    """A dropped output is 0, so after a ReLU the output `out` is its own mask."""
    (drop, scale, key), (wants_x, wants_weight, wants_bias) = ctx.noise, ctx.needs_input_grad[:3]
    masks, real = out is not None or drop > 0, sum_dtype(grad.dtype)

    def masked(rows: slice) -> Tensor:
        part = grad[rows]
        if not masks:
            return part
        result, gate = empty(part.shape, part), None if out is None else out[rows]
        noise = drop if out is None else 0, scale, key, rows.start
        bodies("dense", ctx.backend).activate(part, result, None, gate, False, *noise)
        return result

    if weight is None:
        whole = masked(slice(0, None))
        return whole, None, whole.sum(0) if wants_bias else None
    dx: Any = empty((len(grad), weight.shape[1]), grad) if wants_x else None
    dweight = torch.zeros_like(weight, dtype=real) if wants_weight else None
    dbias = weight.new_zeros(len(weight), dtype=real) if wants_bias else None
    transposed = weight.t().contiguous()
    for rows in _chunks(grad, grad.shape[1], ctx.backend):
        part = masked(rows)
        if dx is not None:
            target = dx[rows]
            if (product := _product(part, transposed, target)) is not target:
                target.copy_(product)
        if dweight is not None:
            dweight += part.t() @ x[rows]
        if dbias is not None:
            dbias += part.sum(0)
    return dx, dweight, dbias
