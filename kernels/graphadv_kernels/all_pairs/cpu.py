"""Every pair in Numba."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.all_pairs.codes import AS_GIVEN, FIXED, FROM_EPS, FROM_NOISE, FROM_ZERO, SYMMETRIC, Box
from graphadv_kernels.runtime.launcher import Bytes, Reals, kernel, task_count, thread_count
from graphadv_kernels.runtime.noise import pair_bits, signed_unit
from graphadv_kernels.runtime.shares import device_function, even_share, with_sign
from graphadv_kernels.runtime.vectors import BLOCK, convert, count_from, load_block, store_block, total, where, zeros

_PANEL = 512  # columns whose factors stay in the cache while a task walks its rows


@device_function
def _clamped(value: Any, eps: float) -> Any:
    return where(value < 0, 0, where(value > eps, eps, value))


@device_function
def _decode(
    code: Any, row: int, col: int, order: int, eps: float, step: float, start: float, key: int, like: Any
) -> Any:
    cols = count_from(col, BLOCK)
    first = cols
    if order == SYMMETRIC:
        first = where(cols < row, row, cols)
    elif order == AS_GIVEN:
        first = cols * 0 + row
    noise = signed_unit(convert(pair_bits(key, first, cols + row - first), like))
    value = _clamped(noise * start, eps) + (code - FROM_NOISE) * step
    value = where(code >= FROM_ZERO - 32, (code - FROM_ZERO) * step, value)
    value = where(code >= FROM_EPS - 32, (code - FROM_EPS) * step + eps, value)
    return where(code >= FIXED, 0, value)


@kernel
def _pair_sum(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of rows. It decodes four at a time into its own scratch rows."""

    def body(
        task: int, tasks: int, codes: Bytes, n: int, order: int, eps: float, step: float,
        start: float, key: int, columns: Reals, width: int, out: Reals, scratch: Reals,
    ) -> None:  # fmt: skip
        first, stop = even_share(n, task, tasks)
        own = task * 4 * (n + BLOCK)
        for top in range(first, stop, 4):
            for k in range(4):
                row = min(top + k, stop - 1)
                for col in range(0, n, BLOCK):
                    code = convert(load_block(codes, row * n + col, n - col), out)
                    value = _decode(code, row, col, order, eps, step, start, key, out)
                    store_block(scratch, own + 4 * col + k * BLOCK, value, BLOCK)
            for feature in range(width):
                a = b = c = d = zeros(out, BLOCK)
                for col in range(0, n, BLOCK):
                    x, at = load_block(columns, feature * n + col, n - col), own + 4 * col
                    a += load_block(scratch, at, BLOCK) * x
                    b += load_block(scratch, at + BLOCK, BLOCK) * x
                    c += load_block(scratch, at + 2 * BLOCK, BLOCK) * x
                    d += load_block(scratch, at + 3 * BLOCK, BLOCK) * x
                for k, summed in enumerate((total(a), total(b), total(c), total(d))):
                    if top + k < stop:
                        out[(top + k) * width + feature] = summed

    return body


@kernel
def _pair_step(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of rows, with their codes and their degrees."""

    def body(
        task: int, tasks: int, codes: Bytes, n: int, order: int, eps: float, step: float,
        start: float, key: int, left: Reals, right: Reals, rank: int, degree: Reals,
    ) -> None:  # fmt: skip
        zero = zeros(degree, BLOCK)
        for panel in range(0, n, _PANEL):
            for row in range(*even_share(n, task, tasks)):
                summed = zero
                for col in range(panel, min(panel + _PANEL, n), BLOCK):
                    slope = back = zero
                    for at in range(0, rank * n, n):
                        slope += load_block(right, at + col, n - col) * left[at + row]
                        if order == SYMMETRIC:
                            back += load_block(left, at + col, n - col) * right[at + row]
                    code = convert(load_block(codes, row * n + col, n - col), degree)
                    code = where(count_from(col, BLOCK) < n, code, FIXED)
                    sign = where(code >= FIXED, 0, with_sign(zero + 1, slope + back))
                    moved = _decode(code, row, col, order, eps, step, start, key, degree) + sign * step
                    code = where(moved < 0, FROM_ZERO, where(moved > eps, FROM_EPS, code + sign))
                    store_block(codes, row * n + col, convert(code, codes), n - col)
                    summed += _clamped(moved, eps)
                degree[row] = degree[row] + total(summed) if panel else total(summed)

    return body


def pair_sum(codes: Tensor, order: int, box: Box, columns: Tensor, out: Tensor) -> None:
    n, width = out.shape
    tasks = min(task_count(n * n // 2), 8 * thread_count())
    scratch = out.new_empty(tasks, 4, n + BLOCK)
    _pair_sum(out.dtype)(tasks, codes, n, order, *box, columns, width, out, scratch)


def pair_step(codes: Tensor, order: int, box: Box, left: Tensor, right: Tensor, degree: Tensor) -> None:
    n = len(codes)
    tasks = min(task_count(n * n), n // 32 + 1)
    _pair_step(degree.dtype)(tasks, codes, n, order, *box, left, right, len(left), degree)
