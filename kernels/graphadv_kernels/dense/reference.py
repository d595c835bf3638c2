"""Bias, ReLU and dropout in plain PyTorch."""

import torch
from torch import Tensor

from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.runtime.noise import pair_bits


def activated(
    x: Tensor, bias: Tensor | None, relu: bool, drop: int, scale: float, key: int, addend: Tensor | None = None
) -> Tensor:
    out = x.to(sum_dtype(x.dtype))
    out = out if bias is None else out + bias
    out = out if addend is None else out + addend
    out = out.relu() if relu else out
    if drop:
        row, col = (torch.arange(count, device=x.device) for count in x.shape)
        out = torch.where(pair_bits(key, row[:, None], col) < drop, 0, out * scale)
    return out.to(x.dtype)
