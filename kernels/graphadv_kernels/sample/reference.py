"""Neighbour sampling in plain PyTorch."""

import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.noise import mix


def draw(
    incoming: CSR, weight: Tensor, frontier: Tensor, starts: Tensor, first: int, local: Tensor, key: int,
    slot: Tensor, source: Tensor, target: Tensor, unseen: Tensor, scaled: Tensor,
) -> None:  # fmt: skip
    """One hop. Node `frontier[i]`, which is `first + i` in the block, fills `starts[i] : starts[i + 1]` of the outputs.

    `source` has ids of the whole graph. `unseen` has the same, or -1 for a node that `local` has numbered.
    """
    owner = torch.repeat_interleave(starts.diff().long())
    node, count = frontier[owner].long(), starts.diff()[owner]
    degree, rank = incoming.degrees()[node].long(), torch.arange(len(owner), device=owner.device) - starts[owner]
    start = (degree * mix(mix(node ^ key))) >> 32
    slot.copy_(incoming.ptr[node] + (start + rank * degree) // count)
    source.copy_(incoming.col[slot])
    target.copy_(first + owner)
    unseen.copy_(torch.where(local[source] < 0, source, -1))
    scaled.copy_(weight[slot] * (degree.to(weight.dtype) / count))


def distinct(unseen: Tensor, local: Tensor) -> Tensor:
    """The ids other than -1, ascending and each once. It may overwrite `unseen`, and their places in `local`."""
    return unseen[unseen >= 0].unique()
