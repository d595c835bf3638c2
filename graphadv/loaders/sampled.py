"""Mini-batches of one large graph, by neighbour sampling or from the user's own loader."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphadv.batch import GraphBatch
from graphadv.data.checks import check_inputs
from graphadv.data.reading import fields_of
from graphadv.edges import both_ways
from graphadv.loaders.base import Loader, Step, pick, ranges
from graphadv.loaders.full import visible_edges
from graphadv.nn.base import Model
from graphadv.training.footprint import evaluation_fits
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.graph.coalesce import coalesce


class HostEvaluated(Loader):
    """The graph and its features stay where they are, which may be a memory map.

    Evaluation is a pass over the whole graph without gradients, so it is exact and holds one
    layer at a time. It runs on the CPU if it does not fit on the device.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.x = self.model.features(self.dataset, self.settings.moves_features)
        self._graphs: dict[bool, GraphBatch] = {}
        self.host = self.device if evaluation_fits(self.dataset, self.settings) else torch.device("cpu")

    def edges(self, whole: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
        dataset = self.dataset
        if whole:
            return dataset.edge_index, dataset.edge_weight, dataset.edge_attr
        kept = visible_edges(dataset)[1]
        return (dataset.edge_index[:, kept], pick(dataset.edge_weight, kept), pick(dataset.edge_attr, kept))

    def whole(self, ids: Tensor) -> tuple[GraphBatch, Tensor]:
        return self._on_host(self.model, final=False)[1], ids

    def outputs(self, model: Model, ids: Tensor, final: bool) -> Tensor:
        model, graph = self._on_host(model, final)
        with torch.autocast(self.host.type, enabled=False):  # a cast would copy all the features
            return pick(model.predict(graph).output, ids).to(self.device)

    def _on_host(self, model: Model, final: bool) -> tuple[Model, GraphBatch]:
        whole = final or not self.settings.inductive
        if self.host != self.device:
            model = copy.deepcopy(model).to(self.host)
            model.backend = "auto"
        if whole not in self._graphs:
            self._graphs = {
                whole: model.graph(*(None if t is None else t.to(self.host) for t in (self.x, *self.edges(whole))))
            }
        return model, self._graphs[whole]


class Neighbourhoods(HostEvaluated):
    """A block is the batch's nodes and, hop by hop, at most `fanout` neighbours of each.

    Drawn edges are scaled up to stand for those left out. A node on the block's rim gets a loop as
    heavy as its true degree, so that every node has its true degree, in expectation.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        edge_index, weight, _ = self.edges(not self.settings.inductive)
        graph, weight = (Graph(edge_index.cpu(), self.dataset.nodes), None if weight is None else weight.cpu())
        if self.settings.undirected:
            graph, weight, _ = both_ways(graph, weight, None)
        self.unweighted = weight is None
        self.base, _ = coalesce(graph, torch.ones(graph.num_edges) if weight is None else weight.float())
        self.degree = Adjacency(self.base.graph, self.base.weight).scale("row", True, torch.float32).reciprocal()
        self.degree.nan_to_num_(posinf=0)
        self.local = torch.full((self.dataset.nodes,), -1)
        self.rows = None
        if self.x is not None and self.x.layout != torch.strided:
            self.x = self.x.to_sparse_coo().coalesce()
            self.rows = torch.searchsorted(self.x.indices()[0].cpu(), torch.arange(len(self.x) + 1))

    def steps(self, generator: torch.Generator) -> Iterator[Step]:
        for ids, weight in self.shards(generator):
            nodes, *edges = self._block(ids)
            graph = self.graph(self._features(nodes), *edges, as_given=True).coalesce(
                self.model.dtype, self.settings.eps
            )
            assert graph.coalesced is not None
            graph = replace(graph, coalesced=graph.coalesced._replace(unweighted=self.unweighted))
            yield Step(graph, torch.arange(len(ids), device=self.device), ids, weight)

    def _block(self, seeds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (ptr, col, *_), local = self.base.graph.incoming, self.local
        nodes, frontier, ends, weights = seeds, seeds, [], []
        local[seeds] = torch.arange(len(seeds))
        for _ in range(self.settings.layers):
            degree = (ptr[frontier + 1] - ptr[frontier]).long()
            drawn = degree.clamp(max=self.settings.fanout)
            rank, owner = ranges(torch.zeros_like(drawn), drawn)
            # Evenly spaced from a random start: each edge is equally likely, and none comes twice.
            start = (torch.rand(len(frontier), dtype=torch.float64) * degree).long()
            slot = ptr[frontier][owner] + (start[owner] + rank * degree[owner]) // drawn[owner]
            source, target = col[slot].long(), local[frontier][owner]
            frontier = source[local[source] < 0].unique()
            local[frontier] = torch.arange(len(nodes), len(nodes) + len(frontier))
            nodes = torch.cat([nodes, frontier])
            ends.append(torch.stack([local[source], target]))
            weights.append(self.base.weight[slot] * (degree / drawn)[owner])
        ends.append(local[frontier].expand(2, -1))
        weights.append(self.degree[frontier])
        local[nodes] = -1
        return nodes, torch.cat(ends, 1), torch.cat(weights)

    def _features(self, nodes: Tensor) -> Tensor | None:
        if self.rows is None or self.x is None:
            return pick(self.x, nodes)
        entries, row = ranges(self.rows[nodes], self.rows[nodes + 1] - self.rows[nodes])
        indices = torch.stack([row.to(self.x.device), pick(self.x.indices()[1], entries)])
        values, shape = pick(self.x.values(), entries), (len(nodes), self.x.shape[1])
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)


class UsersLoader(HostEvaluated):
    """Each subgraph says which nodes it holds through `n_id`, as PyG's node loaders do."""

    def steps(self, generator: torch.Generator) -> Iterator[Step]:
        trains = torch.zeros(self.dataset.nodes, dtype=torch.bool).index_fill_(0, self.labelled["train"], True)
        for part in self.settings.loader:
            if getattr(part, "n_id", None) is None:
                raise ValueError(
                    "loader must give batches with n_id; set data.n_id = torch.arange(data.num_nodes) "
                    "before you build it"
                )
            ids = part.n_id.cpu()[: getattr(part, "batch_size", None)]  # seeds come first
            rows, given = trains[ids].nonzero()[:, 0], fields_of(part)
            inputs = [given[name] for name in ("x", "edge_index", "edge_weight", "edge_attr")]
            check_inputs(inputs[0], *inputs[2:])
            inputs[0] = pick(self.x, part.n_id) if inputs[0] is None else inputs[0]
            graph = self.graph(*inputs).coalesce(self.model.dtype, self.settings.eps)
            yield Step(graph, rows.to(self.device), ids[rows])
