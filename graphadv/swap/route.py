"""`Route`: one aggregation, along some edges into their targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from graphadv.swap.base import Scope
from graphadv.swap.edge_lists import Edges
from graphadv.swap.loops import Looped
from graphadv.swap.messages import Message, Weights
from graphadv.swap.weighted import along
from graphadv_kernels import Adjacency, Graph, aggregate_extreme
from graphadv_kernels.runtime.backends import sum_dtype


@dataclass(eq=False)
class Route:
    """`factors`, in the methods, are messages with one number for each edge, or for each edge and head."""

    edges: Edges
    into: int  # the row of the index that has the targets
    targets: int
    mean: bool = False

    @property
    def origin(self) -> int:
        return 1 - self.into

    def graph(self, x: Tensor) -> Graph:
        """For a kernel that reads `x`."""
        self.edges.scope.fused = True
        return self.edges.plain((x.shape[0], self.targets), self.into).graph

    def scale(self, factors: list[Message], weighted: bool = True) -> Tensor | None:
        """Their product, with the edges' own weights: edges × 1 or edges × heads."""
        found = [factor.value().reshape(self.edges.count, -math.prod(factor.dims)) for factor in factors]
        found = [factor if factor.is_floating_point() else factor.double() for factor in found]
        if weighted and self.edges.weight is not None:  # a missing edge may have a factor such as 1 / 0
            found = [*(factor.nan_to_num(torch.nan, 0, 0) for factor in found), self.edges.weight[:, None]]
        return reduce(torch.mul, found) if found else None

    def hop(self, sources: int, factors: list[Message]) -> Callable[[Tensor], Tensor]:
        """From x to the sum or mean of x[j] times the factors, by the aggregation kernel."""
        edges, size, only = self.edges, (sources, self.targets), factors[0] if len(factors) == 1 else None
        edges.scope.fused = True
        if isinstance(only, Weights) and only.op == "weights" and only.into in (None, self.into):
            out = _by_kernel(only.source.adjacency(size, self.into), only.normalisation, only.loops, edges.scope)
        elif factors or isinstance(edges, Looped):
            scale = self.scale(factors).squeeze(1) if factors else None  # type: ignore[union-attr]
            out = partial(edges.aggregate, targets=self.targets, into=self.into, factors=scale)
        else:
            return _by_kernel(edges.adjacency(size, self.into), "row" if self.mean else None, False, edges.scope)
        return (lambda x: self.averaged(out(x))) if self.mean else out

    def of_sources(self, x: Tensor, axis: int, factors: list[Message]) -> Tensor:
        """The `hop` of an `x` of any shape, whose nodes are along `axis`."""
        hop = self.hop(x.shape[axis], factors)
        if axis == 0 and x.dim() in (2, 3):
            return hop(x)
        rows = x.movedim(axis, 0)
        out = hop(rows.reshape(rows.shape[0], math.prod(rows.shape[1:])))
        return out.view(self.targets, *rows.shape[1:]).movedim(0, axis).contiguous()

    def of_edges(self, values: Tensor, axis: int, factors: list[Message]) -> Tensor:
        """The sum or mean of values that exist for each edge, in plain PyTorch."""
        if (scale := self.scale(factors)) is not None:
            scale = scale if values.is_floating_point() else scale.round()
            shaped = along(scale, axis, values.dim()) if scale.shape[1] == 1 else scale[:, :, None]
            values = values * shaped.to(values.dtype)
        return self.averaged(self._added(values, axis), axis)

    def counts(self, like: Message, factors: list[Message]) -> Tensor:
        """What a message of ones would give, in a shape that broadcasts with the result for `like`."""
        scale = self.scale(factors) if factors else None
        total = self.degree() if scale is None else self._added(scale, 0)
        shaped = along(total, like.axis, like.dim()) if total.shape[1:] in ((), (1,)) else total[:, :, None]
        return self.averaged(shaped.to(like.dtype), like.axis)

    def extreme(self, values: Tensor, axis: int, how: str) -> Tensor:
        """The maximum or minimum of values that exist for each edge. Each edge is a source of its own."""
        targets = self.edges.index[self.into]
        links = torch.stack([torch.arange(targets.shape[0], device=targets.device), targets])
        scope = self.edges.scope
        graph = Graph(links, (targets.shape[0], self.targets), scope.backend if scope.kernels else "reference")
        return aggregate_extreme(graph, values.movedim(axis, 0), self.edges.weight, how).movedim(0, axis)

    def degree(self) -> Tensor:
        if self.edges.weight is not None:
            return self._added(self.edges.weight, 0)
        ones = torch.ones((), device=self.edges.device).expand(self.edges.count)
        return self.edges.kept(("degree", self.into, self.targets), lambda: self._added(ones, 0))

    def averaged(self, total: Tensor, axis: int = 0) -> Tensor:
        if not self.mean:
            return total
        degree = self.degree().to(sum_dtype(total.dtype))
        return (total / along(degree.masked_fill(degree == 0, torch.inf), axis, total.dim())).to(total.dtype)

    def _added(self, values: Tensor, axis: int) -> Tensor:
        out = values.new_zeros(*values.shape[:axis], self.targets, *values.shape[axis + 1 :])
        ids = along(self.edges.index[self.into].long(), axis, values.dim())
        return out.scatter_add(axis, ids.expand_as(values), values)


def _by_kernel(adjacency: Adjacency, norm: str | None, loops: Any, scope: Scope) -> Callable[[Tensor], Tensor]:
    weight = adjacency.weight
    if norm and weight is not None and weight.requires_grad and not scope.static and not isinstance(loops, Tensor):
        # Layers share a handed-over graph's degrees, so no activation checkpoint may count them as its own.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            adjacency.scale(norm, loops, sum_dtype(weight.dtype))
    return partial(adjacency.aggregate, norm=norm, self_loops=loops)
