"""Batch norm with its ReLU, on rows × width.

    u   = (x − mean) / √(variance + ε)
    out = relu(γ · u + β)
    dx  = γ / √(variance + ε) · (g − mean(g) − u · mean(g · u)), with g the gradient where out > 0

The two means are absent with running statistics. Sums over the rows are taken in parts, and joined in a fixed order.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graphadv_kernels.batch_norm import reference
from graphadv_kernels.runtime.backends import bodies, sum_dtype
from graphadv_kernels.runtime.derivatives import reference_gradients
from graphadv_kernels.runtime.dispatch import is_plain, two_way_backward
from graphadv_kernels.runtime.memory import empty


def batch_norm(x: Tensor, norm: nn.BatchNorm1d, relu: bool, backend: str) -> Tensor:
    """`norm(x)`, then a ReLU if asked. The running statistics move as they would in that call."""
    gamma, beta = norm.weight, norm.bias
    if is_plain(x, gamma) or backend == "reference" or not _fits(x, norm, gamma, beta):
        return norm(x).relu() if relu else norm(x)
    if torch.is_grad_enabled():
        return _BatchNorm.apply(x, gamma, beta, norm, relu, backend)
    return _normalised(x, gamma, beta, norm, relu, backend)[0]


def _fits(x: Tensor, norm: nn.BatchNorm1d, gamma: Tensor | None, beta: Tensor | None) -> bool:
    """Torch takes the unusual cases, and names the wrong ones."""
    if type(norm) is not nn.BatchNorm1d or gamma is None or beta is None or norm.momentum is None:
        return False
    alike = gamma.dtype == sum_dtype(x.dtype) and gamma.device == x.device and x.dtype != torch.float16
    return alike and x.shape[1:] == gamma.shape and x.numel() > gamma.numel()


def _normalised(
    x: Tensor, gamma: Tensor, beta: Tensor, norm: Any, relu: bool, backend: str
) -> tuple[Tensor, Tensor, bool]:
    """The output; the mean and 1 / √(variance + ε); and whether these are the batch's own."""
    body, x, running = bodies("batch_norm", backend), x.contiguous(), (None,) * 3
    if norm.track_running_stats or not norm.training:
        running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    batch = norm.training or running[0] is None
    stats, out = empty((2, *gamma.shape), gamma), empty(x.shape, x)
    parts = body.sums(x, None, None, gamma, beta, False) if batch else None
    body.statistics(x, parts, *running, norm.momentum, norm.eps, stats)
    body.normalise(x, None, stats, gamma, beta, relu, None, out)
    return out, stats, batch


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, norm: Any, relu: bool, backend: str) -> Tensor:
        out, stats, batch = _normalised(x, gamma, beta, norm, relu, backend)
        ctx.save_for_backward(x, gamma, beta, stats)
        ctx.rest = batch, norm.eps, relu, backend
        return out

    @staticmethod
    @two_way_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gamma, beta, stats), (batch, eps, relu, backend) = ctx.saved_tensors, ctx.rest
        wanted = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            plain = partial(reference.batch_norm, stats=None if batch else stats, eps=eps, relu=relu)
            return *reference_gradients(plain, (x, gamma, beta), wanted, grad), None, None, None
        body, inputs = bodies("batch_norm", backend), (x.contiguous(), grad.contiguous(), stats, gamma, beta, relu)
        totals = body.sums(*inputs).sum(0) if batch or any(wanted[1:]) else None
        dx = empty(x.shape, x) if wanted[0] else None
        if dx is not None:
            body.normalise(*inputs, totals if batch else None, dx)
        dbeta, dgamma = (None, None) if totals is None else totals.unbind()
        return dx, dgamma, dbeta, None, None, None
