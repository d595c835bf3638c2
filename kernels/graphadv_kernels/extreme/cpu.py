"""The maximum and minimum over edges in Numba."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.launcher import Int32s, Reals, Stored, kernel, task_count
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.rows import column_tiles, edges_ahead
from graphadv_kernels.runtime.tasks import task_rows
from graphadv_kernels.runtime.vectors import given, load, prefetch, store, total, where, zeros


@kernel
def _by_target(dtype: torch.dtype, width: int, counts: bool) -> Callable[..., None]:
    """Writes `out` and `top`, or if it `counts`, each tie's share of `grad`. A task owns a range of targets."""
    real, ahead = np.float64 if dtype == torch.float64 else np.float32, edges_ahead(width, dtype)

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, stride: int, offset: int,
        x: Stored, weight: Reals, sign: int, skip_zeros: bool, out: Stored, top: Reals, grad: Stored, share: Reals,
    ) -> None:  # fmt: skip
        last_slot, zero = ptr[rows] - 1, zeros(x, width)
        for row in range(*task_rows(ptr, rows, task, tasks)):
            own = row * stride + offset
            best = load(top, own, width) if counts else zero - np.inf
            ties, filled = where(best == 0, 1, zero), False
            for slot in range(np.int64(ptr[row]), np.int64(ptr[row + 1])):
                later, strength = min(slot + ahead, last_slot), real(sign)
                prefetch(x, col[later] * stride + offset, width)
                if given(weight):
                    prefetch(weight, eid[later] if given(eid) else later, 1)
                    strength *= weight[eid[slot] if given(eid) else slot]
                    if skip_zeros and strength == 0:
                        continue
                sent, filled = load(x, col[slot] * stride + offset, width) * strength, True
                if counts:
                    ties = where(sent == best, ties + 1, ties)
                else:
                    best = where(sent == sent, where(sent > best, sent, best), sent)  # NaN stays
            if counts:
                store(share, own, load(grad, own, width) / ties)
            else:
                store(top, own, best)
                store(out, own, best * sign if filled else zero)

    return body


@kernel
def _by_source(dtype: torch.dtype, width: int) -> Callable[..., None]:
    """A task owns a range of sources."""
    real, ahead = np.float64 if dtype == torch.float64 else np.float32, edges_ahead(2 * width, dtype)

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, stride: int, offset: int,
        x: Stored, weight: Reals, sign: int, skip_zeros: bool, top: Reals, grad: Stored, share: Reals, dx: Stored,
        dweight: Reals,
    ) -> None:  # fmt: skip
        last_slot = ptr[rows] - 1
        for row in range(*task_rows(ptr, rows, task, tasks)):
            plain, summed = load(x, row * stride + offset, width) * sign, zeros(x, width)
            for slot in range(np.int64(ptr[row]), np.int64(ptr[row + 1])):
                later = min(slot + ahead, last_slot)
                prefetch(top, col[later] * stride + offset, width)
                prefetch(share, col[later] * stride + offset, width)
                other, edge, strength = col[slot] * stride + offset, slot, real(1)
                if given(weight):
                    prefetch(weight, eid[later] if given(eid) else later, 1)
                    edge = eid[slot] if given(eid) else slot
                    strength = weight[edge]
                best = load(top, other, width)
                if skip_zeros and strength == 0:
                    rise = where(best == -np.inf, plain, where(plain > best, plain - best, 0))
                    terms = rise * load(grad, other, width)
                else:
                    won = where(plain * strength == best, load(share, other, width), 0)
                    summed, terms = summed + won * strength, won * plain
                if given(dweight):
                    found = total(terms) * real(sign)
                    dweight[edge] = dweight[edge] + found if offset else found
            store(dx, row * stride + offset, summed)

    return body


def _launch(factory: Callable[..., Any], constants: tuple[bool, ...], csr: CSR, x: Tensor, *arguments: Any) -> None:
    stride = x.shape[1:].numel()
    for offset, width in column_tiles(stride):
        tasks = task_count((csr.edges + 2 * csr.rows) * (width // 8 + 3))
        factory(x.dtype, width, *constants)(tasks, *csr[:3], csr.rows, stride, offset, x, *arguments)


def forward(
    incoming: CSR, x: Tensor, weight: Tensor | None, sign: int, skip_zeros: bool, out: Tensor, top: Tensor
) -> None:
    _launch(_by_target, (False,), incoming, x, weight, sign, skip_zeros, out, top, None, None)


def backward(
    incoming: CSR, outgoing: CSR, x: Tensor, weight: Tensor | None, sign: int, skip_zeros: bool, grad: Tensor,
    top: Tensor, dx: Tensor, dweight: Tensor | None,
) -> None:  # fmt: skip
    share = empty(top.shape, top)
    _launch(_by_target, (True,), incoming, x, weight, sign, skip_zeros, None, top, grad, share)
    _launch(_by_source, (), outgoing, x, weight, sign, skip_zeros, top, grad, share, dx, dweight)
