"""The maximum and minimum over edges in Triton. A program owns PIECES pairs of a piece and a part of a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime import row_tiles
from graphadv_kernels.runtime.row_tiles import load_rows, read_edges, store_rows, store_total
from graphadv_kernels.runtime.tiles import read_heads, real_type


@triton.jit(do_not_specialize=["pieces"])
def extreme_kernel(
    plan: tl.tensor, pieces: tl.tensor, col: tl.tensor, eid: tl.tensor, x: tl.tensor, weight: tl.tensor,
    out: tl.tensor, top: tl.tensor, ties: tl.tensor, partials: tl.tensor, partial_weights: tl.tensor,
    SIGN: tl.constexpr, SKIP_ZEROS: tl.constexpr, WIDTH: tl.constexpr, REAL: tl.constexpr, HEADS: tl.constexpr,
    FEATURES: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out` and `top`, or counts the `ties` with `top`.

    A split row's result is the maximum over its pieces', which is a second launch without `col`.
    There a piece has weight 0 if all its edges are missing.
    """
    row, start, length, partial, part = read_heads(plan, pieces, HEADS, PIECES)
    feature = part[:, None, None] * FEATURES + tl.arange(0, FEATURES)[None, None, :]
    own, seen = row[:, None], tl.zeros((PIECES, EDGES), REAL)
    if ties is not None:
        best = load_rows(top, own, own >= 0, feature, WIDTH, REAL)
    found = tl.full((PIECES, EDGES, FEATURES), -float("inf") if ties is None else 0.0, REAL)
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live = step < length[:, None]
        other, _, strength = read_edges(col, eid, weight, start[:, None] + step, live, REAL)
        if SKIP_ZEROS:
            live &= strength != 0
        if col is not None:
            strength *= SIGN
        sent = load_rows(x, other, live, feature, WIDTH, REAL) * strength[:, :, None]
        if ties is None:
            found = tl.where(live[:, :, None] & ((sent > found) | (sent != sent)), sent, found)
            seen = tl.where(live, 1, seen)
        else:
            found += (live[:, :, None] & (sent == best)).to(REAL)
        done += EDGES
    if ties is None:
        invalid = tl.sum(tl.where(found != found, found, 0), 1, keep_dims=True)  # the maximum would drop NaN
        result = tl.max(tl.where(found != found, -float("inf"), found), 1, keep_dims=True) + invalid
        whole, filled = own >= 0, tl.max(seen, 1, keep_dims=True)
        if col is not None:
            piece, whole = partial[:, None], whole & (partial[:, None] < 0)
            store_rows(partials, piece, piece >= 0, feature, WIDTH, result)
            tl.store(partial_weights + piece, filled, (piece >= 0) & (part[:, None] == 0))
        store_rows(top, own, whole, feature, WIDTH, result)
        store_rows(out, own, whole, feature, WIDTH, tl.where(filled[:, :, None] > 0, result * SIGN, 0))
    else:
        store_total(ties, partials, row, partial, WIDTH, feature, feature < WIDTH, found)


@triton.jit(do_not_specialize=["pieces"])
def extreme_backward_kernel(
    plan: tl.tensor, pieces: tl.tensor, col: tl.tensor, eid: tl.tensor, x: tl.tensor, weight: tl.tensor,
    top: tl.tensor, grad: tl.tensor, share: tl.tensor, dx: tl.tensor, partials: tl.tensor, dweights: tl.tensor,
    SIGN: tl.constexpr, SKIP_ZEROS: tl.constexpr, WIDTH: tl.constexpr, REAL: tl.constexpr, HEADS: tl.constexpr,
    FEATURES: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each source collects the shares of the results that it reached. `dweights` is edges × the parts of a row."""
    row, start, length, partial, part = read_heads(plan, pieces, HEADS, PIECES)
    feature = part[:, None, None] * FEATURES + tl.arange(0, FEATURES)[None, None, :]
    plain = load_rows(x, row[:, None], row[:, None] >= 0, feature, WIDTH, REAL) * SIGN
    summed = tl.zeros((PIECES, EDGES, FEATURES), REAL)
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live = step < length[:, None]
        other, index, strength = read_edges(col, eid, weight, start[:, None] + step, live, REAL)
        present = live & (strength != 0) if SKIP_ZEROS else live
        best = load_rows(top, other, live, feature, WIDTH, REAL)
        won = tl.where(plain * strength[:, :, None] == best, load_rows(share, other, present, feature, WIDTH, REAL), 0)
        summed += won * strength[:, :, None]
        if dweights is not None:
            terms = won * plain
            if SKIP_ZEROS:
                rise = tl.where(best == -float("inf"), plain, tl.where(plain > best, plain - best, 0))
                terms += rise * load_rows(grad, other, live & (strength == 0), feature, WIDTH, REAL)
            tl.store(dweights + index * HEADS + part[:, None], tl.sum(terms, 2) * SIGN, live)
        done += EDGES
    store_total(dx, partials, row, partial, WIDTH, feature, feature < WIDTH, summed)


def forward(
    incoming: CSR, x: Tensor, weight: Tensor | None, sign: int, skip_zeros: bool, out: Tensor, top: Tensor
) -> None:
    width, partials = x.shape[1:].numel(), row_tiles.scratch_for(incoming, top)
    launch = extreme_kernel, incoming, *row_tiles.column_parts(width)
    weights, constants = partials.new_empty(len(partials)), (width, real_type(x))
    outputs = out, top, None, partials, weights
    row_tiles.over_rows(*launch, incoming.col, incoming.eid, x, weight, *outputs, sign, skip_zeros, *constants)
    row_tiles.over_rows(*launch, None, None, partials, weights, *outputs, sign, True, *constants, joins=True)


def backward(
    incoming: CSR, outgoing: CSR, x: Tensor, weight: Tensor | None, sign: int, skip_zeros: bool, grad: Tensor,
    top: Tensor, dx: Tensor, dweight: Tensor | None,
) -> None:  # fmt: skip
    width, ties, partials = x.shape[1:].numel(), torch.empty_like(top), row_tiles.scratch_for(incoming, top)
    (parts, features), constants = row_tiles.column_parts(width), (sign, skip_zeros, width, real_type(x))
    row_tiles.over_rows(
        extreme_kernel, incoming, parts, features, incoming.col, incoming.eid, x, weight, None, top, ties, partials,
        None, *constants,
    )  # fmt: skip
    row_tiles.join_all(incoming, (partials, ties))
    share, partials = torch.div(grad, ties.add_(top == 0), out=ties), row_tiles.scratch_for(outgoing, dx)
    dweights = dweight if dweight is None or parts == 1 else dweight.new_empty(outgoing.edges, parts)
    row_tiles.over_rows(
        extreme_backward_kernel, outgoing, parts, features, outgoing.col, outgoing.eid, x, weight, top, grad, share,
        dx, partials, dweights, *constants,
    )  # fmt: skip
    row_tiles.join_all(outgoing, (partials, dx))
    if dweights is not None and dweights is not dweight:
        torch.sum(dweights, 1, out=dweight)
