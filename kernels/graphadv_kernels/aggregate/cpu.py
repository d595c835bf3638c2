"""Aggregation in Numba."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.copies import padded
from graphadv_kernels.runtime.launcher import Int32s, Reals, Stored, kernel, task_count
from graphadv_kernels.runtime.matmul import matmul
from graphadv_kernels.runtime.pairs import evens_first, in_order
from graphadv_kernels.runtime.rows import edges_ahead
from graphadv_kernels.runtime.tasks import task_range, task_rows
from graphadv_kernels.runtime.vectors import given, load, prefetch, prefetch_near, store, total, zeros

_TILE = 256  # features summed in registers at once
_NARROW = 16
_SCALARS_AHEAD = 96
_LINE = 64  # bytes
_CACHED = 1 << 22  # values that the last-level cache holds


@kernel
def _spmm(
    dtype: torch.dtype, width: int, simple: int, far: bool, has_eid: bool, has_weight: bool, has_scale: bool,
    sums: bool, dots: bool, add: str,
) -> Callable[..., None]:  # fmt: skip
    """`spmm` over `width` features from `offset` on. A task owns a range of rows.

    Tiles after the first add to the dot products that the earlier ones wrote. Rows of `x` are `pitch` values
    apart. For one head in one tile, `simple` is that pitch, and otherwise 0. `far` says that `x` is beyond the cache.
    The flags leave no branch in the loop over the edges, where one would make LLVM spill the sums.
    """
    one, narrow = (np.float64 if dtype == torch.float64 else np.float32)(1), width <= _NARROW
    ahead, fetch, fetched = edges_ahead(width, dtype, far), prefetch if far else prefetch_near, simple or width
    add_out, add_dots = add == "out", add == "edge_dot"

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, head_count: int,
        row_length: int, x_length: int, first_feature: int, x: Stored, weight: Reals, row_scale: Reals,
        col_scale: Reals, loops: Reals, out: Stored, partner: Stored, edge_dot: Reals, loop_dot: Reals, flow: Reals,
    ) -> None:  # fmt: skip
        heads, stride, pitch, offset = (
            (1, width, simple, 0) if simple else (head_count, row_length, x_length, first_feature)
        )
        first, stop = task_rows(ptr, rows, task, tasks)
        last_slot = ptr[rows] - 1
        for head in range(heads):
            for row in range(first, stop):
                node = row * heads + head
                outer = row_scale[node] if given(row_scale) else one
                if sums:
                    summed = spare = evens_first(x, zeros(x, width))
                if dots:
                    own = evens_first(x, load(partner, node * stride + offset, width)) * outer
                    flowing = one - one
                for slot in range(np.int64(ptr[row]), np.int64(ptr[row + 1])):
                    later = min(slot + ahead, last_slot)
                    if far or not narrow:
                        fetch(x, (col[later] * heads + head) * pitch + offset, fetched)
                    if far and has_scale:
                        fetch(col_scale, col[later] * heads + head, 1)
                    other = col[slot] * heads + head
                    edge = slot * heads + head
                    if has_eid:
                        edge = eid[slot] * heads + head
                        if has_weight:
                            fetch(weight, eid[later] * heads + head, 1)
                        if dots:
                            fetch(edge_dot, eid[later] * heads + head, 1)
                    inner = col_scale[other] if has_scale else one
                    strength = weight[edge] if has_weight else one
                    values = evens_first(x, load(x, other * pitch + offset, fetched))
                    if sums and narrow:  # two sums in turn, so that no addition waits for the last
                        summed, spare = spare, summed + values * (strength * inner)
                    elif sums:
                        summed += values * (strength * inner)
                    if dots:
                        dot = total(values * own) * inner
                        flowing += strength * dot
                        edge_dot[edge] = edge_dot[edge] + dot if add_dots or offset else dot
                if sums and narrow:
                    summed += spare
                if given(loops):
                    inner = col_scale[node] if has_scale else one
                    values = evens_first(x, load(x, node * pitch + offset, fetched))
                    if sums:
                        summed += values * (loops[node] * inner)
                    if dots:
                        dot = total(values * own) * inner
                        loop_dot[node] = loop_dot[node] + dot if offset else dot
                if sums:
                    at, result = node * stride + offset, in_order(x, summed * outer, width)
                    store(out, at, result + load(out, at, width) if add_out else result)
                if dots and given(flow):
                    flow[node] = flow[node] + flowing if offset else flowing

    return body


@kernel
def _row_sum(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of rows."""

    def body(
        task: int, tasks: int, ptr: Int32s, eid: Int32s, rows: int, heads: int, values: Reals,
        factors: Reals, out: Reals,
    ) -> None:  # fmt: skip
        for row in range(*task_rows(ptr, rows, task, tasks)):
            for head in range(heads):
                summed = 0.0
                for slot in range(ptr[row], ptr[row + 1]):
                    if given(eid):
                        prefetch(values, eid[min(slot + _SCALARS_AHEAD, ptr[rows] - 1)] * heads + head, 1)
                    edge = (eid[slot] if given(eid) else slot) * heads + head
                    summed += values[edge] * factors[edge] if given(factors) else values[edge]
                out[row * heads + head] = summed

    return body


