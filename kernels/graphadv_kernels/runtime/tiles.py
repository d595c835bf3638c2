"""What the Triton kernels share: reading a graph's schedule, joining split rows, and noise.

Functions that Triton compiles annotate tensors and run-time numbers as `tl.tensor`.
"""

import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.runtime.triton_driver import INTERPRETED, cdiv, launch, next_power_of_2

# The interpreter's time goes with the number of programs and steps, so there tiles are large.
SCALAR_TILE = {"PIECES": 256, "EDGES": 64} if INTERPRETED else {"PIECES": 32, "EDGES": 8}
FLAT_TILE = 1 << 15 if INTERPRETED else 1024
_TRUNCATES = tl.constexpr(INTERPRETED)


def real_type(tensor: Tensor) -> Any:
    return tl.float64 if tensor.dtype == torch.float64 else tl.float32


def float_bits(value: float) -> int:
    """Triton would round a float argument to fp32, so floats travel as their 64 bits."""
    return struct.unpack("q", struct.pack("d", value))[0]


def row_tile(width: int) -> tuple[int, int]:
    """Rows and columns of a tile of FLAT_TILE elements of a matrix."""
    cols = min(next_power_of_2(width), FLAT_TILE)
    return FLAT_TILE // cols, cols


def over_matrix(kernel: Any, rows: int, width: int, *arguments: Any) -> None:
    """Launch a kernel that takes `rows` and `width` first, and ROWS and COLS last, and calls `matrix_tile`."""
    tile = row_tile(width)
    launch(kernel, (cdiv(rows, tile[0]) * cdiv(width, tile[1]),), rows, width, *arguments, *tile)


