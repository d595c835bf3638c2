"""One graph, whole, at every step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphadv.batch import CachedAdjacency, GraphBatch
from graphadv.data.dataset import Dataset
from graphadv.loaders.base import Loader, Step, pick
from graphadv.nn.base import Model, Prediction
from graphadv_kernels import Graph
from graphadv_kernels.graph.locality import community_order
from graphadv_kernels.runtime.memory import empty

_REORDER_FROM = 50_000  # nodes; the activations of fewer stay in the cache in any order


def check_ids(dataset: Dataset) -> None:
    """Names a bad id before it is used as an index."""
    if dataset.edge_index.numel():
        least, greatest = torch.aminmax(dataset.edge_index)
        if least < 0 or greatest >= dataset.nodes:
            Graph(dataset.edge_index, dataset.nodes)


def visible_edges(dataset: Dataset) -> tuple[Tensor, Tensor]:
    """Which nodes inductive training may see, and the positions of the edges among them."""
    check_ids(dataset)
    visible = torch.ones(dataset.nodes, dtype=torch.bool, device=dataset.edge_index.device)
    visible[dataset.split["test"]] = False
    return visible, visible[dataset.edge_index].all(0).nonzero()[:, 0]


class FullBatch(Loader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model, settings = self.model, self.settings
        self.x = model.features(self.dataset, settings.moves_features)
        self.position, self.eps = torch.arange(self.dataset.nodes), settings.eps
        graph = self.training_graph(*self._training_inputs()).coalesce(model.dtype, self.eps)
        if model.built_in:  # it reads only the sorted edges, so the rest is let go
            assert graph.coalesced is not None
            coalesced = graph.coalesced if isinstance(self.eps, Tensor) else graph.coalesced._replace(merge=None)
            graph = replace(
                graph, edge_index=None, adjacency=CachedAdjacency(graph.adjacency, graph.x), coalesced=coalesced
            )
        self.training: GraphBatch | None = graph
        self.rows, self.valid_rows = (self.position[self.labelled[part]].to(self.device) for part in ("train", "valid"))
        self.clean: Prediction | None = None

    def _training_inputs(self) -> tuple[Any, ...]:
        """The visible nodes. A built-in model on a large graph gets them in a cache-friendly order."""
        dataset, order = self.dataset, None
        edge_index, *on_edges = dataset.edge_index, dataset.edge_weight, dataset.edge_attr
        if self.model.built_in and dataset.nodes >= _REORDER_FROM:
            check_ids(dataset)
            order = community_order(edge_index, dataset.nodes)
        if self.settings.inductive:
            visible, kept = visible_edges(dataset)
            order = self.position if order is None else order
            order, edge_index = order[visible.cpu()[order]], edge_index[:, kept]
            on_edges, self.eps = [pick(values, kept) for values in on_edges], pick(self.eps, kept)
        if order is None:
            return self.x, edge_index, *on_edges
        self.position = torch.full_like(self.position, -1).index_copy_(0, order, torch.arange(len(order)))
        position = self.position.to(edge_index.device, torch.int32).expand(2, -1)
        renumbered = torch.gather(position, 1, edge_index, out=empty(edge_index.shape, position))
        return self.features(self.x, order), renumbered, *on_edges

    def steps(self, generator: torch.Generator, unlabelled: bool = True) -> Iterator[Step]:
        assert self.training is not None
        self.clean = self.clean if unlabelled else None  # only the consistency loss needs it
        yield Step(self.training, self.rows, self.labelled["train"])

    def take_prediction(self) -> Prediction | None:
        clean, self.clean = self.clean, None
        return clean

    def whole(self, ids: Tensor) -> tuple[GraphBatch, Tensor]:
        assert self.training is not None
        return self.training, self.position[ids]

    def outputs(self, model: Model, ids: Tensor, final: bool) -> Tensor:
        if not final:  # this prediction is also the next epoch's target
            assert self.training is not None
            self.clean = model.predict(self.training)
            return pick(self.clean.output, self.valid_rows if ids is self.labelled["valid"] else self.position[ids])
        dataset, self.training, self.clean = self.dataset, None, None
        graph = self.graph(self.x, dataset.edge_index, dataset.edge_weight, dataset.edge_attr)
        return pick(model.predict(graph).output, ids)
