"""Cross-entropy against soft targets in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import narrowed, number
from graphadv_kernels.runtime.triton_driver import cdiv, launch


@triton.jit(do_not_specialize=["rows", "scale"])
def softmax_kernel(
    rows: tl.tensor, width: tl.tensor, logits: tl.tensor, scale: tl.tensor, target: tl.tensor,
    floor: tl.tensor, slope: tl.tensor, each: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Logits are rows × width. A program owns ROWS rows, and walks them twice, COLS at a time."""
    REAL: tl.constexpr = each.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    peak, normaliser, done = tl.full((ROWS, 1), -1e30, REAL), tl.zeros((ROWS, 1), REAL), 0
    while done < width:
        col = done + tl.arange(0, COLS)[None, :]
        z = tl.load(logits + row * width + col, (row < rows) & (col < width), other=0).to(REAL)
        z = tl.where(col < width, z * number(scale, REAL), -float("inf"))
        higher = tl.maximum(peak, tl.max(z, 1, keep_dims=True))
        normaliser = normaliser * tl.exp(peak - higher) + tl.sum(tl.exp(z - higher), 1, keep_dims=True)
        peak, done = higher, done + COLS
    matched, done = tl.zeros((ROWS, 1), REAL), 0
    if floor is not None:
        matched += tl.load(floor + row, row < rows, other=0)
    while done < width:
        col = done + tl.arange(0, COLS)[None, :]
        at, live = row * width + col, (row < rows) & (col < width)
        z = tl.where(live, tl.load(logits + at, live, other=0).to(REAL) * number(scale, REAL) - peak, 0)
        wanted = tl.exp(z) / normaliser
        if slope is None:
            tl.store(target + at, wanted, live)
        else:
            found, wanted = wanted, tl.load(target + at, live, other=0)
            tl.store(slope + at, narrowed((found - wanted) / rows, slope), live)
        matched += tl.sum(wanted * z, 1, keep_dims=True)
        done += COLS
    tl.store(each + row, tl.log(normaliser) - matched, row < rows)


def softmax(logits: Tensor, scale: float, *others: Tensor | None) -> None:
    rows, width = logits.shape
    tile = tiles.row_tile(width)
    launch(softmax_kernel, (cdiv(rows, tile[0]),), rows, width, logits, tiles.float_bits(scale), *others, *tile)
