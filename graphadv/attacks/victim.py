"""A graph as attacks see it: a set of pairs that can be flipped."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from graphadv_kernels import Graph
from graphadv_kernels.graph.canonical import canonical
from graphadv_kernels.runtime.backends import widened

Predict = Callable[[Tensor, Tensor | None], Tensor]  # from `edge_index` and `edge_weight`


@dataclass(frozen=True, eq=False)
class Victim:
    """Repeated edges are one edge of their summed weight, and self-loops are never flipped.

    A flip removes an edge whole, or adds one of the median weight. In a symmetric graph it does so
    in both directions, and counts once. A pair is known by its key, `source · nodes + target`.
    """

    nodes: int
    symmetric: bool
    keys: Tensor  # ascending; if symmetric, those with source < target
    weight: Tensor
    loops: Tensor
    loop_weight: Tensor

    @classmethod
    def of(cls, graph: Graph, weight: Tensor | None) -> "Victim":
        weight = torch.ones(graph.num_edges, device=graph.device) if weight is None else weight
        (graph, weight, symmetric), _ = canonical(graph, widened(weight))
        source, target = graph.edge_index()
        own = (source < target if symmetric else source != target) & (weight > 0)
        keys, order = (source * graph.num_targets + target)[own].sort()
        loop = source == target
        return cls(graph.num_targets, symmetric, keys, weight[own][order], source[loop], weight[loop])

    @cached_property
    def typical_weight(self) -> Tensor:
        return self.weight.median() if len(self.weight) else self.weight.new_ones(())

    def keys_of(self, ends: Tensor) -> Tensor:
        source, target = (ends.amin(0), ends.amax(0)) if self.symmetric else ends
        return source * self.nodes + target

    def ends_of(self, keys: Tensor, both_ways: bool = False) -> Tensor:
        ends = torch.stack([keys // self.nodes, keys % self.nodes])
        return torch.cat([ends, ends.flip(0)], 1) if both_ways and self.symmetric else ends

    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each key is an edge, and if so its position."""
        at = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        return (self.keys[at] == keys if len(self.keys) else torch.zeros_like(keys).bool()), at

    def inputs(self, ends: Tensor, presence: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """A model's `edge_index` and `edge_weight` for these directed pairs, each partly present."""
        edge_index = torch.cat([ends, self.loops.expand(2, -1)], 1)
        plain = bool((self.weight == 1).all() and (self.loop_weight == 1).all())
        if plain and presence is None:
            return edge_index, None
        weight = torch.ones(ends.shape[1], device=ends.device) if presence is None else presence
        if not plain and len(self.keys):
            known, at = self.find(self.keys_of(ends))
            weight = weight * torch.where(known, self.weight[at], self.typical_weight)
        return edge_index, torch.cat([weight, self.loop_weight.to(weight.dtype)])

    def flips_to(self, ends: Tensor) -> Tensor:
        """The keys in which the graph with these edges differs from this one."""
        return differing(self.keys, self.keys_of(ends[:, ends[0] != ends[1]]).unique())

    def flipped(self, flips: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.inputs(self.ends_of(differing(self.keys, flips), both_ways=True))

    def added(self, absent: Tensor) -> tuple[Tensor, Tensor | None]:
        """`flipped`, for pairs that are all absent. It searches and sorts nothing."""
        (edge_index, weight), new = self._unflipped, self.ends_of(absent, both_ways=True)
        weight = None if weight is None else torch.cat([weight, self.typical_weight.expand(new.shape[1])])
        return torch.cat([edge_index, new], 1), weight

    @cached_property
    def _unflipped(self) -> tuple[Tensor, Tensor | None]:
        return self.flipped(self.keys[:0])


def differing(first: Tensor, second: Tensor) -> Tensor:
    keys, counts = torch.cat([first, second]).unique(return_counts=True)
    return keys[counts == 1]
