"""Batch norm in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import float_bits, matrix_tile, narrowed, number
from graphadv_kernels.runtime.triton_driver import cdiv, launch

_PARTS = 512  # at most


@triton.jit
def _unit(
    x: tl.tensor, stats: tl.tensor, gamma: tl.tensor, beta: tl.tensor, at: tl.tensor, live: tl.tensor,
    col: tl.tensor, width: tl.tensor,
) -> tuple:  # fmt: skip
    """u, γ · u + β, and the slope of that in x."""
    inside = col < width
    scale, gain = tl.load(stats + width + col, inside, other=0), tl.load(gamma + col, inside, other=0)
    unit = (tl.load(x + at, live, other=0).to(scale.dtype) - tl.load(stats + col, inside, other=0)) * scale
    return unit, unit * gain + tl.load(beta + col, inside, other=0), gain * scale


@triton.jit(do_not_specialize=["rows"])
def column_sums_kernel(
    rows: tl.tensor, width: tl.tensor, x: tl.tensor, grad: tl.tensor, stats: tl.tensor, gamma: tl.tensor,
    beta: tl.tensor, RELU: tl.constexpr, parts: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`sums`. A program owns COLS columns of a part. The parts take tiles of ROWS rows in turn."""
    REAL: tl.constexpr = parts.dtype.element_ty
    part, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    plain, weighted, top = tl.zeros((ROWS, COLS), REAL), tl.zeros((ROWS, COLS), REAL), part * ROWS
    while top < rows:
        row = top + tl.arange(0, ROWS)[:, None]
        at, live = row * width + col, (row < rows) & (col < width)
        if grad is None:
            unit = tl.load(x + at, live, other=0).to(REAL) - tl.load(x + col, col < width, other=0).to(REAL)
            term = tl.where(live, unit, 0)
        else:
            unit, before, _ = _unit(x, stats, gamma, beta, at, live, col, width)
            term = tl.load(grad + at, live, other=0).to(REAL)
            if RELU:
                term = tl.where(before <= 0, 0, term)
        plain, weighted = plain + term, weighted + term * unit
        top += tl.num_programs(0) * ROWS
    tl.store(parts + 2 * part * width + col, tl.sum(plain, 0, keep_dims=True), col < width)
    tl.store(parts + (2 * part + 1) * width + col, tl.sum(weighted, 0, keep_dims=True), col < width)


@triton.jit(do_not_specialize=["rows", "count", "momentum", "eps"])
def statistics_kernel(
    rows: tl.tensor, width: tl.tensor, count: tl.tensor, x: tl.tensor, parts: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, batches: tl.tensor, momentum: tl.tensor, eps: tl.tensor, stats: tl.tensor,
    PARTS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `stats` from `parts` and moves the running statistics, or else from those. A program owns COLS columns."""
    REAL: tl.constexpr = stats.dtype.element_ty
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    inside = col < width
    if running_mean is not None:
        mean, variance = tl.load(running_mean + col, inside, other=0), tl.load(running_var + col, inside, other=1)
    if parts is not None:
        part = tl.arange(0, PARTS)[:, None]
        at, live = 2 * part * width + col[None, :], (part < count) & inside[None, :]
        offset = tl.sum(tl.load(parts + at, live, other=0), 0) / rows
        spread = tl.maximum(tl.sum(tl.load(parts + at + width, live, other=0), 0) / rows - offset * offset, 0)
        center = tl.load(x + col, inside, other=0).to(REAL) + offset
        if running_mean is not None:
            pace = number(momentum, REAL)
            tl.debug_barrier()  # more threads read these than write them
            tl.store(running_mean + col, mean + pace * (center - mean), inside)
            tl.store(running_var + col, variance + pace * (spread * rows / (rows - 1) - variance), inside)
            tl.store(batches, tl.load(batches) + 1, tl.program_id(0) == 0)
        mean, variance = center, spread
    tl.store(stats + col, mean, inside)
    tl.store(stats + width + col, 1 / tl.sqrt(variance + number(eps, REAL)), inside)


@triton.jit(do_not_specialize=["rows"])
def normalise_kernel(
    rows: tl.tensor, width: tl.tensor, x: tl.tensor, grad: tl.tensor, stats: tl.tensor, gamma: tl.tensor,
    beta: tl.tensor, RELU: tl.constexpr, totals: tl.tensor, out: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The output or, with `grad`, the gradient of x. A program owns ROWS × COLS."""
    row, col = matrix_tile(width, ROWS, COLS)
    at, live = row * width + col, (row < rows) & (col < width)
    unit, before, slope = _unit(x, stats, gamma, beta, at, live, col, width)
    value = before if grad is None else tl.load(grad + at, live, other=0).to(before.dtype)
    if RELU:
        value = tl.where(before <= 0, 0, value)
    if totals is not None:
        level, tilt = tl.load(totals + col, col < width, other=0), tl.load(totals + width + col, col < width, other=0)
        value -= (level + unit * tilt) / rows
    if grad is not None:
        value *= slope
    tl.store(out + at, narrowed(value, out), live)


def sums(x: Tensor, grad: Tensor | None, stats: Tensor | None, gamma: Tensor, *others: Any) -> Tensor:
    (rows, width), tile = x.shape, tiles.row_tile(x.shape[1])
    grid = min(cdiv(rows, tile[0]), _PARTS), cdiv(width, tile[1])
    parts = gamma.new_empty(grid[0], 2, width)
    launch(column_sums_kernel, grid, rows, width, x, grad, stats, gamma, *others, parts, *tile)
    return parts


def statistics(x: Tensor, parts: Tensor | None, *others: Any) -> None:
    *running, momentum, eps, stats = others
    count, cols = 0 if parts is None else len(parts), 512 if tiles.INTERPRETED else 8
    arguments = *x.shape, count, x, parts, *running, float_bits(momentum), float_bits(eps), stats
    launch(statistics_kernel, (cdiv(x.shape[1], cols),), *arguments, _PARTS, cols)


def normalise(x: Tensor, *others: Any) -> None:
    tiles.over_matrix(normalise_kernel, *x.shape, x, *others)
