"""How a kernel that holds a neighbour's row in one vector cuts up a row that is too wide for that."""

import torch

MAX_LANES = 512


def column_tiles(width: int) -> list[tuple[int, int]]:
    """The first column and the number of columns of each part."""
    return [(offset, min(MAX_LANES, width - offset)) for offset in range(0, width, MAX_LANES)]


def head_group(heads: int, width: int) -> int:
    """How many heads are read together: all of them, or an equal part. Each is padded to a power of two."""
    most = max(MAX_LANES >> (width - 1).bit_length(), 1)
    return heads if heads <= most else max(count for count in range(1, most + 1) if heads % count == 0)


def edges_ahead(width: int, dtype: torch.dtype, far: bool = True) -> int:
    """How far a CPU kernel prefetches: about 16 KiB of neighbours' rows from memory, or 4 KiB from the cache."""
    size = width * dtype.itemsize
    return min(max(16384 // size, 8), 96) if far else min(max(4096 // size, 6), 24)
