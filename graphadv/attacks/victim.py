"""The model under attack, on one graph's features, to be run with any edges."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from graphadv.attacks.pairs import Edges, Pairs
from graphadv.data.dataset import Dataset
from graphadv.nn import probes
from graphadv.nn.base import Model
from graphadv.nn.wrapper import Wrapper
from graphadv.torch_private import frozen
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.runtime.backends import widened

_MARGINS = (2.5, 5.0)  # between the two largest logits, in the median


class Victim:
    """An attack is a function of a victim and a budget, and returns the pairs to flip as 2 × flips."""

    def __init__(
        self, model: Model, dataset: Dataset, scored: Tensor, options: dict[str, Any], new_weight: float | None
    ) -> None:
        assert dataset.task is not None and dataset.y is not None
        device = next(model.parameters(), dataset.edge_index).device
        self.model, self.task, self.options = model, dataset.task, options
        self.y, self.scored = dataset.y.to(device), scored.to(device)
        given = model.features(dataset, False), dataset.edge_index, dataset.edge_weight, dataset.edge_attr
        graph = model.graph(*(None if t is None else t.to(device) for t in given))
        if not model.built_in:
            probes.check_output(model, graph, None if model.probe else dataset.task, wider=True)
        with frozen(model):  # what needs no edges is computed once
            self.view, adjacency = model.encoded(graph.view()), graph.adjacency
        self.edges = Edges(adjacency.graph.edge_index(), adjacency.weight, None if model.built_in else graph.edge_attr)
        self.pairs = Pairs(self.edges, dataset.nodes, new_weight)
        if not model.built_in and probes.has_own_graph(model, graph.x, *self.edges):
            raise ValueError(
                "model holds a graph of its own, or something cached from one, so attacks would not reach it; "
                "let forward compute everything from the edge_index that it is given"
            )

    @property
    def classes(self) -> Tensor:
        """Each node's class, or -1."""
        if self.y.is_floating_point():
            raise ValueError("attacks other than 'random' need y to be one class for each node")
        return self.y

    def output(self, edges: Edges) -> Tensor:
        model, clean = self.model, self.view.graph
        if not model.built_in:
            return widened(model.output(model.run(model.graph(clean.x, *edges, as_given=True).view())))
        adjacency = Adjacency(Graph(edges.edge_index, self.pairs.nodes, model.backend), edges.edge_weight)
        view = replace(self.view, graph=replace(clean, adjacency=adjacency), adjacency=adjacency)
        return widened(model.output(model.run(view)))

    def logits(self, edges: Edges) -> Tensor:
        return self.task.logits(self.output(edges))

    def score(self, edges: Edges) -> float:
        return self.task.score(self.output(edges)[self.scored], self.y[self.scored])

    @cached_property
    def confidence(self) -> float:
        """A factor on the logits. It changes no prediction, but decides whether an attack has gradients to follow.

        Those of a very sure model vanish, and those of a very unsure one do not tell near misses from far ones.
        """
        with torch.no_grad():
            margin = -float(self.logits(self.edges)[self.scored].topk(2)[0].diff().median())
        return min(max(margin, _MARGINS[0]), _MARGINS[1]) / margin if margin > 0 else 1.0

    @cached_property
    def has_edge_gradient(self) -> bool:
        """False for an MLP. An error if the model uses edges in a way that hides them, or some uses, from attack."""
        model, edges, x = self.model, self.edges, self.view.graph.x
        if isinstance(model, Wrapper):
            model.find_route(self.view.graph)
        with torch.enable_grad():
            weight = torch.ones_like(edges.edge_index[0], dtype=model.dtype).requires_grad_()
            out = self.output(edges._replace(edge_weight=weight))
        if not out.requires_grad and torch.equal(out, self.output(edges.at(self.scored[:0]))):
            return False
        if not out.requires_grad:
            cause = "no gradient reaches the edges through model"
        elif model.built_in:
            return True
        elif not probes.zero_is_absent(model, x, edges.edge_index, edges.edge_attr):
            cause = "some layer of model ignores the edges' weights or counts an edge of weight 0"
        elif not probes.gradient_is_whole(model, x, *edges):
            cause = "the gradient reaches the edges through only some layers of model"
        else:
            return True
        raise ValueError(f"{cause}, so it would look robust to PRBCD; attack it with 'lure', 'dice' or 'random'")
