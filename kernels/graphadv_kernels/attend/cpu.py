"""Attention in Numba: the forward pass. The backward pass is in `cpu_backward.py`."""

# mypy: disable-error-code="valid-type"

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.attend.cpu_backward import source_gradients, target_gradients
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
from graphadv_kernels.runtime.heads import over_heads, zero_heads
from graphadv_kernels.runtime.launcher import Int32s, Reals, Stored, kernel
from graphadv_kernels.runtime.tasks import task_rows
from graphadv_kernels.runtime.vectors import exp, given, load_like, on_stack, prefetch, store, where

__all__ = ["forward", "source_gradients", "target_gradients"]


@kernel
def _forward(
    dtype: torch.dtype, width: int, heads: int, score: str, shared: bool, has_edge: bool
) -> Callable[..., None]:
    """An online softmax: after each chunk, the sums are scaled down by as much as the top score rose."""
    one, group, term, Terms, step, block, ahead = layout(dtype, width, heads, score)
    dot, learned, lowest, room = score == "dot", score == "gatv2", np.finfo(type(one)).min, CHUNK * step

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, loops: int, factor: float,
        value: Stored, source: Terms, target: Terms, vector: Reals, edge: Terms, weight: Reals, keep: Reals,
        out: Stored, exact: Reals, softmax: Reals,
    ) -> None:  # fmt: skip
        wide, narrow = zero_heads(one, width, group), zero_heads(one, term, group)
        single, each, many = zero_heads(one, 1, 1), zero_heads(one, 1, group), zero_heads(one, 1, block)
        edges = np.int64(ptr[rows])
        scores, strengths = on_stack(one, room), on_stack(one, CHUNK)
        others, indices = on_stack(edges, CHUNK), on_stack(edges, CHUNK)
        for head in range(0, heads, group):
            along = load_like(vector, head * term, narrow) if learned else narrow + one
            for row in range(*task_rows(ptr, rows, task, tasks)):
                start, stop, loop = slots_of(ptr, row, edges, loops)
                node = row * heads + head
                received, top, mass, summed = load_like(target, node * term, narrow), each + lowest, each, wide
                for begin in range(start - (loop >= 0), stop, CHUNK):
                    count, before = min(CHUNK, stop - begin), top
                    for k in range(count):
                        later = begin + k + ahead
                        if later < edges:
                            prefetch(value, (col[later] * heads + head) * width, wide)
                            if not shared:
                                prefetch(source, (col[later] * heads + head) * term, narrow)
                            if given(eid):
                                prefetch_given(weight, eid[later], single)
                                if has_edge:
                                    prefetch(edge, (eid[later] * heads + head) * term, narrow)
                                prefetch_given(keep, eid[later] * heads + head, each)
                        other, index = edge_at(col, eid, begin + k, start, row, loop)
                        strength = weight_of(weight, index, other == row, loop, one)
                        others[k], indices[k], strengths[k] = other * heads + head, index * heads + head, strength
                        sent = load_like(value if shared else source, others[k] * term, narrow)
                        if has_edge:
                            sent += load_like(edge, indices[k] * term, narrow)
                        s = score_and_slope(dot, sent, received, along, factor)[0]
                        s = where(each + strength == 0, -np.inf, s)
                        top = where(s > top, s, top)
                        store(scores, k * step, s)
                    exponentiate(scores, count * step, top, many, block)
                    if begin > start:
                        decay = exp(before - top)
                        mass, summed = mass * decay, summed * over_heads(decay, wide)
                    for k in range(count):
                        share = load_like(scores, k * step, each) * strengths[k]
                        message = load_like(value, others[k] * width, wide)
                        mass += share
                        if dot and has_edge:
                            message += load_like(edge, indices[k] * width, wide)
                        if given(keep):
                            share = share * load_like(keep, indices[k], each)
                        summed += message * over_heads(share, wide)
                inverse = where(mass == 0, each, one / mass)
                summed = summed * over_heads(inverse, wide)
                store(out, node * width, summed)
                store(exact, node * width, summed)
                store(softmax, 2 * row * heads + head, top)
                store(softmax, (2 * row + 1) * heads + head, inverse)

    return body


def forward(incoming: CSR, inputs: Operands, form: Form, out: Tensor, exact: Tensor, softmax: Tensor) -> None:
    rows, heads, width = out.shape
    _forward(out.dtype, width, heads, form.score, inputs.source is None, inputs.edge is not None)(
        tasks_for(incoming, out), *incoming[:3], rows, form.loops, form.factor, *inputs, out, exact, softmax
    )
