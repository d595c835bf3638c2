"""`Route`: one aggregation, along some edges into their targets."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from graphadv.swap.edge_lists import Edges, Looped
from graphadv.swap.linear import hop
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

    def of_sources(self, x: Tensor, axis: int, factors: list[Message]) -> Tensor:
        """The sum or mean of x[j] times the factors, by the aggregation kernel. The nodes are along `axis`."""
        edges, size, only = self.edges, (x.shape[axis], self.targets), factors[0] if len(factors) == 1 else None
        edges.scope.fused, scale, norm, loops, averaged = True, None, None, False, False
        adjacency = None
        if isinstance(only, Weights) and only.op == "weights" and only.into in (None, self.into):
            adjacency, norm, loops = only.source.adjacency(size, self.into), only.normalisation, only.loops
        elif factors:
            scale = self.scale(factors).squeeze(1)  # type: ignore[union-attr]
        elif not isinstance(edges, Looped):
            adjacency, norm, averaged = edges.adjacency(size, self.into), "row" if self.mean else None, True

        def aggregation(x: Tensor) -> Tensor:
            rows = x if axis == 0 else x.movedim(axis, 0)
            tail = rows.shape[1:]
            heads = scale is not None and scale.dim() == 2
            flat = rows if heads or len(tail) == 1 else rows.reshape(size[0], math.prod(tail))
            if adjacency is None:
                out = edges.aggregate(flat, self.targets, self.into, scale)
            else:
                _share_degrees(adjacency, norm, loops, x.dtype, edges.scope.static)
                out = adjacency.aggregate(flat, norm, loops)
            out = out if flat is rows else out.view(self.targets, *tail)
            out = out if axis == 0 else out.movedim(0, axis).contiguous()
            return out if averaged else self.averaged(out, axis)

        return hop(edges.scope, x, self.targets, aggregation) if axis == 0 else aggregation(x)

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


def _share_degrees(adjacency: Adjacency, norm: str | None, loops: object, dtype: torch.dtype, static: bool) -> None:
    """Layers share a handed-over graph's degrees, so no activation checkpoint may count them as its own."""
    weight = adjacency.weight
    if norm and weight is not None and weight.requires_grad and not static and isinstance(loops, (bool, float)):
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            adjacency.scale(norm, loops, sum_dtype(dtype))
