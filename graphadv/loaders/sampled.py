"""Mini-batches of one large graph, by neighbour sampling or from the user's own loader."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphadv.batch import GraphBatch, Hops
from graphadv.data.checks import check_inputs
from graphadv.data.reading import fields_of
from graphadv.loaders.base import Loader, Step, pick, ranges
from graphadv.loaders.full import visible_edges
from graphadv.loaders.packed import Packed, SortedEdges, prefetched
from graphadv.loaders.shards import Shard
from graphadv.nn.base import Model
from graphadv.training.footprint import evaluation_fits, shard_count, trims_blocks
from graphadv.training.memory import cores
from graphadv.training.ranks import at_least_threads
from graphadv_kernels import Adjacency
from graphadv_kernels.runtime.memory import moved
from graphadv_kernels.runtime.noise import noise_key
from graphadv_kernels.sample import Block, Sampler


class HostEvaluated(Loader):
    """The graph and its features stay where they are, which may be a memory map.

    Evaluation is a pass over the whole graph without gradients, so it is exact and holds one
    layer at a time. It runs on the CPU if it does not fit on the device. Under torchrun each rank
    takes a shard of the nodes if the model allows that, and otherwise the first takes them all.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.x = self.model.features(self.dataset, self.settings.moves_features)
        self._graphs: dict[tuple[bool, bool], GraphBatch] = {}
        fits = self.ranks.each(lambda: evaluation_fits(self.dataset, self.settings, self.ranks.size))
        self.host = self.device if all(fits) else torch.device("cpu")

    def edges(self, whole: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
        dataset = self.dataset
        if whole:
            return dataset.edge_index, dataset.edge_weight, dataset.edge_attr
        kept = visible_edges(dataset)[1]
        return (dataset.edge_index[:, kept], pick(dataset.edge_weight, kept), pick(dataset.edge_attr, kept))

    def sorted_edges(self, whole: bool) -> SortedEdges:
        edge_index, weight, attr = self.edges(whole)
        return SortedEdges.of(self, self.dataset.nodes, edge_index, weight, None if self.model.built_in else attr)

    def whole(self, ids: Tensor) -> tuple[GraphBatch, Tensor]:
        return self._on_host(self.model, final=False, sharded=False)[1], ids

    def outputs(self, model: Model, ids: Tensor, final: bool) -> Tensor:
        def compute(sharded: bool) -> Tensor:
            there, graph = self._on_host(model, final, sharded)
            with torch.autocast(self.host.type, enabled=False):  # a cast would copy all the features
                out = there.predict(graph).output
            return graph.adjacency.rows(out, ids) if isinstance(graph.adjacency, Shard) else pick(out, ids)

        if shard_count(self.settings, self.ranks.size) == 1:
            return self.ranks.first(lambda: compute(False)).to(self.device)
        with at_least_threads(cores() // self.ranks.on_host):
            return compute(True).to(self.device)

    def _on_host(self, model: Model, final: bool, sharded: bool) -> tuple[Model, GraphBatch]:
        key = whole, _ = final or not self.settings.inductive, sharded
        host = self.host if sharded or shard_count(self.settings, self.ranks.size) == 1 else torch.device("cpu")
        if host != self.device:
            model = copy.deepcopy(model).to(host)
            model.backend = "auto"
        if key not in self._graphs:
            self._graphs.clear()
            if sharded:
                self._graphs[key] = Shard(self.sorted_edges(whole), self.ranks, host, model.backend).batch(
                    model, self.x
                )
            else:
                self._graphs[key] = model.graph(
                    *(None if t is None else t.to(host) for t in (self.x, *self.edges(whole)))
                )
        return model, self._graphs[key]


class Neighbourhoods(HostEvaluated):
    """A block is the batch's nodes and, hop by hop, at most `fanout` neighbours of each.

    Drawn edges are scaled up to stand for those left out. A node on the block's rim gets a loop as
    heavy as its true degree, so that every node has its true degree, in expectation.

    A model that `trims` gives outputs for the seeds alone. Its consistency loss then needs unlabelled
    seeds too. They are drawn without replacement, as many as the labelled ones times the unlabelled share of the nodes.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        dataset, settings = self.dataset, self.settings
        self.sorted = super().sorted_edges(not settings.inductive)
        degree = Adjacency(self.sorted.graph, self.sorted.weight).scale("row", True, self.sorted.weight.dtype)
        self.degree = degree.reciprocal().nan_to_num_(posinf=0)
        self.trims = trims_blocks(settings)
        others = torch.ones(dataset.nodes, dtype=torch.bool)
        others[self.training_rows] = False
        if settings.inductive:
            others[dataset.split["test"]] = False
        self.others = others.nonzero()[:, 0]
        self.rows = None
        if self.x is not None and self.x.layout != torch.strided:
            self.x = self.x.to_sparse_coo().coalesce()
            self.rows = torch.searchsorted(self.x.indices()[0].cpu(), torch.arange(len(self.x) + 1))

    def sorted_edges(self, whole: bool) -> SortedEdges:
        return super().sorted_edges(whole) if whole and self.settings.inductive else self.sorted

    def steps(self, generator: torch.Generator, unlabelled: bool = True) -> Iterator[Step]:
        shards, key = list(self.shards(generator)), int(torch.randint(2**31, (), generator=generator))
        others = self.others[:0]
        if unlabelled and self.trims and self.settings.objective != "flag":
            wanted = len(self.training_rows) * len(self.others) // (len(self.training_rows) + len(self.others))
            others = self.others[torch.randperm(len(self.others), generator=generator)[:wanted]]
        extra = others.tensor_split(self.ranks.size)[self.ranks.rank].tensor_split(len(shards))
        sampler = Sampler(self.sorted.graph, self.sorted.weight, self.degree)

        def pack(step: int) -> Packed:
            seeds, noise = torch.cat([shards[step][0].cpu(), extra[step]]), noise_key(key, step, self.ranks.rank)
            return self.pack(sampler.block(seeds, self.settings.layers, self.settings.fanout, noise))

        for graph, (ids, weight) in zip(prefetched(self, pack, len(shards)), shards, strict=True):
            yield Step(graph, torch.arange(len(ids), device=self.device), ids, weight)

    def pack(self, block: Block) -> Packed:
        attr, hops = pick(self.sorted.attr, block.slots), None
        if attr is not None:  # the rim's loops get zeros
            attr = torch.cat([attr, attr.new_zeros(block.graph.num_edges - len(attr), *attr.shape[1:])])
        if self.trims:
            hop = torch.repeat_interleave(torch.tensor([0, *block.nodes_within]).diff())
            hops = Hops(block.nodes_within, block.edges_within, hop)
        edges = replace(self.sorted, graph=block.graph, weight=block.weight, attr=attr, weighted=True, symmetric=False)
        return Packed(self._features(block.nodes), edges, edges.coalesce(), hops=hops)

    def _features(self, nodes: Tensor) -> Tensor | None:
        if self.rows is None or self.x is None:
            return self.features(self.x, nodes)
        entries, row, _ = ranges(self.rows, nodes)
        indices = torch.stack([row.to(self.x.device), pick(self.x.indices()[1], entries)])
        values, shape = pick(self.x.values(), entries), (len(nodes), self.x.shape[1])
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)


class UsersLoader(HostEvaluated):
    """Each subgraph says which nodes it holds through `n_id`, as PyG's node loaders do."""

    def steps(self, generator: torch.Generator, unlabelled: bool = True) -> Iterator[Step]:
        trains = torch.zeros(self.dataset.nodes, dtype=torch.bool).index_fill_(0, self.labelled["train"], True)
        for part in self.settings.loader:
            if getattr(part, "n_id", None) is None:
                raise ValueError(
                    "loader must give batches with n_id; set data.n_id = torch.arange(data.num_nodes) "
                    "before you build it"
                )
            ids = part.n_id.cpu()[: getattr(part, "batch_size", None)]  # seeds come first
            rows, given = trains[ids].nonzero()[:, 0], fields_of(part)
            x, edge_index, weight, attr = (given[name] for name in ("x", "edge_index", "edge_weight", "edge_attr"))
            check_inputs(x, weight, attr)
            x = pick(self.x, part.n_id) if x is None else x
            edges = SortedEdges.of(self, len(part.n_id), edge_index, weight, attr)
            yield Step(Packed(x, edges, edges.coalesce()).deliver(self), moved(rows, self.device), ids[rows])
