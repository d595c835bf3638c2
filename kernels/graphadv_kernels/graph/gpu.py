"""Graph construction in Triton, around torch's radix sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.graph.csr import PIECE_EDGES, spare_pieces
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import count_below
from graphadv_kernels.runtime.triton_driver import cdiv, launch

WINDOW = 128  # consecutive rows that the schedule orders by length
SORTED_AT_ONCE = 1 << 22  # edges


@triton.jit(do_not_specialize=["edges", "sources", "targets"])
def survey_kernel(
    ends: tl.tensor, edges: tl.tensor, sources: tl.tensor, targets: tl.tensor, flags: tl.tensor,
    missing: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program checks BLOCK edges. Programs only ever write zeros, so they cannot disagree."""
    edge = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, before = edge < edges, tl.maximum(edge - 1, 0)
    source, target = tl.load(ends + edge, live, other=0), tl.load(ends + edges + edge, live, other=0)
    valid = (source >= 0) & (source < sources) & (target >= 0) & (target < targets)
    tl.store(missing + target, 0.0, live & valid & (source == target))
    flag = flags + tl.zeros((BLOCK,), tl.int32)
    tl.store(flag, 0, live & ~valid)
    tl.store(flag + 1, 0, live & (tl.load(ends + before, live, other=0) > source))
    tl.store(flag + 2, 0, live & (tl.load(ends + edges + before, live, other=0) > target))


@triton.jit(do_not_specialize=["edges", "rows"])
def group_kernel(
    row: tl.tensor, order: tl.tensor, col: tl.tensor, edges: tl.tensor, rows: tl.tensor, ptr: tl.tensor,
    col_out: tl.tensor, eid: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A CSR from the sorted `row` and its permutation `order`. A program owns BLOCK slots and BLOCK rows."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    edge = tiles.edge_ids(order, at, at < edges)
    tl.store(col_out + at, tl.load(col + edge, at < edges), at < edges)
    if eid is not None:
        tl.store(eid + at, edge, at < edges)
    if tl.program_id(0).to(tl.int64) * BLOCK <= rows:
        tl.store(ptr + at, count_below(row, edges, at), at <= rows)


@triton.jit(do_not_specialize=["edges", "rows", "first_id"])
def interleave_kernel(
    ptr: tl.tensor, col: tl.tensor, eid: tl.tensor, edges: tl.tensor, rows: tl.tensor, before: tl.tensor,
    first_id: tl.tensor, col_out: tl.tensor, eid_out: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Moves each slot of a CSR's row r on by `before[r]`, the slots of another CSR. A program owns BLOCK slots."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < edges
    slot = at + tl.load(before + count_below(ptr, rows, at + 1) - 1)
    tl.store(col_out + slot, tl.load(col + at, live), live)
    tl.store(eid_out + slot, tl.load(eid + at, live) + first_id, live)


@triton.jit
def _write(
    plan: tl.tensor, entry: tl.tensor, row: tl.tensor, start: tl.tensor, length: tl.tensor, partial: tl.tensor,
    mask: tl.tensor,
) -> None:  # fmt: skip
    tl.store(plan + 4 * entry, row, mask)
    tl.store(plan + 4 * entry + 1, start, mask)
    tl.store(plan + 4 * entry + 2, length, mask)
    tl.store(plan + 4 * entry + 3, partial, mask)


@triton.jit(do_not_specialize=["rows", "spare"])
def schedule_kernel(
    ptr: tl.tensor, rows: tl.tensor, spare: tl.tensor, plan: tl.tensor, PIECE: tl.constexpr, WINDOW: tl.constexpr
) -> None:
    """A program owns the first pieces of WINDOW rows, and WINDOW of the spare entries.

    A row that starts at slot s numbers its further pieces from s // PIECE, and its partial sums from
    twice that. No two rows collide, so no prefix sum is needed.
    """
    first, lane = tl.program_id(0).to(tl.int64) * WINDOW, tl.arange(0, WINDOW)
    at = first + lane
    start = tl.load(ptr + at, at < rows, other=0)
    length = tl.load(ptr + at + 1, at < rows, other=0) - start
    split = (length > PIECE) & (spare > 0)
    key = tl.where(at < rows, PIECE - tl.minimum(length, PIECE), PIECE + 1) * WINDOW + lane
    rank = tl.sum((key[None, :] < key[:, None]).to(tl.int32), 1)
    partial = tl.where(split, start // PIECE * 2, -1)
    _write(plan, spare + first + rank, at, start, tl.where(split, PIECE, length), partial, at < rows)

    if first < spare:
        row = count_below(ptr, rows, (at + 1) * PIECE + 1) - 1  # the row that holds slot (at + 1) · PIECE
        low, high = tl.load(ptr + row), tl.load(ptr + row + 1)
        piece = at + 1 - low // PIECE
        slot = low + piece * PIECE
        used, partials = (piece > 0) & (slot < high), low // PIECE * 2
        size = tl.where(used, tl.minimum(high - slot, PIECE), 0)
        slot, own = tl.where(used, slot, 0), tl.where(used, partials + piece, -1)
        _write(plan, at, tl.where(used, row, -1), slot, size, own, at < spare)
        used &= piece == 1
        count = tl.where(used, (high - low + PIECE - 1) // PIECE, 0)
        _write(plan, at + spare + rows, tl.where(used, row, -1), partials, count, 0 * count, at < spare)


def survey(edge_index: Tensor, sources: int, targets: int) -> tuple[Tensor, Tensor]:
    edges = edge_index.shape[1]
    flags, missing = edge_index.new_ones(3, dtype=torch.int32), edge_index.new_ones(targets, dtype=torch.float32)
    tiles.over_values(survey_kernel, edges, edge_index, edges, sources, targets, flags, missing)
    return flags, missing


def group(row: Tensor, col: Tensor, rows: int, ascending: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Torch's sort holds int64 permutations and their copies, so a long list is sorted in halves, which are merged."""
    edges, half = len(row), len(row) // 2
    if edges > SORTED_AT_ONCE and not ascending:
        early, late = group(row[:half], col[:half], rows, False), group(row[half:], col[half:], rows, False)
        col_out, eid_out = (row.new_empty(edges, dtype=torch.int32) for _ in range(2))
        tiles.over_values(interleave_kernel, half, *early, half, rows, late[0], 0, col_out, eid_out)
        tiles.over_values(
            interleave_kernel, edges - half, *late, edges - half, rows, early[0][1:], half, col_out, eid_out
        )
        return early[0] + late[0], col_out, eid_out
    row, order = (row, None) if ascending else row.int().sort(stable=True)
    ptr, col_out = (row.new_empty(size, dtype=torch.int32) for size in (rows + 1, edges))
    eid = None if ascending else torch.empty_like(col_out)
    tiles.over_values(group_kernel, max(edges, rows + 1), row, order, col, edges, rows, ptr, col_out, eid)
    return ptr, col_out, eid


def schedule(ptr: Tensor, edges: int, max_degree: int | None) -> Tensor:
    """The `plan` of a CSR, in one launch."""
    rows, spare = len(ptr) - 1, spare_pieces(edges, max_degree)
    plan = ptr.new_empty((rows + 2 * spare, 4))
    launch(
        schedule_kernel, (cdiv(max(rows, spare), WINDOW),), ptr, rows, spare, plan, PIECE_EDGES, WINDOW, num_warps=16
    )
    return plan
