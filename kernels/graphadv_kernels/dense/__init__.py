"""The dense half of a GNN layer: a matrix product, then bias, ReLU and dropout in one pass.

    out = dropout(relu(x · weightᵀ + bias + addend))

Each part is optional. The dropout mask is a function of a key and the position, so it is never
stored, and every back end drops the same elements. The key comes from torch's CPU generator.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv_kernels.dense import reference
from graphadv_kernels.runtime.backends import bodies, sum_dtype, widened
from graphadv_kernels.runtime.dispatch import is_plain, two_way_backward
from graphadv_kernels.runtime.matmul import is_widened, matmul
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.torch_private import onednn_linear

_CHUNK_BYTES = 3 << 20  # so much of a product is still in the cache for the next pass over it
# For fp32, torch's `mm` calls MKL, which uses half of the width of AMD's AVX-512 CPUs. Our own
# products do not, and neither do oneDNN's, which are faster once the weight outgrows the cache.
_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def dense(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    relu: bool = False,
    dropout: float = 0.0,
    backend: str = "reference",
    addend: Tensor | None = None,
) -> Tensor:
    """`x` is rows × width, and `addend` is like the output. The product has autocast's type, or else that of `x`."""
    if weight is not None:
        device = "cpu" if x.is_cpu else x.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(device))
        if weight.is_cpu != x.is_cpu or (not torch.jit.is_tracing() and weight.shape[1] != x.shape[1]):
            raise ValueError(
                f"x is {tuple(x.shape)} on {x.device}, but the layer takes {weight.shape[1]} columns on {weight.device}"
            )
        weight = weight if weight.dtype == x.dtype else weight.to(x.dtype)
    if bias is not None:
        bias = (bias if bias.dtype == sum_dtype(x.dtype) else bias.to(sum_dtype(x.dtype))).contiguous()
    if addend is not None:
        addend = addend.to(x.dtype).expand(x.shape[0], x.shape[1] if weight is None else weight.shape[0]).contiguous()
    if is_plain(x, weight, bias, addend):  # a compiler fuses these by itself
        x = reference.activated(x if weight is None else F.linear(x, weight), bias, relu, 0, 1, 0, addend)
        return F.dropout(x, dropout) if dropout else x
    drop = round(dropout * 2**24)
    if weight is None and bias is None and addend is None and not relu and not drop:
        return x
    noise = drop, 1 / (1 - dropout), int(torch.randint(2**31, (), device="cpu")) if drop else 0
    nothing = x.numel() == 0 or (weight is not None and weight.numel() == 0)
    if backend == "reference" or nothing or (backend, x.dtype) == ("cpu", torch.float16):
        return reference.activated(x if weight is None else F.linear(x, weight), bias, relu, *noise, addend)
    if torch.is_grad_enabled():
        return _Dense.apply(x, weight, bias, addend, relu, noise, backend)
    return _dense(x, weight, bias, addend, relu, noise, backend)


