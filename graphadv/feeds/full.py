"""One graph, whole, at every step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphadv.data.checks import check_eps
from graphadv.data.problem import Problem
from graphadv.feeds.base import Batch, Feed, pick
from graphadv.models import BuiltIn
from graphadv.models.network import Prediction
from graphadv.scene import FixedInput, Scene

_REORDER_FROM = 50_000  # nodes; the activations of fewer stay in the cache in any order


def visible_edges(problem: Problem) -> tuple[Tensor, Tensor]:
    """Which nodes inductive training may see, and the positions of the edges among them."""
    visible = torch.ones(problem.nodes, dtype=torch.bool, device=problem.edge_index.device)
    visible[problem.split["test"]] = False
    return visible, visible[problem.edge_index].all(0).nonzero()[:, 0]


def features(feed: Feed) -> Any:
    """The problem's features in the layout that is fastest. Nodes that have none get their ids."""
    x, network = feed.problem.x, feed.network
    if not isinstance(network, BuiltIn):
        return x
    if feed.settings.moves_features:
        return (network.node_ids() if x is None else x).to_dense()
    return network.node_ids() if x is None else feed.problem.compact()


class FullBatch(Feed):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        network, settings = self.network, self.settings
        self.x = features(self)
        self.position, self.eps = torch.arange(self.problem.nodes), settings.eps
        scene = self.scene(*self._training_inputs()).perturbable(network.dtype)
        check_eps(self.eps, scene)
        if isinstance(network, BuiltIn):
            if settings.precision == "bf16" and isinstance(scene.x, Tensor):
                scene = replace(scene, x=scene.x.bfloat16())
            merge = scene.merge if isinstance(self.eps, Tensor) else None
            scene = replace(scene, edge_index=None, merge=merge).on_graph(FixedInput(scene.clean, scene.x))
        self.training: Scene | None = scene
        self.clean: Prediction | None = None

    def _training_inputs(self) -> tuple[Any, ...]:
        """The visible nodes. A built-in model on a large graph gets them in a cache-friendly order."""
        problem, order = self.problem, None
        edge_index, *on_edges = problem.edge_index, problem.edge_weight, problem.edge_attr
        if isinstance(self.network, BuiltIn) and problem.nodes >= _REORDER_FROM:
            from graphadv_kernels.graph.locality import breadth_first_order

            order = breadth_first_order(edge_index, problem.nodes).long()
        if self.settings.inductive:
            visible, kept = visible_edges(problem)
            order = self.position if order is None else order
            order, edge_index = order[visible.cpu()[order]], edge_index[:, kept]
            on_edges, self.eps = [pick(values, kept) for values in on_edges], pick(self.eps, kept)
        if order is None:
            return self.x, edge_index, *on_edges
        self.position = torch.full_like(self.position, -1).index_copy_(0, order, torch.arange(len(order)))
        renumbered = pick(self.position.int(), edge_index.flatten()).view(2, -1)
        return pick(self.x, order), renumbered, *on_edges

    def batches(self, generator: torch.Generator) -> Iterator[Batch]:
        assert self.training is not None
        ids, clean, self.clean = self.labelled["train"], self.clean, None
        eps = self.eps if isinstance(self.eps, Tensor) else None
        yield Batch(self.training, self.position[ids].to(self.device), ids, eps=eps, clean=clean)

    def whole(self, ids: Tensor) -> tuple[Scene, Tensor]:
        assert self.training is not None
        return self.training, self.position[ids]

    def outputs(self, ids: Tensor, final: bool) -> Tensor:
        if not final:  # this prediction is also the next epoch's target
            scene, rows = self.whole(ids)
            self.clean = self.network.predict(scene)
            return pick(self.clean.output, rows)
        problem, self.training, self.clean = self.problem, None, None
        scene = self.scene(self.x, problem.edge_index, problem.edge_weight, problem.edge_attr)
        return pick(self.network.predict(scene).output, ids)
