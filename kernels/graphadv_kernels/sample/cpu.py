"""Neighbour sampling in Numba."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.launcher import Int32s, Reals, kernel, task_count
from graphadv_kernels.runtime.noise import mix
from graphadv_kernels.runtime.tasks import task_rows


@kernel
def _draw(dtype: torch.dtype) -> Callable[..., None]:
    """See `reference.draw`. A task owns a range of the frontier.

    It finds all of its slots before it reads any, so that the reads' cache misses overlap.
    """

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, weight: Reals, frontier: Int32s, rows: int, starts: Int32s,
        first: int, local: Int32s, key: int, slot: Int32s, source: Int32s, target: Int32s, unseen: Int32s,
        scaled: Reals,
    ) -> None:  # fmt: skip
        low, high = task_rows(starts, rows, task, tasks)
        for row in range(low, high):
            node, at, count = np.int64(frontier[row]), starts[row], starts[row + 1] - starts[row]
            degree = np.int64(ptr[node + 1] - ptr[node])
            start = (degree * mix(mix(node ^ key))) >> 32
            for rank in range(count):
                slot[at + rank] = ptr[node] + (rank if count == degree else (start + rank * degree) // count)
                target[at + rank], scaled[at + rank] = first + row, degree / count
        for edge in range(starts[low], starts[high]):
            source[edge] = col[slot[edge]]
            scaled[edge] *= weight[slot[edge]]
        for edge in range(starts[low], starts[high]):
            unseen[edge] = source[edge] if local[source[edge]] < 0 else -1

    return body


def draw(
    incoming: CSR, weight: Tensor, frontier: Tensor, starts: Tensor, first: int, local: Tensor, key: int, *out: Tensor
) -> None:
    tasks = task_count(16 * len(out[0]))
    _draw(weight.dtype)(tasks, *incoming[:2], weight, frontier, len(frontier), starts, first, local, key, *out)


@kernel
def _first_seen(dtype: torch.dtype) -> Callable[..., None]:
    """One task moves each id's first copy to the front of `unseen`, and counts them."""

    def body(task: int, tasks: int, unseen: Int32s, edges: int, local: Int32s, count: Int32s) -> None:
        found = 0
        for edge in range(edges):
            node = unseen[found] = unseen[edge]
            at = max(node, 0)  # there is no branch to mispredict
            new = (node >= 0) & (local[at] == -1)
            local[at] -= new
            found += new
        count[0] = found

    return body


def distinct(unseen: Tensor, local: Tensor) -> Tensor:
    """NumPy's sort of integers is vectorised, and several times faster than torch's."""
    count = unseen.new_empty(1)
    _first_seen(torch.int32)(1, unseen, len(unseen), local, count)
    return torch.from_numpy(np.sort(unseen.numpy()[: int(count)]))
