"""Elementwise messages in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.messages.reference import expanded
from graphadv_kernels.runtime import row_tiles
from graphadv_kernels.runtime.row_tiles import load_rows, read_edges, store_rows, store_total
from graphadv_kernels.runtime.tiles import read_heads, real_type


@triton.jit
def _activate(z: tl.tensor, ACTIVATION: tl.constexpr) -> tuple:
    """The activation's value and its derivative."""
    if ACTIVATION == "identity":
        active, slope = z, tl.full(z.shape, 1, z.dtype)
    elif ACTIVATION == "relu":
        active, slope = tl.where(z <= 0, 0, z), 1 - (z <= 0).to(z.dtype)
    else:
        small = tl.exp(-tl.abs(z + z if ACTIVATION == "tanh" else z))
        large = 1 / (1 + small)
        active, slope = tl.where(z > 0, large, small * large), small * large * large
        if ACTIVATION == "tanh":
            active, slope = active + active - 1, 4 * slope
    return active, slope


@triton.jit(do_not_specialize=["pieces"])
def messages_kernel(
    plan: tl.tensor, pieces: tl.tensor, col: tl.tensor, eid: tl.tensor, x: tl.tensor, edge: tl.tensor,
    target: tl.tensor, gain: tl.tensor, value: tl.tensor, weight: tl.tensor, grad: tl.tensor, first: tl.tensor,
    second: tl.tensor, third: tl.tensor, first_partials: tl.tensor, second_partials: tl.tensor,
    third_partials: tl.tensor, dedge: tl.tensor, dweights: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr,
    REAL: tl.constexpr, HEADS: tl.constexpr, FEATURES: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """One pass of `operator.py`; without `grad`, the forward one. `dweights` is edges × the parts of a row.

    A program owns PIECES pairs of a piece and a part of FEATURES columns.
    """
    row, start, length, partial, part = read_heads(plan, pieces, HEADS, PIECES)
    feature = part[:, None, None] * FEATURES + tl.arange(0, FEATURES)[None, None, :]
    first_sum = tl.zeros((PIECES, EDGES, FEATURES), REAL)
    second_sum, third_sum = first_sum, first_sum
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live = step < length[:, None]
        other, index, strength = read_edges(col, eid, weight, start[:, None] + step, live, REAL)
        j, i = other, tl.broadcast_to(row[:, None], (PIECES, EDGES))
        if grad is not None:
            j, i = i, j
        sent = load_rows(x, j, live, feature, WIDTH, REAL)
        z, factor = sent, strength[:, :, None]
        if gain is not None:
            scale = load_rows(gain, i, live, feature, WIDTH, REAL)
            z *= scale
        if edge is not None:
            z += load_rows(edge, index, live, feature, WIDTH, REAL)
        if target is not None:
            z += load_rows(target, i, live, feature, WIDTH, REAL)
        active, slope = _activate(z, ACTIVATION)
        message = active
        if value is not None:
            gated = load_rows(value, j, live, feature, WIDTH, REAL)
            message, slope = active * gated, slope * gated
        if grad is None:
            first_sum += message * factor
            second_sum += slope * factor
            third_sum += slope * factor * sent
        else:
            g = load_rows(grad, i, live, feature, WIDTH, REAL)
            dz = g * factor * slope
            first_sum += dz if gain is None else dz * scale
            second_sum += g * factor * active
            if dedge is not None:
                store_rows(dedge, index, live, feature, WIDTH, dz)
            if dweights is not None:
                tl.store(dweights + index * HEADS + part[:, None], tl.sum(g * message, 2), live)
        done += EDGES
    if first is not None:
        store_total(first, first_partials, row, partial, WIDTH, feature, feature < WIDTH, first_sum)
    if second is not None:
        store_total(second, second_partials, row, partial, WIDTH, feature, feature < WIDTH, second_sum)
    if third is not None:
        store_total(third, third_partials, row, partial, WIDTH, feature, feature < WIDTH, third_sum)


def walk(
    csr: CSR, activation: str, inputs: list[Any], grad: Tensor | None, sums: list[Any], dedge: Tensor | None,
    dweight: Any, dbasis: Tensor | None,
) -> None:  # fmt: skip
    *inputs, basis = inputs
    if basis is not None:  # a GPU's own matrix product makes the edges' terms, for this pass alone
        edge, inputs[1] = inputs[1], expanded(inputs[1], basis).to(inputs[0].dtype)
        dterms = None if dedge is None and dbasis is None else torch.empty_like(inputs[1])
        walk(csr, activation, [*inputs, None], grad, sums, dterms, dweight, None)
        if dterms is not None:
            flat, basis = dterms.view(len(edge), basis[0].numel()).to(basis.dtype), basis.view(len(basis), -1)
            for first, second, out in ((flat, basis.t(), dedge), (edge.t(), flat, dbasis)):
                if out is not None:
                    torch.mm(first, second, out=out.view(len(first), second.shape[1]))
        return
    width, partials = inputs[0].shape[1:].numel(), [row_tiles.scratch_for(csr, out) for out in sums]
    parts, features = row_tiles.column_parts(width)
    dweights = dweight if dweight is None or parts == 1 else dweight.new_empty(csr.edges, parts)
    row_tiles.over_rows(
        messages_kernel, csr, parts, features, csr.col, csr.eid, *inputs, grad, *sums, *partials, dedge, dweights,
        activation, width, real_type(inputs[0]),
    )  # fmt: skip
    row_tiles.join_all(csr, *zip(partials, sums, strict=True))
    if dweights is not dweight:
        torch.sum(dweights, 1, out=dweight)
