"""Merging candidates into a graph, in Numba."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.candidates.reference import rings
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.launcher import Int32s, Reals, kernel, task_count
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.tasks import task_rows
from graphadv_kernels.runtime.vectors import given

__all__ = ["merge", "merge_values", "rings"]


@kernel
def _merge(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of nodes, with their incoming and outgoing rows."""

    def body(
        task: int, tasks: int, nodes: int, ptr: Int32s, col: Int32s, weight: Reals, out_ptr: Int32s,
        out_col: Int32s, out_eid: Int32s, ring: Int32s, ring_slot: Int32s, place: Int32s,
        first: Int32s, size: Int32s, rounds: int, fraction: float, new_col: Int32s, new_weight: Reals,
        new_out_col: Int32s, new_out_eid: Int32s,
    ) -> None:  # fmt: skip
        extra = 2 * rounds
        for node in range(*task_rows(ptr, nodes, task, tasks)):
            shift, start, length = extra * node, first[node], np.int64(size[node])
            here, tail, out_tail = (place[node] - start, ptr[node + 1] + shift, out_ptr[node + 1] + shift)
            for k in range(extra):
                distance, ahead = k // 2 + 1, k % 2 == 0
                there = here + distance if ahead else here - distance
                if not 0 <= there < length:
                    there %= length
                limit = length // 2 if 2 * distance == length else length * (2 * distance < length)
                live = (here if ahead else there) < limit * (fraction if distance == rounds else 1.0)
                new_col[tail + k] = ring[start + there]
                new_weight[tail + k] = 0 if live else -np.inf
                new_out_eid[out_tail + k] = ring_slot[start + there] + (k ^ 1)
                if given(new_out_col):
                    new_out_col[out_tail + k] = ring[start + there]
            for slot in range(ptr[node], ptr[node + 1]):
                new_col[slot + shift], new_weight[slot + shift] = col[slot], weight[slot]
                there = place[col[slot]] - start
                gap = there - here + length * (there < here)
                if (min(gap, length - gap) <= rounds) & (gap != 0) & (there >= 0) & (there < length):
                    if gap <= rounds:
                        new_weight[tail + 2 * (gap - 1)] = -np.inf
                    if length - gap <= rounds:
                        new_weight[tail + 2 * (length - gap - 1) + 1] = -np.inf
            for slot in range(out_ptr[node], out_ptr[node + 1]):
                new_out_eid[slot + shift] = out_eid[slot] + extra * out_col[slot]
                if given(new_out_col):
                    new_out_col[slot + shift] = out_col[slot]

    return body


def merge(
    incoming: CSR, outgoing: CSR, weight: Tensor, ring: Tensor, place: Tensor, first: Tensor,
    size: Tensor, rounds: int, fraction: float,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:  # fmt: skip
    shape = (incoming.edges + 2 * rounds * incoming.rows,)
    out_col = None if outgoing.col is incoming.col else empty(shape, ring)
    merged = empty(shape, ring), empty(shape, weight), out_col, empty(shape, ring)
    ring_slot = incoming.ptr[1:].index_select(0, ring) + 2 * rounds * ring
    _merge(weight.dtype)(
        task_count(4 * shape[0]), incoming.rows, *incoming[:2], weight, *outgoing[:3], ring,
        ring_slot, place, first, size, rounds, fraction, *merged,
    )  # fmt: skip
    return merged


@kernel
def _merge_values(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of rows."""

    def body(
        task: int, tasks: int, ptr: Int32s, rows: int, extra: int, width: int, values: Reals,
        fill: float, out: Reals,
    ) -> None:  # fmt: skip
        for row in range(*task_rows(ptr, rows, task, tasks)):
            shift, stop = extra * row * width, ptr[row + 1] * width
            for at in range(ptr[row] * width, stop):
                out[at + shift] = values[at]
            for at in range(stop, stop + extra * width):
                out[at + shift] = fill

    return body


def merge_values(csr: CSR, extra: int, values: Tensor, fill: float | Tensor) -> Tensor:
    out = empty((csr.edges + extra * csr.rows, *values.shape[1:]), values)
    width = out.numel() // len(out)
    _merge_values(out.dtype)(task_count(out.numel()), csr.ptr, csr.rows, extra, width, values, float(fill), out)
    return out
