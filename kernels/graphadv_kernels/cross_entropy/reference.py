"""Cross-entropy against soft targets in plain PyTorch."""

from torch import Tensor

from graphadv_kernels.runtime.backends import widened


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """For each row."""
    return -(target * widened(logits).log_softmax(1)).sum(1)


def sharpened(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logits = widened(logits) / temperature
    target = logits.softmax(1)
    return target, cross_entropy(logits, target)
