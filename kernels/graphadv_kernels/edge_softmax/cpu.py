"""The edge softmax in Numba."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.edge_softmax.reference import EXPONENT_LIMIT
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.launcher import Int32s, Reals, kernel, task_count
from graphadv_kernels.runtime.tasks import task_rows
from graphadv_kernels.runtime.vectors import given


@kernel
def _factors(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of targets: their maximum, their sum and their edges' attention."""
    real, limit = np.float64 if dtype == torch.float64 else np.float32, EXPONENT_LIMIT

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, heads: int,
        scores: Reals, weight: Reals, loops: Reals, on_edges: Reals, on_loops: Reals,
    ) -> None:  # fmt: skip
        nothing = real(-np.inf)
        for row in range(*task_rows(ptr, rows, task, tasks)):
            skipped = row if given(loops) else -1
            for head in range(heads):
                top = own = loops[row * heads + head] if given(loops) else nothing
                for slot in range(ptr[row], ptr[row + 1]):
                    edge = eid[slot] if given(eid) else slot
                    if col[slot] != skipped and (not given(weight) or weight[edge] > 0):
                        top = max(top, scores[edge * heads + head])
                top = real(0) if top == nothing else top
                own = math.exp(own - top)
                total = np.float64(own)
                for slot in range(ptr[row], ptr[row + 1]):
                    edge = eid[slot] if given(eid) else slot
                    gap = nothing if col[slot] == skipped else scores[edge * heads + head] - top
                    term = math.exp(real(limit) if gap > limit else gap)
                    on_edges[edge * heads + head] = term
                    total += term * weight[edge] if given(weight) else term
                inverse = real(0 if total == 0 else 1 / total)
                on_loops[row * heads + head] = own * inverse
                for slot in range(ptr[row], ptr[row + 1]):
                    on_edges[(eid[slot] if given(eid) else slot) * heads + head] *= inverse

    return body


def fill_factors(
    csr: CSR, scores: Tensor, weight: Tensor | None, loops: Tensor | None, on_edges: Tensor,
    on_loops: Tensor,
) -> None:  # fmt: skip
    _factors(scores.dtype)(
        task_count(16 * scores.numel()), *csr[:3], csr.rows, scores.shape[1], scores, weight, loops,
        on_edges, on_loops,
    )  # fmt: skip
