"""Mini-batches of whole graphs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv.data.dataset import Dataset
from graphadv.loaders.base import Loader, Step, pick, ranges
from graphadv.loaders.packed import Packed, SortedEdges, prefetched
from graphadv.nn.base import Model
from graphadv_kernels import Graph
from graphadv_kernels.graph.csr import CSR


class GraphBatches(Loader):
    """All graphs are sorted once, as one. Each has a range of its nodes and of its edges, which a batch joins."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        dataset = self.dataset
        assert dataset.node_ptr is not None and dataset.edge_ptr is not None
        self.node_ptr = dataset.node_ptr.cpu()
        first_node = self.node_ptr[:-1].repeat_interleave(dataset.edge_ptr.cpu().diff())
        edge_index = dataset.edge_index.cpu() + first_node
        self.edges = SortedEdges.of(self, dataset.nodes, edge_index, dataset.edge_weight, dataset.edge_attr)
        self.edge_ptr, self.x = self.edges.graph.incoming.ptr[self.node_ptr].long(), dataset.x
        if self.x is None and self.model.built_in:  # their degrees, one-hot
            self.x = self.model.read(None, edge_index, torch.repeat_interleave(self.node_ptr.diff())).bool()

    def steps(self, generator: torch.Generator, unlabelled: bool = True) -> Iterator[Step]:
        shards = list(self.shards(generator))
        batches = prefetched(self, lambda step: self.pack(shards[step][0]), len(shards))
        for graph, (ids, weight) in zip(batches, shards, strict=True):
            yield Step(graph, torch.arange(len(ids), device=self.device), ids, weight)

    def outputs(self, model: Model, ids: Tensor, final: bool) -> Tensor:
        def own() -> tuple[Tensor, ...]:
            shard = ids.tensor_split(self.ranks.size)[self.ranks.rank]
            parts = shard.split(4 * (self.settings.batch_size or len(ids))) if len(shard) else ()
            return tuple(model.predict(self.pack(part).deliver(self, final)).output for part in parts)

        return torch.cat([out for outputs in self.ranks.each(own) for out in outputs]).to(self.device)

    def pack(self, ids: Tensor) -> Packed:
        whole, ids = self.edges, ids.cpu()
        (nodes, node_owner, node_shift), (edges, edge_owner, edge_shift) = (
            ranges(ptr, ids) for ptr in (self.node_ptr, self.edge_ptr)
        )

        def cut(values: Tensor, at: Tensor, owner: Tensor, shift: Tensor) -> np.ndarray:
            return values.numpy().take(at.numpy()) + shift.numpy().astype(np.int32).take(owner.numpy())

        def joined(csr: CSR, twin: CSR | None = None) -> CSR:
            eid = None if csr.eid is None else torch.from_numpy(cut(csr.eid, edges, edge_owner, edge_shift))
            if twin is not None:
                return twin._replace(eid=eid)
            ptr = np.append(cut(csr.ptr, nodes, node_owner, edge_shift), np.int32(len(edges)))
            return CSR(torch.from_numpy(ptr), torch.from_numpy(cut(csr.col, edges, edge_owner, node_shift)), eid, None)

        incoming, mirrored = joined(whole.graph.incoming), whole.graph.outgoing.col is whole.graph.incoming.col
        outgoing = joined(whole.graph.outgoing, incoming if mirrored else None)
        graph = Graph.from_sorted(incoming, outgoing, pick(whole.graph.missing_loops, nodes), "cpu")
        values = {name: pick(getattr(whole, name), edges) for name in ("weight", "attr", "eps")}
        part = replace(whole, graph=graph, **values)
        return Packed(pick(self.x, nodes), part, part.coalesce(), node_owner, _members(node_owner, len(ids)))


def _members(batch: Tensor, graphs: int) -> Graph:
    """`GraphBatch.members`, which needs no sort where `batch` ascends."""
    counting = torch.arange(len(batch) + 1, dtype=torch.int32)
    ptr = torch.searchsorted(batch, torch.arange(graphs + 1), out_int32=True)
    sides = CSR(ptr, counting[:-1], None, None), CSR(counting, batch.int(), None, None)
    return Graph.from_sorted(*sides, torch.ones(graphs), "cpu")


def collate(dataset: Dataset, ids: Tensor) -> tuple[Any, ...]:
    """These graphs as the unsorted inputs of one batch, for a single pass."""
    assert dataset.node_ptr is not None and dataset.edge_ptr is not None
    (nodes, batch, _), (edges, owner, _) = (ranges(ptr.cpu(), ids) for ptr in (dataset.node_ptr, dataset.edge_ptr))
    first_node = torch.searchsorted(batch, owner).to(dataset.edge_index.device)
    on_edges = pick(dataset.edge_weight, edges), pick(dataset.edge_attr, edges)
    return pick(dataset.x, nodes), dataset.edge_index[:, edges] + first_node, *on_edges, batch
