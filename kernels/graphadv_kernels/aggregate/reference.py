"""Aggregation in plain PyTorch: the oracle of the tests, differentiated by autograd."""

from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import sum_dtype


def degree(incoming: CSR, weight: Tensor) -> Tensor:
    _, target = incoming.ends()
    return weight.new_zeros(incoming.rows, *weight.shape[1:]).index_add(0, target, weight)


def coefficients(
    incoming: CSR, weight: Tensor, scale: Tensor | None, loops: Tensor | None, symmetric: bool
) -> tuple[Tensor, Tensor | None]:
    """The normalised weight of each edge, and of each added loop."""
    if scale is None:
        return weight, loops
    source, target = incoming.ends()
    weight = scale[target] * weight * (scale[source] if symmetric else 1)
    return weight, None if loops is None else scale * loops * (scale if symmetric else 1)


def aggregate(
    incoming: CSR, x: Tensor, weight: Tensor | None, scale: Tensor | None, loops: Tensor | None, symmetric: bool
) -> Tensor:
    source, target = incoming.ends()
    values = x.to(sum_dtype(x.dtype))
    if weight is None:
        weight = values.new_ones(incoming.edges, *x.shape[1:-1])
    weight, loops = coefficients(incoming, weight, scale, loops, symmetric)
    messages = weight.unsqueeze(-1) * values.index_select(0, source)
    out = values.new_zeros(incoming.rows, *x.shape[1:]).index_add(0, target, messages)
    return (out if loops is None else out + loops.unsqueeze(-1) * values).to(x.dtype)
