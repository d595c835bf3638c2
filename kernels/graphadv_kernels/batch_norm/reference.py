"""Batch norm in plain PyTorch."""

import torch
from torch import Tensor

from graphadv_kernels.runtime.backends import widened


def batch_norm(x: Tensor, gamma: Tensor, beta: Tensor, stats: Tensor | None, eps: float, relu: bool) -> Tensor:
    """Without `stats`, those of the batch."""
    if stats is None:
        variance, mean = torch.var_mean(widened(x), 0, correction=0)
        stats = torch.stack([mean, (variance + eps).rsqrt()])
    out = (x - stats[0]) * stats[1] * gamma + beta
    return (out.relu() if relu else out).to(x.dtype)
