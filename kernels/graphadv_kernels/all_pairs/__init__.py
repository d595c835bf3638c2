"""A weight on every absent pair of a graph, with no n × n float tensor.

The gradient on the adjacency is Σ G · Hᵀ over the aggregations, with H an aggregation's input and
G its output's gradient. The backward pass only keeps these thin factors. The step multiplies them
tile by tile, takes the sign, projects, and stores a byte for each pair (see `codes.py`).
"""

from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.aggregate import Adjacency
from graphadv_kernels.aggregate.hops import hop_by_hop
from graphadv_kernels.all_pairs.codes import AS_GIVEN, FIXED, FROM_NOISE, SYMMETRIC, TRANSPOSED, Box
from graphadv_kernels.graph.coalesce import CoalescedGraph
from graphadv_kernels.runtime.backends import bodies
from graphadv_kernels.runtime.memory import empty


class AbsentPairs:
    """The weights of all absent pairs, each in [0, ε], at their random start."""

    def __init__(self, base: CoalescedGraph, box: Box, batch: Tensor | None = None) -> None:
        graph, n = base.graph, base.graph.num_targets
        self.box, self.body, self.like = box, bodies("all_pairs", graph.backend), base.weight
        self.factors: list[tuple[Tensor, Tensor]] = []
        source, target = graph.edge_index()
        sides = {AS_GIVEN: (target, source), TRANSPOSED: (source, target)}
        self.codes: list[tuple[Tensor, int]] = []  # by target; then by source, unless symmetric
        for order, edges in ({SYMMETRIC: (target, source)} if base.symmetric else sides).items():
            codes = empty((n, n), self.like, torch.uint8).fill_(FROM_NOISE).fill_diagonal_(FIXED)
            codes.view(-1).index_fill_(0, edges[0] * n + edges[1], FIXED)
            if batch is not None:
                for rows, owners in zip(codes.split(1024), batch.split(1024), strict=True):
                    rows.masked_fill_(owners[:, None] != batch, FIXED)
            self.codes.append((codes, order))
        self.step_(None)

    def step_(self, degree_grad: Tensor | None) -> None:
        """Step along the gradient of the last backward pass, and sum the new `degree`."""
        n = len(self.codes[0][0])
        if degree_grad is not None:
            self.factors.append((degree_grad[None], self.like.new_ones(1, n)))
        left, right = (
            torch.cat([self.like.new_empty(0, n), *(pair[side] for pair in self.factors)]) for side in (0, 1)
        )
        self.factors = []
        for codes, order in reversed(self.codes):
            self.degree = empty((n,), self.like)
            factors = (right, left) if order == TRANSPOSED else (left, right)
            self.body.pair_step(codes, order, self.box, *factors, self.degree)

    def product(self, columns: Tensor, transposed: bool) -> Tensor:
        """weights · columnsᵀ, for `columns` of shape width × n."""
        out = empty(columns.shape[::-1], columns)
        self.body.pair_sum(*self.codes[-1 if transposed else 0], self.box, columns, out)
        return out


class _PairSum(torch.autograd.Function):
    """`degree` is an input only so that the inner loop's backward pass comes through here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, degree: Tensor, pairs: AbsentPairs) -> Tensor:
        columns = x.t().contiguous()
        ctx.pairs = pairs
        ctx.save_for_backward(columns if ctx.needs_input_grad[1] else None)
        return pairs.product(columns, False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        grad = grad.t().contiguous()
        if ctx.needs_input_grad[1]:
            ctx.pairs.factors.append((grad, *ctx.saved_tensors))
        return ctx.pairs.product(grad, True) if ctx.needs_input_grad[0] else None, None, None


class FullAdjacency(Adjacency):
    """A graph's own edges together with all of its absent pairs. `degree` counts both."""

    def __init__(self, edges: Adjacency, pairs: AbsentPairs) -> None:
        super().__init__(edges.graph, edges.weight, edges.degree)
        self.pairs = pairs

    def aggregate(self, x: Tensor, norm: str | None = None, self_loops: Any = False) -> Tensor:
        out = super().aggregate(x, norm, self_loops)
        values = x.flatten(1).to(self.pairs.like.dtype)
        scale = 1 if norm is None else self.scale(norm, self_loops, values.dtype)[:, None]
        absent = _PairSum.apply(values * scale if norm == "sym" else values, self.degree, self.pairs)
        return out + (absent * scale).view(out.shape).to(out.dtype)

    def hops(self, x: Tensor, hop_weights: Tensor, norm: str | None, self_loops: bool) -> Tensor:
        return hop_by_hop(lambda x: self.aggregate(x, norm, self_loops), x, hop_weights)

    def sparse_weight(self) -> Tensor | None:
        raise ValueError(
            "candidates='all' needs layers that sum or average their neighbours; this model "
            "rescales each edge (by attention, a gate or edge dropout), so give candidates a number"
        )