@kernel
def _broadcast(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of rows."""

    def body(
        task: int, tasks: int, ptr: Int32s, eid: Int32s, rows: int, heads: int, values: Reals,
        out: Reals,
    ) -> None:  # fmt: skip
        for row in range(*task_rows(ptr, rows, task, tasks)):
            for head in range(heads):
                value = values[row * heads + head]
                for slot in range(ptr[row], ptr[row + 1]):
                    out[(eid[slot] if given(eid) else slot) * heads + head] = value

    return body


@kernel
def _permute(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of slots."""

    def body(task: int, tasks: int, eid: Int32s, edges: int, values: Stored, back: bool, out: Stored) -> None:
        for slot in range(*task_range(edges, task, tasks)):
            later = eid[min(slot + _SCALARS_AHEAD, edges - 1)]
            if back:
                prefetch(out, later, 1)
                out[eid[slot]] = values[slot]
            else:
                prefetch(values, later, 1)
                out[slot] = values[eid[slot]]

    return body


def permute(eid: Tensor, values: Tensor, back: bool, out: Tensor) -> Tensor:
    """out = values[eid], from the edges' order to the slots'. With `back`, out[eid] = values."""
    _permute(out.dtype)(task_count(2 * len(eid)), eid, len(eid), values, back, out)
    return out


def row_pitch(x: Tensor, reads: int) -> int:
    """The width at which no row of `x` straddles a cache line, if so many reads of rows repay a copy to it."""
    width = x.shape[-1]
    size = width * x.element_size()
    aligned = -(-size // _LINE) * _LINE if size > _LINE else 1 << (size - 1).bit_length()
    saved = size + _LINE - math.gcd(size, _LINE) - max(aligned, _LINE)  # bytes that a read moves, on average
    return aligned // x.element_size() if reads * saved > 2 * (x.numel() // width) * aligned else width


def spmm(
    csr: CSR, heads: int, x: Tensor, weight: Tensor | None, row_scale: Tensor | None,
    col_scale: Tensor | None, loops: Tensor | None, out: Tensor | None,
    partner: Tensor | None = None, edge_dot: Tensor | None = None, loop_dot: Tensor | None = None,
    flow: Tensor | None = None, add: str = "",
) -> None:  # fmt: skip
    ptr, col, eid, _ = csr
    stride, rows, edges, far = x.shape[-1], ptr.numel() - 1, col.numel(), x.numel() > _CACHED
    pitch = row_pitch(x, edges) if far else stride
    x = x if pitch == stride else padded(x, pitch)
    simple = pitch if heads == 1 and stride <= _TILE else 0
    inputs = eid is not None, weight is not None, col_scale is not None
    for offset in range(0, stride, _TILE):
        width = stride if simple else min(_TILE, stride - offset)
        _spmm(x.dtype, width, simple, far, *inputs, out is not None, partner is not None, add)(
            task_count((edges + 2 * rows) * heads * (width // 8 + 3)), ptr, col, eid, rows, heads, stride,
            pitch, offset, x, weight, row_scale, col_scale, loops, out, partner, edge_dot, loop_dot, flow,
        )  # fmt: skip


def combine(x: Tensor, weights: Tensor | None, out: Tensor) -> Tensor:
    """out = Σ weights[k] · x[k], or `x` itself. On a CPU the widths are the same."""
    if weights is None:
        return out.copy_(x)
    matmul(weights[None].to(x.dtype), x.flatten(1), out.view(1, -1))
    return out


def row_sum(csr: CSR, heads: int, values: Tensor, factors: Tensor | None, out: Tensor) -> None:
    tasks = task_count(2 * csr.edges * heads)
    _row_sum(out.dtype)(tasks, csr.ptr, csr.eid, csr.rows, heads, values, factors, out)


def broadcast(csr: CSR, heads: int, values: Tensor, out: Tensor) -> None:
    tasks = task_count(2 * csr.edges * heads)
    _broadcast(out.dtype)(tasks, csr.ptr, csr.eid, csr.rows, heads, values, out)
