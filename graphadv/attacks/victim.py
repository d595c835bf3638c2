"""The model under attack, on one graph's features or on the scored graphs', to be run with any edges."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.attacks.pairs import Edges, Pairs
from graphadv.data.dataset import Dataset
from graphadv.loaders.graphs import collate
from graphadv.nn import probes
from graphadv.nn.base import Model
from graphadv.nn.wrapper import Wrapper
from graphadv.torch_private import frozen
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.runtime.backends import widened

_MARGINS = (2.5, 5.0)  # between the two largest logits, in the median


class Change(NamedTuple):
    """What an attack returns if it changes features or adds nodes."""

    flips: Tensor | None = None  # 2 × pairs, which may name new nodes
    x: Tensor | None = None  # the features of all nodes, the new ones last


class Victim:
    """An attack is a function of a victim and a budget, and returns the pairs to flip as 2 × flips, or a `Change`.

    In a graph-level task the scored graphs lie end to end, and `batch` gives each node's graph.
    """

    def __init__(
        self, model: Model, dataset: Dataset, options: dict[str, Any], new_weight: float | None,
        node_limit: int | Tensor | None, scored: Tensor,
    ) -> None:  # fmt: skip
        assert dataset.task is not None and dataset.y is not None
        device, y = next(model.parameters(), dataset.edge_index).device, dataset.y
        if dataset.graph_level:
            given, y, scored = collate(dataset, scored), y[scored], torch.arange(len(scored))
        else:
            given = model.features(dataset, False), dataset.edge_index, dataset.edge_weight, dataset.edge_attr
        self.model, self.task, self.options = model, dataset.task, options
        self.y, self.scored = y.to(device), scored.to(device)
        x, *rest = (None if t is None else t.to(device) for t in given)
        graph = model.graph(x, *rest)
        self.x, self.batch = None if dataset.x is None else x, graph.batch
        self.counts_edges = x is None  # its features are the degrees
        if not model.built_in:
            probes.check_output(model, graph, None if model.probe else dataset.task, wider=True)
        with frozen(model):  # what needs no edges is computed once
            self.view, adjacency = model.encoded(graph.view()), graph.adjacency
        attr = graph.edge_attr if dataset.graph_level or not model.built_in else None
        self.unit = 1.0 if dataset.edge_weight is None else model.weight_unit  # attacks see the caller's weights
        weight = None if adjacency.weight is None else adjacency.weight * self.unit
        edge_index: Any = adjacency.graph.edge_index() if model.undirected else rest[0]
        self.edges = Edges(edge_index.long(), weight, attr)
        self.pairs = Pairs(self.edges, adjacency.graph.num_targets, new_weight, node_limit)
        if not model.built_in and self.batch is None and probes.has_own_graph(model, graph.x, *self.edges):
            raise ValueError(
                "model holds a graph of its own, or something cached from one, so attacks would not reach it; "
                "let forward compute everything from the edge_index that it is given"
            )

    @property
    def has_classes(self) -> bool:
        return self.batch is None and not self.y.is_floating_point()

    @property
    def classes(self) -> Tensor:
        """Each node's class, or -1."""
        if not self.has_classes:
            raise ValueError("this attack needs y to be one class for each node; 'search' and 'random' serve any task")
        return self.y

    def output(self, edges: Edges, x: Tensor | None = None) -> Tensor:
        """With these edges and, if given, other features."""
        model, clean = self.model, self.view.graph
        if not model.built_in:
            view = model.graph(clean.x if x is None else x, *edges, self.batch, as_given=True).view()
            return widened(model.output(model.run(view)))
        graph = edges.edge_index
        if not isinstance(graph, Graph):
            graph = Graph(graph, self.pairs.nodes if x is None else len(x), model.backend)  # type: ignore[assignment]
        weight = edges.edge_weight if edges.edge_weight is None or self.unit == 1 else edges.edge_weight / self.unit
        adjacency = Adjacency(graph, weight)  # type: ignore[arg-type]
        changed = replace(clean, adjacency=adjacency, edge_attr=edges.edge_attr)
        if x is None and not self.counts_edges:
            view = replace(self.view, graph=changed, adjacency=adjacency)
        else:
            view = replace(changed, x=model.read(x, graph, self.batch)).view()
        return widened(model.output(model.run(view)))

    def sorted(self, edges: Edges, nodes: int) -> Edges:
        """For several calls of `output`, which then sorts nothing."""
        return edges._replace(edge_index=Graph(edges.edge_index, nodes, self.model.backend))  # type: ignore[arg-type]

    def logits(self, edges: Edges) -> Tensor:
        return self.task.logits(self.output(edges))

    def score(self, edges: Edges, x: Tensor | None = None) -> float:
        return self.task.score(self.output(edges, x)[self.scored], self.y[self.scored])

    @cached_property
    def clean(self) -> Tensor:
        """The output on the clean graph."""
        return self.output(self.edges)

    @cached_property
    def alone(self) -> Tensor:
        """The output with every edge cut."""
        return self.output(self.pairs.flipped(self.pairs.keys))

    @cached_property
    def confidence(self) -> float:
        """A factor on the logits. It changes no prediction, but decides whether an attack has gradients to follow.

        Those of a very sure model vanish, and those of a very unsure one do not tell near misses from far ones.
        """
        with torch.no_grad():
            margin = -float(self.logits(self.edges)[self.scored].topk(2)[0].diff().median())
        return min(max(margin, _MARGINS[0]), _MARGINS[1]) / margin if margin > 0 else 1.0

    @cached_property
    def ignores_edges(self) -> bool:
        return bool(len(self.pairs.keys)) and torch.equal(self.clean, self.alone)

    @cached_property
    def cannot_grow(self) -> str | None:
        """Why no nodes can be added, or None if they can."""
        if self.batch is not None or self.x is None:
            return "is for one graph whose nodes have features x"
        if not self.model.built_in:
            try:
                self.output(self.edges, with_copies(self.x, self.scored[:1]))
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                return f"adds nodes, and model cannot be called with more ({error})"
        return None

    @cached_property
    def gradient_fault(self) -> str | None:
        """Why the gradient of the edges' weights does not show all that edges do, or None if it does."""
        model, edges, x = self.model, self.edges, self.view.graph.x
        if isinstance(model, Wrapper):
            model.find_route(self.view.graph)
        with torch.enable_grad():
            weight = torch.ones_like(edges.edge_index[0], dtype=model.dtype).requires_grad_()
            if not self.output(edges._replace(edge_weight=weight)).requires_grad:
                return "no gradient reaches the edges through model"
        if model.built_in:
            return "model counts each node's edges" if self.counts_edges else None
        if not probes.zero_is_absent(model, x, edges.edge_index, edges.edge_attr, self.batch):
            return "some layer of model ignores the edges' weights or counts an edge of weight 0"
        if not probes.gradient_is_whole(model, x, *edges, self.batch):
            return "the gradient reaches the edges through only some layers of model"
        return None


def with_copies(x: Any, nodes: Tensor) -> Tensor:
    """The features, and after them those of `nodes` again."""
    return torch.cat([x := listed(x), x.index_select(0, nodes)])


def listed(x: Tensor) -> Tensor:
    """In a layout whose rows can be selected."""
    return x if x.layout == torch.strided else x.to_sparse_coo()
