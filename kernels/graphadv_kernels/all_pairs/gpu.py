"""Every pair in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.all_pairs import codes as layout
from graphadv_kernels.all_pairs.codes import Box
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import float_bits, number, pair_bits, signed_unit
from graphadv_kernels.runtime.triton_driver import cdiv, launch, next_power_of_2

FROM_NOISE, FROM_ZERO = tl.constexpr(layout.FROM_NOISE), tl.constexpr(layout.FROM_ZERO)
FROM_EPS, FIXED = tl.constexpr(layout.FROM_EPS), tl.constexpr(layout.FIXED)
AS_GIVEN, SYMMETRIC = tl.constexpr(layout.AS_GIVEN), tl.constexpr(layout.SYMMETRIC)
_TILE = (128, 128) if tiles.INTERPRETED else (32, 32)
_BANDS = 8  # of columns in a step, so that a graph of a few thousand nodes fills a GPU
_RUN_TIME = ["n", "eps", "step", "start", "key"]


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, summed: tl.tensor) -> tl.tensor:
    """summed + a · b in full precision. Not every GPU has `tl.dot` in fp64."""
    if summed.dtype == tl.float64:
        summed += tl.sum(a[:, :, None] * b[None, :, :], 1)
    else:
        summed = tl.dot(a, b, summed, input_precision="ieee")
    return summed


@triton.jit
def _decode(
    code: tl.tensor, row: tl.tensor, col: tl.tensor, eps: tl.tensor, step: tl.tensor,
    start: tl.tensor, key: tl.tensor, ORDER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    first = tl.maximum(row, col) if ORDER == SYMMETRIC else row if ORDER == AS_GIVEN else col
    noise = signed_unit(pair_bits(key, first, row + col - first), eps.dtype)
    value = tl.minimum(tl.maximum(noise * start, 0), eps) + (code - FROM_NOISE) * step
    value = tl.where(code >= FROM_ZERO - 32, (code - FROM_ZERO) * step, value)
    value = tl.where(code >= FROM_EPS - 32, (code - FROM_EPS) * step + eps, value)
    return tl.where(code == FIXED, 0, value)


@triton.jit(do_not_specialize=_RUN_TIME)
def pair_sum_kernel(
    codes: tl.tensor, n: tl.tensor, eps: tl.tensor, step: tl.tensor, start: tl.tensor,
    key: tl.tensor, columns: tl.tensor, width: tl.tensor, out: tl.tensor, ORDER: tl.constexpr,
    FEATURES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """out = weights(codes) · columnsᵀ; n × n, width × n. A program owns ROWS × FEATURES of `out`."""
    REAL: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    feature = tl.program_id(1).to(tl.int64) * FEATURES + tl.arange(0, FEATURES)[None, :]
    summed, done = tl.zeros((ROWS, FEATURES), REAL), 0
    while done < n:
        cols = done + tl.arange(0, COLS)
        col = cols[None, :]
        code = tl.load(codes + row * n + col, (row < n) & (col < n), other=FIXED).to(tl.int32)
        value = _decode(code, row, col, number(eps, REAL), number(step, REAL), number(start, REAL), key, ORDER)
        x = tl.load(columns + feature * n + cols[:, None], (feature < width) & (cols[:, None] < n), other=0)
        summed = _dot(value, x, summed)
        done += COLS
    tl.store(out + row * width + feature, summed, (row < n) & (feature < width))


@triton.jit(do_not_specialize=[*_RUN_TIME, "rank"])
def pair_step_kernel(
    codes: tl.tensor, n: tl.tensor, eps: tl.tensor, step: tl.tensor, start: tl.tensor,
    key: tl.tensor, left: tl.tensor, right: tl.tensor, rank: tl.tensor, degree: tl.tensor,
    ORDER: tl.constexpr, TERMS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Step the codes by sign(leftᵀ · right), both rank × n.

    A program owns ROWS rows of one band of columns, and their sums in `degree`, bands × n.
    """
    REAL: tl.constexpr = degree.dtype.element_ty
    bound, size = number(eps, REAL), number(step, REAL)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, summed, done = rows[:, None], tl.zeros((ROWS, COLS), REAL), tl.program_id(1) * COLS
    while done < n:
        col = done + tl.arange(0, COLS)[None, :]
        slope, back, term = tl.zeros((ROWS, COLS), REAL), tl.zeros((ROWS, COLS), REAL), 0
        while term < rank:
            terms = term + tl.arange(0, TERMS).to(tl.int64)
            down, across = terms[None, :] * n + row, terms[:, None] * n + col
            in_rows, in_cols = (terms[None, :] < rank) & (row < n), (terms[:, None] < rank) & (col < n)
            slope = _dot(tl.load(left + down, in_rows, other=0), tl.load(right + across, in_cols, other=0), slope)
            if ORDER == SYMMETRIC:  # summed apart, so that both directions of a pair get the same bits
                back = _dot(tl.load(right + down, in_rows, other=0), tl.load(left + across, in_cols, other=0), back)
            term += TERMS
        live = (row < n) & (col < n)
        code, slope = tl.load(codes + row * n + col, live, other=FIXED).to(tl.int32), slope + back
        sign = tl.where(code == FIXED, 0, (slope > 0).to(tl.int32) - (slope < 0).to(tl.int32))
        moved = _decode(code, row, col, bound, size, number(start, REAL), key, ORDER) + sign * size
        code = tl.where(moved < 0, FROM_ZERO, tl.where(moved > bound, FROM_EPS, code + sign))
        tl.store(codes + row * n + col, code.to(tl.uint8), live)
        summed += tl.minimum(tl.maximum(moved, 0), bound)
        done += COLS * tl.num_programs(1)
    tl.store(degree + tl.program_id(1) * n + rows, tl.sum(summed, 1), rows < n)


def _box(box: Box) -> tuple[int, ...]:
    return *map(float_bits, box[:3]), box.key


def pair_sum(codes: Tensor, order: int, box: Box, columns: Tensor, out: Tensor) -> None:
    n, width = out.shape
    features = 16 if out.element_size() == 8 else min(max(next_power_of_2(width), 16), 64)
    grid = cdiv(n, _TILE[0]), cdiv(width, features)
    launch(pair_sum_kernel, grid, codes, n, *_box(box), columns, width, out, order, features, *_TILE, num_warps=8)


def pair_step(codes: Tensor, order: int, box: Box, left: Tensor, right: Tensor, degree: Tensor) -> None:
    n, terms = len(codes), 2 if degree.element_size() == 8 else 16
    sums = degree.new_empty(min(_BANDS, cdiv(n, _TILE[1])), n)
    arguments = codes, n, *_box(box), left, right, len(left), sums, order, terms
    launch(pair_step_kernel, (cdiv(n, _TILE[0]), len(sums)), *arguments, *_TILE, num_warps=8)
    torch.sum(sums, 0, out=degree)
