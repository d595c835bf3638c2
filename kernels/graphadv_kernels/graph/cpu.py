"""A parallel, stable counting sort in Numba."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphadv_kernels.runtime.launcher import Int32s, Reals, Stored, kernel, task_count, thread_count
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.tasks import task_range
from graphadv_kernels.runtime.vectors import given, prefetch

_AHEAD = 48  # edges


@kernel
def _survey(dtype: torch.dtype) -> Callable[..., None]:
    """A task checks a range of edges. Tasks only ever clear flags, so they cannot disagree."""

    def body(
        task: int, tasks: int, ends: Stored, edges: int, sources: int, targets: int,
        flags: Int32s, missing: Reals,
    ) -> None:  # fmt: skip
        valid = by_source = by_target = True
        for edge in range(*task_range(edges, task, tasks)):
            source, target, before = ends[edge], ends[edges + edge], max(edge - 1, 0)
            inside = (source >= 0) & (source < sources) & (target >= 0) & (target < targets)
            valid &= inside
            by_source &= ends[before] <= source
            by_target &= ends[edges + before] <= target
            if inside & (source == target):
                missing[target] = 0
        for position, holds in enumerate((valid, by_source, by_target)):
            if not holds:
                flags[position] = 0

    return body


@kernel
def _place(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of edges and its own `cursor[task]`, with one counter for each row.

    Without `col_out` it counts. With it, the counters hold the task's next slot in each row.
    """

    def body(
        task: int, tasks: int, row: Stored, col: Stored, edges: int, rows: int, cursor: Int32s,
        col_out: Int32s, eid: Int32s,
    ) -> None:  # fmt: skip
        for edge in range(*task_range(edges, task, tasks)):
            prefetch(cursor, task * rows + row[min(edge + 2 * _AHEAD, edges - 1)], 1)
            counter = task * rows + row[edge]
            slot = cursor[counter]
            cursor[counter] = slot + 1
            if given(col_out):
                later = cursor[task * rows + row[min(edge + _AHEAD, edges - 1)]]
                prefetch(col_out, later, 1)
                col_out[slot] = col[edge]
                if given(eid):
                    prefetch(eid, later, 1)
                    eid[slot] = edge

    return body


@kernel
def _scan(dtype: torch.dtype) -> Callable[..., None]:
    """One task turns the counts into first slots."""

    def body(task: int, tasks: int, cursor: Int32s, parts: int, rows: int, ptr: Int32s) -> None:
        slot = 0
        for row in range(rows):
            ptr[row] = slot
            for part in range(parts):
                count = cursor[part * rows + row]
                cursor[part * rows + row] = slot
                slot += count
        ptr[rows] = slot

    return body


def survey(edge_index: Tensor, sources: int, targets: int) -> tuple[Tensor, Tensor]:
    edges = edge_index.shape[1]
    flags = edge_index.new_ones(3, dtype=torch.int32)
    missing = edge_index.new_ones(targets, dtype=torch.float32)
    _survey(edge_index.dtype)(task_count(edges), edge_index, edges, sources, targets, flags, missing)
    return flags, missing


def group(row: Tensor, col: Tensor, rows: int, ascending: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    edges = row.shape[0]
    parts = min(task_count(edges), thread_count(), edges // (rows + 1) + 1)
    cursor = empty((parts, rows), row, torch.int32).zero_()
    ptr, col_out = empty((rows + 1,), cursor), empty((edges,), cursor)
    eid = None if ascending else empty((edges,), cursor)
    _place(row.dtype)(parts, row, col, edges, rows, cursor, None, None)
    _scan(torch.float32)(1, cursor, parts, rows, ptr)
    _place(row.dtype)(parts, row, col, edges, rows, cursor, col_out, eid)
    return ptr, col_out, eid
