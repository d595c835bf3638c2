"""Drawing and merging candidates in Triton. Nothing of the edges' size is allocated but the results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import count_below, mix, number, read_heads, read_plan


@triton.jit(do_not_specialize=["nodes", "key"])
def rank_kernel(rank: tl.tensor, nodes: tl.tensor, key: tl.tensor, batch: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Each node's sort key: its graph above 32 random bits. A program owns BLOCK nodes."""
    node = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = mix(mix((node ^ key).to(tl.uint32))).to(tl.int64)
    if batch is not None:
        bits += tl.load(batch + node, node < nodes, other=0).to(tl.int64) << 32
    tl.store(rank + node, bits, node < nodes)


@triton.jit(do_not_specialize=["nodes"])
def ring_kernel(
    rank: tl.tensor, order: tl.tensor, nodes: tl.tensor, ring: tl.tensor, place: tl.tensor, first: tl.tensor,
    size: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The rings, from the sorted keys and their permutation. A program owns BLOCK places."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < nodes
    node, graph = tl.load(order + at, live, other=0), tl.load(rank + at, live, other=0) >> 32
    start = count_below(rank, nodes, graph << 32)
    tl.store(ring + at, node, live)
    tl.store(place + node, at, live)
    tl.store(first + node, start, live)
    tl.store(size + node, count_below(rank, nodes, (graph + 1) << 32) - start, live)


@triton.jit(do_not_specialize=["nodes", "rounds", "fraction"])
def candidate_kernel(
    ptr: tl.tensor, out_ptr: tl.tensor, nodes: tl.tensor, ring: tl.tensor, place: tl.tensor, first: tl.tensor,
    size: tl.tensor, rounds: tl.tensor, fraction: tl.tensor, col: tl.tensor, weight: tl.tensor,
    out_col: tl.tensor, out_eid: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the 2 · rounds slots after each row's edges. A program owns BLOCK of them."""
    at, extra = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 2 * rounds
    node, k = at // extra, at % extra
    live, distance, ahead = node < nodes, k // 2 + 1, k % 2 == 0
    start, length = tl.load(first + node, live, other=0), tl.load(size + node, live, other=1)
    here = tl.load(place + node, live, other=0) - start
    there = (here + tl.where(ahead, distance, length - distance % length)) % length
    other = tl.load(ring + start + there, live, other=0)
    limit = tl.where(2 * distance == length, length // 2, tl.where(2 * distance < length, length, 0)).to(tl.float64)
    limit = tl.where(distance == rounds, limit * number(fraction, tl.float64), limit)
    slot, out_slot = tl.load(ptr + node + 1, live, other=0) + at, tl.load(out_ptr + node + 1, live, other=0) + at
    tl.store(col + slot, other, live)
    tl.store(weight + slot, tl.where(tl.where(ahead, here, there).to(tl.float64) < limit, 0.0, -float("inf")), live)
    tl.store(out_eid + out_slot, tl.load(ptr + other + 1, live, other=0) + extra * other + (k ^ 1), live)
    if out_col is not None:
        tl.store(out_col + out_slot, other, live)


@triton.jit(do_not_specialize=["pieces", "rounds"])
def merge_kernel(
    plan: tl.tensor, pieces: tl.tensor, ptr: tl.tensor, col: tl.tensor, eid: tl.tensor, weight: tl.tensor,
    place: tl.tensor, first: tl.tensor, size: tl.tensor, rounds: tl.tensor, new_col: tl.tensor,
    new_eid: tl.tensor, new_weight: tl.tensor, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """Moves edges to their new slots, and voids the candidates that repeat them. A program owns PIECES pieces."""
    row, start, length, _ = read_plan(plan, pieces, PIECES)
    target, used = row[:, None], row[:, None] >= 0
    shift = 2 * rounds * target
    if weight is not None:
        low, count = tl.load(first + target, used, other=0), tl.load(size + target, used, other=1)
        here, tail = tl.load(place + target, used, other=0) - low, tl.load(ptr + target + 1, used, other=0) + shift
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live, slot = step < length[:, None], start[:, None] + step
        other = tl.load(col + slot, live, other=0)
        if new_col is not None:
            tl.store(new_col + slot + shift, other, live)
        if eid is not None:
            tl.store(new_eid + slot + shift, tl.load(eid + slot, live, other=0) + 2 * rounds * other, live)
        if weight is not None:
            tl.store(new_weight + slot + shift, tl.load(weight + slot, live), live)
            there = tl.load(place + other, live, other=0) - low
            gap = there - here + tl.where(there < here, count, 0)
            near = live & (gap != 0) & (there >= 0) & (there < count)
            tl.store(new_weight + tail + 2 * (gap - 1), -float("inf"), near & (gap <= rounds))
            tl.store(new_weight + tail + 2 * (count - gap - 1) + 1, -float("inf"), near & (count - gap <= rounds))
        done += EDGES


@triton.jit(do_not_specialize=["pieces", "extra"])
def move_values_kernel(
    plan: tl.tensor, pieces: tl.tensor, extra: tl.tensor, values: tl.tensor, out: tl.tensor, HEADS: tl.constexpr,
    PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """out[slot + extra · row] = values[slot], both × HEADS. A program owns PIECES pairs of a piece and a head."""
    row, start, length, _, head = read_heads(plan, pieces, HEADS, PIECES)
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live, at = step < length[:, None], (start[:, None] + step).to(tl.int64) * HEADS + head[:, None]
        tl.store(out + at + (extra * row * HEADS)[:, None], tl.load(values + at, live), live)
        done += EDGES


def rings(nodes: int, key: int, batch: Tensor | None, like: Tensor) -> tuple[Tensor, ...]:
    rank = like.new_empty(nodes, dtype=torch.int64)
    tiles.over_values(rank_kernel, nodes, rank, nodes, key, None if batch is None else batch.contiguous())
    found = tuple(like.new_empty(nodes, dtype=torch.int32) for _ in range(4))
    tiles.over_values(ring_kernel, nodes, *rank.sort(), nodes, *found)
    return found


def merge(
    incoming: CSR, outgoing: CSR, weight: Tensor, ring: Tensor, place: Tensor, first: Tensor,
    size: Tensor, rounds: int, fraction: float,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:  # fmt: skip
    nodes, added = incoming.rows, 2 * rounds * incoming.rows
    col, new_weight, out_eid = (like.new_empty(incoming.edges + added) for like in (ring, weight, ring))
    out_col = None if outgoing.col is incoming.col else torch.empty_like(col)
    layout = place, first, size, rounds
    tiles.over_values(
        candidate_kernel, added, incoming.ptr, outgoing.ptr, nodes, ring, *layout, tiles.float_bits(fraction),
        col, new_weight, out_col, out_eid,
    )  # fmt: skip
    tiles.over_pieces(merge_kernel, incoming, *incoming[:2], None, weight, *layout, col, None, new_weight)
    tiles.over_pieces(merge_kernel, outgoing, *outgoing[:3], None, *layout, out_col, out_eid, None)
    return col, new_weight, out_col, out_eid


def merge_values(csr: CSR, extra: int, values: Tensor, fill: float | Tensor) -> Tensor:
    out = values.new_empty(csr.edges + extra * csr.rows, *values.shape[1:]).fill_(fill)
    tiles.over_heads(move_values_kernel, csr, out.numel() // len(out), extra, values, out)
    return out
