"""Attention in Numba. A task owns a range of rows, and `group` heads of a row are one vector."""

# mypy: disable-error-code="valid-type"

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.attend.operator import Form, Operands
from graphadv_kernels.edge_softmax.reference import EXPONENT_LIMIT
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.heads import head_totals, over_heads, zero_heads
from graphadv_kernels.runtime.launcher import Int32s, Reals, Stored, device_function, kernel, task_count
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.rows import edges_ahead, head_group
from graphadv_kernels.runtime.tasks import task_range, task_rows
from graphadv_kernels.runtime.vectors import exp, given, load_like, magnitude, prefetch, store, total, where


def _constants(dtype: torch.dtype, width: int, heads: int, score: str) -> tuple[Any, ...]:
    """One; the heads in a vector; a term's width and pointer type; the edges to prefetch ahead."""
    one, group = (np.float64 if dtype == torch.float64 else np.float32)(1), head_group(heads, width)
    term = (1, Reals) if score == "additive" else (width, Stored)
    return one, group, *term, edges_ahead(group * width, dtype)


@device_function
def _edge(col: Any, eid: Any, weight: Any, slot: int, start: int, row: int, loop: int, one: Any) -> tuple:
    """A slot's other end, edge and weight. The slot before `start` is the added loop, edge `loop` or -1."""
    if slot < start:
        return row, loop, one
    other, edge = np.int64(col[slot]), np.int64(eid[slot]) if given(eid) else slot
    strength = weight[edge] if given(weight) else one
    return other, edge, where((other == row) & (loop >= 0), one - one, strength)


@device_function
def _score(dot: bool, sent: Any, received: Any, vector: Any, factor: float) -> tuple[Any, Any]:
    """Each head's score, and its derivative in `sent`."""
    if dot:
        slope = received * factor
        return head_totals(sent * slope), slope
    z = sent + received
    slope = where(z > 0, vector, vector * factor)
    return head_totals(z * slope), slope


@kernel
def _forward(dtype: torch.dtype, width: int, heads: int, score: str, shared: bool) -> Callable[..., None]:
    """An online softmax: the sums are scaled down whenever the top score rises."""
    one, group, term, Terms, ahead = _constants(dtype, width, heads, score)
    dot, learned, lowest = score == "dot", score == "gatv2", np.finfo(type(one)).min
    values, terms = group * width, group * term

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, loops: int, factor: float,
        value: Stored, source: Terms, target: Terms, vector: Reals, edge: Terms, weight: Reals, keep: Reals,
        out: Stored, exact: Reals, softmax: Reals,
    ) -> None:  # fmt: skip
        wide, narrow = zero_heads(weight, width, group), zero_heads(weight, term, group)
        each, edges = zero_heads(weight, 1, group), np.int64(ptr[rows])
        first, stop = task_rows(ptr, rows, task, tasks)
        for head in range(0, heads, group):
            along = load_like(vector, head * term, narrow) if learned else narrow + one
            for row in range(first, stop):
                node, start, loop = row * heads + head, np.int64(ptr[row]), edges + row if row < loops else -1
                received = load_like(target, node * term, narrow)
                top, mass, summed = each + lowest, each, wide
                for slot in range(start - (loop >= 0), np.int64(ptr[row + 1])):
                    if slot + ahead < edges:
                        later = col[slot + ahead] * heads + head
                        prefetch(value, later * width, values)
                        if not shared:
                            prefetch(source, later * term, terms)
                        if given(eid):
                            prefetch(weight if given(weight) else softmax, eid[slot + ahead] * given(weight), 1)
                            if given(edge):
                                prefetch(edge, (eid[slot + ahead] * heads + head) * term, terms)
                            if given(keep):
                                prefetch(keep, eid[slot + ahead] * heads + head, group)
                    other, at, strength = _edge(col, eid, weight, slot, start, row, loop, one)
                    other, at = other * heads + head, at * heads + head
                    message = load_like(value, other * width, wide)
                    sent = message if shared else load_like(source, other * term, narrow)
                    if given(edge):
                        extra = load_like(edge, at * term, narrow)
                        sent += extra
                        if dot:
                            message += extra
                    s = where(each + strength == 0, -np.inf, _score(dot, sent, received, along, factor)[0])
                    rises, small = s > top, exp(0 - magnitude(s - top))
                    share, decay = where(rises, one, small) * strength, where(rises, small, one)
                    top, mass = where(rises, s, top), mass * decay + share
                    if given(keep):
                        share = share * load_like(keep, at, each)
                    summed = summed * over_heads(decay, wide) + message * over_heads(share, wide)
                inverse = where(mass == 0, each, one / mass)
                summed = summed * over_heads(inverse, wide)
                store(out, node * width, summed)
                store(exact, node * width, summed)
                store(softmax, 2 * row * heads + head, top)
                store(softmax, (2 * row + 1) * heads + head, inverse)

    return body


