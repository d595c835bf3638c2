"""Bias, ReLU and dropout, and products with small matrices, in Numba."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.runtime.launcher import Reals, Stored, device_function, kernel, task_count
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.noise import mix
from graphadv_kernels.runtime.products import four_rows
from graphadv_kernels.runtime.tasks import task_range
from graphadv_kernels.runtime.vectors import BLOCK, count_from, given, load_block, on_stack, store_block, where, zeros

_PANEL = 128  # rows of both factors that stay in the cache
SMALL = 128 * 128  # values of a weight that stays there too
NARROW = 12  # with fewer columns, most of a vector would be empty
_MOST_TASKS = 64  # each has a copy of the weight, or of its gradient
_ROOM = SMALL // NARROW * BLOCK  # for a small weight with its columns padded


@device_function
def _dropped(value: Any, row: int, col: int, drop: int, scale: float, key: int) -> Any:
    if drop:
        value = where(mix(count_from(col, BLOCK) ^ mix(row ^ key)) >> 8 < drop, 0, value)
    return value * scale


@kernel
def _activate(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of blocks of BLOCK elements. A block never spans two rows."""

    def body(
        task: int, tasks: int, rows: int, width: int, x: Stored, out: Stored, bias: Reals, addend: Stored,
        gate: Stored, relu: bool, drop: int, scale: float, key: int, first_row: int,
    ) -> None:  # fmt: skip
        per_row = (width + BLOCK - 1) // BLOCK
        first, stop = task_range(rows * per_row, task, tasks)
        for row in range(first // per_row, (stop + per_row - 1) // per_row):
            for block in range(max(first - row * per_row, 0), min(stop - row * per_row, per_row)):
                col = block * BLOCK
                at, left = row * width + col, width - col
                value = load_block(x, at, left)
                if given(bias):
                    value += load_block(bias, col, left)
                if given(addend):
                    value += load_block(addend, at, left)
                if relu:
                    value = where(value < 0, 0, value)
                if given(gate):
                    value = where(load_block(gate, at, left) <= 0, 0, value)
                store_block(out, at, _dropped(value, first_row + row, col, drop, scale, key), left)

    return body


def activate(x: Tensor, *arguments: Any) -> None:
    _activate(x.dtype)(task_count(x.numel() // 3), *x.shape, x, *arguments)


@kernel
def _layer(dtype: torch.dtype) -> Callable[..., None]:
    """All of `dense` for a small weight. A task owns a range of rows, and transposes the weight for itself."""

    def body(
        task: int, tasks: int, rows: int, depth: int, width: int, x: Reals, weight: Reals, bias: Reals,
        addend: Reals, relu: bool, drop: int, scale: float, key: int, out: Reals,
    ) -> None:  # fmt: skip
        matrix = on_stack(np.float32(0), _ROOM)  # BLOCK columns after BLOCK columns
        for col in range((width + BLOCK - 1) // BLOCK * BLOCK):
            for k in range(depth):
                matrix[(col // BLOCK * depth + k) * BLOCK + col % BLOCK] = weight[min(col, width - 1) * depth + k]
        first, stop = task_range(rows, task, tasks)
        for top in range(first, stop, 4):
            for col in range(0, width, BLOCK):
                sums = four_rows(x, top * depth, depth, 1, stop - top, matrix, col * depth, BLOCK, BLOCK, depth)
                for k in range(4):
                    value = sums[k] + load_block(bias, col, width - col) if given(bias) else sums[k]
                    if top + k < stop:
                        if given(addend):
                            value += load_block(addend, (top + k) * width + col, width - col)
                        value = where(value < 0, 0, value) if relu else value
                        value = _dropped(value, top + k, col, drop, scale, key) if drop else value
                        store_block(out, (top + k) * width + col, value, width - col)

    return body


def layer(x: Tensor, weight: Tensor, *arguments: Any) -> None:
    rows, (width, depth) = x.shape[0], weight.shape
    tasks = min(task_count(rows * depth * (width // 32 + 1) // 4), 1 << (rows // 512).bit_length(), _MOST_TASKS)
    _layer(x.dtype)(tasks, rows, depth, width, x, weight, *arguments)


@kernel
def _gradients(dtype: torch.dtype) -> Callable[..., None]:
    """With g the gradient after the mask: dx = g · weight, and `parts[task]` has gᵀ · x and then g's column sums.

    A task owns a range of rows, and takes a panel of them through all of that.
    """

    def body(
        task: int, tasks: int, rows: int, height: int, width: int, grad: Reals, gate: Reals, drop: int, scale: float,
        key: int, x: Reals, weight: Reals, dx: Reals, parts: Reals,
    ) -> None:  # fmt: skip
        first, stop = task_range(rows, task, tasks)
        room, masks, own = on_stack(np.float32(0), SMALL), given(gate) or drop > 0, task * height * (width + 1)
        panel = min(_PANEL, SMALL // height) // 4 * 4 if masks else _PANEL
        for row in range(first, max(stop, first + 1), panel):
            depth = min(panel, stop - row)
            for col in range(0, height if masks or given(parts) else 0, BLOCK):
                left, summed = height - col, zeros(grad, BLOCK)
                for k in range(depth):
                    value = load_block(grad, (row + k) * height + col, left)
                    if masks:
                        if given(gate):
                            value = where(load_block(gate, (row + k) * height + col, left) <= 0, 0, value)
                        value = _dropped(value, row + k, col, drop, scale, key)
                        store_block(room, k * height + col, value, left)
                    summed += value
                if given(parts):
                    at = own + height * width + col
                    store_block(parts, at, summed + load_block(parts, at, left) if row > first else summed, left)
            g, start = (room, 0) if masks else (grad, row * height)
            for col in range(0, width, BLOCK):
                left = width - col
                for top in range(0, depth if given(dx) else 0, 4):
                    sums = four_rows(g, start + top * height, height, 1, depth - top, weight, col, width, left, height)
                    for k in range(4):
                        if top + k < depth:
                            store_block(dx, (row + top + k) * width + col, sums[k], left)
                for top in range(0, height if given(parts) else 0, 4):
                    sums = four_rows(g, start + top, 1, height, height - top, x, row * width + col, width, left, depth)
                    for k in range(4):
                        if top + k < height:
                            at = own + (top + k) * width + col
                            value = sums[k] + load_block(parts, at, left) if row > first else sums[k]
                            store_block(parts, at, value, left)

    return body


def gradients(
    grad: Tensor, gate: Tensor | None, noise: Any, x: Tensor | None, weight: Tensor, dx: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Fills `dx`, if given. With `x`, returns the gradients of the weight and the bias."""
    rows, (height, width) = grad.shape[0], weight.shape
    tasks = min(task_count(rows * height // 2), 4 if height * width > SMALL else _MOST_TASKS)
    parts = None if x is None else empty((tasks, height * (width + 1)), x)
    _gradients(grad.dtype)(tasks, rows, height, width, grad, gate, *noise, x, weight, dx, parts)
    if parts is None:
        return None, None
    dweight, dbias = parts.sum(0).split_with_sizes([height * width, height])
    return dweight.view(height, width), dbias
