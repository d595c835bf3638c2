"""Bias, ReLU and dropout in Numba."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphadv_kernels.runtime.launcher import Reals, Stored, kernel, task_count
from graphadv_kernels.runtime.noise import mix
from graphadv_kernels.runtime.shares import even_share
from graphadv_kernels.runtime.vectors import BLOCK, count_from, given, load_block, store_block, where


@kernel
def _activate(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of blocks of BLOCK elements. A block never spans two rows."""

    def body(
        task: int, tasks: int, rows: int, width: int, x: Stored, out: Stored, bias: Reals,
        gate: Stored, relu: bool, drop: int, scale: float, key: int, first_row: int,
    ) -> None:  # fmt: skip
        per_row = (width + BLOCK - 1) // BLOCK
        first, stop = even_share(rows * per_row, task, tasks)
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
    _activate(x.dtype)(task_count(x.numel() // 4), *x.shape, *arguments)