def _chunks(backend: str, first: Tensor, *others: Any) -> Iterable[tuple[Any, ...]]:
    """The number of a chunk's first row, and its rows of each tensor."""
    tensors = first, *others
    size = max(t.nbytes for t in tensors if t is not None) if is_widened(first) else first.nbytes
    if backend != "cpu" or size <= _CHUNK_BYTES:
        return [(0, *tensors)]
    rows = max(_CHUNK_BYTES * len(first) // size, 512)
    starts = range(0, len(first), rows)
    return ((at, *(None if t is None else t[at : at + rows] for t in tensors)) for at in starts)


def _wide_fp32(x: Tensor, backend: str) -> bool:
    return _AVX512 and backend == "cpu" and x.dtype == torch.float32


def _is_small(weight: Tensor, backend: str) -> bool:
    """Whether our own kernels take the whole layer."""
    if not _wide_fp32(weight, backend):
        return False
    (height, width), body = weight.shape, bodies("dense", backend)
    return height * width <= body.SMALL and height >= body.NARROW and width >= body.NARROW


def _product(x: Tensor, weight: Tensor, out: Tensor, backend: str) -> Tensor:
    """x · weightᵀ, which is either `out` or a temporary."""
    if _wide_fp32(x, backend) and x.numel() * len(weight) > 1 << 23:
        return onednn_linear(x, weight)
    return matmul(x, weight.t(), out)


def _dense(x: Tensor, weight: Tensor | None, bias: Any, addend: Any, relu: bool, noise: Any, backend: str) -> Tensor:
    body, x, more = bodies("dense", backend), x.contiguous(), relu or noise[0] or addend is not None
    out = empty(x.shape if weight is None else (x.shape[0], weight.shape[0]), x)
    if weight is None:
        body.activate(x, out, bias, addend, None, relu, *noise, 0)
    elif _is_small(weight, backend):
        body.layer(x, weight.contiguous(), bias, addend, relu, *noise, out)
    elif bias is not None and bias.dtype == x.dtype and not (more or _wide_fp32(x, backend)):
        torch.addmm(bias, x, weight.t(), out=out)
    else:
        weight = weight.contiguous()
        for start, part, rows, added in _chunks(backend, out, x, addend):
            if (product := _product(rows, weight, part, backend)) is not part or bias is not None or more:
                body.activate(product, part, bias, added, None, relu, *noise, start)
    return out


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, addend: Any, relu: bool, *rest: Any) -> Tensor:
        out = _dense(x, weight, bias, addend, relu, *rest)
        ctx.noise, ctx.backend = rest
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, out if relu else None)
        return out

    @staticmethod
    @two_way_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, out = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *_fused_backward(ctx, grad.contiguous(), x, weight, out), None, None, None
        grad = reference.activated(grad, None, False, *ctx.noise)
        grad = grad if out is None else grad * (out > 0)
        dx, dweight = grad if weight is None else grad @ weight, None if x is None else grad.t() @ x
        wants_bias, wants_addend = ctx.needs_input_grad[2:4]
        return dx, dweight, grad.sum(0) if wants_bias else None, grad if wants_addend else None, None, None, None


def _fused_backward(ctx: Any, grad: Tensor, x: Any, weight: Any, out: Any) -> tuple[Any, Any, Any, Any]:
    """A dropped output is 0, so after a ReLU the output `out` is its own mask."""
    (wants_x, _, wants_bias, wants_addend, *_), backend = ctx.needs_input_grad, ctx.backend
    body, noise = bodies("dense", backend), ctx.noise if out is None else (0, *ctx.noise[1:])
    dx = empty((grad.shape[0], weight.shape[1]), grad) if wants_x and weight is not None else None

    def masked(start: int, part: Tensor, gate: Tensor | None) -> Tensor:
        if gate is None and not noise[0]:
            return part
        result = empty(part.shape, part)
        body.activate(part, result, None, None, gate, False, *noise, start)
        return result

    def added(summed: Tensor | None, term: Tensor) -> Tensor:
        return term if summed is None else widened(summed).add_(term)

    if weight is None or wants_addend:  # then the masked gradient is needed whole
        grad, out, noise = masked(0, grad, out), None, (0, 1, 0)
    daddend = grad if wants_addend else None
    if weight is None:
        return grad, None, grad.sum(0) if wants_bias else None, daddend
    if _is_small(weight, backend) and (x is not None or not wants_bias):
        x = None if x is None else x.contiguous()
        dweight, dbias = body.gradients(grad, out, noise, x, weight.contiguous(), dx)
        return dx, dweight, dbias if wants_bias else None, daddend
    wide, dweight, dbias = _wide_fp32(grad, backend), None, None
    transposed = weight.t().contiguous() if wants_x and backend == "cpu" else weight.t()
    for start, part, gate, rows, target in _chunks(backend, grad, out, x, dx):
        part = masked(start, part, gate)
        if wants_x and (product := _product(part, transposed, target, backend)) is not target:
            target.copy_(product)
        if rows is not None and wide:
            term, sums = body.gradients(part, None, (0, 1, 0), rows.contiguous(), weight, None)
        else:
            term = None if rows is None else matmul(part.t(), rows, weight.new_empty(weight.shape))
            sums = part.sum(0) if wants_bias else None
        dweight = None if term is None else added(dweight, term)
        dbias = added(dbias, sums) if wants_bias else None
    return dx, dweight, dbias, daddend
