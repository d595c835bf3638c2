"""Starting Triton, and launching and tuning its kernels. Only public parts of Triton are used, here and elsewhere."""

import subprocess
import threading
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


def launch(kernel: Any, grid: Any, *arguments: Any, **options: Any) -> None:
    """Run `kernel` on the GPU of its first tensor, which need not be the current one. An empty grid does nothing."""
    if callable(grid) or 0 not in grid:
        first = next(value for value in arguments if isinstance(value, Tensor))
        with torch.cuda.device(first.get_device()):
            kernel[grid](*arguments, enable_fp_fusion=True, **options)


def cdiv(count: int, size: int) -> int:
    """Triton's own, and its `next_power_of_2`, take microseconds on the host."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@cache
def gpu_model(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "none"


class Tuned:
    """A kernel under Triton's autotuner. `key` names the arguments that a choice depends on, and
    `updated` the tensors that the kernel both reads and writes.

    A tile's shape fixes the order of summation, so choices are kept on disk, beside the compiled
    kernels. A seed then gives the same bits in later runs.
    """

    def __init__(self, kernel: Any, configs: list[triton.Config], key: list[str], updated: list[str]) -> None:
        self._tuner = triton.autotune(configs, key, restore_value=updated, cache_results=True)(kernel)
        self._lock = threading.Lock()  # the autotuner keeps a call's arguments on itself

    def __call__(self, grid: Any, *arguments: Any) -> None:
        with self._lock:
            launch(self._tuner, grid, *arguments)
