"""Attention in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv_kernels.aggregate.reference import scatter_sum
from graphadv_kernels.edge_softmax.reference import softmax_factors
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import widened


def attend(
    incoming: CSR, value: Tensor, source: Tensor | None, target: Tensor, vector: Tensor | None,
    edge: Tensor | None, weight: Tensor | None, keep: Tensor | None, score: str, factor: float, loops: int,
) -> Tensor:  # fmt: skip
    """No `source` means `value`. `factor` is the slope or the scale. The first `loops` nodes get a loop."""
    j, i = incoming.ends()
    values = widened(value)
    weight = values.new_ones(j.shape[0]) if weight is None else weight
    if loops:
        nodes = torch.arange(loops, device=j.device)
        weight = F.pad(weight.masked_fill(j == i, 0), (0, loops), value=1)
        j, i = torch.cat([j, nodes]), torch.cat([i, nodes])
    messages = values.index_select(0, j)
    sent = messages if source is None else widened(source).index_select(0, j)
    received = widened(target).index_select(0, i)
    sent = sent if edge is None else sent + edge
    if score == "dot":
        scores = factor * (sent * received).sum(-1)
        messages = messages if edge is None else messages + edge
    else:
        scores = F.leaky_relu(sent + received, factor)
        scores = scores if vector is None else (scores * vector).sum(-1)
    shares = softmax_factors(scores, weight, i, incoming.rows) * weight[:, None]
    shares = shares if keep is None else shares * keep
    return scatter_sum(shares[:, :, None] * messages, i, incoming.rows).to(value.dtype)
