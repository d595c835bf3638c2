"""`Wrapper`: the user's own module, as a model that an adversary can work on.

The general contract is a call with the perturbed edges and their weights. Where PyG layers do all
the aggregating, they get the sorted graph through a `Handover` instead. That is faster, and also
serves a module that passes no weights on.
"""

import inspect
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.adversary.inner import maximise
from graphadv.batch import GraphBatch, View
from graphadv.data.dataset import Dataset
from graphadv.data.edge_data import as_weights
from graphadv.handover import Handover
from graphadv.loaders.base import Loader, pick
from graphadv.loaders.graphs import collate
from graphadv.nn import probes
from graphadv.nn.base import Model
from graphadv.settings import Settings
from graphadv.swap import take_over
from graphadv.torch_private import frozen, statistics_kept, uncompiled
from graphadv.training.devices import own_random_state
from graphadv_kernels import Adjacency, Graph

_OTHER_EDGES = "it was not called with the edge_index that the model got"
OPTIONAL = ("edge_weight", "edge_attr", "batch")


class Wrapper(Model):
    """Calls `module` as its `forward` asks: `(x, edge_index, ...)`, `(x, adj_t)` or `(data)`."""

    layer_outputs = 4

    def __init__(
        self, module: nn.Module, undirected: bool = False, backend: str = "auto", accelerate: bool = True
    ) -> None:
        super().__init__(undirected, backend)
        self.reasons, self.module = take_over(module, backend) if accelerate else {}, module
        self.signature = inspect.signature(uncompiled(module).forward)
        if hasattr(getattr(module, "signature", None), "param_dict"):  # PyG's Sequential
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            self.signature = inspect.Signature([inspect.Parameter(name, kind) for name in module.signature.param_dict])  # type: ignore[union-attr]
        parameters = self.signature.parameters
        names = [n for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.takes_data, self.takes_matrix = len(names) == 1, names[1:2] in (["adj_t"], ["adj"])
        self.takes = [name for name in OPTIONAL if name in names]
        self.needs = [n for n in self.takes if parameters[n].default is inspect.Parameter.empty]
        self.accelerated = accelerate
        self.by_call = False  # whether a perturbation has to go through the module's arguments
        self.zero_is_absent = True
        self.scales_attr = False  # whether the module takes its one column of `edge_attr` for weights

    def bind(self, *args: Any, **kwargs: Any) -> inspect.BoundArguments | None:
        """These as the module's own arguments, if it takes them."""
        try:
            return self.signature.bind(*args, **kwargs)
        except TypeError:
            return None

    @classmethod
    def create(cls, dataset: Dataset, settings: Settings, config: dict[str, Any]) -> Model:
        return cls(settings.model, settings.undirected, settings.backend).to(settings.device).train()

    @classmethod
    def shape(cls, settings: Settings) -> tuple[int, int]:
        widths = [len(p) for p in settings.model.parameters() if not nn.parameter.is_lazy(p) and p.dim() == 1]
        layers = sum(hasattr(module, "message") for module in settings.model.modules())
        return max(widths, default=settings.hidden), max(layers, 1)

    @classmethod
    def reads_edge_attr(cls, dataset: Dataset, module: Any) -> bool:
        """A forward may name it and pass it to layers that drop it, so a column that could be weights is tried."""
        model = cls(module, accelerate=False)
        named = model.takes_data or "edge_attr" in model.takes
        return named and (dataset.graph_level or as_weights(dataset.edge_attr) is None or model.uses(dataset, 3))

    def uses(self, dataset: Dataset, at: int) -> bool:
        """Whether the output depends on the weights (2) or the edge features (3), on the first few edges or graphs."""
        few = torch.arange(min(dataset.edge_index.shape[1], 4096))
        edges = pick(dataset.edge_index.t(), few).t(), pick(dataset.edge_weight, few), pick(dataset.edge_attr, few)
        ptr = dataset.node_ptr
        given = (dataset.x, *edges) if ptr is None else collate(dataset, torch.arange(min(len(ptr) - 1, 64)))
        inputs = [None if t is None else t.to(next(self.parameters(), few).device) for t in given]
        probes.check_output(self, self.graph(*inputs), None)
        return probes.depends_on(self, inputs, at)

    @property
    def record(self) -> Any:
        """It stays with the module, which the user may pass to `evaluate` on its own."""
        return vars(self.module).get("_graphadv_record")

    @record.setter
    def record(self, record: dict[str, Any]) -> None:
        vars(self.module)["_graphadv_record"] = record

    def description(self) -> dict[str, str]:
        return probes.description(self.module)

    def fit(self, loader: Loader) -> None:
        """A dry run, to meet a misfit between the module and the data now. It also sizes lazy layers."""
        graph, settings = next(loader.steps(torch.Generator())).graph, loader.settings
        probes.check_output(self, graph, loader.dataset.task if settings.supervised else None)
        if settings.moves_edges:
            self.connect(graph)
            if settings.candidates == "all":
                maximise(self, graph.view(), torch.sum, replace(settings, steps=1), 0)

    def read(self, x: Any, edge_index: Any, batch: Tensor | None) -> Any:
        if x is None:
            raise ValueError("x is missing; your own model needs features, or node ids as x")
        return x.to_dense().to(self.dtype) if x.is_floating_point() else x

    def graph(self, *inputs: Any, as_given: bool = False) -> GraphBatch:  # type: ignore[override]
        graph = super().graph(*inputs, as_given=as_given)  # type: ignore[misc]
        edges = graph.edge_index.edge_index() if isinstance(graph.edge_index, Graph) else graph.edge_index.long()
        return replace(graph, edge_index=self._edges(edges, graph.edge_weight, graph.x.shape[0]))

    def _edges(self, edge_index: Tensor, weight: Tensor | None, nodes: int) -> Tensor:
        """In the form that the module takes."""
        if not self.takes_matrix:
            return edge_index
        weight = edge_index.new_ones(edge_index.shape[1]) if weight is None else weight
        with warnings.catch_warnings(action="ignore"):  # torch calls its CSR tensors "beta"
            return torch.sparse_coo_tensor(edge_index.flip(0), weight.to(self.dtype), (nodes, nodes)).to_sparse_csr()

    def connect(self, graph: GraphBatch) -> None:
        from graphadv.swap.base import NotAccelerated

        reached, missed = self.find_route(graph)
        if self.by_call:
            attr = None if graph.edge_attr is None else graph.view().on_edges(graph.edge_attr).to(graph.edge_attr.dtype)
            self.zero_is_absent = probes.zero_is_absent(
                self, graph.x, graph.adjacency.graph.edge_index(), attr, graph.batch
            )
        elif not reached:
            raise ValueError(
                "the perturbation reaches no layer of model, so training would be plain; let forward take "
                f"edge_weight and use it, or pass perturb='features' or lam=0{missed}"
            )
        elif missed:
            warnings.warn(f"the perturbation does not reach:{missed}", NotAccelerated, stacklevel=2)

    def find_route(self, graph: GraphBatch) -> tuple[bool, str]:
        """Decide how a perturbation gets in. Returns whether a hand-over reaches any layer, and those it misses."""
        from torch_geometric.nn import MessagePassing

        view, edges, weight = replace(graph.view(), encoded=graph.x.detach()), graph.edge_index, graph.edge_weight
        if self.takes_matrix:
            edges = edges.detach().requires_grad_()
        else:
            weight = (torch.ones_like(edges[0]) if weight is None else weight).detach().to(self.dtype).requires_grad_()
        reached = []
        with own_random_state(edges.device, 0), torch.enable_grad(), statistics_kept(self):
            for evaluating in (True, False):
                with frozen(self, evaluating):
                    self.by_call |= self._call(view, handover := self._handover(view, edges, weight)).requires_grad
                reached.append(set(handover.reached))
        layers = {f"{name or 'the model'} ({type(m).__name__})": m for name, m in self.module.named_modules()}
        missed = "".join(
            f"\n  {name}: {handover.missed.get(layer) or self.reasons.get(name, _OTHER_EDGES)}"
            for name, layer in layers.items()
            if isinstance(layer, MessagePassing) and layer not in reached[1]
        )
        unserved = not self.by_call and not self.takes_matrix and (bool(missed) or not all(reached))
        if unserved and graph.edge_weight is None and as_weights(graph.edge_attr) is not None:
            inputs = [view.encoded, edges, None, graph.edge_attr, graph.batch]
            self.by_call = self.scales_attr = graph.edge_attr.is_floating_point() and probes.depends_on(self, inputs, 3)  # type: ignore[union-attr]
        return all(reached), missed

    def propagate(self, view: View) -> Tensor:
        if view.clean or not self.by_call:
            return self._call(view, self._handover(view, view.graph.edge_index, view.graph.edge_weight))
        edges, weight, attr = view.adjacency.graph.edge_index(), view.adjacency.sparse_weight(), view.graph.edge_attr
        assert weight is not None
        attr, adjacency = None if attr is None else view.on_edges(attr).to(attr.dtype), view.adjacency
        if not self.zero_is_absent:  # it would count candidates as edges, so it gets none
            own = view.on_edges(view.graph.x.new_ones(len(view.graph.coalesced.merge.order)), False) > 0  # type: ignore[union-attr]
            edges, weight, attr = edges[:, own], weight[own], None if attr is None else attr[own]
            adjacency = Adjacency(Graph(edges, len(view.graph.x), self.backend), weight)
        handover = Handover(adjacency, self._edges(edges, weight, len(view.graph.x)), weight.to(self.dtype))
        return self._call(replace(view, graph=replace(view.graph, edge_attr=attr)), handover)

    def _handover(self, view: View, edges: Tensor, weight: Tensor | None) -> Handover:
        if (coalesced := view.graph.coalesced) is None or coalesced.merge is None:
            return Handover(view.adjacency, edges, weight)
        return Handover(view.adjacency, edges, weight, view.on_edges, len(coalesced.merge.order), coalesced.unweighted)

    def _call(self, view: View, handover: Handover) -> Tensor:
        given = dict(zip(OPTIONAL, (handover.edge_weight, view.graph.edge_attr, view.graph.batch), strict=True))
        edges = handover.alias()
        if handover.edge_index.requires_grad:  # a matrix, whose values carry the gradient
            edges = handover.edge_index
            edges.graphadv_handover = replace(handover, edge_index=edges.detach())  # type: ignore[attr-defined]
        if (
            self.scales_attr
            and (weight := given["edge_weight"]) is not None
            and (attr := given["edge_attr"]) is not None
        ):
            given |= {"edge_weight": None, "edge_attr": attr * weight.view(attr.shape)}
        if "edge_weight" in self.needs and handover.edge_weight is None and not self.takes_matrix:
            given["edge_weight"] = handover.edge_weight = edges.new_ones(edges.shape[1], dtype=self.dtype)
        if not self.accelerated:  # the module is being tried as its user calls it
            edges = handover.edge_index
        if self.takes_data:
            from torch_geometric.data import Data

            out = self.module(Data(x=view.encoded, edge_index=edges, **given))
        else:
            named = {name: given[name] for name in self.takes if given[name] is not None or name in self.needs}
            out = self.module(view.encoded, edges, **named)
        if not isinstance(out, Tensor):
            raise ValueError(f"model must return one tensor of logits, not {type(out).__name__}")
        return out[:, None] if out.dim() == 1 else out
