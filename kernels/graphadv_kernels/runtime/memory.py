"""Allocation of kernel outputs.

Faulting in a fresh CPU tensor costs as much as the kernel that fills it, so large ones come from
a pool of blocks on huge pages. A block returns to the pool only when torch has freed the storage
on it. The pool never holds more than was once in use at the same time, and it empties when its
last tensor goes.
"""

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_POOLED_BYTES = 4 << 20  # from here on, NumPy asks Linux for huge pages
_CACHE_LINE = 64


class _Pool:
    """Each change is one dict operation, as blocks come back from any thread at any time."""

    def __init__(self) -> None:
        self.free: dict[int, np.ndarray] = {}
        self.used: dict[int, int] = {}
        self.peak = 0

    def take(self, size: int) -> np.ndarray:
        block = self._reuse(size + _CACHE_LINE)
        if block is None:
            needed = sum(self.used.copy().values()) + size
            self.peak = max(self.peak, needed)
            for key in list(self.free):  # the longest unused go first
                if needed + sum(map(len, self.free.copy().values())) > self.peak:
                    self.free.pop(key, None)
            block = np.empty(size + _CACHE_LINE, np.uint8)
        self.used[id(block)] = len(block)
        start = -block.ctypes.data % _CACHE_LINE
        view = block[start : start + size]
        weakref.finalize(view, self._give_back, block).atexit = False
        return view

    def _reuse(self, size: int) -> np.ndarray | None:
        for key, block in reversed(self.free.copy().items()):
            if size <= len(block) <= size * 1.25 and self.free.pop(key, None) is not None:
                return block
        return None

    def _give_back(self, block: np.ndarray) -> None:
        del self.used[id(block)]
        self.free[id(block)] = block
        if not self.used:
            self.free, self.peak = {}, 0


_pool = _Pool()


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised, contiguous tensor on the device of `like`."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_BYTES or not like.is_cpu:
        return torch.empty(*shape, dtype=dtype, device=like.device)
    storage = torch.from_numpy(_pool.take(size)).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage, 0, tuple(shape), ())
