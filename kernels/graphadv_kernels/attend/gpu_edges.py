"""What attention's Triton kernels share. A program owns PIECES pairs of a piece and a head."""

from typing import Any

import triton
import triton.language as tl

from graphadv_kernels.attend.operator import Form
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.row_tiles import read_edges
from graphadv_kernels.runtime.tiles import float_bits, read_heads

VARYING = ["pieces", "edges", "loops", "factor_bits"]


def common_arguments(csr: CSR, form: Form) -> tuple[Any, ...]:
    """Each kernel's arguments from `ptr` to `factor_bits`."""
    return *csr[:3], csr.edges, form.loops, float_bits(form.factor)


@triton.jit
def read_pieces(
    plan: tl.tensor, pieces: tl.tensor, ptr: tl.tensor, loops: tl.tensor, HEADS: tl.constexpr, PIECES: tl.constexpr
) -> tuple:
    """`read_heads`, and 1 for a piece that also takes its row's added loop."""
    row, start, length, partial, head = read_heads(plan, pieces, HEADS, PIECES)
    looped = (row >= 0) & (row < loops)
    return row, start, length, partial, head, (looped & (start == tl.load(ptr + row, looped, other=0))).to(tl.int32)


@triton.jit
def read_step(
    col: tl.tensor, eid: tl.tensor, weight: tl.tensor, edges: tl.tensor, loops: tl.tensor, row: tl.tensor,
    start: tl.tensor, length: tl.tensor, step: tl.tensor, REAL: tl.constexpr,
) -> tuple:  # fmt: skip
    """`read_edges` with the added loop at step -1. Then which edges exist, and which of the graph's own count."""
    live, own = step < length[:, None], row[:, None]
    other, index, strength = read_edges(col, eid, weight, start[:, None] + step, live & (step >= 0), REAL)
    counts = (other != own) | (own >= loops)
    strength = tl.where(step < 0, 1, tl.where(counts, strength, 0))
    return tl.where(step < 0, own, other), tl.where(step < 0, edges + own, index), strength, live, counts


@triton.jit
def score_and_slope(
    sent: tl.tensor, received: tl.tensor, along: tl.tensor, factor: tl.tensor, DOT: tl.constexpr
) -> tuple:
    """Each edge's score, and its derivative in `sent`."""
    if DOT:
        z, slope = sent, received * factor
    else:
        z = sent + received
        slope = tl.where(z > 0, along, along * factor)
    return tl.sum(z * slope, 2), slope


@triton.jit
def read_terms(
    vector: tl.tensor, head: tl.tensor, TERM: tl.constexpr, FEATURES: tl.constexpr, REAL: tl.constexpr
) -> tuple:
    """The columns of a score's terms, and the heads' vectors, which are 1 if there are none."""
    term = tl.arange(0, 1 if TERM == 1 else FEATURES)[None, None, :]
    along = tl.full((1, 1, 1), 1, REAL)
    if vector is not None:
        along = tl.load(vector + head[:, None, None] * TERM + term, term < TERM, other=0)
    return term, along
