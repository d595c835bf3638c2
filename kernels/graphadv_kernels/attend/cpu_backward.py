"""Attention's gradients in Numba. The formulas are in `operator.py`."""

# mypy: disable-error-code="valid-type"

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.attend.cpu_edges import (
    CHUNK,
    edge_at,
    exponentiate,
    layout,
    prefetch_given,
    score_and_slope,
    slots_of,
    tasks_for,
    weight_of,
)
from graphadv_kernels.attend.operator import Form, Operands
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.heads import head_totals, over_heads, zero_heads
from graphadv_kernels.runtime.launcher import Int32s, Reals, Stored, kernel, task_count
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.tasks import task_range, task_rows
from graphadv_kernels.runtime.vectors import given, load_like, on_stack, prefetch, store, total, where


@kernel
def _summaries(dtype: torch.dtype, width: int, heads: int) -> Callable[..., None]:
    """What an edge needs of its target, side by side: top, inverse, ⟨g, out⟩ and any additive term."""
    one, group, *_ = layout(dtype, width, heads, "additive")

    def body(
        task: int, tasks: int, rows: int, grad: Stored, exact: Reals, softmax: Reals, target: Reals, summary: Reals
    ) -> None:
        wide, each = zero_heads(one, width, group), zero_heads(one, 1, group)
        for row in range(*task_range(rows, task, tasks)):
            for head in range(0, heads, group):
                node, at = row * heads + head, 4 * row * heads + head
                product = load_like(grad, node * width, wide) * load_like(exact, node * width, wide)
                store(summary, at, load_like(softmax, 2 * row * heads + head, each))
                store(summary, at + heads, load_like(softmax, (2 * row + 1) * heads + head, each))
                store(summary, at + 2 * heads, head_totals(product))
                if given(target):
                    store(summary, at + 3 * heads, load_like(target, node, each))

    return body


@kernel
def _by_source(
    dtype: torch.dtype, width: int, heads: int, score: str, shared: bool, has_edge: bool
) -> Callable[..., None]:
    one, group, term, Terms, step, block, ahead = layout(dtype, width, heads, score)
    dot, learned, additive = score == "dot", score == "gatv2", score == "additive"
    room, summaries = CHUNK * step, 4 * heads
    stride, column = (summaries, 3 * heads) if additive else (heads * term, 0)  # of the targets' terms

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, loops: int, factor: float,
        value: Stored, source: Terms, target: Terms, vector: Reals, edge: Terms, weight: Reals, keep: Reals,
        grad: Stored, summary: Reals, dvalue: Stored, dsource: Terms, dedge: Terms, dweight: Reals, dkeep: Reals,
        dscore: Reals,
    ) -> None:  # fmt: skip
        wide, narrow = zero_heads(one, width, group), zero_heads(one, term, group)
        single, each, many = zero_heads(one, 1, 1), zero_heads(one, 1, group), zero_heads(one, 1, block)
        edges = np.int64(ptr[rows])
        scores, agreements = on_stack(one, room), on_stack(one, room)
        others, indices, terms = on_stack(edges, CHUNK), on_stack(edges, CHUNK), summary if additive else target
        for head in range(0, heads, group):
            along = load_like(vector, head * term, narrow) if learned else narrow + one
            for row in range(*task_rows(ptr, rows, task, tasks)):
                start, stop, loop = slots_of(ptr, row, edges, loops)
                node, to_value, to_source = row * heads + head, wide, narrow
                own_value = load_like(value, node * width, wide)
                own_source = own_value if shared else load_like(source, node * term, narrow)
                for begin in range(start - (loop >= 0), stop, CHUNK):
                    count = min(CHUNK, stop - begin)
                    for k in range(count):
                        later = begin + k + ahead
                        if later < edges:
                            prefetch(grad, (col[later] * heads + head) * width, wide)
                            prefetch(summary, col[later] * summaries, summaries)
                            if not additive:
                                prefetch(target, (col[later] * heads + head) * term, narrow)
                            if given(eid):
                                at = eid[later] * heads + head
                                prefetch_given(weight, eid[later], single)
                                prefetch_given(dweight, eid[later], single)
                                if has_edge:
                                    prefetch(edge, at * term, narrow)
                                prefetch_given(keep, at, each)
                                prefetch_given(dscore, at, each)
                        other, index = edge_at(col, eid, begin + k, start, row, loop)
                        others[k], indices[k], message, sent = other, index, own_value, own_source
                        if has_edge:
                            extra = load_like(edge, (index * heads + head) * term, narrow)
                            sent += extra
                            if dot:
                                message += extra
                        received = load_like(terms, other * stride + column + head * term, narrow)
                        s = score_and_slope(dot, sent, received, along, factor)[0]
                        g = load_like(grad, (other * heads + head) * width, wide)
                        store(scores, k * step, s - load_like(summary, other * summaries + head, each))
                        store(agreements, k * step, head_totals(g * message))
                    exponentiate(scores, count * step, each, many, block)
                    for k in range(count):
                        other, index, sent = others[k], indices[k], own_source
                        known, at = other * summaries + head, index * heads + head
                        strength = weight_of(weight, index, other == row, loop, one)
                        p = load_like(scores, k * step, each) * load_like(summary, known + heads, each)
                        share, agreement = p * strength, load_like(agreements, k * step, each)
                        if given(keep):
                            if given(dkeep):
                                store(dkeep, at, share * agreement)
                            kept = load_like(keep, at, each)
                            share, agreement = share * kept, agreement * kept
                        if has_edge:
                            sent += load_like(edge, at * term, narrow)
                        received = load_like(terms, other * stride + column + head * term, narrow)
                        slope = score_and_slope(dot, sent, received, along, factor)[1]
                        dw = p * (agreement - load_like(summary, known + 2 * heads, each))
                        dmessage = load_like(grad, (other * heads + head) * width, wide) * over_heads(share, wide)
                        dsent = slope * over_heads(dw * strength, narrow)
                        to_value, to_source = to_value + dmessage, to_source + dsent
                        if given(dscore):
                            store(dscore, at, dw * strength)
                        if has_edge and given(dedge):
                            store(dedge, at * term, dsent + dmessage if dot else dsent)
                        if given(dweight) and index < edges:
                            found = one - one if other == row and loop >= 0 else total(dw)
                            dweight[index] = dweight[index] + found if head else found
                if shared:
                    store(dvalue, node * width, to_value + to_source)
                else:
                    store(dvalue, node * width, to_value)
                    store(dsource, node * term, to_source)

    return body


