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
from graphadv.handover import Handover
from graphadv.loaders.base import Loader
from graphadv.nn.base import Model
from graphadv.settings import Settings
from graphadv.swap import take_over
from graphadv.torch_private import frozen, statistics_kept, uncompiled
from graphadv.training.devices import own_random_state
from graphadv_kernels import Adjacency, Graph

_OPTIONAL = ("edge_weight", "edge_attr", "batch")


class Wrapper(Model):
    """Calls `module` as its `forward` asks: `(x, edge_index, ...)`, `(x, adj_t)` or `(data)`."""

    layer_outputs = 4

    def __init__(self, module: nn.Module, undirected: bool = False, backend: str = "auto") -> None:
        super().__init__(undirected, backend)
        self.reasons, self.module = take_over(module, backend), module
        parameters = inspect.signature(uncompiled(module).forward).parameters
        names = [n for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if hasattr(module, "signature") and hasattr(module.signature, "param_dict"):  # PyG's Sequential
            names, parameters = list(module.signature.param_dict), {}  # type: ignore[assignment,arg-type]
        self.takes_data, self.takes_matrix = len(names) == 1, names[1:2] in (["adj_t"], ["adj"])
        self.takes = [name for name in _OPTIONAL if name in names]
        self.needs = [n for n in self.takes if n not in parameters or parameters[n].default is inspect.Parameter.empty]
        self.by_call = False  # whether a perturbation has to go through the module's arguments
        self.zero_is_absent = True

    @classmethod
    def create(cls, dataset: Dataset, settings: Settings, config: dict[str, Any]) -> Model:
        return cls(settings.model, settings.undirected, settings.backend).to(settings.device).train()

    @classmethod
    def shape(cls, settings: Settings) -> tuple[int, int]:
        widths = [len(p) for p in settings.model.parameters() if not nn.parameter.is_lazy(p) and p.dim() == 1]
        return max(widths, default=settings.hidden), max(
            sum(hasattr(m, "message") for m in settings.model.modules()), 1
        )

    def fit(self, loader: Loader) -> None:
        """A dry run, to meet a misfit between the module and the data now. It also sizes lazy layers."""
        graph, settings, task = next(loader.steps(torch.Generator())).graph, loader.settings, loader.dataset.task
        out = self.predict(graph).output
        rows = len(graph.x) if graph.batch is None else graph.members.num_targets
        if settings.supervised and task and (out.dim() != 2 or len(out) != rows or not task.fits(out.shape[1])):
            raise ValueError(f"model must return {rows} × {task.outputs} values, not {tuple(out.shape)}")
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
        return replace(graph, edge_index=self._edges(edges, graph.edge_weight, len(graph.x)))

    def _edges(self, edge_index: Tensor, weight: Tensor | None, nodes: int) -> Tensor:
        """In the form that the module takes."""
        if not self.takes_matrix:
            return edge_index
        weight = edge_index.new_ones(edge_index.shape[1]) if weight is None else weight
        with warnings.catch_warnings(action="ignore"):  # torch calls its CSR tensors "beta"
            return torch.sparse_coo_tensor(edge_index.flip(0), weight.to(self.dtype), (nodes, nodes)).to_sparse_csr()

    def connect(self, graph: GraphBatch) -> None:
        """Find out how a perturbation can reach the module, in evaluation and in training alike."""
        from torch_geometric.nn import MessagePassing

        from graphadv.swap.base import NotAccelerated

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
        if self.by_call:
            self.zero_is_absent = zero_is_absent(self, graph)
            return
        layers = {f"{name or 'the model'} ({type(m).__name__})": m for name, m in self.module.named_modules()}
        missed = "".join(
            f"\n  {name}: {self.reasons.get(name, 'it was not called with the edge_index that the model got')}"
            for name, layer in layers.items()
            if isinstance(layer, MessagePassing) and layer not in reached[1]
        )
        if not all(reached):
            raise ValueError(
                "the perturbation reaches no layer of model, so training would be plain; let forward take "
                f"edge_weight and use it, or pass perturb='features' or lam=0{missed}"
            )
        if missed:
            warnings.warn(f"the perturbation does not reach:{missed}", NotAccelerated, stacklevel=2)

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
        given = dict(zip(_OPTIONAL, (handover.edge_weight, view.graph.edge_attr, view.graph.batch), strict=True))
        edges = handover.alias()
        if handover.edge_index.requires_grad:  # a matrix, whose values carry the gradient
            edges = handover.edge_index
            edges.graphadv_handover = replace(handover, edge_index=edges.detach())  # type: ignore[attr-defined]
        if "edge_weight" in self.needs and handover.edge_weight is None and not self.takes_matrix:
            given["edge_weight"] = handover.edge_weight = edges.new_ones(edges.shape[1], dtype=self.dtype)
        if self.takes_data:
            from torch_geometric.data import Data

            out = self.module(Data(x=view.encoded, edge_index=edges, **given))
        else:
            named = {name: given[name] for name in self.takes if given[name] is not None or name in self.needs}
            out = self.module(view.encoded, edges, **named)
        if not isinstance(out, Tensor):
            raise ValueError(f"model must return one tensor, not {type(out).__name__}")
        return out[:, None] if out.dim() == 1 else out


def zero_is_absent(model: Model, graph: GraphBatch) -> bool:
    """Whether the model takes an edge of weight 0 for a missing one."""
    edges, attr = graph.adjacency.graph.edge_index(), graph.edge_attr
    attr = None if attr is None else graph.view().on_edges(attr).to(attr.dtype)
    kept = (edges.sum(0) % 2 == 0).to(model.dtype)  # both directions alike, and every self-loop

    def output(at: Any) -> Tensor:
        inputs = graph.x, edges[:, at], kept[at], None if attr is None else attr[at], graph.batch
        return model.predict(model.graph(*inputs, as_given=True)).output

    zeroed, removed = output(slice(None)), output(kept > 0)
    return bool((zeroed - removed).norm() <= 1e-2 * removed.norm())