@triton.jit
def matrix_tile(width: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple:
    """This program's rows, as a 64-bit column, and its columns."""
    tile, per_row = tl.program_id(0), tl.cdiv(width, COLS)
    row = (tile // per_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, tile % per_row * COLS + tl.arange(0, COLS)[None, :]


@triton.jit(do_not_specialize=["rows"])
def combine_kernel(
    rows: tl.tensor, stride: tl.tensor, x: tl.tensor, weights: tl.tensor, width: tl.tensor, out: tl.tensor,
    PLANES: tl.constexpr, REAL: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is PLANES × rows × width, and `out` is rows × stride. A program owns ROWS × COLS of `out`."""
    row, col = matrix_tile(stride, ROWS, COLS)
    summed = tl.zeros((ROWS, COLS), REAL)
    for plane in tl.static_range(PLANES):
        value = tl.load(
            x + (row + plane * tl.cast(rows, tl.int64)) * width + col, (row < rows) & (col < width), other=0
        )
        summed += value.to(REAL) * (1 if weights is None else tl.load(weights + plane).to(REAL))
    tl.store(out + row * stride + col, narrowed(summed, out), (row < rows) & (col < stride))


def combine(x: Tensor, weights: Tensor | None, out: Tensor) -> Tensor:
    """out = Σ weights[k] · x[k], or `x` itself, with the rows cut or padded by zeros to its width."""
    weights, planes = (None, 1) if weights is None else (weights.contiguous(), len(weights))
    size = out.shape[:-1].numel(), out.shape[-1]
    over_matrix(combine_kernel, *size, x.contiguous(), weights, x.shape[-1], out, planes, real_type(x))
    return out


def aligned(x: Tensor) -> Tensor:
    """`x` with each row padded by zeros to a multiple of 16 bytes, the widest load of a GPU."""
    missing = -x.shape[-1] % (16 // x.element_size())
    if not missing and x.data_ptr() % 16 == 0:
        return x
    return combine(x, None, x.new_empty(*x.shape[:-1], x.shape[-1] + missing))


def split_count(csr: CSR) -> int:
    """The plan's entries for split rows, which follow its pieces. It is 0 if no row is split."""
    assert csr.plan is not None
    return (csr.plan.shape[0] - csr.rows) // 2


def piece_count(csr: CSR) -> int:
    return csr.rows + split_count(csr)


def over_values(kernel: Any, count: int, first: Tensor, *arguments: Any) -> None:
    """Launch a kernel whose programs each own BLOCK of `count` values."""
    launch(kernel, (cdiv(count, FLAT_TILE),), first, *arguments, BLOCK=FLAT_TILE, num_warps=8)


def over_pieces(kernel: Any, csr: CSR, *arguments: Any, heads: int = 1, **constants: int) -> None:
    """Launch a kernel with one number for each edge and head. It takes the plan first, and PIECES and EDGES last."""
    pieces = piece_count(csr)
    grid = (cdiv(pieces * heads, SCALAR_TILE["PIECES"]),)
    launch(kernel, grid, csr.plan, pieces, *arguments, **constants, **SCALAR_TILE)


def over_heads(kernel: Any, csr: CSR, heads: int, *arguments: Any) -> None:
    """`over_pieces` for a kernel that takes HEADS and calls `read_heads`."""
    over_pieces(kernel, csr, *arguments, heads=heads, HEADS=heads)


def scratch(csr: CSR, like: Tensor, width: int) -> Tensor:
    """Room for the sums of the pieces of split rows."""
    return like.new_empty((2 * split_count(csr) + 1, width), dtype=sum_dtype(like.dtype))


@triton.jit
def _read_pieces(plan: tl.tensor, count: tl.tensor, piece: tl.tensor) -> tuple:
    entry, inside = plan + 4 * piece, piece < count
    row = tl.load(entry, inside, other=-1).to(tl.int64)
    start, length = tl.load(entry + 1, inside, other=0), tl.load(entry + 2, inside, other=0)
    return row, start, length, tl.load(entry + 3, inside, other=-1).to(tl.int64)


@triton.jit
def read_plan(plan: tl.tensor, count: tl.tensor, PIECES: tl.constexpr) -> tuple:
    """This program's entries of the schedule. Rows are 64-bit, and -1 past the end."""
    return _read_pieces(plan, count, tl.program_id(0).to(tl.int64) * PIECES + tl.arange(0, PIECES))


@triton.jit
def read_heads(plan: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, PIECES: tl.constexpr) -> tuple:
    """`read_plan` for PIECES pairs of a piece and a head, then the heads.

    A piece's heads are neighbours in the tile, as they are in memory, so they are read together.
    """
    pair = tl.program_id(0).to(tl.int64) * PIECES + tl.arange(0, PIECES)
    row, start, length, partial = _read_pieces(plan, count, pair // HEADS)
    return row, start, length, partial, (pair % HEADS).to(tl.int32)


@triton.jit
def count_below(ascending: tl.tensor, count: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """For each of `bound`, how many of the first `count` values are smaller: a binary search."""
    found, left = tl.zeros(bound.shape, tl.int32), count
    while left > 0:
        half = (left + 1) // 2
        found += tl.where(tl.load(ascending + found + (half - 1)) < bound, half, 0)
        left -= half
    return found


@triton.jit
def number(bits: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """A float that was passed through `float_bits`."""
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True).to(REAL)


@triton.jit
def edge_ids(eid: tl.tensor, slot: tl.tensor, live: tl.tensor) -> tl.tensor:
    if eid is not None:
        slot = tl.load(eid + slot, live, other=0)
    return slot.to(tl.int64)


@triton.jit
def narrowed(value: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """`value` in the type of `pointer`. The interpreter would truncate to bf16, so there it is rounded by hand."""
    if _TRUNCATES and pointer.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(pointer.dtype.element_ty)
    return result


@triton.jit
def store_sum(
    out: tl.tensor, partials: tl.tensor, row: tl.tensor, partial: tl.tensor, stride: tl.tensor,
    offset: tl.tensor, value: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    """Write a whole row's sum to `out`, and a piece's sum to the scratch rows."""
    tl.store(out + row * stride + offset, narrowed(value, out), mask & (row >= 0) & (partial < 0))
    tl.store(partials + partial * stride + offset, value, mask & (partial >= 0))


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def pair_bits(key: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """`noise.pair_bits`, in 32-bit arithmetic."""
    return (mix(mix((first ^ key).to(tl.uint32)) ^ second.to(tl.uint32)) >> 8).to(tl.int32)


@triton.jit
def signed_unit(bits: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return (2 * bits - 0xFFFFFF).to(REAL) * (1 / 0x1000000)


@triton.jit(do_not_specialize=["first"])
def join_kernel(
    plan: tl.tensor, first: tl.tensor, partials: tl.tensor, out: tl.tensor, width: tl.tensor,
    MAXIMUM: tl.constexpr, PARTS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """out[row] = Σ (or max) of the row's partials, in a fixed order. A program owns one split row."""
    entry = plan + 4 * (first + tl.program_id(0).to(tl.int64))
    row, start, count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    feature = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    neutral: tl.constexpr = -float("inf") if MAXIMUM else 0.0
    joined = tl.full((PARTS, FEATURES), neutral, partials.dtype.element_ty)
    done = 0
    while done < count:
        part = done + tl.arange(0, PARTS).to(tl.int64)[:, None]
        live = (part < count) & (feature < width)[None, :]
        value = tl.load(partials + (start + part) * width + feature[None, :], live, other=neutral)
        joined = tl.maximum(joined, value) if MAXIMUM else joined + value
        done += PARTS
    result = tl.max(joined, 0) if MAXIMUM else tl.sum(joined, 0)
    tl.store(out + row * width + feature, narrowed(result, out), feature < tl.where(row >= 0, width, 0))


def join(csr: CSR, partials: Tensor, out: Tensor, maximum: bool = False) -> None:
    width, hubs = partials.shape[1], split_count(csr)
    features = min(next_power_of_2(width), 4096 if INTERPRETED else 256)
    grid = hubs, cdiv(width, features)
    launch(join_kernel, grid, csr.plan, piece_count(csr), partials, out, width, maximum, 8, features)
