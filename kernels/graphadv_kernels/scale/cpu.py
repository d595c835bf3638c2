"""The normalising factors in Numba. A task owns a range of values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.runtime.launcher import Reals, kernel, task_count
from graphadv_kernels.runtime.tasks import task_range
from graphadv_kernels.runtime.vectors import given


@kernel
def _power(dtype: torch.dtype) -> Callable[..., None]:
    def body(
        task: int, tasks: int, count: int, out: Reals, first: Reals, second: Reals, root: bool, backward: bool
    ) -> None:
        for at in range(*task_range(count, task, tasks)):
            if backward:
                out[at] = second[at] * first[at] * first[at] * (-0.5 * first[at] if root else -1.0)
            else:
                degree = first[at] + second[at] if given(second) else first[at]
                out[at] = 0.0 if degree == 0 else 1 / (math.sqrt(degree) if root else degree)

    return body


@kernel
def _divide(dtype: torch.dtype) -> Callable[..., None]:
    def body(
        task: int, tasks: int, count: int, total: Reals, sent: Reals, loops: Reals, dloops: Reals, scale: Reals
    ) -> None:
        for at in range(*task_range(count, task, tasks)):
            own = loops[at] * dloops[at] if given(loops) else 0.0
            summed = total[at] + own + (sent[at] + own if given(sent) else 0.0)
            total[at] = 0.0 if scale[at] == 0 else summed / scale[at]

    return body


def power(out: Tensor, *arguments: Any) -> None:
    _power(out.dtype)(task_count(out.numel()), out.numel(), out, *arguments)


def divide(total: Tensor, *arguments: Tensor | None) -> None:
    _divide(total.dtype)(task_count(total.numel()), total.numel(), total, *arguments)
