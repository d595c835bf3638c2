"""Cross-entropy against soft targets, with its gradient from the same pass.

One kernel serves both functions. For each row of logits z, with p = softmax(scale · z), it writes
p, or (p − target) / rows, and the number logsumexp(scale · z) − ⟨target or p, scale · z⟩, less any `floor`.
"""

from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.cross_entropy import reference
from graphadv_kernels.runtime.backends import bodies, sum_dtype
from graphadv_kernels.runtime.derivatives import contiguous
from graphadv_kernels.runtime.dispatch import is_plain, two_way_backward
from graphadv_kernels.runtime.memory import empty


def sharpened(logits: Tensor, temperature: float, backend: str) -> tuple[Tensor, Tensor]:
    """softmax(logits / temperature), and each row's entropy."""
    if _plain(backend, logits) or logits.requires_grad:
        return reference.sharpened(logits, temperature)
    real = sum_dtype(logits.dtype)
    target, each = empty(logits.shape, logits, real), empty(logits.shape[:1], logits, real)
    bodies("cross_entropy", backend).softmax(logits.contiguous(), 1 / temperature, target, None, None, each)
    return target, each


def softmax(logits: Tensor) -> Tensor:
    """Over each row. Torch vectorises a few classes only when they are laid out as rows."""
    if logits.is_cpu and logits.shape[1] < 16:
        return logits.t().softmax(0).t()
    return logits.softmax(1).to(logits.dtype)


def cross_entropy(logits: Tensor, target: Tensor, backend: str, entropy: Tensor | None = None) -> Tensor:
    """The mean of −⟨target, log softmax(logits)⟩. Each row of `target` sums to 1.

    With the `entropy` of those rows, which is taken off, it is the Kullback-Leibler divergence.
    """
    if _plain(backend, logits, target) or target.requires_grad:
        return (reference.cross_entropy(logits, target) - (0 if entropy is None else entropy)).mean()
    real = sum_dtype(logits.dtype)
    return _CrossEntropy.apply(
        logits, *contiguous(target.to(real), None if entropy is None else entropy.to(real)), backend
    )


def _plain(backend: str, logits: Tensor, *others: Tensor) -> bool:
    return is_plain(logits, *others) or backend == "reference" or logits.dtype == torch.float16 or logits.numel() == 0


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, entropy: Tensor | None, backend: str) -> Tensor:
        slope, each = empty(logits.shape, logits), empty(logits.shape[:1], target)
        bodies("cross_entropy", backend).softmax(logits.contiguous(), 1.0, target, entropy, slope, each)
        ctx.save_for_backward(logits, target, slope)
        return each.mean()

    @staticmethod
    @two_way_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, target, slope = ctx.saved_tensors
        if torch.is_grad_enabled():
            return (logits.softmax(1) - target) * (grad / len(logits)), None, None, None
        return torch.mul(slope, grad, out=empty(slope.shape, slope)), None, None, None