@kernel
def _by_target(dtype: torch.dtype, term: int, heads: int, score: str, has_edge: bool) -> Callable[..., None]:
    """Each task writes its own part of the vector's gradient."""
    one, group, *_, ahead = layout(dtype, term, heads, score)
    dot, learned = score == "dot", score == "gatv2"

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, loops: int, factor: float,
        source: Stored, target: Stored, vector: Reals, edge: Stored, dscore: Reals, dtarget: Stored, dvectors: Reals,
    ) -> None:  # fmt: skip
        narrow, each, edges = zero_heads(one, term, group), zero_heads(one, 1, group), np.int64(ptr[rows])
        for head in range(0, heads, group):
            along, to_vector = load_like(vector, head * term, narrow) if learned else narrow + one, narrow
            for row in range(*task_rows(ptr, rows, task, tasks)):
                start, stop, loop = slots_of(ptr, row, edges, loops)
                node = row * heads + head
                received, to_target = load_like(target, node * term, narrow), narrow
                for slot in range(start - (loop >= 0), stop):
                    if slot + ahead < edges:
                        prefetch(source, (col[slot + ahead] * heads + head) * term, narrow)
                        if given(eid):
                            prefetch(dscore, eid[slot + ahead] * heads + head, each)
                            if has_edge:
                                prefetch(edge, (eid[slot + ahead] * heads + head) * term, narrow)
                    other, index = edge_at(col, eid, slot, start, row, loop)
                    sent, at = load_like(source, (other * heads + head) * term, narrow), index * heads + head
                    if has_edge:
                        sent += load_like(edge, at * term, narrow)
                    ds = over_heads(load_like(dscore, at, each), narrow)
                    if dot:
                        to_target += ds * sent
                    else:
                        z = sent + received
                        dz = where(z > 0, ds, ds * factor)
                        to_target, to_vector = to_target + dz, to_vector + dz * z
                store(dtarget, node * term, to_target * factor if dot else to_target * along)
            if learned:
                store(dvectors, (task * heads + head) * term, to_vector)

    return body


def source_gradients(
    outgoing: CSR, inputs: Operands, form: Form, grad: Tensor, exact: Tensor, softmax: Tensor, grads: Operands,
    dscore: Tensor | None,
) -> None:  # fmt: skip
    rows, heads, width = grad.shape
    summary, terms = empty((rows, 4, heads), exact), inputs.target if form.score == "additive" else None
    _summaries(grad.dtype, width, heads)(task_count(grad.numel() // 8), rows, grad, exact, softmax, terms, summary)
    _by_source(grad.dtype, width, heads, form.score, inputs.source is None, inputs.edge is not None)(
        tasks_for(outgoing, grad), *outgoing[:3], outgoing.rows, form.loops, form.factor, *inputs, grad, summary,
        grads.value, grads.source, grads.edge, grads.weight, grads.keep, dscore,
    )  # fmt: skip


def target_gradients(incoming: CSR, inputs: Operands, form: Form, dscore: Tensor, grads: Operands) -> None:
    source, tasks = inputs.value if inputs.source is None else inputs.source, tasks_for(incoming, inputs.target)
    parts = None if grads.vector is None else empty((tasks, *grads.vector.shape), dscore)
    _by_target(source.dtype, source.shape[2:].numel(), source.shape[1], form.score, inputs.edge is not None)(
        tasks, *incoming[:3], incoming.rows, form.loops, form.factor, source, inputs.target, inputs.vector,
        inputs.edge, dscore, grads.target, parts,
    )  # fmt: skip
    if parts is not None:
        torch.sum(parts, 0, out=grads.vector)
