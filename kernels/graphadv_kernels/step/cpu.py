"""The projected sign step in Numba."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.launcher import Int32s, Reals, device_function, kernel, task_count
from graphadv_kernels.runtime.noise import pair_bits, signed_unit
from graphadv_kernels.runtime.tasks import task_range, task_rows, with_sign
from graphadv_kernels.runtime.vectors import BLOCK, given, load_block, prefetch, store_block, where, zeros


@device_function
def project(value: Any, clean: Any, eps: Any, lower: Any, upper: Any) -> Any:
    """For scalars and vectors alike. Every comparison is false for NaN, which passes through."""
    high, cap, low = clean + eps, where(clean < upper, upper, clean), clean - eps
    high, low = where(high > cap, cap, high), where(low < lower, lower, low)
    value = where(value > high, high, value)
    return where(value < low, low, value)


@kernel
def _sign_step(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of values."""

    def body(
        task: int, tasks: int, count: int, value: Reals, grad: Reals, clean: Reals, eps: float,
        eps_each: Reals, step: float, step_each: Reals, lower: float, upper: float,
    ) -> None:  # fmt: skip
        zero = zeros(value, BLOCK)
        for block in range(*task_range((count + BLOCK - 1) // BLOCK, task, tasks)):
            at = block * BLOCK
            left = count - at
            bound = load_block(eps_each, at, left) if given(eps_each) else zero + eps
            size = load_block(step_each, at, left) if given(step_each) else zero + step
            moved = load_block(value, at, left) + with_sign(size, load_block(grad, at, left))
            moved = project(moved, load_block(clean, at, left), bound, lower, upper)
            store_block(value, at, moved, left)

    return body


@kernel
def _graph_step(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of targets, with their edges and their degrees."""
    real = np.float64 if dtype == torch.float64 else np.float32

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, mirror: Int32s, rows: int, weight: Reals,
        clean: Reals, grad: Reals, degree_grad: Reals, eps: float, eps_each: Reals,
        fraction: float, upper: float, key: int, corners: bool, degree: Reals,
    ) -> None:  # fmt: skip
        zero, last_slot = real(0), ptr[rows] - 1
        for row in range(*task_rows(ptr, rows, task, tasks)):
            summed = 0.0
            for slot in range(ptr[row], ptr[row + 1]):
                other: Any = np.int64(col[slot])
                bound = where(other != row, eps_each[slot] if given(eps_each) else real(eps), zero)
                size = real(fraction) * bound
                if given(grad):
                    slope = grad[slot] + (degree_grad[row] if given(degree_grad) else zero)
                    if given(mirror):
                        prefetch(grad, mirror[min(slot + 96, last_slot)], 1)
                        back = degree_grad[other] if given(degree_grad) else zero
                        slope += grad[mirror[slot]] + back
                    moved = weight[slot] + with_sign(size, slope)
                else:
                    first = max(row, other) if given(mirror) else row
                    noise = real(signed_unit(pair_bits(key, first, row + other - first)))
                    moved = clean[slot] + (with_sign(size, noise) if corners else size * noise)
                moved = project(moved, clean[slot], bound, zero, real(upper))
                weight[slot] = moved
                summed += moved
            degree[row] = summed

    return body


def sign_step(value: Tensor, *arguments: Any) -> None:
    _sign_step(value.dtype)(task_count(value.numel() // 2), value.numel(), value, *arguments)


def graph_step(incoming: CSR, mirror: Tensor | None, weight: Tensor, *arguments: Any) -> None:
    tasks, (ptr, col, *_) = task_count(8 * incoming.edges), incoming
    _graph_step(weight.dtype)(tasks, ptr, col, mirror, incoming.rows, weight, *arguments)
