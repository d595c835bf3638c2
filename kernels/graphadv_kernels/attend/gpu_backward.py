"""Attention's gradients in Triton. The formulas are in `operator.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.attend.gpu_edges import (
    VARYING,
    common_arguments,
    read_pieces,
    read_step,
    read_terms,
    score_and_slope,
)
from graphadv_kernels.attend.operator import Form, Operands
from graphadv_kernels.edge_softmax.reference import EXPONENT_LIMIT
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.row_tiles import join_all, load_rows, over_rows, scratch_for, store_rows, store_total
from graphadv_kernels.runtime.tiles import number, piece_count
from graphadv_kernels.runtime.triton_driver import next_power_of_2


@triton.jit(do_not_specialize=VARYING)
def attend_by_source_kernel(
    plan: tl.tensor, pieces: tl.tensor, ptr: tl.tensor, col: tl.tensor, eid: tl.tensor, edges: tl.tensor,
    loops: tl.tensor, factor_bits: tl.tensor, value: tl.tensor, source: tl.tensor, target: tl.tensor,
    vector: tl.tensor, edge: tl.tensor, weight: tl.tensor, keep: tl.tensor, grad: tl.tensor, softmax: tl.tensor,
    expected: tl.tensor, dvalue: tl.tensor, value_partials: tl.tensor, dsource: tl.tensor,
    source_partials: tl.tensor, dedge: tl.tensor, dweights: tl.tensor, dkeep: tl.tensor, dscore: tl.tensor,
    LIMIT: tl.constexpr, DOT: tl.constexpr, TERM: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr,
    FEATURES: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """The walk over outgoing edges. `expected` is ⟨g, out⟩, and `dweights` is edges × heads."""
    REAL: tl.constexpr = softmax.dtype.element_ty
    row, start, length, partial, head, leads = read_pieces(plan, pieces, ptr, loops, HEADS, PIECES)
    feature, factor = tl.arange(0, FEATURES)[None, None, :], number(factor_bits, REAL)
    term, along = read_terms(vector, head, TERM, FEATURES, REAL)
    node, used = (row * HEADS + head)[:, None], row[:, None] >= 0
    own_value = load_rows(value, node, used, feature, WIDTH, REAL)
    own_source = own_value if source is None else load_rows(source, node, used, term, TERM, REAL)
    to_value = tl.zeros((PIECES, EDGES, FEATURES), REAL)
    to_source = tl.zeros((PIECES, EDGES, 1 if TERM == 1 else FEATURES), REAL)

    done, longest = 0, tl.max(length + leads)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :] - leads[:, None]
        i, index, strength, live, counts = read_step(col, eid, weight, edges, loops, row, start, length, step, REAL)
        other, at, message, sent = i * HEADS + head[:, None], index * HEADS + head[:, None], own_value, own_source
        if edge is not None:
            extra = load_rows(edge, at, live, term, TERM, REAL)
            sent += extra
            if DOT:
                message += extra
        score, slope = score_and_slope(sent, load_rows(target, other, live, term, TERM, REAL), along, factor, DOT)
        gap = score - tl.load(softmax + other + i * HEADS, live, other=0)
        p = tl.exp(tl.where(gap > LIMIT, LIMIT, gap)) * tl.load(softmax + other + (i + 1) * HEADS, live, other=0)
        g = load_rows(grad, other, live, feature, WIDTH, REAL)
        share, agreement = p * strength, tl.sum(g * message, 2)
        if keep is not None:
            if dkeep is not None:
                tl.store(dkeep + at, share * agreement, live)
            kept = tl.load(keep + at, live, other=0)
            share, agreement = share * kept, agreement * kept
        dw = p * (agreement - tl.load(expected + other, live, other=0))
        dmessage, dsent = g * share[:, :, None], slope * (dw * strength)[:, :, None]
        if source is None:
            to_value += dmessage + dsent
        else:
            to_value, to_source = to_value + dmessage, to_source + dsent
        if dscore is not None:
            tl.store(dscore + at, dw * strength, live)
        if dedge is not None:
            store_rows(dedge, at, live, term, TERM, dsent + dmessage if DOT else dsent)
        if dweights is not None:
            tl.store(dweights + at, tl.where(counts, dw, 0), live & (step >= 0))
        done += EDGES

    heads = head[:, None, None]
    store_total(dvalue, value_partials, row, partial, HEADS * WIDTH, heads * WIDTH + feature, feature < WIDTH, to_value)
    if source is not None:
        store_total(dsource, source_partials, row, partial, HEADS * TERM, heads * TERM + term, term < TERM, to_source)


@triton.jit(do_not_specialize=VARYING)
def attend_by_target_kernel(
    plan: tl.tensor, pieces: tl.tensor, ptr: tl.tensor, col: tl.tensor, eid: tl.tensor, edges: tl.tensor,
    loops: tl.tensor, factor_bits: tl.tensor, source: tl.tensor, target: tl.tensor, vector: tl.tensor,
    edge: tl.tensor, dscore: tl.tensor, dtarget: tl.tensor, partials: tl.tensor, dvectors: tl.tensor,
    DOT: tl.constexpr, TERM: tl.constexpr, HEADS: tl.constexpr, FEATURES: tl.constexpr, PIECES: tl.constexpr,
    EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """The walk over incoming edges. `dvectors` takes each piece's part of the vector's gradient."""
    REAL: tl.constexpr = dscore.dtype.element_ty
    row, start, length, partial, head, leads = read_pieces(plan, pieces, ptr, loops, HEADS, PIECES)
    term, along = read_terms(vector, head, TERM, FEATURES, REAL)
    factor = number(factor_bits, REAL)
    received = load_rows(target, (row * HEADS + head)[:, None], row[:, None] >= 0, term, TERM, REAL)
    to_target, to_vector = tl.zeros((PIECES, EDGES, FEATURES), REAL), tl.zeros((PIECES, EDGES, FEATURES), REAL)

    done, longest = 0, tl.max(length + leads)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :] - leads[:, None]
        other, index, _, live, _ = read_step(col, eid, None, edges, loops, row, start, length, step, REAL)
        other, at = other * HEADS + head[:, None], index * HEADS + head[:, None]
        sent = load_rows(source, other, live, term, TERM, REAL)
        if edge is not None:
            sent += load_rows(edge, at, live, term, TERM, REAL)
        ds = tl.load(dscore + at, live, other=0)[:, :, None]
        if DOT:
            to_target += ds * factor * sent
        else:
            z = sent + received
            dz = tl.where(z > 0, ds, ds * factor)
            to_target, to_vector = to_target + dz * along, to_vector + dz * z
        done += EDGES

    column = head[:, None, None] * TERM + term
    store_total(dtarget, partials, row, partial, HEADS * TERM, column, term < TERM, to_target)
    if dvectors is not None:
        pair = (tl.program_id(0).to(tl.int64) * PIECES + tl.arange(0, PIECES))[:, None]
        store_rows(dvectors, pair, pair // HEADS < pieces, term, TERM, tl.sum(to_vector, 1, keep_dims=True))


def source_gradients(
    outgoing: CSR, inputs: Operands, form: Form, grad: Tensor, exact: Tensor, softmax: Tensor, grads: Operands,
    dscore: Tensor | None,
) -> None:  # fmt: skip
    (_, heads, width), term = grad.shape, inputs.target.shape[2:].numel()
    value_partials, source_partials = scratch_for(outgoing, grads.value), scratch_for(outgoing, grads.source)
    dweights = None if grads.weight is None else exact.new_empty(outgoing.edges, heads)
    over_rows(
        attend_by_source_kernel, outgoing, heads, next_power_of_2(width), *common_arguments(outgoing, form),
        *inputs, grad, softmax, (grad * exact).sum(2), grads.value, value_partials, grads.source, source_partials,
        grads.edge, dweights, grads.keep, dscore, EXPONENT_LIMIT, form.score == "dot", term, width,
    )  # fmt: skip
    join_all(outgoing, (value_partials, grads.value), (source_partials, grads.source))
    if dweights is not None:
        torch.sum(dweights, 1, out=grads.weight)


def target_gradients(incoming: CSR, inputs: Operands, form: Form, dscore: Tensor, grads: Operands) -> None:
    source, partials = inputs.value if inputs.source is None else inputs.source, scratch_for(incoming, grads.target)
    heads, term = source.shape[1], source.shape[2:].numel()
    parts = None if grads.vector is None else dscore.new_empty(piece_count(incoming), heads, term)
    over_rows(
        attend_by_target_kernel, incoming, heads, next_power_of_2(term), *common_arguments(incoming, form),
        source, inputs.target, inputs.vector, inputs.edge, dscore, grads.target, partials, parts,
        form.score == "dot", term,
    )  # fmt: skip
    join_all(incoming, (partials, grads.target))
    if parts is not None:
        torch.sum(parts, 0, out=grads.vector)
