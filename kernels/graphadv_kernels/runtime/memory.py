"""Allocation of kernel outputs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_BYTES = 4 << 20  # from here on, NumPy asks Linux for huge pages
_CACHE_LINE = 64


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised, contiguous tensor on the device of `like`.

    Faulting in a fresh CPU tensor by 4 KiB pages costs more than most kernels that fill it. On
    huge pages it costs about as much as reusing a buffer, so there is no pool to manage.
    """
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_BYTES or not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    storage = torch.from_numpy(raw[start : start + size]).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage, 0, tuple(shape))