@kernel
def _summaries(dtype: torch.dtype, width: int, heads: int, additive: bool) -> Callable[..., None]:
    """What an edge needs of its target, side by side: top, inverse, ⟨g, out⟩ and an additive term."""
    group = head_group(heads, width)

    def body(
        task: int, tasks: int, rows: int, grad: Stored, exact: Reals, softmax: Reals, target: Reals, summary: Reals
    ) -> None:
        wide, each = zero_heads(exact, width, group), zero_heads(exact, 1, group)
        for row in range(*task_range(rows, task, tasks)):
            for head in range(0, heads, group):
                node, at = row * heads + head, 4 * row * heads + head
                product = load_like(grad, node * width, wide) * load_like(exact, node * width, wide)
                store(summary, at, load_like(softmax, 2 * row * heads + head, each))
                store(summary, at + heads, load_like(softmax, (2 * row + 1) * heads + head, each))
                store(summary, at + 2 * heads, head_totals(product))
                if additive:
                    store(summary, at + 3 * heads, load_like(target, node, each))

    return body


@kernel
def _by_source(dtype: torch.dtype, width: int, heads: int, score: str, shared: bool) -> Callable[..., None]:
    one, group, term, Terms, ahead = _constants(dtype, width, heads, score)
    dot, learned, additive, limit = score == "dot", score == "gatv2", score == "additive", EXPONENT_LIMIT
    values, summaries = group * width, 4 * heads

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, loops: int, factor: float,
        value: Stored, source: Terms, target: Terms, vector: Reals, edge: Terms, weight: Reals, keep: Reals,
        grad: Stored, summary: Reals, dvalue: Stored, dsource: Terms, dedge: Terms, dweight: Reals, dkeep: Reals,
        dscore: Reals,
    ) -> None:  # fmt: skip
        wide, narrow = zero_heads(weight, width, group), zero_heads(weight, term, group)
        each, edges = zero_heads(weight, 1, group), np.int64(ptr[rows])
        first, stop = task_rows(ptr, rows, task, tasks)
        for head in range(0, heads, group):
            along = load_like(vector, head * term, narrow) if learned else narrow + one
            for row in range(first, stop):
                node, start, loop = row * heads + head, np.int64(ptr[row]), edges + row if row < loops else -1
                to_value, to_source = wide, narrow
                for slot in range(start - (loop >= 0), np.int64(ptr[row + 1])):
                    if slot + ahead < edges:
                        later = col[slot + ahead] * heads + head
                        prefetch(grad, later * width, values)
                        prefetch(summary, col[slot + ahead] * summaries, summaries)
                        if not additive:
                            prefetch(target, later * width, values)
                        if given(eid):
                            later = eid[slot + ahead]
                            if given(weight):
                                prefetch(weight, later, 1)
                            if given(dscore):
                                prefetch(dscore, later * heads + head, group)
                    other, index, strength = _edge(col, eid, weight, slot, start, row, loop, one)
                    at, known = index * heads + head, other * summaries + head
                    g = load_like(grad, (other * heads + head) * width, wide)
                    message = load_like(value, node * width, wide)
                    sent = message if shared else load_like(source, node * term, narrow)
                    if additive:
                        received = load_like(summary, known + 3 * heads, narrow)
                    else:
                        received = load_like(target, (other * heads + head) * term, narrow)
                    if given(edge):
                        extra = load_like(edge, at * term, narrow)
                        sent += extra
                        if dot:
                            message += extra
                    s, slope = _score(dot, sent, received, along, factor)
                    gap = s - load_like(summary, known, each)
                    p = exp(where(gap > limit, limit, gap)) * load_like(summary, known + heads, each)
                    share, agreement = p * strength, head_totals(g * message)
                    if given(keep):
                        if given(dkeep):
                            store(dkeep, at, share * agreement)
                        kept = load_like(keep, at, each)
                        share, agreement = share * kept, agreement * kept
                    dw = p * (agreement - load_like(summary, known + 2 * heads, each))
                    dmessage, dsent = g * over_heads(share, wide), slope * over_heads(dw * strength, narrow)
                    to_value, to_source = to_value + dmessage, to_source + dsent
                    if given(dscore):
                        store(dscore, at, dw * strength)
                    if given(dedge):
                        store(dedge, at * term, dsent + dmessage if dot else dsent)
                    if given(dweight) and slot >= start:
                        found = where((other == row) & (loop >= 0), one - one, total(dw))
                        dweight[index] = dweight[index] + found if head else found
                if shared:
                    store(dvalue, node * width, to_value + to_source)
                else:
                    store(dvalue, node * width, to_value)
                    store(dsource, node * term, to_source)

    return body


