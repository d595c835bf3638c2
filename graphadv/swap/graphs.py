"""How an accelerated layer gets from its `edge_index` argument to a sorted graph."""

import weakref
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.edges import same_values, sparse_edges
from graphadv.handover import Handover
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.aggregate.sums import sum_rows

_KEPT_GRAPHS = 8  # enough for a sampled block for each layer


class GraphCache:
    """The sorted graphs of the edge tensors that a model's layers saw last.

    A tensor can change without any trace, so each reuse is confirmed against a copy of the edges.
    An entry goes when its tensor is freed. Copies and pickles of a cache are empty.
    """

    def __init__(self, backend: str = "auto") -> None:
        self.backend = backend
        self._entries: OrderedDict[Any, tuple[Any, Tensor, Adjacency]] = OrderedDict()
        self.results: dict[int, Any] = {}  # what layers with `cached=True` keep, by layer

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, (self.backend,)

    def unweighted(self, owner: Tensor, edge_index: Tensor, size: tuple[int, int]) -> Adjacency:
        if torch.compiler.is_compiling():
            return Adjacency(Graph(edge_index, size, self.backend))
        key, cache = (id(owner), size), weakref.ref(self)
        entry = self._entries.pop(key, None)
        if entry is None or not same_values(entry[1], edge_index):
            watch = weakref.ref(owner, lambda _: (alive := cache()) and alive._entries.pop(key, None))
            entry = watch, edge_index.clone(), Adjacency(Graph(edge_index, size, self.backend))
        self._entries[key] = entry
        if len(self._entries) > _KEPT_GRAPHS:
            self._entries.popitem(last=False)
        return entry[2]


class Link(NamedTuple):
    """A layer's graph, and what the stock layer would have made of the argument."""

    adjacency: Adjacency
    weighted: bool  # the call came with weights
    matrix: bool  # it came as a sparse `adj_t`
    handover: Handover | None

    def edge_counts(self) -> Tensor:
        """How many edges the caller listed into each target."""
        if self.handover is None or self.handover.on_edges is None:
            return self.adjacency.graph.incoming.ptr.diff()
        graph = self.adjacency.graph
        listed = torch.ones(self.handover.listed, device=graph.device)
        return sum_rows(self.handover.on_edges(listed, False), graph.incoming, graph.backend)


def link(layer: Any, edges: Any, weight: Tensor | None, size: tuple[int, int]) -> Link:
    """`size` is (sources, targets) in the direction that the layer's messages take."""
    reverse = layer.flow == "target_to_source"
    size = (size[1], size[0]) if reverse else size
    matrix = isinstance(edges, Tensor) and edges.layout != torch.strided
    handover = getattr(edges, "graphadv_handover", None)
    if handover is not None and _fits(handover, weight, size):
        handover.reached.append(layer)
        adjacency, weighted = (handover.adjacency, weight is not None or (matrix and not handover.unweighted))
    else:
        handover = None
        if isinstance(edges, Graph):
            adjacency = Adjacency(edges)
        elif matrix:
            edge_index, weight = sparse_edges(edges)
            adjacency = layer.graphs.unweighted(edges, edge_index, size)
        else:
            plain = edges.as_tensor() if hasattr(edges, "as_tensor") else edges  # PyG's EdgeIndex
            adjacency = layer.graphs.unweighted(edges, plain, size)
        weighted = weight is not None
        if weight is not None:
            adjacency = Adjacency(adjacency.graph, weight.reshape(-1))
    if reverse:
        adjacency = Adjacency(adjacency.graph.reversed(), adjacency.sparse_weight())
    return Link(adjacency, weighted, matrix, handover)


def _fits(handover: Handover, weight: Tensor | None, size: tuple[int, int]) -> bool:
    graph = handover.adjacency.graph
    return size == (graph.num_sources, graph.num_targets) and (weight is None or weight is handover.edge_weight)
