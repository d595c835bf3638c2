"""Neighbour sampling in Triton, around torch's radix sort."""

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import count_below, mix
from graphadv_kernels.sample.reference import distinct

__all__ = ["distinct", "draw"]


@triton.jit(do_not_specialize=["rows", "edges", "first", "key"])
def draw_kernel(
    ptr: tl.tensor, col: tl.tensor, weight: tl.tensor, frontier: tl.tensor, rows: tl.tensor, edges: tl.tensor,
    starts: tl.tensor, first: tl.tensor, local: tl.tensor, key: tl.tensor, slot: tl.tensor, source: tl.tensor,
    target: tl.tensor, unseen: tl.tensor, scaled: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """See `reference.draw`. A program owns BLOCK of the drawn edges, and finds their rows by binary search."""
    edge = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = edge < edges
    row = count_below(starts, rows, edge + 1) - 1
    node, at = tl.load(frontier + row), tl.load(starts + row)
    count, low = tl.maximum(tl.load(starts + row + 1) - at, 1), tl.load(ptr + node)
    degree = (tl.load(ptr + node + 1) - low).to(tl.int64)
    start = (degree * mix(mix((node ^ key).to(tl.uint32))).to(tl.int64)) >> 32
    drawn = low + (start + (edge - at) * degree) // count
    other, strength = tl.load(col + drawn, live, other=0), tl.load(weight + drawn, live, other=0)
    tl.store(slot + edge, drawn, live)
    tl.store(source + edge, other, live)
    tl.store(target + edge, first + row, live)
    tl.store(unseen + edge, tl.where(tl.load(local + other) < 0, other, -1), live)
    tl.store(scaled + edge, strength * (degree.to(strength.dtype) / count.to(strength.dtype)), live)


def draw(
    incoming: CSR, weight: Tensor, frontier: Tensor, starts: Tensor, first: int, local: Tensor, key: int, *out: Tensor
) -> None:
    sizes = len(frontier), len(out[0])
    tiles.over_values(draw_kernel, sizes[1], *incoming[:2], weight, frontier, *sizes, starts, first, local, key, *out)
