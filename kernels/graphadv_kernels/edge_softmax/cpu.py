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
        task: int, tasks: int, ptr: Int32s, eid: Int32s, rows: int, heads: int, scores: Reals, weight: Reals, out: Reals
    ) -> None:
        nothing = real(-np.inf)
        for row in range(*task_rows(ptr, rows, task, tasks)):
            for head in range(heads):
                top, total = nothing, 0.0
                for slot in range(ptr[row], ptr[row + 1]):
                    edge = eid[slot] if given(eid) else slot
                    if not given(weight) or weight[edge] != 0:
                        top = max(top, scores[edge * heads + head])
                top = real(0) if top == nothing else top
                for slot in range(ptr[row], ptr[row + 1]):
                    edge = eid[slot] if given(eid) else slot
                    gap = scores[edge * heads + head] - top
                    term = math.exp(real(limit) if gap > limit else gap)
                    out[edge * heads + head] = term
                    total += term * weight[edge] if given(weight) else term
                inverse = real(0 if total == 0 else 1 / total)
                for slot in range(ptr[row], ptr[row + 1]):
                    out[(eid[slot] if given(eid) else slot) * heads + head] *= inverse

    return body


def fill_factors(csr: CSR, scores: Tensor, weight: Tensor | None, out: Tensor) -> None:
    tasks = task_count(16 * scores.numel())
    _factors(scores.dtype)(tasks, csr.ptr, csr.eid, csr.rows, scores.shape[1], scores, weight, out)
