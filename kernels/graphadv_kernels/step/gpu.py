"""The projected sign step in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import float_bits, number, pair_bits, read_plan, signed_unit, store_sum


@triton.jit
def project(value: tl.tensor, clean: tl.tensor, eps: tl.tensor, lower: tl.tensor, upper: tl.tensor) -> tl.tensor:
    high = tl.minimum(clean + eps, tl.maximum(clean, upper))
    value, low = tl.where(value > high, high, value), tl.maximum(clean - eps, lower)
    return tl.where(value < low, low, value)


@triton.jit
def with_sign(size: tl.tensor, of: tl.tensor) -> tl.tensor:
    return tl.where(of > 0, size, tl.where(of < 0, -size, 0))


@triton.jit(do_not_specialize=["eps", "step", "lower", "upper"])
def sign_step_kernel(
    value: tl.tensor, count: tl.tensor, grad: tl.tensor, clean: tl.tensor, eps: tl.tensor,
    eps_each: tl.tensor, step: tl.tensor, step_each: tl.tensor, lower: tl.tensor, upper: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """value = project(value + step · sign(grad)), all flat. A program owns BLOCK values."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    REAL: tl.constexpr = value.dtype.element_ty
    bound = number(eps, REAL) if eps_each is None else tl.load(eps_each + at, live)
    size = number(step, REAL) if step_each is None else tl.load(step_each + at, live)
    moved = tl.load(value + at, live) + with_sign(size, tl.load(grad + at, live))
    limits = number(lower, REAL), number(upper, REAL)
    tl.store(value + at, project(moved, tl.load(clean + at, live), bound, limits[0], limits[1]), live)


@triton.jit(do_not_specialize=["pieces", "eps", "fraction", "upper", "key"])
def graph_step_kernel(
    plan: tl.tensor, pieces: tl.tensor, col: tl.tensor, mirror: tl.tensor, weight: tl.tensor,
    clean: tl.tensor, grad: tl.tensor, degree_grad: tl.tensor, eps: tl.tensor, eps_each: tl.tensor,
    fraction: tl.tensor, upper: tl.tensor, key: tl.tensor, degree: tl.tensor, partials: tl.tensor,
    CORNERS: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """`graph_step_`. A program owns PIECES pieces of rows: their weights and their degree sums."""
    row, start, length, partial = read_plan(plan, pieces, PIECES)
    target = row[:, None]
    REAL: tl.constexpr = weight.dtype.element_ty
    summed = tl.zeros((PIECES, EDGES), REAL)
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live, slot = step < length[:, None], start[:, None] + step
        source, base = tl.load(col + slot, live, other=0), tl.load(clean + slot, live, other=0)
        bound = number(eps, REAL) if eps_each is None else tl.load(eps_each + slot, live, other=0)
        bound = tl.where(source != target, bound, 0)
        size = number(fraction, REAL) * bound
        if grad is not None:
            slope = tl.load(grad + slot, live, other=0)
            if degree_grad is not None:
                slope += tl.load(degree_grad + target, target >= 0, other=0)
            if mirror is not None:
                back = tl.load(grad + tl.load(mirror + slot, live, other=0), live, other=0)
                if degree_grad is not None:
                    back += tl.load(degree_grad + source, live, other=0)
                slope += back
            moved = tl.load(weight + slot, live, other=0) + with_sign(size, slope)
        else:
            first = target if mirror is None else tl.maximum(target, source)
            noise = signed_unit(pair_bits(key, first, target + source - first), REAL)
            moved = base + (with_sign(size, noise) if CORNERS else size * noise)
        moved = project(moved, base, bound, 0.0, number(upper, REAL))
        tl.debug_barrier()  # a weight may be read by more threads than write it
        tl.store(weight + slot, moved, live)
        summed += tl.where(live, moved, 0)
        done += EDGES
    store_sum(degree, partials, row, partial, 1, 0, tl.sum(summed, 1), row >= 0)


def sign_step(
    value: Tensor, grad: Tensor, clean: Tensor, eps: float, eps_each: Tensor | None, step: float,
    step_each: Tensor | None, lower: float, upper: float,
) -> None:  # fmt: skip
    tiles.over_values(
        sign_step_kernel, value.numel(), value, value.numel(), grad, clean, float_bits(eps), eps_each,
        float_bits(step), step_each, float_bits(lower), float_bits(upper),
    )  # fmt: skip


def graph_step(
    incoming: CSR, mirror: Tensor | None, weight: Tensor, clean: Tensor, grad: Tensor | None,
    degree_grad: Tensor | None, eps: float, eps_each: Tensor | None, fraction: float, upper: float,
    key: int, corners: bool, degree: Tensor,
) -> None:  # fmt: skip
    partials = tiles.scratch(incoming, weight, 1)
    tiles.over_pieces(
        graph_step_kernel, incoming, incoming.col, mirror, weight, clean, grad, degree_grad,
        float_bits(eps), eps_each, float_bits(fraction), float_bits(upper), key, degree,
        partials, corners,
    )  # fmt: skip
    tiles.join(incoming, partials, degree)
