"""Laying out candidates in plain PyTorch."""

import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR


def lay(
    incoming: CSR, outgoing: CSR, weight: Tensor, ring: Tensor, place: Tensor, first: Tensor,
    size: Tensor, rounds: int, share: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The merged graph's incoming columns and weights, and its outgoing columns and edge ids."""
    extra, device = 2 * rounds, ring.device
    k, node = torch.arange(extra, device=device), torch.arange(len(ring), device=device)[:, None]
    distance, ahead = k // 2 + 1, k % 2 == 0
    here, length = (place - first)[:, None], size[:, None]
    there = (here + torch.where(ahead, distance, -distance)) % length
    other = ring[first[:, None] + there]

    limit = torch.where(2 * distance == length, length // 2, length) * (2 * distance <= length)
    limit = torch.where(distance == rounds, limit.double() * share, limit)
    void = torch.cat([torch.where(ahead, here, there) >= limit, ahead.new_ones(len(ring), 1)], 1)
    source, target = incoming.ends()
    gap = (place[source] - place[target]).long() % size[target]
    for side, apart in enumerate((gap, size[target] - gap)):
        taken = (apart >= 1) & (apart <= rounds) & (first[source] == first[target])
        void[target, torch.where(taken, 2 * (apart - 1) + side, extra)] = True

    def merge(csr: CSR, own: Tensor, new: Tensor) -> Tensor:
        merged = lay_values(csr, extra, own, 0)
        merged[csr.ptr[1:, None] + extra * node + k] = new.to(own.dtype)
        return merged

    assert outgoing.eid is not None
    reverse = incoming.ptr[other + 1] + extra * other + (k ^ 1)
    return (
        merge(incoming, incoming.col, other),
        merge(incoming, weight, torch.where(void[:, :extra], -torch.inf, 0.0)),
        merge(outgoing, outgoing.col, other),
        merge(outgoing, outgoing.eid + extra * outgoing.col, reverse),
    )


def lay_values(csr: CSR, extra: int, values: Tensor, fill: float | Tensor) -> Tensor:
    slots = torch.arange(csr.edges, device=values.device) + extra * csr.row_of_slot()
    merged = values.new_zeros(csr.edges + extra * csr.rows, *values.shape[1:]).add_(fill)
    return merged.index_copy_(0, slots, values)
