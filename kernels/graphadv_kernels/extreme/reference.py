"""The maximum and minimum over edges in plain PyTorch."""

import torch
from torch import Tensor

from graphadv_kernels.aggregate.reference import scatter_sum
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import widened


def extreme(incoming: CSR, x: Tensor, weight: Tensor | None, sign: int, skip_zeros: bool) -> Tensor:
    """`sign` is 1 for the maximum and -1 for the minimum."""
    j, i = incoming.ends()
    rows, column = incoming.rows, (-1, *[1] * (x.dim() - 1))
    plain = sign * widened(x).index_select(0, j)
    sent = plain if weight is None else plain * weight.view(column)
    # Missing edges go to a spare row.
    into = i.masked_fill(weight == 0, rows) if skip_zeros and weight is not None else i
    out = sent.new_zeros(rows + 1, *x.shape[1:])
    out = out.scatter_reduce(0, into.view(column).expand_as(sent), sent, "amax", include_self=False)[:rows]
    if skip_zeros and weight is not None:
        filled = scatter_sum(torch.ones_like(into), into, rows + 1) > 0
        rise = torch.where(filled[i].view(column), (plain - out[i]).relu(), plain).detach()
        missing = (weight == 0).view(column)
        out = out + scatter_sum(weight.view(column) * rise.masked_fill(~missing, 0), i, rows)
    return (sign * out).to(x.dtype)
