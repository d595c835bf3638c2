"""Attention in Triton: the forward pass. The backward pass is in `gpu_backward.py`."""

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.attend.gpu_backward import source_gradients, target_gradients
from graphadv_kernels.attend.gpu_edges import (
    VARYING,
    common_arguments,
    read_pieces,
    read_step,
    read_terms,
    score_and_slope,
)
from graphadv_kernels.attend.operator import Form, Operands
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.row_tiles import load_rows, over_rows, store_rows
from graphadv_kernels.runtime.tiles import number
from graphadv_kernels.runtime.triton_driver import next_power_of_2

__all__ = ["forward", "source_gradients", "target_gradients"]


@triton.jit(do_not_specialize=VARYING)
def attend_kernel(
    plan: tl.tensor, pieces: tl.tensor, ptr: tl.tensor, col: tl.tensor, eid: tl.tensor, edges: tl.tensor,
    loops: tl.tensor, factor_bits: tl.tensor, value: tl.tensor, source: tl.tensor, target: tl.tensor,
    vector: tl.tensor, edge: tl.tensor, weight: tl.tensor, keep: tl.tensor, out: tl.tensor, exact: tl.tensor,
    softmax: tl.tensor, partials: tl.tensor, partial_scores: tl.tensor, DOT: tl.constexpr, TERM: tl.constexpr,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, FEATURES: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each of the EDGES lanes of a piece runs an online softmax of its own, and they are merged at the end.

    A piece of a split row writes its own result, and log Σ w · exp(s) as its score. The row's
    result is attention over these, which is a second launch without `col` and `target`.
    """
    REAL: tl.constexpr = exact.dtype.element_ty
    row, start, length, partial, head, leads = read_pieces(plan, pieces, ptr, loops, HEADS, PIECES)
    feature, factor = tl.arange(0, FEATURES)[None, None, :], number(factor_bits, REAL)
    term, along = read_terms(vector, head, TERM, FEATURES, REAL)
    node, whole, received = (row * HEADS + head)[:, None], row[:, None] >= 0, tl.zeros((1, 1, 1), REAL)
    if target is not None:
        received = load_rows(target, node, whole, term, TERM, REAL)
    top, mass = tl.full((PIECES, EDGES), -float("inf"), REAL), tl.zeros((PIECES, EDGES), REAL)
    summed = tl.zeros((PIECES, EDGES, FEATURES), REAL)

    done, longest = 0, tl.max(length + leads)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :] - leads[:, None]
        other, index, strength, live, _ = read_step(col, eid, weight, edges, loops, row, start, length, step, REAL)
        other, at = other * HEADS + head[:, None], index * HEADS + head[:, None]
        message = load_rows(value, other, live, feature, WIDTH, REAL)
        sent = message if source is None else load_rows(source, other, live, term, TERM, REAL)
        if edge is not None:
            extra = load_rows(edge, at, live, term, TERM, REAL)
            sent += extra
            if DOT:
                message += extra
        score, _ = score_and_slope(sent, received, along, factor, DOT)
        score = tl.where(strength == 0, -float("inf"), score)
        before, top = top, tl.where(score > top, score, top)
        shift = tl.where(top == -float("inf"), 0, top)
        share, decay = tl.exp(score - shift) * strength, tl.exp(before - shift)
        mass = mass * decay + share
        if keep is not None:
            share *= tl.load(keep + at, live, other=0)
        summed = summed * decay[:, :, None] + message * share[:, :, None]
        done += EDGES

    highest = tl.max(top, 1, keep_dims=True)
    highest = tl.where(highest == -float("inf"), 0, highest)
    scales = tl.exp(top - highest)
    total = tl.sum(mass * scales, 1, keep_dims=True)
    divisor = tl.where(total == 0, 1, total)
    inverse = tl.where(total == 0, 0, 1 / divisor)
    result = tl.sum(summed * (scales * inverse)[:, :, None], 1, keep_dims=True)
    if col is not None:
        split, piece = partial[:, None] >= 0, (partial * HEADS + head)[:, None]
        store_rows(partials, piece, split, feature, WIDTH, result)
        tl.store(partial_scores + piece, tl.where(total == 0, -float("inf"), highest + tl.log(divisor)), split)
        whole &= partial[:, None] < 0
    store_rows(out, node, whole, feature, WIDTH, result)
    store_rows(exact, node, whole, feature, WIDTH, result)
    tl.store(softmax + node + row[:, None] * HEADS, highest, whole)
    tl.store(softmax + node + (row[:, None] + 1) * HEADS, inverse, whole)


def forward(incoming: CSR, inputs: Operands, form: Form, out: Tensor, exact: Tensor, softmax: Tensor) -> None:
    (_, heads, width), term = out.shape, inputs.target.shape[2:].numel()
    partials, scores = tiles.scratch(incoming, out, heads * width), tiles.scratch(incoming, out, heads)
    launch = attend_kernel, incoming, heads, next_power_of_2(width)
    outputs = out, exact, softmax, partials, scores
    over_rows(*launch, *common_arguments(incoming, form), *inputs, *outputs, form.score == "dot", term, width)
    pieces = incoming.ptr, None, None, 0, 0, tiles.float_bits(1), partials, scores, *[None] * 5
    over_rows(*launch, *pieces, *outputs, False, 1, width, joins=True)
