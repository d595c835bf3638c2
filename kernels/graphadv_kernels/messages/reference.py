"""Elementwise messages in plain PyTorch."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from graphadv_kernels.aggregate.reference import scatter_sum
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import widened

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda z: z,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def expanded(edge: Tensor, basis: Tensor) -> Tensor:
    """edge · basis, in their own type even under autocast."""
    with torch.autocast(edge.device.type, enabled=False) if not edge.is_meta else nullcontext():
        return torch.tensordot(edge, basis, 1)


def messages(
    incoming: CSR, x: Tensor, edge: Tensor | None, target: Tensor | None, gain: Tensor | None,
    value: Tensor | None, weight: Tensor | None, basis: Tensor | None, activation: str,
) -> Tensor:  # fmt: skip
    j, i = incoming.ends()
    z = widened(x).index_select(0, j)
    z = z if gain is None else z * widened(gain).index_select(0, i)
    z = z if edge is None else z + (edge if basis is None else expanded(edge, basis))
    z = z if target is None else z + widened(target).index_select(0, i)
    sent = ACTIVATIONS[activation](z)
    sent = sent if value is None else sent * widened(value).index_select(0, j)
    sent = sent if weight is None else sent * weight.view(-1, *[1] * (x.dim() - 1))
    return scatter_sum(sent, i, incoming.rows).to(x.dtype)
