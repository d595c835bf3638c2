"""Aggregation in Triton."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
import triton.testing
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime import tiles
from graphadv_kernels.runtime.tiles import edge_ids, read_plan, store_sum

_MAX_FEATURES = 2048 if tiles.INTERPRETED else 512  # of one launch
_MAX_SLOTS = 64  # edges in a tile; with more, their ids and weights spill on narrow rows
_TUNING_EDGES = 1 << 18
_tuned: dict[tuple[Any, ...], dict[str, int]] = {}


@triton.jit(do_not_specialize=["pieces"])
def spmm_kernel(
    plan: tl.tensor, pieces: tl.tensor, ptr: tl.tensor, col: tl.tensor, eid: tl.tensor,
    x: tl.tensor, weight: tl.tensor, row_scale: tl.tensor, col_scale: tl.tensor, loops: tl.tensor,
    out: tl.tensor, out_partials: tl.tensor, partner: tl.tensor, edge_dot: tl.tensor,
    loop_dot: tl.tensor, flow: tl.tensor, flow_partials: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, OFFSET: tl.constexpr, REAL: tl.constexpr,
    FEATURES: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """`spmm` over FEATURES features from OFFSET on; its formula is in `operator.py`.

    A program owns one head of PIECES pieces of about the same length, and loads a tile of
    PIECES × EDGES × FEATURES at each step. A row's first piece also takes its added loop.
    """
    row, start, length, partial = read_plan(plan, pieces, PIECES)
    head, used = tl.program_id(1), row >= 0
    node, feature = row * HEADS + head, OFFSET + tl.arange(0, FEATURES)
    inside = (feature < WIDTH)[None, :]
    outer = tl.full((PIECES,), 1, REAL)
    if row_scale is not None:
        outer = tl.load(row_scale + node, used, other=0)
    own_at = node[:, None] * WIDTH + feature[None, :]
    if partner is not None:
        own = tl.load(partner + own_at, used[:, None] & inside, other=0).to(REAL) * outer[:, None]
    summed = tl.zeros((PIECES, EDGES, FEATURES), REAL)
    flowing = tl.zeros((PIECES, EDGES), REAL)

    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live, slot = step < length[:, None], start[:, None] + step
        other = tl.load(col + slot, live, other=0).to(tl.int64) * HEADS + head
        edge = edge_ids(eid, slot, live) * HEADS + head
        inner, strength = live.to(REAL), live.to(REAL)
        if col_scale is not None:
            inner = tl.load(col_scale + other, live, other=0)
        if weight is not None:
            strength = tl.load(weight + edge, live, other=0)
        at = other[:, :, None] * WIDTH + feature[None, None, :]
        values = tl.load(x + at, live[:, :, None] & inside[:, None, :], other=0).to(REAL)
        if out is not None:
            summed += values * (strength * inner)[:, :, None]
        if partner is not None:
            dot = tl.where(live, tl.sum(values * own[:, None, :], 2) * inner, 0)
            flowing += strength * dot
            if OFFSET > 0:
                dot += tl.load(edge_dot + edge, live, other=0)
            tl.store(edge_dot + edge, dot, live)
        done += EDGES

    result = tl.sum(summed, 1)
    if loops is not None:
        leads = used & (start == tl.load(ptr + row, used, other=0))
        itself = tl.load(x + own_at, leads[:, None] & inside, other=0).to(REAL)
        if col_scale is not None:
            itself *= tl.load(col_scale + node, leads, other=0)[:, None]
        result += itself * tl.load(loops + node, leads, other=0)[:, None]
        if partner is not None:
            own_dot = tl.sum(itself * own, 1)
            if OFFSET > 0:
                own_dot += tl.load(loop_dot + node, leads, other=0)
            tl.store(loop_dot + node, own_dot, leads)
    if out is not None:
        offset = head * WIDTH + feature[None, :]
        result *= outer[:, None]
        store_sum(out, out_partials, row[:, None], partial[:, None], HEADS * WIDTH, offset, result, inside)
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
    """out[r] = Σ values[e] · factors[e] over a row's edges. A program owns one head of PIECES pieces."""
    row, start, length, partial = read_plan(plan, pieces, PIECES)
    summed = tl.zeros((PIECES, EDGES), out.dtype.element_ty)
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live = step < length[:, None]
        edge = edge_ids(eid, start[:, None] + step, live) * HEADS + tl.program_id(1)
        term = tl.load(values + edge, live, other=0)
        if factors is not None:
            term *= tl.load(factors + edge, live, other=0)
        summed += term
        done += EDGES
    store_sum(out, partials, row, partial, HEADS, tl.program_id(1), tl.sum(summed, 1), row >= 0)


