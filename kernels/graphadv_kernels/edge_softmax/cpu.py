"""The edge softmax in Numba."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.edge_softmax.reference import EXPONENT_LIMIT
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.launcher import Int32s, Reals, kernel, task_count
from graphadv_kernels.runtime.tasks import task_rows
from graphadv_kernels.runtime.vectors import BLOCK, exp, given, load, store, where, zeros

_RUN = 1024  # edges that are summed apart, so that a hub's sum keeps its precision


@kernel
def _factors(dtype: torch.dtype, width: int) -> Callable[..., None]:
    """A task owns a range of targets. It takes `width` heads at a time, and the last of them may overlap."""
    limit = EXPONENT_LIMIT

    def body(
        task: int, tasks: int, ptr: Int32s, eid: Int32s, rows: int, heads: int, scores: Reals, weight: Reals, out: Reals
    ) -> None:
        zero = zeros(scores, width)
        for row in range(*task_rows(ptr, rows, task, tasks)):
            start, end = ptr[row], ptr[row + 1]
            for first in range(0, heads, width):
                head, top, total = min(first, heads - width), zero - np.inf, zero
                for slot in range(start, end):
                    edge = eid[slot] if given(eid) else slot
                    if not given(weight) or weight[edge] != 0:
                        score = load(scores, edge * heads + head, width)
                        top = where(score > top, score, top)
                top = where(top == -np.inf, 0, top)
                for run in range(start, end, _RUN):
                    summed = zero
                    for slot in range(run, min(run + _RUN, end)):
                        edge = eid[slot] if given(eid) else slot
                        gap = load(scores, edge * heads + head, width) - top
                        term = exp(where(gap > limit, limit, gap))
                        store(out, edge * heads + head, term)
                        summed += term * weight[edge] if given(weight) else term
                    total += summed
                inverse = where(total == 0, 0, 1 / total)
                for slot in range(start, end):
                    at = (eid[slot] if given(eid) else slot) * heads + head
                    store(out, at, load(out, at, width) * inverse)

    return body


def fill_factors(csr: CSR, scores: Tensor, weight: Tensor | None, out: Tensor) -> None:
    heads = scores.shape[1]
    body = _factors(scores.dtype, min(max(heads, 1), BLOCK))
    body(task_count(8 * scores.numel()), csr.ptr, csr.eid, csr.rows, heads, scores, weight, out)
