"""`Adversary`: Algorithm 1 for the user's own training loop."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.batch import GraphBatch
from graphadv.data.checks import check_inputs
from graphadv.edges import same_values
from graphadv.nn.base import Model
from graphadv.nn.wrapper import Wrapper
from graphadv.registry import OBJECTIVES, part
from graphadv.settings import AdversarySettings
from graphadv.tasks.base import Loss


class Adversary:
    """Adds Algorithm 1 to a training loop:

        adversary = graphadv.Adversary(model)
        loss = F.cross_entropy(model(x, edge_index)[train], y[train]) + adversary(x, edge_index)

    The model's PyG layers are accelerated in place. The settings are those of
    `graphadv.settings.AdversarySettings`.
    """

    def __init__(self, model: nn.Module, **settings: Any) -> None:
        self.settings = AdversarySettings.of(settings)
        self.model = model if isinstance(model, Model) else Wrapper(model, backend=self.settings.backend)
        self.objective = part(OBJECTIVES[self.settings.objective])(self.model, self.model, self.settings)
        self._last: tuple[list[Tensor | None], GraphBatch] | None = None

    @property
    def calls(self) -> int:
        """The perturbations so far. With the seed it fixes the next one, so set it when you resume a run."""
        return self.objective.calls

    @calls.setter
    def calls(self, count: int) -> None:
        self.objective.calls = count

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """λ times the consistency loss on a fresh perturbation of the model's input."""
        if not hasattr(self.objective, "consistency"):
            raise ValueError(f"attack={self.settings.attack!r} ascends the task's own loss: call Adversary.backward")
        graph = self._graph(*args, **kwargs)
        if self.settings.lam == 0:
            return torch.zeros((), device=graph.adjacency.graph.device)
        attack = self.objective.attack(graph, None)
        return self.settings.lam * self.objective.consistency(attack, self.model.encoded(graph.view()))

    def backward(self, task_loss: Loss, *args: Any, **kwargs: Any) -> Tensor:
        """Accumulate the gradient of the whole objective, given `task_loss(output)`. Returns it."""
        graph, lam = self._graph(*args, **kwargs), self.settings.lam

        def on_output(out: Tensor) -> Tensor:
            return task_loss(self.model.output(out))

        if lam == 0:
            loss = self.model.supervised(on_output, graph.view())
        else:
            loss = self.objective.loss(self.objective.attack(graph, on_output), graph, on_output, lam)
        loss.backward()
        return loss.detach()

    def _graph(
        self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, *, batch: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> GraphBatch:  # fmt: skip
        """Checks and sorts a graph once, for as long as the same one comes again."""
        given = [edge_index, edge_weight, edge_attr, batch]
        if self._last is not None and all(map(same_values, given, self._last[0])):
            x = self.model.read(x, edge_index, batch)
            if x.shape[0] == self._last[1].adjacency.graph.num_targets:
                return replace(self._last[1], x=x)
        check_inputs(x, edge_weight, edge_attr)
        kept = [None if tensor is None else tensor.detach().clone() for tensor in given]
        graph = self.model.graph(x, *kept).coalesce(self.model.dtype, self.settings.eps)
        if self._last is None and self.settings.moves_edges:
            self.model.connect(graph)
        self._last = kept, graph
        return graph