@kernel
def _by_target(dtype: torch.dtype, term: int, heads: int, score: str) -> Callable[..., None]:
    """Each task writes its own part of the vector's gradient."""
    one, group, _, _, ahead = _constants(dtype, term, heads, score)
    dot, learned, terms = score == "dot", score == "gatv2", group * term

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, loops: int, factor: float,
        source: Stored, target: Stored, vector: Reals, edge: Stored, dscore: Reals, dtarget: Stored, dvectors: Reals,
    ) -> None:  # fmt: skip
        narrow, each, edges = zero_heads(dscore, term, group), zero_heads(dscore, 1, group), np.int64(ptr[rows])
        first, stop = task_rows(ptr, rows, task, tasks)
        for head in range(0, heads, group):
            along, to_vector = load_like(vector, head * term, narrow) if learned else narrow + one, narrow
            for row in range(first, stop):
                node, start, loop = row * heads + head, np.int64(ptr[row]), edges + row if row < loops else -1
                received, to_target = load_like(target, node * term, narrow), narrow
                for slot in range(start - (loop >= 0), np.int64(ptr[row + 1])):
                    if slot + ahead < edges:
                        prefetch(source, (col[slot + ahead] * heads + head) * term, terms)
                        if given(eid):
                            prefetch(dscore, eid[slot + ahead] * heads + head, group)
                    other, at, _ = _edge(col, eid, dscore, slot, start, row, loop, one)
                    at = at * heads + head
                    sent = load_like(source, (other * heads + head) * term, narrow)
                    if given(edge):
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


def _tasks(csr: CSR, x: Tensor) -> int:
    return task_count((csr.edges + 3 * csr.rows) * (x.shape[1:].numel() // 4 + 8))


def forward(incoming: CSR, inputs: Operands, form: Form, out: Tensor, exact: Tensor, softmax: Tensor) -> None:
    rows, heads, width = out.shape
    _forward(out.dtype, width, heads, form.score, inputs.source is None)(
        _tasks(incoming, out), *incoming[:3], rows, form.loops, form.factor, *inputs, out, exact, softmax
    )


def source_gradients(
    outgoing: CSR, inputs: Operands, form: Form, grad: Tensor, exact: Tensor, softmax: Tensor, grads: Operands,
    dscore: Tensor | None,
) -> None:  # fmt: skip
    rows, heads, width = grad.shape
    summary = empty((rows, 4, heads), exact)
    _summaries(grad.dtype, width, heads, form.score == "additive")(
        task_count(grad.numel() // 8), rows, grad, exact, softmax, inputs.target, summary
    )
    _by_source(grad.dtype, width, heads, form.score, inputs.source is None)(
        _tasks(outgoing, grad), *outgoing[:3], outgoing.rows, form.loops, form.factor, *inputs, grad, summary,
        *grads[:2], *grads[4:], dscore,
    )  # fmt: skip


def target_gradients(incoming: CSR, inputs: Operands, form: Form, dscore: Tensor, grads: Operands) -> None:
    source, tasks = inputs.value if inputs.source is None else inputs.source, _tasks(incoming, inputs.target)
    parts = None if grads.vector is None else empty((tasks, *grads.vector.shape), dscore)
    _by_target(source.dtype, source.shape[2:].numel(), source.shape[1], form.score)(
        tasks, *incoming[:3], incoming.rows, form.loops, form.factor, source, inputs.target, inputs.vector,
        inputs.edge, dscore, grads.target, parts,
    )  # fmt: skip
    if parts is not None:
        torch.sum(parts, 0, out=grads.vector)
