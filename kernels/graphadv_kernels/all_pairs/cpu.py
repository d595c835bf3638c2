"""Every pair in Numba."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.all_pairs.codes import AS_GIVEN, FIXED, FROM_EPS, FROM_NOISE, FROM_ZERO, SYMMETRIC, Box
from graphadv_kernels.runtime.launcher import Bytes, Reals, device_function, kernel, task_count, thread_count
from graphadv_kernels.runtime.noise import pair_bits, signed_unit
from graphadv_kernels.runtime.products import four_rows
from graphadv_kernels.runtime.tasks import task_range, with_sign
from graphadv_kernels.runtime.vectors import BLOCK, convert, count_from, load_block, store_block, total, where, zeros

_PANEL = 256  # columns whose factors stay in the cache while a task walks its rows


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
def _pair_sum(dtype: torch.dtype, wide: bool) -> Callable[..., None]:
    """A task owns a range of rows. It decodes four at a time into its own scratch rows.

    `x` is n × width if `wide`, and width × n otherwise, so that its vectors are full either way.
    """

    def body(
        task: int, tasks: int, codes: Bytes, n: int, order: int, eps: float, step: float,
        start: float, key: int, x: Reals, width: int, out: Reals, scratch: Reals, length: int,
    ) -> None:  # fmt: skip
        first, stop = task_range(n, task, tasks)
        own = task * 4 * length
        for top in range(first, stop, 4):
            for k in range(4):
                row = min(top + k, stop - 1)
                for col in range(0, n, BLOCK):
                    code = convert(load_block(codes, row * n + col, n - col), out)
                    value = _decode(code, row, col, order, eps, step, start, key, out)
                    store_block(scratch, own + k * length + col, value, BLOCK)
            for feature in range(0, width, BLOCK if wide else 1):
                if wide:
                    a, b, c, d = four_rows(scratch, own, length, 1, 4, x, feature, width, width - feature, n)
                else:
                    a = b = c = d = zeros(out, BLOCK)
                    for col in range(0, n, BLOCK):
                        values, at = load_block(x, feature * n + col, n - col), own + col
                        a += load_block(scratch, at, BLOCK) * values
                        b += load_block(scratch, at + length, BLOCK) * values
                        c += load_block(scratch, at + 2 * length, BLOCK) * values
                        d += load_block(scratch, at + 3 * length, BLOCK) * values
                for k in range(min(4, stop - top)):
                    summed, at = (a, b, c, d)[k], (top + k) * width + feature
                    if wide:
                        store_block(out, at, summed, width - feature)
                    else:
                        out[at] = total(summed)

    return body


@kernel
def _pair_step(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of rows, with their codes and their degrees. The factors are blocks × rank × BLOCK."""

    def body(
        task: int, tasks: int, codes: Bytes, n: int, order: int, eps: float, step: float,
        start: float, key: int, left: Reals, right: Reals, rank: int, degree: Reals,
    ) -> None:  # fmt: skip
        zero, (first, stop) = zeros(degree, BLOCK), task_range((n + 3) // 4, task, tasks)
        for panel in range(0, n, _PANEL):
            for top in range(4 * first, 4 * stop, 4):
                own = top // BLOCK * BLOCK * rank + top % BLOCK
                for col in range(panel, min(panel + _PANEL, n), BLOCK):
                    both = rank if order == SYMMETRIC else 0
                    slopes = four_rows(left, own, 1, BLOCK, 4, right, col * rank, BLOCK, BLOCK, rank)
                    back = four_rows(right, own, 1, BLOCK, 4, left, col * rank, BLOCK, BLOCK, both)
                    for k in range(min(4, n - top)):
                        row = top + k
                        code = convert(load_block(codes, row * n + col, n - col), degree)
                        code = where(count_from(col, BLOCK) < n, code, FIXED)
                        sign = where(code >= FIXED, 0, with_sign(zero + 1, slopes[k] + back[k]))
                        moved = _decode(code, row, col, order, eps, step, start, key, degree) + sign * step
                        code = where(moved < 0, FROM_ZERO, where(moved > eps, FROM_EPS, code + sign))
                        store_block(codes, row * n + col, convert(code, codes), n - col)
                        summed = total(_clamped(moved, eps))
                        degree[row] = degree[row] + summed if col else summed

    return body


def pair_sum(codes: Tensor, order: int, box: Box, columns: Tensor, out: Tensor) -> None:
    n, width = out.shape
    tasks, wide = min(task_count(n * n // 2), 8 * thread_count()), width >= BLOCK // 2
    length = (n // BLOCK + 1) * BLOCK
    x, scratch = columns.t().contiguous() if wide else columns, out.new_empty(tasks, 4, length)
    _pair_sum(out.dtype, wide)(tasks, codes, n, order, *box, x, width, out, scratch, length)


def pair_step(codes: Tensor, order: int, box: Box, left: Tensor, right: Tensor, degree: Tensor) -> None:
    n, rank = len(codes), len(left)
    tasks = min(task_count(n * n), n // 128 + 1)
    padded = (torch.nn.functional.pad(factor, (0, -n % BLOCK)) for factor in (left, right))
    blocked = (factor.view(rank, -(-n // BLOCK), BLOCK).transpose(0, 1).contiguous() for factor in padded)
    _pair_step(degree.dtype)(tasks, codes, n, order, *box, *blocked, rank, degree)
