"""`Scene`: one input of a network, which is a graph or a batch of graphs with its features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.candidates import lay_out
from graphadv_kernels.graph.canonical import Canonical, Merge, canonical
from graphadv_kernels.runtime.backends import sum_dtype


@dataclass(frozen=True, eq=False)
class Scene:
    x: Any  # in the form that the network reads
    edge_index: Any  # these four are as the caller gave them
    edge_weight: Tensor | None
    edge_attr: Tensor | None
    batch: Tensor | None
    adjacency: Adjacency  # what the layers aggregate over: the clean graph, or a perturbed one
    clean: Adjacency
    base: Canonical | None = None  # the clean graph, in the form for an adversary
    merge: Merge | None = None
    unweighted: bool = False  # whether the caller's weights are all 1
    pooling: tuple[Graph, Tensor] | None = None  # from nodes to their graphs, and the factors of those sums
    shift: Tensor | None = None  # a perturbation of the features
    encoded: Any = None  # all that the network computes before its first aggregation

    def on_edges(self, values: Tensor, mean: bool = True) -> Tensor:
        """Values of the caller's edges, for the edges of `adjacency`.

        Repeated edges give their sum or their mean by weight, and candidates get 0.
        """
        if self.base is None:
            return values
        assert self.merge is not None
        values, shape = values.to(self.base.weight.dtype), (-1, *[1] * (values.dim() - 1))
        if self.merge.runs is None or not mean:
            values = self.merge(values)
        else:
            share = torch.ones_like(self.merge.order) if self.edge_weight is None else self.edge_weight
            share = share.to(values.dtype).clamp(min=1e-30).view(shape)
            values = self.merge(values * share) / self.merge(share)
        return lay_out(values, self.base.graph, self.adjacency.graph, 0)

    def on_graph(self, clean: Adjacency) -> "Scene":
        """The same features on another clean graph."""
        return replace(self, adjacency=clean, clean=clean)

    def perturbable(self, dtype: torch.dtype) -> "Scene":
        """The same clean scene, with its graph in the form that an adversary needs."""
        graph, weight = self.adjacency.graph, self.adjacency.weight
        if weight is None:
            weight = torch.ones(graph.num_edges, device=graph.device)
        base, merge = canonical(graph, weight.detach().to(sum_dtype(dtype)))
        clean, ones = Adjacency(base.graph, base.weight), bool((weight == 1).all())
        return replace(self, adjacency=clean, clean=clean, base=base, merge=merge, unweighted=ones)


class FixedInput(Adjacency):
    """A clean graph that keeps what it derives from the run's unchanging input features."""

    def __init__(self, clean: Adjacency, features: Any) -> None:
        super().__init__(clean.graph, clean.weight)
        self.kept: dict[Any, Any] = {"features": features}

    def aggregate(self, x: Tensor, norm: str | None = None, self_loops: Any = False) -> Tensor:
        compute = partial(super().aggregate, x, norm, self_loops)
        return compute() if isinstance(self_loops, Tensor) else once(self, (norm, self_loops), x, compute)


def once(adjacency: Adjacency, name: Any, source: Any, compute: Callable[[], Tensor]) -> Tensor:
    """`compute()`, which depends on `source` and the graph alone: kept if neither ever changes."""
    if not isinstance(adjacency, FixedInput) or not any(source is v for v in adjacency.kept.values()):
        return compute()
    if (key := (name, id(source))) not in adjacency.kept:
        adjacency.kept[key] = compute()
    return adjacency.kept[key]
