"""What the built-in models share: their config, reading features, and pooling graphs."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from graphadv.batch import View
from graphadv.data.checks import check_finite
from graphadv.data.dataset import Dataset
from graphadv.edges import both_ways
from graphadv.loaders.base import Loader
from graphadv.nn.base import Model
from graphadv.nn.features import Features, SparseFeatures, dropped, linear, one_hot
from graphadv.nn.standardiser import Standardiser, seen_nodes, weight_unit
from graphadv.presets import traits
from graphadv.settings import Settings
from graphadv_kernels import Graph
from graphadv_kernels.runtime.backends import resolve_backend

_DEGREE_CLASSES = 64  # graphs without features get their nodes' degrees, one-hot, up to this
_MAX_CATEGORIES = 4096


@dataclass(frozen=True)
class Config:
    """Everything that is needed to build a model again. It is stored with the weights."""

    model: str
    features: int  # columns of x
    outputs: int
    hidden: int
    layers: int
    dropout: float
    batch_norm: bool = False
    input_dropout: bool = False
    undirected: bool = False
    featureless: bool = False  # nodes are known by their ids, or in graph tasks by their degrees
    graph_level: bool = False
    categories: list[int] | None = None  # sizes of the integer columns of x
    edge_features: int = 0
    edge_categories: list[int] | None = None
    probe: int = 0  # outputs of a linear probe on top of embeddings
    standardise: bool = False
    weight_unit: float = 1.0
    raw_units: bool = False  # only the first layer reads the features standardised, as before format 4


class BuiltIn(Model):
    """Subclasses take each node through `widths`, in `encode` and `node_outputs`."""

    built_in = True
    config_type: ClassVar[Any] = Config
    rescales_edges: ClassVar[bool] = False  # then it has to see each edge, which rules out every pair
    drops_dense: ClassVar[bool] = False  # whether many features get dropout even if they are not mostly zeros

    def __init__(self, config: Any, backend: str = "auto") -> None:
        from graphadv.nn.explain import EdgeMask  # PyG is slow to import

        super().__init__(config.undirected, backend)
        self.edge_mask = EdgeMask()
        self.config, self.weight_unit, hidden = config, config.weight_unit, config.hidden
        first, last = hidden if config.categories else config.features, hidden if config.graph_level else config.outputs
        self.widths = [first, *[hidden] * (config.layers - 1), last]
        if config.categories:
            self.embedding = nn.Linear(sum(config.categories), hidden, bias=False)
        quantities = config.standardise and not config.featureless and not config.categories
        self.standardiser = Standardiser(first) if quantities else None
        if config.graph_level:
            layers = nn.Linear(2 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, config.outputs)
            self.head: Any = nn.Sequential(*layers)
        self.center = nn.Buffer(torch.zeros(config.probe or config.outputs))  # the labels' units, or the calibration
        self.spread = nn.Buffer(torch.ones(config.probe or config.outputs))

    @classmethod
    def create(cls, dataset: Dataset, settings: Settings, config: dict[str, Any]) -> Model:
        graphs, x, outputs = dataset.graph_level, dataset.x, 0 if dataset.task is None else dataset.task.outputs
        attr = dataset.edge_attr if cls.reads_edge_attr(dataset, None) and dataset.edge_index.numel() else None
        bonds = _categories("edge_attr", attr)
        shared = {name: getattr(settings, name) for name in cls.config_type.__match_args__ if hasattr(settings, name)}
        wide = "many features" in traits(dataset, settings) or "raw_units" in config  # older checkpoints dropped any
        redundant = wide and (dataset.sparse or cls.drops_dense)
        found = {
            "features": x.shape[1] if x is not None else _DEGREE_CLASSES if graphs else dataset.nodes,
            "outputs": outputs if settings.supervised else settings.hidden,
            "probe": 0 if settings.supervised else outputs,
            "input_dropout": not graphs and (redundant or not settings.supervised),
            "featureless": x is None,
            "graph_level": graphs,
            "categories": _categories("x", x) if graphs else None,
            "edge_features": 0 if attr is None else sum(bonds) if bonds else attr[0].numel(),
            "edge_categories": bonds,
            "weight_unit": weight_unit(dataset, settings) if settings.standardise else 1.0,
        }
        return cls(cls.config_type(**shared | found | config), settings.backend).to(settings.device, dataset.dtype)

    @property
    def attr_is_weight(self) -> bool:
        return not self.config.graph_level

    @property
    def feature_scale(self) -> Tensor | None:
        return None if self.standardiser is None or self.config.raw_units else self.standardiser.to_unit_size

    @classmethod
    def check(cls, dataset: Dataset, settings: Settings) -> None:
        if settings.candidates == "all" and cls.rescales_edges:
            raise ValueError(f"candidates='all' cannot serve model={settings.model!r}, which rescales each edge")

    def fit(self, loader: Loader) -> None:
        dataset = loader.dataset
        if self.standardiser is not None and dataset.x is not None:
            centered = not dataset.graph_level and not dataset.sparse  # sums of one-hot rows are to stay counts
            self.standardiser.fit(dataset.x, seen_nodes(dataset, loader.settings), centered)
        if dataset.task is not None and dataset.y is not None:
            center, spread = dataset.task.units(dataset.y[loader.labelled["train"]])
            self.center.copy_(center)
            self.spread.copy_(spread)

    def targets(self, y: Tensor) -> Tensor:
        return (y - self.center) / self.spread if y.is_floating_point() else y

    def output(self, out: Tensor) -> Tensor:
        return torch.addcmul(self.center, super().output(out), self.spread)

    def rescale(self, offset: Tensor, factor: Tensor) -> None:
        self.center.copy_(offset)
        self.spread.copy_(factor)

    def features(self, dataset: Dataset, dense: bool) -> Any:
        if dense:
            return (self._node_ids() if dataset.x is None else dataset.x).to_dense()
        return self._node_ids() if dataset.x is None else dataset.compact()

    def read(self, x: Any, edge_index: Any, batch: Tensor | None) -> Features:
        config, dtype = self.config, self.dtype
        if x is None:
            if not config.featureless:
                raise ValueError(f"x is missing, but the model was trained on {config.features} features")
            x = self._degrees(edge_index, batch) if config.graph_level else self._node_ids()
        x = x[:, None] if x.dim() == 1 else x
        if x.dim() != 2 or x.shape[1] != config.features:
            raise ValueError(f"x must be nodes × {config.features}, not {tuple(x.shape)}")
        if config.categories:
            return one_hot(x, config.categories, dtype)
        return x.to(dtype).contiguous() if x.layout == torch.strided else SparseFeatures.of(x.to(dtype), self.backend)

    def _node_ids(self) -> Tensor:
        """The features of nodes that have none: a sparse identity matrix."""
        ids = torch.arange(self.config.features, device=self.center.device)
        return torch.sparse_coo_tensor(ids.expand(2, -1), torch.ones_like(ids), (len(ids),) * 2, check_invariants=False)

    def _degrees(self, edge_index: Any, batch: Tensor | None) -> Tensor:
        if batch is None:
            raise ValueError("batch is needed to count the nodes of graphs without features")
        graph = edge_index if isinstance(edge_index, Graph) else Graph(edge_index, len(batch))
        degree = (both_ways(graph, None, None)[0] if self.undirected else graph).incoming.ptr.diff()
        return one_hot(degree.clamp(max=_DEGREE_CLASSES - 1), [_DEGREE_CLASSES], self.dtype)

    def embed(self, x: Features) -> Features:
        if not self.config.categories:
            return x
        return linear(x, self.embedding.weight, None, resolve_backend(self.backend, self.center.device))

    def prepared(self, x: Features, backend: str) -> Features:
        """What the first layer reads: the features standardised, and perhaps with dropout."""
        scaled = self.standardiser or (lambda x: x)
        if not (self.training and self.config.input_dropout and self.config.dropout):
            return scaled(x)
        if isinstance(x, SparseFeatures):
            return scaled(dropped(x, self.config.dropout, backend))
        return dropped(scaled(x).to_dense(), self.config.dropout, backend)  # to a column's mean, wherever its 0 is

    def node_outputs(self, view: View) -> Tensor:
        raise NotImplementedError

    def propagate(self, view: View) -> Tensor:
        out = self.node_outputs(view)
        if not self.config.graph_level:
            return out
        (first, _, last), backend = self.head, view.adjacency.graph.backend
        out = linear(view.graph.pooled(out), first.weight, first.bias, backend, True)
        return linear(out, last.weight, last.bias, backend)


def _categories(name: str, codes: Tensor | None) -> list[int] | None:
    if codes is None or codes.is_floating_point() or codes.dtype == torch.bool or codes.numel() == 0:
        return None
    check_finite(name, codes, least=0)
    sizes = (codes.reshape(len(codes), -1).amax(0).long() + 1).tolist()
    if sum(sizes) > _MAX_CATEGORIES:
        raise ValueError(
            f"{name} has integer columns with {sum(sizes)} categories, and the limit is "
            f"{_MAX_CATEGORIES}; if they are quantities, convert them to floats"
        )
    return sizes
