"""The edge lists that a layer derives by removing and adding self-loops."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.swap.edge_lists import Edges
from graphadv_kernels import Adjacency


class Loopless(Edges):
    """`parent` without its loops. Under a compiler they stay, with weight 0."""

    def __init__(self, parent: Edges) -> None:
        self.start(parent.scope, parent.device, parent.weighted or parent.scope.static)
        self.parent = parent

    @cached_property
    def ids(self) -> Tensor | None:
        """The places of these edges among the parent's; None if they are the same."""
        if self.scope.static or not self.parent.has_loops():
            return None
        return self.parent.kept("no loops", lambda: (self.parent.index[0] != self.parent.index[1]).nonzero()[:, 0])

    def select(self, values: Tensor) -> Tensor:
        return values if self.ids is None else values.index_select(0, self.ids)

    @cached_property
    def memo(self) -> dict[Any, Any]:
        return self.parent.kept("loopless", dict)

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        return self.parent.count if self.ids is None else self.ids.shape[0]

    @cached_property
    def index(self) -> Tensor:  # type: ignore[override]
        return self.parent.index if self.ids is None else self.kept("index", lambda: self.parent.index[:, self.ids])

    @cached_property
    def weight(self) -> Tensor | None:  # type: ignore[override]
        weight = self.parent.weight
        if self.scope.static:
            return (self.index[0] != self.index[1]) * (1.0 if weight is None else weight)
        return None if weight is None else self.select(weight)

    def plain(self, size: tuple[int, int], into: int) -> Adjacency:
        return self.parent.plain(size, into) if self.ids is None else super().plain(size, into)


class Looped(Edges):
    """`parent`, and then a loop of weight 1 for each of the first `nodes`."""

    def __init__(self, parent: Edges, nodes: int) -> None:
        self.start(parent.scope, parent.device, parent.weighted)
        self.parent, self.nodes = parent, nodes

    @cached_property
    def memo(self) -> dict[Any, Any]:
        return self.parent.kept(("looped", self.nodes), dict)

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        return self.parent.count + self.nodes

    @cached_property
    def index(self) -> Tensor:  # type: ignore[override]
        def joined() -> Tensor:
            return torch.cat([self.parent.index, torch.arange(self.nodes, device=self.device).expand(2, -1)], 1)

        return self.kept("index", joined)

    @cached_property
    def weight(self) -> Tensor | None:  # type: ignore[override]
        return None if self.parent.weight is None else F.pad(self.parent.weight, (0, self.nodes), value=1)

    def aggregate(self, x: Tensor, targets: int, into: int, factors: Tensor | None) -> Tensor:
        if not x.shape[0] == targets == self.nodes:
            return super().aggregate(x, targets, into, factors)
        if factors is None:
            return self.parent.adjacency((targets, targets), into).aggregate(x, None, x.new_ones(targets))
        on_edges, on_loops = factors.split([self.parent.count, targets])
        return Adjacency(self.parent.plain((targets, targets), into).graph, on_edges).aggregate(x, None, on_loops)
