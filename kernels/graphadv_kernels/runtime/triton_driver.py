"""Starting Triton and launching its kernels. Only public parts of Triton are used, here and elsewhere."""

import subprocess
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)


@cache
def start_driver() -> None:
    """Triton builds a C extension at its first launch. Do that now, so that a failure names its cause."""
    if INTERPRETED:
        return
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        raise RuntimeError(
            f"Triton cannot start: {error}\nIt needs the GPU's driver, a C compiler and Python's headers. Install "
            "gcc and python3-dev, or name a compiler in CC. backend='reference' runs on the GPU without Triton."
        ) from error


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run `kernel` on the GPU of its first tensor, which need not be the current one. An empty grid does nothing."""
    if 0 not in grid:
        first = next(value for value in arguments if isinstance(value, Tensor))
        with torch.cuda.device(first.get_device()):
            kernel[grid](*arguments, enable_fp_fusion=True, **options)


def cdiv(count: int, size: int) -> int:
    """Triton's own, and its `next_power_of_2`, take microseconds on the host."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
