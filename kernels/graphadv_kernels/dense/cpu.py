"""Bias, ReLU and dropout, and products with small matrices, in Numba."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphadv_kernels.runtime.launcher import Reals, Stored, kernel, task_count
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.noise import mix
from graphadv_kernels.runtime.products import four_rows
from graphadv_kernels.runtime.tasks import task_range
from graphadv_kernels.runtime.vectors import BLOCK, count_from, given, load_block, store_block, where

_PANEL = 128  # rows of both factors that stay in the cache


@kernel
def _activate(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of blocks of BLOCK elements. A block never spans two rows."""

    def body(
        task: int, tasks: int, rows: int, width: int, x: Stored, out: Stored, bias: Reals,
        gate: Stored, relu: bool, drop: int, scale: float, key: int, first_row: int,
    ) -> None:  # fmt: skip
        per_row = (width + BLOCK - 1) // BLOCK
        first, stop = task_range(rows * per_row, task, tasks)
        for row in range(first // per_row, (stop + per_row - 1) // per_row):
            row_bits = mix((first_row + row) ^ key)
            for block in range(max(first - row * per_row, 0), min(stop - row * per_row, per_row)):
                col = block * BLOCK
                at, left = row * width + col, width - col
                value = load_block(x, at, left)
                if given(bias):
                    value += load_block(bias, col, left)
                if relu:
                    value = where(value < 0, 0, value)
                if given(gate):
                    value = where(load_block(gate, at, left) <= 0, 0, value)
                if drop:
                    value = where(mix(count_from(col, BLOCK) ^ row_bits) >> 8 < drop, 0, value)
                store_block(out, at, value * scale, left)

    return body


def activate(
    x: Tensor, out: Tensor, bias: Tensor | None, gate: Tensor | None, relu: bool, drop: int,
    scale: float, key: int, first_row: int,
) -> None:  # fmt: skip
    arguments = x, out, bias, gate, relu, drop, scale, key, first_row
    _activate(x.dtype)(task_count(x.numel() // 3), *x.shape, *arguments)


@kernel
def _product(dtype: torch.dtype) -> Callable[..., None]:
    """out = relu(x · matrix + bias). A task owns a range of rows."""

    def body(
        task: int, tasks: int, rows: int, depth: int, width: int, x: Reals, matrix: Reals, bias: Reals,
        relu: bool, out: Reals,
    ) -> None:  # fmt: skip
        first, stop = task_range(rows, task, tasks)
        for top in range(first, stop, 4):
            for col in range(0, width, BLOCK):
                sums = four_rows(x, top * depth, depth, 1, stop - top, matrix, col, width, width - col, depth)
                for k in range(4):
                    value = sums[k] + load_block(bias, col, width - col) if given(bias) else sums[k]
                    if top + k < stop:
                        value = where(value < 0, 0, value) if relu else value
                        store_block(out, (top + k) * width + col, value, width - col)

    return body


@kernel
def _weight_gradient(dtype: torch.dtype) -> Callable[..., None]:
    """gradᵀ · x. A task owns a range of rows, and `parts[task]` for their sum."""

    def body(task: int, tasks: int, rows: int, height: int, width: int, grad: Reals, x: Reals, parts: Reals) -> None:
        first, stop = task_range(rows, task, tasks)
        for row in range(first, max(stop, first + 1), _PANEL):
            depth = min(_PANEL, stop - row)
            for col in range(0, width, BLOCK):
                left, below = width - col, row * width + col
                for top in range(0, height, 4):
                    sums = four_rows(grad, row * height + top, 1, height, height - top, x, below, width, left, depth)
                    for k in range(4):
                        if top + k < height:
                            at = (task * height + top + k) * width + col
                            value = sums[k] + load_block(parts, at, left) if row > first else sums[k]
                            store_block(parts, at, value, left)

    return body


def product(x: Tensor, matrix: Tensor, bias: Tensor | None, relu: bool, out: Tensor) -> None:
    rows, (depth, width) = x.shape[0], matrix.shape
    _product(x.dtype)(task_count(rows * depth * (width // 32 + 1) // 4), rows, depth, width, x, matrix, bias, relu, out)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    (rows, height), width = grad.shape, x.shape[1]
    tasks = min(task_count(rows * height // 2), 4 if height * width > 1 << 14 else 16)
    parts = empty((tasks, height, width), x)
    _weight_gradient(x.dtype)(tasks, rows, height, width, grad, x, parts)
    return parts.sum(0)
