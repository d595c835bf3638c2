"""`Adversary`: Algorithm 1 for the user's own training loop."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.batch import GraphBatch
from graphadv.data.checks import check_inputs
from graphadv.memo import Memo
from graphadv.nn.base import Model, Prediction
from graphadv.nn.wrapper import OPTIONAL, Wrapper
from graphadv.registry import OBJECTIVES, part
from graphadv.settings import AdversarySettings
from graphadv.tasks.base import Loss
from graphadv_kernels import Graph
from graphadv_kernels.runtime.noise import noise_key


class Adversary:
    """Adds Algorithm 1 to a training loop:

        adversary = graphadv.Adversary(model)
        loss = F.cross_entropy(model(x, edge_index)[train], y[train]) + adversary(x, edge_index)

    It is called with the model's own arguments, whatever they are. The model's PyG layers are
    accelerated in place. `output` picks the logits from what the model returns, if that holds more.
    The settings are those of `graphadv.settings.AdversarySettings`. `calls` counts the perturbations
    so far, and with the seed it fixes the next one: set it when you resume a run.
    """

    def __init__(self, model: nn.Module, output: Callable[[Any], Any] | None = None, **settings: Any) -> None:
        self.settings, self.output, self.calls = AdversarySettings.of(settings), output, 0
        self.model = model if isinstance(model, Model) else Wrapper(model, backend=self.settings.backend)
        self._general: Any = None
        self._memo, self._connected = Memo(), not self.settings.moves_edges

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """λ times the consistency loss on a fresh perturbation of the model's input."""
        if not hasattr(part(OBJECTIVES[self.settings.objective]), "consistency"):
            raise ValueError(f"attack={self.settings.attack!r} ascends the task's own loss: call Adversary.backward")
        objective, graph, clean = self._prepare(args, kwargs)
        if self.settings.lam == 0:
            return torch.zeros((), device=graph.adjacency.graph.device)
        attack = objective.attack(graph, None, clean)
        return self.settings.lam * objective.consistency(attack, objective.model.encoded(graph.view()))

    def backward(self, task_loss: Loss, *args: Any, **kwargs: Any) -> Tensor:
        """Accumulate the gradient of the whole objective, given `task_loss(output)`. Returns it."""
        objective, graph, clean = self._prepare(args, kwargs)

        def on_output(out: Tensor) -> Tensor:
            return task_loss(objective.model.output(out))

        if self.settings.lam == 0:
            loss = objective.model.supervised(on_output, graph.view())
        else:
            loss = objective.loss(objective.attack(graph, on_output, clean), graph, on_output, self.settings.lam)
        loss.backward()
        return loss.detach()

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, GraphBatch, Prediction | None]:
        """The objective for this call, its input, and the clean prediction if that has been made."""
        model, clean = self.model, None
        bound = model.bind(*args, **kwargs) if isinstance(model, Wrapper) else None
        if bound is None:
            graph = self._graph(*args, **kwargs)
        elif self.output is None and (usual := _usual(bound)) is not None:
            graph = self._graph(*usual[0], **usual[1])
        else:
            from graphadv.adversary.arguments import AnyArguments

            model = self._general = self._general or AnyArguments(model.module, self.settings, self.output)  # type: ignore[arg-type]
            clean = model.clean_pass(bound, noise_key(self.settings.seed, self.calls))
            graph = clean.view.graph
        objective = part(OBJECTIVES[self.settings.objective])(model, model, self.settings)
        objective.calls, self.calls = self.calls, self.calls + 1
        return objective, graph, clean

    def _graph(
        self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, *, batch: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> GraphBatch:  # fmt: skip
        """Checks and sorts a graph once, for as long as the same one comes again."""

        def build(nodes: int | None, *edges: Any) -> GraphBatch:
            check_inputs(x, edge_weight, edge_attr)
            graph = self.model.graph(x, *edges).coalesce(self.model.dtype, self.settings.eps)
            if not self._connected:
                self.model.connect(graph)
                self._connected = True
            return replace(graph, x=None)

        graph = self._memo(build, None if x is None else x.shape[0], edge_index, edge_weight, edge_attr, batch)
        return replace(graph, x=self.model.read(x, edge_index, batch))


def _usual(bound: inspect.BoundArguments) -> tuple[list[Any], dict[str, Any]] | None:
    """The arguments, if they are just features, edges, and some of `edge_weight`, `edge_attr` and `batch`."""
    given = list(bound.arguments.items())
    first, rest = [value for _, value in given[:2]], {name: value for name, value in given[2:] if value is not None}
    plain = len(first) == 2 and all(isinstance(value, Tensor | Graph) for value in (*first, *rest.values()))
    return (first, rest) if plain and "edge_index" not in given[0][0] and rest.keys() <= set(OPTIONAL) else None
