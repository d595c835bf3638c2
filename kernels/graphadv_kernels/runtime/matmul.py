"""Matrix products of bf16 on any CPU. Without instructions for them, torch's are many times slower than fp32's."""

import torch
from torch import Tensor

_NATIVE_BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_widened(x: Tensor) -> bool:
    """Whether `matmul` makes an fp32 copy of `x`."""
    return x.dtype == torch.bfloat16 and x.is_cpu and not _NATIVE_BF16


def matmul(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """out = a · b, summed in fp32 or better. Autocast leaves it alone."""
    if is_widened(a):
        return out.copy_(torch.mm(a.float(), b.float(), out=torch.empty_like(out, dtype=torch.float32)))
    return torch.mm(a, b, out=out)
