"""`Hosted`: the user's own module, as a network that an adversary can work on."""

import inspect
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.handover import Handover
from graphadv.models.network import Network, frozen, statistics_kept
from graphadv.scene import Scene
from graphadv.swap import take_over
from graphadv_kernels import Adjacency, Graph

_OPTIONAL = ("edge_weight", "edge_attr", "batch")


class Hosted(Network):
    """Calls `module` as its `forward` asks: `(x, edge_index, ...)`, `(x, adj_t)` or `(data)`."""

    def __init__(self, module: nn.Module, undirected: bool = False, backend: str = "auto") -> None:
        super().__init__(undirected, backend)
        self.reasons, self.module, self.reported = take_over(module, backend), module, False
        parameters = inspect.signature(getattr(module, "_orig_mod", module).forward).parameters
        names = [n for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if hasattr(module, "signature") and hasattr(module.signature, "param_dict"):  # PyG's Sequential
            names, parameters = list(module.signature.param_dict), {}  # type: ignore[assignment,arg-type]
        self.takes_data = len(names) == 1
        self.takes_matrix = names[1:2] in (["adj_t"], ["adj"])
        self.takes = [name for name in _OPTIONAL if name in names]
        self.needs = [n for n in self.takes if n not in parameters or parameters[n].default is inspect.Parameter.empty]

    def read(self, x: Any, edge_index: Any, batch: Tensor | None) -> Any:
        if x is None:
            raise ValueError("x is missing; your own model needs features, or node ids as x")
        return x.to_dense().to(self.dtype) if x.is_floating_point() else x

    def scene(self, x: Any, edge_index: Any, *rest: Any) -> Scene:  # type: ignore[override]
        scene = super().scene(x, edge_index, *rest)
        edges, size = scene.edge_index, (len(scene.x), len(scene.x))
        edges = edges.edge_index() if isinstance(edges, Graph) else edges.long()
        if self.takes_matrix:
            weight = edges.new_ones(edges.shape[1]) if scene.edge_weight is None else scene.edge_weight.detach()
            with warnings.catch_warnings(action="ignore"):  # torch calls its CSR tensors "beta"
                edges = torch.sparse_coo_tensor(edges.flip(0), weight.to(self.dtype), size).to_sparse_csr()
        return replace(scene, edge_index=edges)

    def propagate(self, encoded: Any, scene: Scene) -> Tensor:
        handover = Handover(scene.adjacency, scene.edge_index, scene.edge_weight, unweighted=scene.unweighted)
        if scene.merge is not None:
            handover.on_edges, handover.listed = scene.on_edges, len(scene.merge.order)
        given = {name: value for name in _OPTIONAL if (value := getattr(scene, name)) is not None}
        if self.takes_data:
            from torch_geometric.data import Data

            out = self.module(Data(x=encoded, edge_index=handover.alias(), **given))
        else:
            named = {name: given.get(name) for name in self.takes if name in given or name in self.needs}
            out = self.module(encoded, handover.alias(), **named)
        if not isinstance(out, Tensor):
            raise ValueError(f"model must return one tensor, not {type(out).__name__}")
        if scene.adjacency is not scene.clean:
            self._report(handover.reached)
        return out[:, None] if out.dim() == 1 else out

    def check_reach(self, scene: Scene) -> None:
        """Find out now, rather than after the warm-up, whether a perturbation would reach the model."""
        scene = replace(scene, adjacency=Adjacency(scene.clean.graph, scene.clean.weight))
        with torch.no_grad():
            with frozen(self):
                self.run(scene)
            with statistics_kept(self):
                self.run(scene)

    def _report(self, reached: list[nn.Module]) -> None:
        if reached and self.reported:
            return
        from torch_geometric.nn import MessagePassing

        from graphadv.swap.base import NotAccelerated

        missed = [
            f"{name or 'the model'} ({type(layer).__name__})"
            for name, layer in self.module.named_modules()
            if isinstance(layer, MessagePassing) and layer not in reached
        ]
        other_edges = "it was not called with the model's own edge_index and edge_weight"
        listed = "".join(f"\n  {name}: {self.reasons.get(name, other_edges)}" for name in missed)
        if not reached:
            raise ValueError(
                "the perturbation reaches no layer of model, so training would be plain; use layers "
                f"that graphadv.accelerate supports, perturb='features' or lam=0{listed}"
            )
        if missed:
            self.reported = True
            warnings.warn(f"the perturbation does not reach:{listed}", NotAccelerated, stacklevel=2)
