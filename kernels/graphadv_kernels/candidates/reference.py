"""Drawing and merging candidates in plain PyTorch."""

import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.noise import mix


def rings(nodes: int, key: int, batch: Tensor | None, like: Tensor) -> tuple[Tensor, ...]:
    """The nodes in ring order. Then, for each node, its place and its ring's first place and size."""
    ids = torch.arange(nodes, device=like.device)
    rank = mix(mix(ids ^ key))  # a bijection, so no ties
    if batch is None:
        ring = rank.argsort()
        first, size = torch.zeros_like(ring), torch.full_like(ring, nodes)
    else:
        ring, sizes = (rank + (batch.long() << 32)).argsort(), batch.bincount()
        first, size = (sizes.cumsum(0) - sizes)[batch], sizes[batch]
    return ring.int(), torch.empty_like(ring).index_copy_(0, ring, ids).int(), first.int(), size.int()


def merge(
    incoming: CSR, outgoing: CSR, weight: Tensor, ring: Tensor, place: Tensor, first: Tensor,
    size: Tensor, rounds: int, fraction: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The merged graph's incoming columns and weights, and its outgoing columns and edge ids."""
    extra, device = 2 * rounds, ring.device
    k, node = torch.arange(extra, device=device), torch.arange(len(ring), device=device)[:, None]
    distance, ahead = k // 2 + 1, k % 2 == 0
    here, length = (place - first)[:, None], size[:, None]
    there = (here + torch.where(ahead, distance, -distance)) % length
    other = ring[first[:, None] + there]

    limit = torch.where(2 * distance == length, length // 2, length) * (2 * distance <= length)
    limit = torch.where(distance == rounds, limit.double() * fraction, limit)
    void = torch.cat([torch.where(ahead, here, there) >= limit, ahead.new_ones(len(ring), 1)], 1)
    source, target = incoming.ends()
    gap = (place[source] - place[target]).long() % size[target]
    for side, apart in enumerate((gap, size[target] - gap)):
        taken = (apart >= 1) & (apart <= rounds) & (first[source] == first[target])
        void[target, torch.where(taken, 2 * (apart - 1) + side, extra)] = taken.new_ones(())

    def joined(csr: CSR, own: Tensor, new: Tensor) -> Tensor:
        merged = merge_values(csr, extra, own, 0)
        merged[csr.ptr[1:, None] + extra * node + k] = new.to(own.dtype)
        return merged

    assert outgoing.eid is not None
    reverse = incoming.ptr[other + 1] + extra * other + (k ^ 1)
    return (
        joined(incoming, incoming.col, other),
        joined(incoming, weight, torch.where(void[:, :extra], -torch.inf, 0.0)),
        joined(outgoing, outgoing.col, other),
        joined(outgoing, outgoing.eid + extra * outgoing.col, reverse),
    )


def merge_values(csr: CSR, extra: int, values: Tensor, fill: float | Tensor) -> Tensor:
    slots = torch.arange(csr.edges, device=values.device) + extra * csr.row_of_slot()
    merged = values.new_zeros(csr.edges + extra * csr.rows, *values.shape[1:]).add_(fill)
    return merged.index_copy_(0, slots, values)
