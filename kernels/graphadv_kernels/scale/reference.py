"""The normalising factors in plain PyTorch."""

import torch
from torch import Tensor


def inverse_degree(degree: Tensor, loops: Tensor | None, root: bool) -> Tensor:
    """Infinity stands in for zero, as both its negative powers and their derivatives are zero."""
    degree = degree if loops is None else degree + loops
    return degree.masked_fill(degree == 0, torch.inf).pow(-0.5 if root else -1.0)
