"""Mini-batches of whole graphs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graphadv.data.dataset import Dataset
from graphadv.loaders.base import Loader, Step, pick, ranges
from graphadv.nn.base import Model


class GraphBatches(Loader):
    def steps(self, generator: torch.Generator) -> Iterator[Step]:
        for ids, weight in self.shards(generator):
            inputs, edges = collate(self.dataset, ids)
            graph = self.graph(*inputs).coalesce(self.model.dtype, pick(self.settings.eps, edges))
            yield Step(graph, torch.arange(len(ids), device=self.device), ids, weight)

    def outputs(self, model: Model, ids: Tensor, final: bool) -> Tensor:
        parts = ids.split(4 * (self.settings.batch_size or len(ids)))
        return torch.cat([model.predict(self.graph(*collate(self.dataset, part)[0])).output for part in parts])


def collate(dataset: Dataset, ids: Tensor) -> tuple[tuple[Any, ...], Tensor]:
    """These graphs as the inputs of one batch, and the positions of its edges in the dataset."""
    node_ptr, edge_ptr = dataset.node_ptr, dataset.edge_ptr
    assert node_ptr is not None and edge_ptr is not None
    sizes = node_ptr[ids + 1] - node_ptr[ids]
    nodes, batch = ranges(node_ptr[ids], sizes)
    edges, owner = ranges(edge_ptr[ids], edge_ptr[ids + 1] - edge_ptr[ids])
    edge_index = dataset.edge_index.index_select(1, edges) + (sizes.cumsum(0) - sizes)[owner]
    on_edges = pick(dataset.edge_weight, edges), pick(dataset.edge_attr, edges)
    return (pick(dataset.x, nodes), edge_index, *on_edges, batch), edges
