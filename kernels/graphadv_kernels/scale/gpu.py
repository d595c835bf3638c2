"""The normalising factors in Triton. A program owns BLOCK values."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.runtime import tiles


@triton.jit(do_not_specialize=["count"])
def power_kernel(
    out: tl.tensor, count: tl.tensor, first: tl.tensor, second: tl.tensor, ROOT: tl.constexpr,
    BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The scale, from the degree and the loops. Or the degree's gradient, from the scale and its gradient."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(first + at, at < count, other=0)
    if BACKWARD:
        result = tl.load(second + at, at < count, other=0) * value * value * (-0.5 * value if ROOT else -1.0)
    else:
        if second is not None:
            value += tl.load(second + at, at < count, other=0)
        divisor = tl.where(value == 0, 1, value)
        result = tl.where(value == 0, 0, 1 / (tl.sqrt(divisor) if ROOT else divisor))
    tl.store(out + at, result, at < count)


@triton.jit(do_not_specialize=["count"])
def divide_kernel(
    total: tl.tensor, count: tl.tensor, sent: tl.tensor, loops: tl.tensor, dloops: tl.tensor, scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """total = (total + sent + loops · dloops, twice with `sent`) / scale, or 0 where the scale is 0."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    summed, divisor = tl.load(total + at, live, other=0), tl.load(scale + at, live, other=0)
    if sent is not None:
        summed += tl.load(sent + at, live, other=0)
    if loops is not None:
        summed += tl.load(loops + at, live, other=0) * tl.load(dloops + at, live, other=0) * (1 if sent is None else 2)
    tl.store(total + at, tl.where(divisor == 0, 0, summed / tl.where(divisor == 0, 1, divisor)), live)


def power(out: Tensor, *arguments: Any) -> None:
    tiles.over_values(power_kernel, out.numel(), out, out.numel(), *arguments)


def divide(total: Tensor, *arguments: Tensor | None) -> None:
    tiles.over_values(divide_kernel, total.numel(), total, total.numel(), *arguments)
