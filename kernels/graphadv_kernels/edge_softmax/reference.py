"""The edge softmax in plain PyTorch."""

import torch
from torch import Tensor

from graphadv_kernels.aggregate.reference import scatter_sum

EXPONENT_LIMIT = 40.0  # only an edge of weight 0 can score above its row's maximum


def softmax_factors(scores: Tensor, weight: Tensor, target: Tensor, rows: int) -> Tensor:
    """exp(s(e)) / Σ w · exp(s), edges × heads: the softmax short of the edge's own weight, which may be 0."""
    present = scores.detach().masked_fill(weight[:, None] == 0, -torch.inf)
    top = present.new_full((rows, scores.shape[1]), -torch.inf)
    top = top.scatter_reduce(0, target[:, None].expand_as(scores), present, "amax")
    top = top.masked_fill(top == -torch.inf, 0)
    terms = (scores - top.index_select(0, target)).clamp(max=EXPONENT_LIMIT).exp()
    total = scatter_sum(weight[:, None] * terms, target, rows)
    return terms / total.masked_fill(total == 0, torch.inf).index_select(0, target)
