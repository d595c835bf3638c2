"""What attention's Numba kernels share.

A task owns a range of rows, and a group of heads is one vector. A row is taken CHUNK edges at a
time, in three short loops: scores, exponentials, sums. One long loop would wait on its own results,
and would spend a whole vector on the exponentials of one edge.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.edge_softmax.reference import EXPONENT_LIMIT
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.heads import head_totals, repeated
from graphadv_kernels.runtime.launcher import Reals, Stored, device_function, task_count
from graphadv_kernels.runtime.rows import edges_ahead, head_group
from graphadv_kernels.runtime.vectors import exp, given, load_like, padded, prefetch, store, where

CHUNK = 32


class Layout(NamedTuple):
    """A kernel's constants."""

    one: Any
    group: int  # heads in a vector
    term: int  # the width of a score's terms
    Terms: Any  # their pointer type
    step: int  # from one edge's scores to the next in a chunk
    block: int  # scores in a vector of exponentials
    ahead: int  # edges to prefetch ahead


def layout(dtype: torch.dtype, width: int, heads: int, score: str) -> Layout:
    one, group = (np.float64 if dtype == torch.float64 else np.float32)(1), head_group(heads, width)
    term, step = (1, Reals) if score == "additive" else (width, Stored), padded(group)
    return Layout(one, group, *term, step, max(step, 16), edges_ahead(group * width, dtype))


def tasks_for(csr: CSR, x: Tensor) -> int:
    return task_count((csr.edges + 3 * csr.rows) * (x.shape[1:].numel() // 4 + 8))


@device_function
def slots_of(ptr: Any, row: int, edges: Any, loops: int) -> tuple[Any, Any, Any]:
    """A row's range of slots, and the edge that is its added loop, or -1."""
    return np.int64(ptr[row]), np.int64(ptr[row + 1]), edges + row if row < loops else -1


@device_function
def edge_at(col: Any, eid: Any, slot: int, start: int, row: int, loop: int) -> tuple[Any, Any]:
    """A slot's other end and edge. The slot before `start` is the added loop, which is edge `loop`."""
    if slot < start:
        return row, loop
    return np.int64(col[slot]), np.int64(eid[slot]) if given(eid) else slot


@device_function
def weight_of(weight: Any, index: int, is_loop: bool, loop: int, one: Any) -> Any:
    """An edge's weight. An added loop has weight 1, and then the row's own loops have 0."""
    if is_loop and loop >= 0:
        return one if index == loop else one - one
    return weight[index] if given(weight) else one


@device_function
def prefetch_given(pointer: Any, offset: int, like: Any) -> None:
    if given(pointer):
        prefetch(pointer, offset, like)


@device_function
def score_and_slope(dot: bool, sent: Any, received: Any, vector: Any, factor: float) -> tuple[Any, Any]:
    """Each head's score, and its derivative in `sent`."""
    if dot:
        return head_totals(sent * received) * factor, received * factor
    z = sent + received
    slope = where(z > 0, vector, vector * factor)
    return head_totals(z * slope), slope


@device_function
def exponentiate(scores: Any, count: int, top: Any, many: Any, block: int) -> None:
    """scores = exp(scores - top), `block` at a time in a vector like `many`."""
    shift = repeated(top, many)
    for at in range(0, count, block):
        gap = load_like(scores, at, many) - shift
        store(scores, at, exp(where(gap > EXPONENT_LIMIT, EXPONENT_LIMIT, gap)))
