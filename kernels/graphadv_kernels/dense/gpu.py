"""Bias, ReLU and dropout in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import matrix_tile, narrowed, number, pair_bits


@triton.jit(do_not_specialize=["rows", "first_row", "drop", "scale", "key"])
def activate_kernel(
    rows: tl.tensor, width: tl.tensor, x: tl.tensor, out: tl.tensor, bias: tl.tensor, addend: tl.tensor,
    gate: tl.tensor, drop: tl.tensor, scale: tl.tensor, key: tl.tensor, first_row: tl.tensor, RELU: tl.constexpr,
    REAL: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """out = scale · relu(x + bias + addend), or 0 where dropped or gate ≤ 0. A program owns ROWS × COLS."""
    row, col = matrix_tile(width, ROWS, COLS)
    at, live = row * width + col, (row < rows) & (col < width)
    value = tl.load(x + at, live, other=0).to(REAL)
    if bias is not None:
        value += tl.load(bias + col, col < width, other=0)
    if addend is not None:
        value += tl.load(addend + at, live, other=0).to(REAL)
    if RELU:
        value = tl.where(value < 0, 0, value)
    if gate is not None:
        value = tl.where(tl.load(gate + at, live, other=0).to(REAL) <= 0, 0, value)
    if drop > 0:
        value = tl.where(pair_bits(key, first_row + row, col) < drop, 0, value)
    tl.store(out + at, narrowed(value * number(scale, REAL), out), live)


def activate(
    x: Tensor, out: Tensor, bias: Tensor | None, addend: Tensor | None, gate: Tensor | None, relu: bool, drop: int,
    scale: float, key: int, first_row: int,
) -> None:  # fmt: skip
    noise = drop, tiles.float_bits(scale), key, first_row
    tiles.over_matrix(activate_kernel, *x.shape, x, out, bias, addend, gate, *noise, relu, tiles.real_type(x))
