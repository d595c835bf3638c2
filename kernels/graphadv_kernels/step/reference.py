"""The projected sign step in plain PyTorch."""

import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.noise import pair_bits, signed_unit


def project(value: Tensor, clean: Tensor, eps: Tensor | float, lower: float, upper: float) -> Tensor:
    high = torch.minimum(clean + eps, clean.clamp(min=upper))
    return torch.maximum(torch.minimum(value, high), (clean - eps).clamp(min=lower))


def sign_step(
    value: Tensor, grad: Tensor, clean: Tensor, eps: float, eps_each: Tensor | None, step: float,
    step_each: Tensor | None, lower: float, upper: float,
) -> None:  # fmt: skip
    moved = value + (step if step_each is None else step_each) * grad.sign()
    value.copy_(project(moved, clean, eps if eps_each is None else eps_each, lower, upper))


def graph_step(
    incoming: CSR, mirror: Tensor | None, weight: Tensor, clean: Tensor, grad: Tensor | None,
    degree_grad: Tensor | None, eps: float, eps_each: Tensor | None, fraction: float, upper: float,
    key: int, corners: bool, degree: Tensor,
) -> None:  # fmt: skip
    source, target = incoming.ends()
    if grad is None:
        pair = (target, source) if mirror is None else (target.maximum(source), target.minimum(source))
        start, direction = clean, signed_unit(pair_bits(key, *pair).to(clean.dtype))
        direction = direction.sign() if corners else direction
    else:
        grad = grad if degree_grad is None else grad + degree_grad[target]
        start, direction = weight, (grad if mirror is None else grad + grad[mirror]).sign()
    bound = (weight.new_tensor(eps) if eps_each is None else eps_each) * (source != target)
    weight.copy_(project(start + fraction * bound * direction, clean, bound, 0.0, upper))
    degree.zero_().index_add_(0, target, weight)
