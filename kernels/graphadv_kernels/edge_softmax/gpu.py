"""The edge softmax in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.edge_softmax.reference import EXPONENT_LIMIT
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import edge_ids, read_heads, store_sum


@triton.jit(do_not_specialize=["pieces"])
def edge_softmax_kernel(
    plan: tl.tensor, pieces: tl.tensor, eid: tl.tensor, scores: tl.tensor, weight: tl.tensor, tops: tl.tensor,
    totals: tl.tensor, partials: tl.tensor, out: tl.tensor, PHASE: tl.constexpr, LIMIT: tl.constexpr,
    HEADS: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """Phase 0 finds each row's top score, phase 1 its sum, and phase 2 writes the attention.

    A program owns PIECES pairs of a piece and a head. Split rows are joined between the phases.
    """
    row, start, length, partial, head = read_heads(plan, pieces, HEADS, PIECES)
    node, used = row * HEADS + head, row >= 0
    REAL: tl.constexpr = scores.dtype.element_ty
    NOTHING: tl.constexpr = -float("inf")
    found = tl.full((PIECES, EDGES), NOTHING if PHASE == 0 else 0.0, REAL)
    if PHASE > 0:
        top = tl.load(tops + node, used, other=0)
        top = tl.where(top == NOTHING, 0, top)
    if PHASE == 2:
        total = tl.load(totals + node, used, other=0)
        inverse = tl.where(total == 0, 0, 1 / tl.where(total == 0, 1, total))

    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live, slot = step < length[:, None], start[:, None] + step
        edge = edge_ids(eid, slot, live)
        score, strength = tl.load(scores + edge * HEADS + head[:, None], live, other=NOTHING), live.to(REAL)
        if weight is not None:
            strength = tl.load(weight + edge, live, other=0)
        if PHASE == 0:
            found = tl.maximum(found, tl.where(strength != 0, score, NOTHING))
        else:
            gap = score - top[:, None]
            term = tl.exp(tl.where(gap > LIMIT, LIMIT, gap))
            if PHASE == 1:
                found += term * strength
            else:
                tl.store(out + edge * HEADS + head[:, None], term * inverse[:, None], live)
        done += EDGES
    if PHASE == 0:
        store_sum(tops, partials, row, partial, HEADS, head, tl.max(found, 1), used)
    if PHASE == 1:
        store_sum(totals, partials, row, partial, HEADS, head, tl.sum(found, 1), used)


def fill_factors(csr: CSR, scores: Tensor, weight: Tensor | None, out: Tensor) -> None:
    heads = scores.shape[1]
    sums = scores.new_empty(csr.rows, heads), scores.new_empty(csr.rows, heads)
    partials = tiles.scratch(csr, scores, heads)
    for phase in range(3):
        arguments = csr.eid, scores, weight, *sums, partials, out, phase, EXPONENT_LIMIT
        tiles.over_heads(edge_softmax_kernel, csr, heads, *arguments)
        if phase < 2:
            tiles.join(csr, partials, sums[phase], maximum=phase == 0)
