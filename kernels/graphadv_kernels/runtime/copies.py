"""Copies of many short rows on the CPU. Torch spends more on each row than on its bytes, and prefetches none."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.runtime.launcher import Int64s, Reals, Stored, kernel, task_count
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.rows import column_tiles
from graphadv_kernels.runtime.tasks import task_range
from graphadv_kernels.runtime.vectors import BLOCK, load, load_block, prefetch, store, store_block, zeros

_AHEAD = 16  # rows


@kernel
def _pad(dtype: torch.dtype, width: int, missing: int) -> Callable[..., None]:
    """`width` columns from `offset` on, then `missing` zeros. A task owns a range of rows."""

    def body(task: int, tasks: int, rows: int, stride: int, pitch: int, offset: int, x: Stored, out: Stored) -> None:
        for row in range(*task_range(rows, task, tasks)):
            store(out, row * pitch + offset, load(x, row * stride + offset, width))
            if missing:
                store(out, row * pitch + offset + width, zeros(x, missing))

    return body


def padded(x: Tensor, pitch: int) -> Tensor:
    """A contiguous `x` with its rows filled with zeros to `pitch` values."""
    out, stride = empty((*x.shape[:-1], pitch), x), x.shape[-1]
    for offset, width in column_tiles(stride):
        copy = _pad(x.dtype, width, pitch - stride if offset + width == stride else 0)
        copy(task_count(x.numel() // 4), x.numel() // stride, stride, pitch, offset, x, out)
    return out


@kernel
def _take(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of the ids."""

    def body(task: int, tasks: int, ids: Int64s, rows: int, width: int, x: Reals, out: Stored) -> None:
        for row in range(*task_range(rows, task, tasks)):
            at, later = ids[row] * width, ids[min(row + _AHEAD, rows - 1)] * width
            for col in range(0, width, BLOCK):
                prefetch(x, later + col, BLOCK)
                store_block(out, row * width + col, load_block(x, at + col, width - col), width - col)

    return body


def rows_in_bf16(x: Tensor, ids: Tensor) -> Tensor:
    """`x[ids].bfloat16()` in one pass, for a contiguous fp32 matrix and int64 ids that are known to be in range."""
    out = empty((len(ids), x.shape[1]), x, torch.bfloat16)
    _take(out.dtype)(task_count(out.numel() // 2), ids.contiguous(), *out.shape, x, out)
    return out


@kernel
def _rescale(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of rows."""

    def body(
        task: int, tasks: int, rows: int, width: int, x: Stored, center: Reals, scale: Reals, offset: Reals, out: Stored
    ) -> None:
        for row in range(*task_range(rows, task, tasks)):
            for col in range(0, width, BLOCK):
                at, left = row * width + col, width - col
                value = (load_block(x, at, left) - load_block(center, col, left)) * load_block(scale, col, left)
                store_block(out, at, value + load_block(offset, col, left), left)

    return body


def rescaled(x: Tensor, center: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """(x − center) · scale + offset in the type of the matrix `x`, with no wider temporary. The rest are rows."""
    out, columns = empty(x.shape, x), (t.to(sum_dtype(x.dtype)).contiguous() for t in (center, scale, offset))
    _rescale(x.dtype)(task_count(x.numel() // 3), *x.shape, x.contiguous(), *columns, out)
    return out
