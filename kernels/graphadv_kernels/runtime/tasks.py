"""Helpers inside Numba kernels: a task's range of the work, signs and noise."""

from typing import Any

from graphadv_kernels.runtime import noise
from graphadv_kernels.runtime.launcher import device_function
from graphadv_kernels.runtime.vectors import where

for _function in (noise.mix, noise.pair_bits, noise.signed_unit):
    device_function(_function)

_ROW_COST = 2  # in edges


@device_function
def with_sign(size: Any, of: Any) -> Any:
    """size · sign(of), for scalars and vectors alike."""
    return where(of > 0, size, where(of < 0, size - size - size, size - size))


@device_function
def task_range(count: int, task: int, tasks: int) -> tuple[int, int]:
    """A task's range of `count` items of equal cost."""
    return count * task // tasks, count * (task + 1) // tasks


@device_function
def _first_row(ptr: Any, rows: int, cost: int) -> int:
    low, high = 0, rows
    while low < high:
        middle = (low + high) >> 1
        if ptr[middle] + _ROW_COST * middle < cost:
            low = middle + 1
        else:
            high = middle
    return low


@device_function
def task_rows(ptr: Any, rows: int, task: int, tasks: int) -> tuple[int, int]:
    """A task's range of rows. All ranges hold about as many edges, however skewed the degrees."""
    low, high = task_range(ptr[rows] + _ROW_COST * rows, task, tasks)
    return _first_row(ptr, rows, low), _first_row(ptr, rows, high)
