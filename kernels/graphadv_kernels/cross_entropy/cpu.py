"""Cross-entropy against soft targets in Numba."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.runtime.launcher import Reals, Stored, kernel, task_count
from graphadv_kernels.runtime.tasks import task_range
from graphadv_kernels.runtime.vectors import (
    BLOCK,
    count_from,
    exp,
    given,
    largest,
    load,
    load_block,
    store,
    store_block,
    total,
    where,
    zeros,
)


@kernel
def _softmax(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of rows, and a row of `powers`. Without `slope`, `target` is the output.

    Masks are slow with AVX2, so a row's last block runs on into the task's later rows, which are written after it.
    """

    def body(
        task: int, tasks: int, rows: int, width: int, powers: Reals, logits: Stored, scale: float, target: Reals,
        floor: Reals, slope: Stored, each: Reals,
    ) -> None:  # fmt: skip
        zero, own = zeros(logits, BLOCK), task * (width + 2 * BLOCK)
        first, last = task_range(rows, task, tasks)
        for row in range(first, last):
            at, left, top, summed, matched = row * width, (last - row) * width, zero - np.inf, zero, zero
            for col in range(0, width, BLOCK):
                z = load_block(logits, at + col, left - col)
                top = where(count_from(col, BLOCK) < width, where(z > top, z, top), top)
            peak = largest(top)
            for col in range(0, width, BLOCK):
                z, inside = (load_block(logits, at + col, left - col) - peak) * scale, count_from(col, BLOCK) < width
                power = where(inside, exp(z), 0)
                store(powers, own + col, power)
                summed += power
                matched += where(inside, z * (load_block(target, at + col, left - col) if given(slope) else power), 0)
            normaliser = total(summed)
            for col in range(0, width, BLOCK):
                found = load(powers, own + col, BLOCK) * (1 / normaliser)
                if given(slope):
                    found = (found - load_block(target, at + col, left - col)) * (1 / rows)
                    store_block(slope, at + col, found, left - col)
                else:
                    store_block(target, at + col, found, left - col)
            expected = total(matched) if given(slope) else total(matched) / normaliser
            each[row] = math.log(normaliser) - expected - (floor[row] if given(floor) else 0)

    return body


def softmax(logits: Tensor, *others: Any) -> None:
    tasks = min(task_count(logits.numel() + 64 * len(logits)), len(logits))
    powers = logits.new_empty((tasks, logits.shape[1] + 2 * BLOCK), dtype=sum_dtype(logits.dtype))
    _softmax(logits.dtype)(tasks, *logits.shape, powers, logits, *others)
