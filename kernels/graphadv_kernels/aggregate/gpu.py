"""Aggregation in Triton."""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import aligned, combine, edge_ids, read_heads, store_sum
from graphadv_kernels.runtime.triton_driver import Tuned, cdiv, gpu_model, launch, next_power_of_2

__all__ = ["broadcast", "combine", "row_sum", "spmm"]
_MAX_FEATURES = 2048 if tiles.INTERPRETED else 512  # of one launch
_TUNING_EDGES = 1 << 18  # a smaller graph is bound by launches, and takes the first shape


@triton.jit(do_not_specialize=["pieces", "vectors", "odd_width"])
def spmm_kernel(
    plan: tl.tensor, pieces: tl.tensor, ptr: tl.tensor, col: tl.tensor, eid: tl.tensor,
    x: tl.tensor, weight: tl.tensor, row_scale: tl.tensor, col_scale: tl.tensor, loops: tl.tensor,
    out: tl.tensor, out_partials: tl.tensor, partner: tl.tensor, edge_dot: tl.tensor,
    loop_dot: tl.tensor, flow: tl.tensor, flow_partials: tl.tensor, vectors: tl.tensor, odd_width: tl.tensor,
    HEADS: tl.constexpr, OFFSET: tl.constexpr, REAL: tl.constexpr, GPU: tl.constexpr, DOTS: tl.constexpr,
    ADD: tl.constexpr, FEATURES: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """SpMM with SDDMM over FEATURES features from OFFSET on; the formulas are in `operator.py`.

    A row of `x` is `vectors` times 16 bytes. If it is padded to that, `odd_width` is the width of
    `out` and `partner`. A program owns PIECES pairs of a piece and a head, and loads a tile of
    PIECES × EDGES × FEATURES at each step. A row's first piece also takes its added loop, and what
    `out` held if ADD names it. `GPU` only keeps the autotuner's choices apart.
    """
    row, start, length, partial, head = read_heads(plan, pieces, HEADS, PIECES)
    stride = vectors * (128 // x.dtype.element_ty.primitive_bitwidth)
    width = stride if odd_width is None else odd_width
    used, node, feature = row >= 0, row * HEADS + head, OFFSET + tl.arange(0, FEATURES)
    stored, inside = (feature < stride)[None, :], (feature < width)[None, :]
    outer = tl.full((PIECES,), 1, REAL)
    if row_scale is not None:
        outer = tl.load(row_scale + node, used, other=0)
    if DOTS:
        own = tl.load(partner + node[:, None] * width + feature[None, :], used[:, None] & inside, other=0)
        own = own.to(REAL) * outer[:, None]
    summed = tl.zeros((PIECES, EDGES, FEATURES), REAL)
    flowing = tl.zeros((PIECES, EDGES), REAL)

    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live, slot = step < length[:, None], start[:, None] + step
        other = tl.load(col + slot, live, other=0).to(tl.int64) * HEADS + head[:, None]
        edge = edge_ids(eid, slot, live) * HEADS + head[:, None]
        inner, strength = live.to(REAL), live.to(REAL)
        if col_scale is not None:
            inner = tl.load(col_scale + other, live, other=0)
        if weight is not None:
            strength = tl.load(weight + edge, live, other=0)
        at = other[:, :, None] * stride + feature[None, None, :]
        values = tl.load(x + at, live[:, :, None] & stored[:, None, :], other=0).to(REAL)
        if out is not None:
            summed += values * (strength * inner)[:, :, None]
        if DOTS:
            dot = tl.where(live, tl.sum(values * own[:, None, :], 2) * inner, 0)
            flowing += strength * dot
            if OFFSET > 0 or ADD == "edge_dot":
                dot += tl.load(edge_dot + edge, live, other=0)
            tl.store(edge_dot + edge, dot, live)
        done += EDGES

    result = tl.sum(summed, 1)
    leads = used & (start == tl.load(ptr + row, used, other=0))
    if loops is not None:
        itself = tl.load(x + node[:, None] * stride + feature[None, :], leads[:, None] & stored, other=0).to(REAL)
        if col_scale is not None:
            itself *= tl.load(col_scale + node, leads, other=0)[:, None]
        result += itself * tl.load(loops + node, leads, other=0)[:, None]
        if DOTS:
            own_dot = tl.sum(itself * own, 1)
            if OFFSET > 0:
                own_dot += tl.load(loop_dot + node, leads, other=0)
            tl.store(loop_dot + node, own_dot, leads)
    if out is not None:
        offset = head[:, None].to(tl.int64) * width + feature[None, :]
        result *= outer[:, None]
        if ADD == "out":
            result += tl.load(out + node[:, None] * width + feature[None, :], leads[:, None] & inside, other=0).to(REAL)
        store_sum(out, out_partials, row[:, None], partial[:, None], HEADS * width, offset, result, inside)
    if flow is not None:
        flowed = tl.sum(flowing, 1)
        if OFFSET > 0:
            flowed += tl.load(flow + node, used & (partial < 0), other=0)
            flowed += tl.load(flow_partials + partial * HEADS + head, partial >= 0, other=0)
        store_sum(flow, flow_partials, row, partial, HEADS, head, flowed, used)


@triton.jit(do_not_specialize=["pieces"])
def row_sum_kernel(
    plan: tl.tensor, pieces: tl.tensor, eid: tl.tensor, values: tl.tensor, factors: tl.tensor,
    out: tl.tensor, partials: tl.tensor, HEADS: tl.constexpr, PIECES: tl.constexpr,
    EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """out[r] = Σ values[e] · factors[e] over a row's edges. A program owns PIECES pairs of a piece and a head."""
    row, start, length, partial, head = read_heads(plan, pieces, HEADS, PIECES)
    summed = tl.zeros((PIECES, EDGES), out.dtype.element_ty)
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live = step < length[:, None]
        edge = edge_ids(eid, start[:, None] + step, live) * HEADS + head[:, None]
        term = tl.load(values + edge, live, other=0)
        if factors is not None:
            term *= tl.load(factors + edge, live, other=0)
        summed += term
        done += EDGES
    store_sum(out, partials, row, partial, HEADS, head, tl.sum(summed, 1), row >= 0)


@triton.jit(do_not_specialize=["pieces"])
def broadcast_kernel(
    plan: tl.tensor, pieces: tl.tensor, eid: tl.tensor, values: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """out[e] = values[r] for a row's edges. A program owns PIECES pairs of a piece and a head."""
    row, start, length, _, head = read_heads(plan, pieces, HEADS, PIECES)
    value = tl.load(values + row * HEADS + head, row >= 0, other=0)
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live = step < length[:, None]
        edge = edge_ids(eid, start[:, None] + step, live) * HEADS + head[:, None]
        tl.store(out + edge, tl.broadcast_to(value[:, None], (PIECES, EDGES)), live)
        done += EDGES


@cache
def tile_shapes(features: int, dots: bool) -> list[dict[str, int]]:
    """The tuning space, from few rows or from many. Dot products need registers, so their tiles are half the size."""
    if tiles.INTERPRETED:
        edges = 64 if features <= 64 else 16
        return [{"PIECES": min(256, (1 << 18) // (edges * features)), "EDGES": edges, "num_warps": 4}]
    shapes = []
    for edges, warps in ((4, 4), (8, 8), (2, 2)):
        slots = 32 * warps * min(8 if dots else 16, features) // features  # threads × the values of each
        shapes.append({"PIECES": max(slots // edges, 1), "EDGES": min(edges, slots), "num_warps": warps})
    return shapes


@cache
def _tuned(features: int, dots: bool, add: str) -> Tuned:
    shapes = map(dict, tile_shapes(features, dots))  # copies
    configs = [triton.Config(shape, num_warps=shape.pop("num_warps")) for shape in shapes]
    return Tuned(spmm_kernel, configs, ["GPU", "HEADS", "DOTS", "ADD", "FEATURES"], [add] if add else [])


def spmm(
    csr: CSR, heads: int, x: Tensor, weight: Tensor | None, row_scale: Tensor | None,
    col_scale: Tensor | None, loops: Tensor | None, out: Tensor | None,
    partner: Tensor | None = None, edge_dot: Tensor | None = None, loop_dot: Tensor | None = None,
    flow: Tensor | None = None, add: str = "",
) -> None:  # fmt: skip
    width, pieces, lanes = x.shape[-1], tiles.piece_count(csr), 16 // x.element_size()
    if pieces * heads == 0:
        return
    x = aligned(x)  # a copy of the nodes' rows, so that each of the edges' reads is wide
    stride, dots = x.shape[-1], partner is not None
    features = min(next_power_of_2(stride), _MAX_FEATURES)
    out_partials = None if out is None else tiles.scratch(csr, x, heads * width)
    flow_partials = None if flow is None else tiles.scratch(csr, x, heads)

    def grid(shape: dict[str, Any]) -> tuple[int]:
        return (cdiv(pieces * heads, shape["PIECES"]),)

    for offset in range(0, width, features):  # only the first is timed, as the others add to their outputs
        arguments = (
            csr.plan, pieces, csr.ptr, csr.col, csr.eid, x, weight, row_scale, col_scale, loops, out,
            out_partials, partner, edge_dot, loop_dot, flow, flow_partials, stride // lanes,
            None if stride == width else width, heads, offset, tiles.real_type(x), gpu_model(x.device),
            dots, add, features,
        )  # fmt: skip
        if csr.edges < _TUNING_EDGES:
            launch(spmm_kernel, grid, *arguments, **tile_shapes(features, dots)[0])
        else:
            _tuned(features, dots, add)(grid, *arguments)
    for partials, whole in ((out_partials, out), (flow_partials, flow)):
        if partials is not None and whole is not None:
            tiles.join(csr, partials, whole)


def row_sum(csr: CSR, heads: int, values: Tensor, factors: Tensor | None, out: Tensor) -> None:
    partials = tiles.scratch(csr, out, heads)
    tiles.over_heads(row_sum_kernel, csr, heads, csr.eid, values, factors, out, partials)
    tiles.join(csr, partials, out)


def broadcast(csr: CSR, heads: int, values: Tensor, out: Tensor) -> None:
    tiles.over_heads(broadcast_kernel, csr, heads, csr.eid, values, out)