@triton.jit(do_not_specialize=["pieces"])
def broadcast_kernel(
    plan: tl.tensor, pieces: tl.tensor, eid: tl.tensor, values: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, PIECES: tl.constexpr, EDGES: tl.constexpr,
) -> None:  # fmt: skip
    """out[e] = values[r] for a row's edges. A program owns one head of PIECES pieces."""
    row, start, length, _ = read_plan(plan, pieces, PIECES)
    value = tl.load(values + row * HEADS + tl.program_id(1), row >= 0, other=0)
    done, longest = 0, tl.max(length)
    while done < longest:
        step = done + tl.arange(0, EDGES)[None, :]
        live = step < length[:, None]
        edge = edge_ids(eid, start[:, None] + step, live) * HEADS + tl.program_id(1)
        tl.store(out + edge, tl.broadcast_to(value[:, None], (PIECES, EDGES)), live)
        done += EDGES


def tile_shapes(features: int) -> list[dict[str, int]]:
    """The tuning space: up to 32 values for each thread, from few rows or from many."""
    if tiles.INTERPRETED:
        edges = 64 if features <= 64 else 16
        return [{"PIECES": min(256, (1 << 18) // (edges * features)), "EDGES": edges, "num_warps": 4}]
    return [
        {"PIECES": min(max(tile // (edges * features), 1), _MAX_SLOTS // edges), "EDGES": edges, "num_warps": warps}
        for tile, edges, warps in ((2048, 4, 4), (4096, 8, 4), (1024, 2, 2))
    ]


def _tuned_shape(launch: Any, signature: tuple[Any, ...], shapes: list[Any], edges: int) -> Any:
    """Time the shapes once for each kind of call, never for each graph; small graphs take the first.

    The shape fixes the order of summation, so the choice is kept on disk beside Triton's compiled
    kernels. A seed then gives the same bits in later runs.
    """
    if len(shapes) == 1 or edges < _TUNING_EDGES:
        return shapes[0]
    if signature not in _tuned:
        name = repr((signature, shapes, spmm_kernel.cache_key)).encode()
        store = triton.runtime.cache.get_cache_manager(hashlib.sha256(name).hexdigest())
        if not store.has_file("shape"):
            times = [triton.testing.do_bench(functools.partial(launch, s), warmup=5, rep=20) for s in shapes]
            store.put(str(times.index(min(times))), "shape", binary=False)
        _tuned[signature] = shapes[int(Path(store.get_file("shape")).read_text())]
    return _tuned[signature]


def spmm(
    csr: CSR, heads: int, x: Tensor, weight: Tensor | None, row_scale: Tensor | None,
    col_scale: Tensor | None, loops: Tensor | None, out: Tensor | None,
    partner: Tensor | None = None, edge_dot: Tensor | None = None, loop_dot: Tensor | None = None,
    flow: Tensor | None = None,
) -> None:  # fmt: skip
    width, pieces = x.shape[-1], tiles.piece_count(csr)
    if csr.rows == 0:
        return
    features = min(max(triton.next_power_of_2(width), 4), _MAX_FEATURES)
    out_partials = None if out is None else tiles.scratch(csr, x, heads * width)
    flow_partials = None if flow is None else tiles.scratch(csr, x, heads)

    def launch(shape: dict[str, int]) -> None:
        for offset in range(0, width, features):
            spmm_kernel[(triton.cdiv(pieces, shape["PIECES"]), heads)](
                csr.plan, pieces, csr.ptr, csr.col, csr.eid, x, weight, row_scale, col_scale, loops,
                out, out_partials, partner, edge_dot, loop_dot, flow, flow_partials, heads, width,
                offset, tiles.real_type(x), features, **shape,
            )  # fmt: skip

    with tiles.on_device(x):
        signature = x.device, x.dtype, features, out is None, partner is None
        launch(_tuned_shape(launch, signature, tile_shapes(features), csr.edges))
        for partials, whole in ((out_partials, out), (flow_partials, flow)):
            if partials is not None and whole is not None:
                tiles.join(csr, partials, whole)


def row_sum(csr: CSR, heads: int, values: Tensor, factors: Tensor | None, out: Tensor) -> None:
    partials = tiles.scratch(csr, out, heads)
    with tiles.on_device(out):
        tiles.over_pieces(row_sum_kernel, csr, heads, csr.eid, values, factors, out, partials, heads)
        tiles.join(csr, partials, out)


def broadcast(csr: CSR, heads: int, values: Tensor, out: Tensor) -> None:
    with tiles.on_device(out):
        tiles.over_pieces(broadcast_kernel, csr, heads, csr.eid, values, out, heads)
