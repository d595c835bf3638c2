"""What the Triton kernels share that read several operands' rows for each edge.

A program owns PIECES pairs of a piece and a head, and a step holds PIECES × EDGES × FEATURES values
of each operand. Kernels without heads cut wide rows into parts, which then count as heads.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import edge_ids, narrowed, store_sum
from graphadv_kernels.runtime.triton_driver import cdiv, launch, next_power_of_2

_PART = 512 if tiles.INTERPRETED else 128  # columns


def column_parts(width: int) -> tuple[int, int]:
    """The number of parts of a row, and the columns of each."""
    features = min(next_power_of_2(width), _PART)
    return cdiv(width, features), features


def _shape(features: int, pairs: int) -> dict[str, int]:
    """Eight values for each thread, as a step holds several such tiles at once."""
    if tiles.INTERPRETED:
        return {"PIECES": min(next_power_of_2(pairs), max(4096 // features, 1)), "EDGES": 64}
    slots = min(max(1024 // features, 1), 64)
    return {"PIECES": max(slots // 4, 1), "EDGES": min(slots, 4), "num_warps": max(features // 256, 4), **_registers()}


@cache
def _registers() -> dict[str, int]:
    """Without a limit, NVIDIA's assembler aims at a round number of registers, and spills to reach it."""
    return {"maxnreg": 255} if triton.runtime.driver.active.get_current_target().backend == "cuda" else {}


def over_rows(kernel: Any, csr: CSR, heads: int, features: int, *arguments: Any, joins: bool = False) -> None:
    """Launch a kernel that takes the plan first, and HEADS, FEATURES, PIECES and EDGES last.

    With `joins` it gets the split rows as its pieces, whose slots are the rows of their partial results.
    """
    assert csr.plan is not None
    pieces = tiles.piece_count(csr)
    plan, count = (csr.plan[pieces:], tiles.split_count(csr)) if joins else (csr.plan, pieces)
    if count:
        shape = _shape(features, count * heads)
        grid = (cdiv(count * heads, shape["PIECES"]),)
        launch(kernel, grid, plan, count, *arguments, HEADS=heads, FEATURES=features, **shape)


def scratch_for(csr: CSR, out: Tensor | None) -> Any:
    """Room for the partial sums of the rows of `out`, if there is one."""
    return None if out is None else tiles.scratch(csr, out, out.shape[1:].numel())


def join_all(csr: CSR, *pairs: tuple[Tensor, Tensor | None]) -> None:
    """Add up the split rows of each (partials, out)."""
    for partials, out in pairs:
        if out is not None:
            tiles.join(csr, partials, out)


@triton.jit
def read_edges(
    col: tl.tensor, eid: tl.tensor, weight: tl.tensor, slot: tl.tensor, live: tl.tensor, REAL: tl.constexpr
) -> tuple:
    """Each slot's other end, edge and weight. Without `col`, the other end is the slot itself."""
    index, strength = edge_ids(eid, slot, live), live.to(REAL)
    if weight is not None:
        strength = tl.load(weight + index, live, other=0)
    return edge_ids(col, slot, live), index, strength


@triton.jit
def load_rows(
    pointer: tl.tensor, row: tl.tensor, live: tl.tensor, feature: tl.tensor, WIDTH: tl.constexpr, REAL: tl.constexpr
) -> tl.tensor:
    """pointer[row, feature] where `live`, and 0 elsewhere. `row` has two dimensions and `feature` three."""
    return tl.load(pointer + row[:, :, None] * WIDTH + feature, live[:, :, None] & (feature < WIDTH), other=0).to(REAL)


@triton.jit
def store_rows(
    pointer: tl.tensor, row: tl.tensor, live: tl.tensor, feature: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    at = pointer + row[:, :, None] * WIDTH + feature
    tl.store(at, narrowed(values, pointer), live[:, :, None] & (feature < WIDTH))


@triton.jit
def store_total(
    out: tl.tensor, partials: tl.tensor, row: tl.tensor, partial: tl.tensor, stride: tl.constexpr,
    column: tl.tensor, inside: tl.tensor, terms: tl.tensor,
) -> None:  # fmt: skip
    """`store_sum` of the sum of a tile over its edges."""
    summed = tl.sum(terms, 1, keep_dims=True)
    store_sum(out, partials, row[:, None, None], partial[:, None, None], stride, column, summed, inside)
