"""Cross-entropy against soft targets in Numba."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.runtime.launcher import Reals, Stored, kernel, task_count
from graphadv_kernels.runtime.tasks import task_range
from graphadv_kernels.runtime.vectors import (
    BLOCK,
    count_from,
    exp,
    given,
    largest,
    load_block,
    store_block,
    total,
    where,
    zeros,
)


@kernel
def _softmax(dtype: torch.dtype) -> Callable[..., None]:
    """A task owns a range of rows. Without `slope`, `target` is the output."""

    def body(
        task: int, tasks: int, rows: int, width: int, logits: Stored, scale: float, target: Reals,
        floor: Reals, slope: Stored, each: Reals,
    ) -> None:  # fmt: skip
        zero = zeros(logits, BLOCK)
        for row in range(*task_range(rows, task, tasks)):
            at, top, summed, matched = row * width, zero - np.inf, zero, zero
            for col in range(0, width, BLOCK):
                z = load_block(logits, at + col, width - col)
                top = where(count_from(col, BLOCK) < width, where(z > top, z, top), top)
            peak = largest(top)
            for col in range(0, width, BLOCK):
                z = (load_block(logits, at + col, width - col) - peak) * scale
                summed += where(count_from(col, BLOCK) < width, exp(z), 0)
            normaliser = total(summed)
            for col in range(0, width, BLOCK):
                z = (load_block(logits, at + col, width - col) - peak) * scale
                wanted = found = exp(z) * (1 / normaliser)
                if given(slope):
                    wanted = load_block(target, at + col, width - col)
                    store_block(slope, at + col, (found - wanted) * (1 / rows), width - col)
                else:
                    store_block(target, at + col, found, width - col)
                matched += where(count_from(col, BLOCK) < width, wanted * z, 0)
            each[row] = math.log(normaliser) - total(matched) - (floor[row] if given(floor) else 0)

    return body


def softmax(logits: Tensor, *others: Any) -> None:
    tasks = task_count(logits.numel() + 64 * len(logits))
    _softmax(logits.dtype)(tasks, *logits.shape, logits, *others)
