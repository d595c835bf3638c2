"""`Model`: what the trainer and the adversary need from a model, built in or the user's own."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from graphadv.batch import GraphBatch, View
from graphadv.data.checks import check_inputs
from graphadv.data.dataset import Dataset
from graphadv.data.edge_data import as_weights, plain_weights
from graphadv.data.reading import tensor
from graphadv.edges import both_ways, sparse_edges
from graphadv.settings import AdversarySettings, Settings
from graphadv.tasks.base import Loss
from graphadv.torch_private import frozen
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.runtime.dispatch import is_plain
from graphadv_kernels.runtime.memory import empty

if TYPE_CHECKING:
    from graphadv.loaders.base import Loader
    from graphadv.training.footprint import Size


class Prediction(NamedTuple):
    """The clean output without dropout or gradients, and the view with its encoding kept."""

    view: View
    output: Tensor


class Model(nn.Module):
    """A model in three stages, so that passes over different graphs can share the first two.

    `embed` gives the features that an adversary may shift. `encode` is all that comes before the
    first aggregation. `propagate` is the rest.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {}  # its own rows of `graphadv.presets.PRESETS`
    built_in: ClassVar[bool] = False  # then the trainer may renumber the nodes, and pick the features' type and layout
    trims: ClassVar[bool] = False  # whether it follows `GraphBatch.rows` and `View.trimmed` in a sampled block
    weight_unit = 1.0  # the caller's edge weight that it takes for 1
    config: Any = None  # what rebuilds a built-in model
    record: Any = None  # what it was trained on: the split, the classes, the task and the metric
    edge_bytes: ClassVar[int] = 0  # that its layers hold for each edge in training
    layer_outputs: ClassVar[float] = 1.5  # tensors of its width that a layer keeps for the backward pass
    layer_peak: ClassVar[int] = 2  # those that it holds at once without gradients

    def __init__(self, undirected: bool = False, backend: str = "auto") -> None:
        super().__init__()
        self.undirected, self.backend = undirected, backend
        self.edge_mask: Any = None  # for explainers, in a model that has no PyG layers
        self.probe: nn.Linear | None = None  # on top of embeddings that were learned without labels

    def forward(
        self, x: Tensor | None, edge_index: Tensor | Graph, edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None, batch: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Logits, or values for regression: a row for each node, or for each graph of `batch`.

        The inputs may be on any device, and the answer is on that of the first.
        """
        if self.edge_mask is not None and self.edge_mask.explain:
            edge_weight = self.edge_mask(edge_weight, edge_index)
        given: list[Any] = [x, edge_index, edge_weight, edge_attr, batch]
        traced = is_plain(*given)  # then there are no values to check
        device = next(self.parameters(), edge_index).device
        given = [t if isinstance(t, Tensor) or t is None else tensor(t) for t in given]
        home = next((t.device for t in given if isinstance(t, Tensor)), device)
        x, edge_index, weight, attr, batch = (
            t.to(device) if isinstance(t, Tensor) and t.device != device else t for t in given
        )
        if weight is None and self.attr_is_weight and (weight := as_weights(attr)) is not None:
            attr = None
        if isinstance(edge_index, Tensor) and edge_index.layout != torch.strided:
            edge_index, weight = sparse_edges(edge_index)
        weight = plain_weights(weight)
        if not traced:
            check_inputs(x, weight, attr)
        out = self.output(self.run(self.graph(x, edge_index, weight, attr, batch).view()))
        return out if home == device else out.to(home)

    def graph(
        self, x: Any, edge_index: Any, edge_weight: Tensor | None = None, edge_attr: Tensor | None = None,
        batch: Tensor | None = None, *, as_given: bool = False, read: bool = True,
    ) -> GraphBatch:  # fmt: skip
        """The caller's tensors, ready for `run`. `as_given` adds no reverse edges and converts no weights.

        Without `read`, `x` is in the form that `embed` takes already.
        """
        if isinstance(edge_index, Tensor) and edge_index.layout != torch.strided:
            edge_index, edge_weight = sparse_edges(edge_index)
        elif hasattr(edge_index, "as_tensor"):  # PyG's EdgeIndex
            edge_index = edge_index.as_tensor()
        x, graph = self.read(x, edge_index, batch) if read else x, edge_index
        if not isinstance(graph, Graph):
            graph = Graph(edge_index, x.shape[0], self.backend)
        if edge_weight is not None and self.weight_unit != 1 and not as_given:
            edge_weight = edge_weight / self.weight_unit
        adjacency = Adjacency(graph, edge_weight)
        if self.undirected and not as_given:
            edge_index, edge_weight, edge_attr = both_ways(graph, edge_weight, edge_attr)
            adjacency = Adjacency(edge_index, edge_weight)
        return GraphBatch(x, edge_index, edge_weight, edge_attr, batch, adjacency)

    def run(self, view: View) -> Tensor:
        return self.propagate(self.encoded(view))

    def encoded(self, view: View) -> View:
        if view.encoded is not None:
            return view
        x = self.embed(view.graph.x)
        if view.shift is not None:
            x = empty(x.shape, view.shift, x.dtype).copy_(x.to_dense()).add_(view.shift)
        return replace(view, encoded=self.encode(x, view.graph))

    def predict(self, graph: GraphBatch) -> Prediction:
        with torch.no_grad(), frozen(self):
            view = self.encoded(graph.view())
            return Prediction(view, self.run(view))

    def supervised(self, loss: Loss, view: View) -> Tensor:
        view = self.encoded(view)
        return self.task_loss(loss, self.run(view), view)

    @property
    def dtype(self) -> torch.dtype:
        return next((p.dtype for p in self.parameters()), torch.float32)

    # What a model may override.

    @property
    def attr_is_weight(self) -> bool:
        """Whether one column of `edge_attr` stands for weights."""
        return bool(self.record and self.record["attr_is_weight"])

    @property
    def feature_scale(self) -> Tensor | None:
        """The factor on each column that gives the features a root mean square of 1, if it knows one."""
        return None

    def description(self) -> dict[str, str]:
        """What tells it from other models with the same settings and the same shapes."""
        return {}

    def read(self, x: Any, edge_index: Any, batch: Tensor | None) -> Any:
        """The caller's features, in the form that `embed` takes."""
        return x

    def embed(self, x: Any) -> Any:
        return x

    def encode(self, x: Any, graph: GraphBatch) -> Any:
        return x

    def propagate(self, view: View) -> Tensor:
        raise NotImplementedError

    def output(self, out: Tensor) -> Tensor:
        """What the caller gets, from what the losses see."""
        return out if self.probe is None else self.probe(out)

    def rescale(self, offset: Tensor, factor: Tensor) -> None:
        """From now on, `output` is offset + factor · what the losses see."""
        raise NotImplementedError

    def targets(self, y: Tensor) -> Tensor:
        """What the losses see, from the caller's labels."""
        return y

    def task_loss(self, loss: Loss, out: Tensor, view: View) -> Tensor:
        """The task's loss for the pass over `view` that gave `out`, with any terms of the model's own."""
        return loss(out)

    def consistency_loss(self, distance: Loss, out: Tensor, view: View) -> Tensor:
        """The same for a perturbed pass. `view` is the clean one."""
        return distance(out)

    def features(self, dataset: Dataset, dense: bool) -> Any:
        """The data set's features, in the layout that serves this model best."""
        return dataset.x

    def undecayed(self) -> list[nn.Parameter]:
        """Parameters that weight decay leaves alone."""
        return []

    def fit(self, loader: "Loader") -> None:
        """Whatever is taken from the training data before the first epoch."""

    def perturbation(self, make: Any, graph: GraphBatch, settings: AdversarySettings, key: int) -> Any:
        return make(graph, settings, key)

    def connect(self, graph: GraphBatch) -> None:
        """Make sure that a perturbation of the edges will reach the model."""

    @classmethod
    def create(cls, dataset: Dataset, settings: Settings, config: dict[str, Any]) -> "Model":
        """An untrained model. `config` has what a checkpoint fixes."""
        raise NotImplementedError

    @classmethod
    def reads_edge_attr(cls, dataset: Dataset, module: Any) -> bool:
        """`module` is the user's own, if there is one."""
        return False

    @classmethod
    def check(cls, dataset: Dataset, settings: Settings) -> None:
        """Refuse data or settings that it cannot serve."""

    @classmethod
    def shape(cls, settings: Settings) -> tuple[int, int]:
        """Its width and depth."""
        return settings.hidden, settings.layers

    @classmethod
    def activations(cls, size: "Size", settings: Settings, passes: int) -> float:
        """The values for each node that training holds at its peak."""
        (hidden, layers), kept = cls.shape(settings), cls.layer_outputs + bool(settings.batch_norm)
        return hidden * (kept * (layers - 1) * passes + 2) + min(size.features, hidden) * passes + 4 * size.outputs
