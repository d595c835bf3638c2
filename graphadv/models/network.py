"""`Network`: what the trainer and the adversary need from a model, built in or the user's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphadv.edges import both_ways, sparse_edges
from graphadv.scene import Scene
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.runtime.memory import empty


class Prediction(NamedTuple):
    """The clean output without dropout or gradients, and the scene with its encoding kept."""

    scene: Scene
    output: Tensor


class Network(nn.Module):
    """A model in three stages, so that passes over different graphs can share the first two.

    `embed` gives the features that an adversary may shift. `encode` is all that comes before the
    first aggregation. `propagate` is the rest.
    """

    def __init__(self, undirected: bool = False, backend: str = "auto") -> None:
        super().__init__()
        self.undirected, self.backend = undirected, backend
        self.probe: nn.Linear | None = None  # on top of contrastive embeddings, once they are learned

    def forward(
        self,
        x: Tensor | None,
        edge_index: Tensor | Graph,
        edge_weight: Tensor | None = None,
        *,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """Logits, or values for regression: a row for each node, or for each graph of `batch`."""
        return self.output(self.run(self.scene(x, edge_index, edge_weight, edge_attr, batch)))

    def scene(
        self,
        x: Any,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Scene:
        if isinstance(edge_index, Tensor) and edge_index.layout != torch.strided:
            edge_index, edge_weight = sparse_edges(edge_index)
        elif hasattr(edge_index, "as_tensor"):  # PyG's EdgeIndex
            edge_index = edge_index.as_tensor()
        x, graph = self.read(x, edge_index, batch), edge_index
        if not isinstance(graph, Graph):
            graph = Graph(edge_index, x.shape[0], self.backend)
        adjacency = Adjacency(graph, edge_weight)
        if self.undirected:
            edge_index, edge_weight, edge_attr = both_ways(graph, edge_weight, edge_attr)
            adjacency = Adjacency(edge_index, edge_weight)
        return Scene(x, edge_index, edge_weight, edge_attr, batch, adjacency, adjacency)

    def run(self, scene: Scene) -> Tensor:
        return self.propagate(self.encoded(scene).encoded, scene)

    def encoded(self, scene: Scene) -> Scene:
        if scene.encoded is not None:
            return scene
        x = self.embed(scene.x)
        if scene.shift is not None:
            x = empty(x.shape, scene.shift, x.dtype).copy_(x.to_dense()).add_(scene.shift)
        return replace(scene, encoded=self.encode(x, scene))

    def predict(self, scene: Scene) -> Prediction:
        with torch.no_grad(), frozen(self):
            scene = self.encoded(replace(scene, encoded=None))
            return Prediction(scene, self.run(scene))

    @property
    def dtype(self) -> torch.dtype:
        return next((p.dtype for p in self.parameters()), torch.float32)

    def read(self, x: Any, edge_index: Any, batch: Tensor | None) -> Any:
        """The caller's features, in the form that `embed` takes."""
        return x

    def embed(self, x: Any) -> Any:
        return x

    def encode(self, x: Any, scene: Scene) -> Any:
        return x

    def propagate(self, encoded: Any, scene: Scene) -> Tensor:
        raise NotImplementedError

    def supervised(self, task_loss: Callable[[Tensor], Tensor], out: Tensor, encoded: Any) -> Tensor:
        """The task's loss for a pass that went through `encoded` to `out`."""
        return task_loss(out)

    def consistent(self, distance: Callable[[Tensor], Tensor], out: Tensor, encoded: Any) -> Tensor:
        """The consistency loss for a perturbed pass that gave `out`. `encoded` is of the clean features."""
        return distance(out)

    def output(self, out: Tensor) -> Tensor:
        """What the caller gets, from what the losses see."""
        return out if self.probe is None else self.probe(out)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No dropout, no change to batch statistics and no parameter gradients."""
    modules = list(model.modules())  # one walk: on a batch of small graphs, a second would show
    training = [module for module in modules if module.training]
    parameters = (p for module in modules for p in module._parameters.values() if p is not None)
    learning = [p for p in parameters if p.requires_grad and not nn.parameter.is_lazy(p)]

    def switch(on: bool) -> None:
        for module in training:
            module.__dict__["training"] = on  # Module.__setattr__ is slow, and this runs often
        for parameter in learning:
            parameter.requires_grad_(on)

    switch(False)
    try:
        yield
    finally:
        switch(True)


@contextmanager
def statistics_kept(model: nn.Module) -> Iterator[bool]:
    """Batch norm uses the batch, but its running statistics stay those of the clean graph.

    Yields whether the model has any.
    """
    norms = [
        module
        for module in model.modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats
    ]
    for norm in norms:
        norm.track_running_stats = False
    try:
        yield bool(norms)
    finally:
        for norm in norms:
            norm.track_running_stats = True
