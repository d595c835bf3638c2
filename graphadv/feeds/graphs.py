"""Mini-batches of whole graphs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graphadv.data.problem import Problem
from graphadv.feeds.base import Batch, Feed, pick, ranges
from graphadv.scene import Scene


class GraphBatches(Feed):
    def batches(self, generator: torch.Generator) -> Iterator[Batch]:
        contrastive = self.settings.loss == "contrastive"
        for ids, counts in self.shares((self.problem.split if contrastive else self.labelled)["train"], generator):
            scene, edges = self._collate(ids)
            rows, eps = torch.arange(len(ids), device=self.device), pick(self.settings.eps, edges)
            yield Batch(scene.perturbable(self.network.dtype), rows, ids, counts, eps)

    def outputs(self, ids: Tensor, final: bool) -> Tensor:
        parts = ids.split(4 * (self.settings.batch_size or len(ids)))
        return torch.cat([self.network.predict(self._collate(part)[0]).output for part in parts])

    def _collate(self, ids: Tensor) -> tuple[Scene, Tensor]:
        inputs, edges = collate(self.problem, ids)
        return self.scene(*inputs), edges


def collate(problem: Problem, ids: Tensor) -> tuple[tuple[Any, ...], Tensor]:
    """These graphs as the inputs of one scene, and the positions of its edges in the problem."""
    node_ptr, edge_ptr = problem.node_ptr, problem.edge_ptr
    assert node_ptr is not None and edge_ptr is not None
    sizes = node_ptr[ids + 1] - node_ptr[ids]
    nodes, batch = ranges(node_ptr[ids], sizes)
    edges, owner = ranges(edge_ptr[ids], edge_ptr[ids + 1] - edge_ptr[ids])
    edge_index = problem.edge_index.index_select(1, edges) + (sizes.cumsum(0) - sizes)[owner]
    on_edges = pick(problem.edge_weight, edges), pick(problem.edge_attr, edges)
    return (pick(problem.x, nodes), edge_index, *on_edges, batch), edges
