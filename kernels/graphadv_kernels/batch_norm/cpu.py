"""Batch norm in Numba."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.runtime.launcher import Int64s, Reals, Stored, kernel, task_count
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.tasks import task_range
from graphadv_kernels.runtime.vectors import BLOCK, given, load_block, store_block, where, zeros

_PANEL = 64  # rows that are walked once for each block of columns


@kernel
def _sums(dtype: torch.dtype, backward: bool) -> Callable[..., None]:
    """A task owns a range of rows, and `parts[task]`."""

    def body(
        task: int, tasks: int, rows: int, width: int, x: Stored, grad: Stored, stats: Reals, gamma: Reals,
        beta: Reals, relu: bool, parts: Reals,
    ) -> None:  # fmt: skip
        first, stop = task_range(rows, task, tasks)
        for top in range(first, max(stop, first + 1), _PANEL):
            for col in range(0, width, BLOCK):
                left, own = width - col, 2 * task * width + col
                plain = weighted = zeros(x, BLOCK)
                center = load_block(stats, col, left) if backward else load_block(x, col, left)
                if backward:
                    scale = load_block(stats, width + col, left)
                    gain, shift = load_block(gamma, col, left), load_block(beta, col, left)
                for row in range(top, min(top + _PANEL, stop)):
                    term = unit = load_block(x, row * width + col, left) - center
                    if backward:
                        unit, term = unit * scale, load_block(grad, row * width + col, left)
                        term = where(unit * gain + shift <= 0, 0, term) if relu else term
                    plain, weighted = plain + term, weighted + term * unit
                if top > first:
                    plain += load_block(parts, own, left)
                    weighted += load_block(parts, own + width, left)
                store_block(parts, own, plain, left)
                store_block(parts, own + width, weighted, left)

    return body


@kernel
def _statistics(dtype: torch.dtype) -> Callable[..., None]:
    """One task does it all, in fp64."""

    def body(
        task: int, tasks: int, rows: int, width: int, count: int, x: Stored, parts: Reals, running_mean: Reals,
        running_var: Reals, batches: Int64s, momentum: float, eps: float, stats: Reals,
    ) -> None:  # fmt: skip
        for col in range(0, width, BLOCK):
            store_block(stats, col, load_block(x, col, width - col), width - col)
        for col in range(width):
            if given(parts):
                offset = square = 0.0
                for part in range(count):
                    offset += parts[2 * part * width + col]
                    square += parts[(2 * part + 1) * width + col]
                mean, variance = stats[col] + offset / rows, max(square / rows - (offset / rows) ** 2, 0.0)
                if given(running_mean):
                    running_mean[col] += momentum * (mean - running_mean[col])
                    running_var[col] += momentum * (variance * rows / (rows - 1) - running_var[col])
            else:
                mean, variance = running_mean[col], running_var[col]
            stats[col], stats[width + col] = mean, 1 / math.sqrt(variance + eps)
        if given(parts) and given(batches):
            batches[0] += 1

    return body


@kernel
def _normalise(dtype: torch.dtype, backward: bool) -> Callable[..., None]:
    """A task owns a range of rows."""

    def body(
        task: int, tasks: int, rows: int, width: int, x: Stored, grad: Stored, stats: Reals, gamma: Reals,
        beta: Reals, relu: bool, totals: Reals, out: Stored,
    ) -> None:  # fmt: skip
        first, stop = task_range(rows, task, tasks)
        for top in range(first, stop, _PANEL):
            for col in range(0, width, BLOCK):
                left = width - col
                center, scale = load_block(stats, col, left), load_block(stats, width + col, left)
                gain, shift = load_block(gamma, col, left), load_block(beta, col, left)
                level = slope = zeros(x, BLOCK)
                if given(totals):
                    level = load_block(totals, col, left) * (1 / rows)
                    slope = load_block(totals, width + col, left) * (1 / rows)
                for row in range(top, min(top + _PANEL, stop)):
                    unit = (load_block(x, row * width + col, left) - center) * scale
                    value = before = unit * gain + shift
                    if backward:
                        value = load_block(grad, row * width + col, left)
                    value = where(before <= 0, 0, value) if relu else value
                    if backward:
                        value = (value - level - unit * slope) * (gain * scale)
                    store_block(out, row * width + col, value, left)

    return body


def sums(x: Tensor, grad: Tensor | None, stats: Tensor | None, gamma: Tensor, *others: Any) -> Tensor:
    """parts × 2 × width. With d = x − x[0], these add up to Σ d and Σ d². With `grad`, to Σ g and Σ g · u."""
    rows, width = x.shape
    tasks = task_count(rows * width // 4)
    parts = empty((tasks, 2, width), gamma)
    _sums(x.dtype, grad is not None)(tasks, rows, width, x, grad, stats, gamma, *others, parts)
    return parts


def statistics(x: Tensor, parts: Tensor | None, *others: Any) -> None:
    _statistics(x.dtype)(1, *x.shape, 0 if parts is None else parts.shape[0], x, parts, *others)


def normalise(x: Tensor, grad: Tensor | None, *others: Any) -> None:
    _normalise(x.dtype, grad is not None)(task_count(x.numel() // 4), *x.shape, x, grad, *others)
