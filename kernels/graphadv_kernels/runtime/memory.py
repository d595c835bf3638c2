"""Allocation of kernel outputs.

Faulting in a fresh CPU tensor costs as much as the kernel that fills it, so large ones come from
a pool of blocks on huge pages. A block returns to the pool only when torch has freed the storage
on it. Three rules bound the pool:

- It never holds more than was once in use at the same time, and it empties when its last tensor goes.
- It keeps `_SPARE_BYTES` of free blocks, and more only once memory that it released is asked for again.
  So a loop stops faulting after its second pass, and a single burst is given back at once.
- Beyond `_SPARE_BYTES`, a block that lies unused for `_IDLE_SECONDS` is released.
"""

import math
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_POOLED_BYTES = 4 << 20  # from here on, NumPy asks Linux for huge pages
_SPARE_BYTES = 256 << 20
_IDLE_SECONDS = 60
_CACHE_LINE = 64


class _Pool:
    """Each change of owner is one dict operation, as blocks come back from any thread at any time."""

    def __init__(self) -> None:
        self.free: dict[int, np.ndarray] = {}  # the longest unused first
        self.used: dict[int, int] = {}
        self.idle: set[int] = set()  # free ever since the last sweep
        self.peak, self.released, self.allowance = 0, 0, _SPARE_BYTES
        self.sweeper: threading.Thread | None = None

    def take(self, size: int) -> np.ndarray:
        block = self._reuse(size + _CACHE_LINE)
        if block is None:
            needed = sum(self.used.copy().values()) + size
            self.peak = max(self.peak, needed)
            self._trim(self.peak - needed)
            block = np.empty(size + _CACHE_LINE, np.uint8)
            if self.released:
                self._allow(min(len(block), self.released))
        self.used[id(block)] = len(block)
        self.idle.discard(id(block))
        start = -block.ctypes.data % _CACHE_LINE
        view = block[start : start + size]
        weakref.finalize(view, self._give_back, block).atexit = False
        return view

    def sweep(self) -> None:
        """Release the blocks that nothing has used since the last sweep."""
        size = sum(len(block) for key in self.idle.copy() if (block := self.free.pop(key, None)) is not None)
        self.released, self.allowance = self.released + size, max(self.allowance - size, _SPARE_BYTES)
        self.idle = set(self.free.copy())

    def _reuse(self, size: int) -> np.ndarray | None:
        for key, block in reversed(self.free.copy().items()):
            if size <= len(block) <= size * 1.25 and self.free.pop(key, None) is not None:
                return block
        return None

    def _trim(self, limit: int) -> int:
        """Release free blocks until at most `limit` bytes are left. Returns the bytes released."""
        blocks = self.free.copy()
        before = left = sum(map(len, blocks.values()))
        for key, block in blocks.items():
            if left <= limit:
                break
            self.free.pop(key, None)
            left -= len(block)
        return before - left

    def _allow(self, size: int) -> None:
        self.released, self.allowance = max(self.released - size, 0), self.allowance + size
        if self.sweeper is None or not self.sweeper.is_alive():
            self.sweeper = threading.Thread(target=self._keep_sweeping, name="graphadv pool", daemon=True)
            self.sweeper.start()

    def _keep_sweeping(self) -> None:
        while self.allowance > _SPARE_BYTES:
            time.sleep(_IDLE_SECONDS)
            self.sweep()

    def _give_back(self, block: np.ndarray) -> None:
        del self.used[id(block)]
        self.free[id(block)] = block
        if self.used:
            self.released += self._trim(self.allowance)
        else:
            self.free, self.peak, self.released, self.allowance = {}, 0, 0, _SPARE_BYTES


_pool = _Pool()


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised, contiguous tensor on the device of `like`."""
    size = math.prod(shape) * (dtype or like.dtype).itemsize
    if size < _POOLED_BYTES or not like.is_cpu:
        sizes: Any = shape or [()]  # torch reads separate sizes faster than a tuple, and no keyword faster than one
        return like.new_empty(*sizes) if dtype is None else like.new_empty(*sizes, dtype=dtype)
    # It is no view and its storage has no other owner, so autograd adds further gradients to it in place.
    out = like.new_empty(0, dtype=dtype)
    return out.set_(torch.from_numpy(_pool.take(size)).view(out.dtype).view(tuple(shape)))  # type: ignore[call-overload]


def moved(tensor: Tensor | None, device: torch.device) -> Any:
    """`tensor` on `device`. From the CPU to a GPU it goes through pinned memory, so the host does not wait."""
    if tensor is not None and tensor.is_cpu and device.type == "cuda":
        whole = tensor.contiguous() if tensor.layout == torch.strided else tensor  # an expanded one cannot be pinned
        return whole.pin_memory().to(device, non_blocking=True)
    return None if tensor is None else tensor.to(device)
