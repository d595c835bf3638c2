"""How an accelerated layer gets from its `edge_index` argument to a sorted graph."""

import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphadv.scene import Scene, sparse_edges
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.aggregate.sums import sum_rows

_KEPT_GRAPHS = 8  # enough for a sampled block for each layer


def same_values(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    if (first.shape, first.dtype, first.device, first.layout) != (
        second.shape,
        second.dtype,
        second.device,
        second.layout,
    ):
        return False
    if first.layout != torch.strided:
        return all(map(same_values, sparse_edges(first), sparse_edges(second)))
    if first.is_cpu and not first.is_floating_point() and first.numel() > 1 << 16:
        return bool((first.numpy() == second.numpy()).all())  # vectorised, unlike torch.equal
    return torch.equal(first, second)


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


@dataclass(eq=False)
class Handover:
    """Carries a scene's graph through a model that only passes `edge_index` on.

    It rides on an alias of that tensor, so there is no global state. Edges that the model derives
    from it are new tensors, and the layers that get those are not `reached`.
    """

    scene: Scene
    reached: list[nn.Module] = field(default_factory=list)

    def alias(self) -> Tensor:
        alias = self.scene.edge_index.detach()
        alias.graphadv_handover = self
        return alias


class Link(NamedTuple):
    """A layer's graph, and what the stock layer would have made of the argument."""

    adjacency: Adjacency
    weighted: bool  # the call came with weights
    matrix: bool  # it came as a sparse `adj_t`
    scene: Scene | None

    def edge_counts(self) -> Tensor:
        """How many edges the caller listed into each target."""
        if self.scene is None or self.scene.merge is None:
            return self.adjacency.graph.incoming.ptr.diff()
        graph = self.adjacency.graph
        listed = torch.ones(len(self.scene.merge.order), device=graph.device)
        return sum_rows(self.scene.on_edges(listed, mean=False), graph.incoming, graph.backend)


def link(layer: Any, edges: Any, weight: Tensor | None, size: tuple[int, int]) -> Link:
    """`size` is (sources, targets) in the direction that the layer's messages take."""
    reverse = layer.flow == "target_to_source"
    size = (size[1], size[0]) if reverse else size
    matrix = isinstance(edges, Tensor) and edges.layout != torch.strided
    handover, scene = getattr(edges, "graphadv_handover", None), None
    if handover is not None and _fits(handover.scene, weight, size):
        handover.reached.append(layer)
        scene = handover.scene
        adjacency, weighted = (scene.adjacency, weight is not None or (matrix and not scene.unweighted))
    else:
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
    return Link(adjacency, weighted, matrix, scene)


def _fits(scene: Scene, weight: Tensor | None, size: tuple[int, int]) -> bool:
    nodes = scene.adjacency.graph.num_targets
    return size == (nodes, nodes) and (weight is None or weight is scene.edge_weight)
