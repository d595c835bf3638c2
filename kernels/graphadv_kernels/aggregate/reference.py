"""Aggregation in plain PyTorch: the oracle of the tests, differentiated by autograd."""

from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import widened


def scatter_sum(values: Tensor, target: Tensor, rows: int) -> Tensor:
    """Unlike `index_add`, `scatter_add` exports to ONNX with repeated indices."""
    index = target.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    return values.new_zeros((rows, *values.shape[1:])).scatter_add(0, index, values)


def degree(incoming: CSR, weight: Tensor) -> Tensor:
    return scatter_sum(weight, incoming.ends()[1], incoming.rows)


def broadcast(incoming: CSR, values: Tensor) -> Tensor:
    return values.index_select(0, incoming.ends()[1])


def edge_dot(incoming: CSR, x: Tensor, y: Tensor) -> Tensor:
    source, target = incoming.ends()
    return (widened(x).index_select(0, source) * y.index_select(0, target)).sum(-1)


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
    values = widened(x)
    if weight is None:
        weight = values.new_ones((incoming.edges, *x.shape[1:-1]))
    weight, loops = coefficients(incoming, weight, scale, loops, symmetric)
    messages = weight.unsqueeze(-1) * values.index_select(0, source)
    out = scatter_sum(messages, target, incoming.rows)
    return (out if loops is None else out + loops.unsqueeze(-1) * values).to(x.dtype)
