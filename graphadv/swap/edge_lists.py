"""The edge lists that a layer passes messages on.

An edge's weight says how many times it counts. Weight 1 is the stock result, and weight 0 is a missing edge.
"""

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from graphadv.swap.base import Scope
from graphadv_kernels import Adjacency, Graph

_OF_GRAPHS: weakref.WeakKeyDictionary[Graph, dict[Any, Any]] = weakref.WeakKeyDictionary()
_HAS_LOOPS = WeakIdKeyDictionary()  # by `missing_loops`, which a graph shares with its perturbed ones


class Edges:
    """Nothing is computed before it is needed, and what follows from the ids alone is kept in `memo`."""

    matrix = False  # whether the caller gave a sparse `adj_t`
    values: Tensor | None = None  # the factors that such a matrix puts on the messages of a layer without weights
    hint: tuple[int | None, int | None] = (None, None)  # the numbers of nodes that came with the edges

    def __init__(self, scope: Scope, index: Tensor, weight: Tensor | None = None, owner: Tensor | None = None) -> None:
        self.start(scope, index.device, weight is not None)
        self.index, self.weight, self.count = index, weight, index.shape[1]
        self.owner = index if owner is None else owner

    def start(self, scope: Scope, device: torch.device, weighted: bool) -> None:
        self.scope, self.device, self.weighted = scope, device, weighted

    @cached_property
    def memo(self) -> dict[Any, Any]:
        return {} if self.scope.static or not self.scope.kernels else self.scope.cache.derived(self.owner, self.index)

    def kept(self, key: Any, compute: Callable[[], Any]) -> Any:
        if self.scope.static and not isinstance(key, str):  # symbolic sizes cannot be hashed
            key = str(key)
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    def times(self, factors: Tensor) -> "Edges":
        """The same edges, with their weights multiplied."""
        return Scaled(self, factors if self.weight is None else factors * self.weight)

    def has_loops(self) -> bool:
        return self.kept("has loops", lambda: bool((self.index[0] == self.index[1]).any()))

    def plain(self, size: tuple[int, int], into: int) -> Adjacency:
        """Without weights. `size` is (sources, targets), and the targets are in row `into` of the index."""
        if into == 0:
            return self.kept(("reversed", size), lambda: Adjacency(self.plain(size[::-1], 1).graph.reversed()))
        return self.kept(size, lambda: Adjacency(Graph(self.index, size, self.scope.backend)))

    def adjacency(self, size: tuple[int, int], into: int) -> Adjacency:
        plain = self.plain(size, into)
        return Adjacency(plain.graph, self.weight) if self.weighted else plain

    def aggregate(self, x: Tensor, targets: int, into: int, factors: Tensor | None) -> Tensor:
        """`factors`, if any, stand in for the weights."""
        size = x.shape[0], targets
        adjacency = self.adjacency(size, into) if factors is None else Adjacency(self.plain(size, into).graph, factors)
        return adjacency.aggregate(x)


class Sorted(Edges):
    """Edges that came as a `Graph`, or were handed over.

    With `given`, the layer applies those factors itself, and the weights are what the adjacency has besides.
    """

    def __init__(self, scope: Scope, source: Adjacency, given: Callable[[], Tensor] | None = None) -> None:
        self.start(scope, source.graph.device, source.weight is not None)
        self.source, self.given, self.count = source, given, source.graph.num_edges
        self.hint = source.graph.num_sources, source.graph.num_targets

    @cached_property
    def memo(self) -> dict[Any, Any]:
        fleeting = self.scope.static or not self.scope.kernels or torch.is_inference_mode_enabled()
        return {} if fleeting else _OF_GRAPHS.setdefault(self.source.graph, {})

    @cached_property
    def index(self) -> Tensor:  # type: ignore[override]
        return self.kept("index", self.source.graph.edge_index)

    @cached_property
    def weight(self) -> Tensor | None:  # type: ignore[override]
        weight = self.source.sparse_weight()
        if weight is None:
            return None
        if weight.requires_grad and self.scope.kernels and not self.scope.static:
            weight = weight.view_as(weight)  # layers mask the inverse of a degree of 0, but not its derivative
            weight.register_hook(lambda grad: None if grad is None else grad.nan_to_num(0, 0, 0))
        return weight if self.given is None else weight / self.given()

    def has_loops(self) -> bool:
        missing = self.source.graph.missing_loops
        if missing not in _HAS_LOOPS:
            _HAS_LOOPS[missing] = not bool(missing.all())
        return _HAS_LOOPS[missing]

    def plain(self, size: tuple[int, int], into: int) -> Adjacency:
        return Adjacency(self.source.graph) if into == 1 and size == self.hint else super().plain(size, into)

    def adjacency(self, size: tuple[int, int], into: int) -> Adjacency:
        whole = into == 1 and size == self.hint and self.given is None
        return self.source if whole else super().adjacency(size, into)


class Scaled(Edges):
    """`parent` with other weights, for an aggregation alone."""

    def __init__(self, parent: Edges, weight: Tensor) -> None:
        self.start(parent.scope, parent.device, True)
        self.parent, self.weight = parent, weight

    def plain(self, size: tuple[int, int], into: int) -> Adjacency:
        return self.parent.plain(size, into)
