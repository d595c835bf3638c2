"""One call of an accelerated layer: on the kernels, else in plain PyTorch with the weights, else as stock."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric import EdgeIndex

from graphadv.swap.arguments import is_matrix, stand_ins
from graphadv.swap.base import NotAccelerated, Scope
from graphadv.swap.lazy import Lazy, mapped, real, settle
from graphadv.swap.views import obstacle, view
from graphadv.swap.weighted import ids_of
from graphadv_kernels import Graph
from graphadv_kernels.runtime.backends import resolve_backend
from graphadv_kernels.runtime.dispatch import is_traced, needs_reference

# What recording cannot show, because it concerns what a `forward` will do next. These use each aggregation once,
_USE_ONCE = (pyg.GCNConv, pyg.SAGEConv, pyg.GraphConv, pyg.GINConv, pyg.SGConv, pyg.APPNP, pyg.ClusterGCNConv)
_DEFER = {kind.forward for kind in (*_USE_ONCE, pyg.PDNConv, pyg.SignedConv)}
# and these treat a sparse matrix as they do its list of edges, and have no shape that depends on the ids.
_ALIKE = (pyg.GCN2Conv, pyg.LGConv, pyg.GATConv, pyg.GATv2Conv, pyg.TAGConv, pyg.SSGConv, pyg.ARMAConv, pyg.MixHopConv)
REGULAR = {kind.forward for kind in (*_USE_ONCE[:-1], *_ALIKE)}

_PLAIN_TYPES = (Tensor, nn.Parameter, EdgeIndex)
_FAILURES = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)


class Call:
    def __init__(self, layer: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.layer, self.forward, self.args, self.kwargs = layer, forward, args, dict(kwargs)
        self.names, self.takes_weight = parameters(forward)
        self.weight = None if self.takes_weight else self.kwargs.pop("edge_weight", None)
        self.items: list[Any] = []
        mapped(self.items.append, (*args, *kwargs.values()))
        self.tensors = [item for item in self.items if isinstance(item, (Tensor, Graph))]
        self.handovers = [item.graphadv_handover for item in self.tensors if hasattr(item, "graphadv_handover")]
        self.outer = next((item.scope for item in self.tensors if isinstance(item, Lazy)), None)

    def run(self) -> Any:
        layer, notes = self.layer, self.layer.graphs.notes(self.layer)
        if not self.tensors:
            return self.stock()
        backend = resolve_backend(layer.graphs.backend, self.tensors[0].device)
        weighted = bool(self.handovers) or self.weight is not None or self.outer is not None
        kind = (layer.training, weighted, *(getattr(item, "dtype", None) for item in self.tensors))
        reason = obstacle(layer) or self._foreign_graph() or notes.get(kind)
        failure, transformed = None, self._transformed()
        for kernels in (True, False):
            if (reason or transformed) if kernels else not weighted:
                continue
            scope = Scope(layer.graphs, backend, kernels, transformed, handovers=self.handovers)
            try:
                out = self.steered(scope)
            except torch.OutOfMemoryError:
                raise
            except _FAILURES as error:
                if not kernels and self.weight is not None and not self.handovers:
                    raise
                failure = failure or str(error)
                continue
            self._mark(scope, None)
            break
        else:
            scope, out = None, self.stock()
            self._mark(None, failure)
        if failure and not reason and (scope or not weighted):  # only now is it clear that the input was right
            reason = notes[kind] = failure
        elif scope and scope.kernels and scope.fused is False:
            reason = "no kernel computes its message"
        if reason and layer.graphs.warns and reason not in notes:
            notes[reason] = True
            warnings.warn(f"{type(layer).__name__} runs as stock PyG: {reason}", NotAccelerated, stacklevel=5)
        return out

    def steered(self, scope: Scope) -> Any:
        layer = self.layer
        own = all(getattr(type(layer), step).__module__.startswith("torch_geometric.") for step in _STEPS)
        scope.defers = scope.kernels and own and self.forward in _DEFER
        if not own and not scope.static:
            scope.confirmed = layer.graphs.notes(layer).setdefault("confirmed", set())
        seen, caches = view(layer, scope), self._caches()
        state = vars(seen)
        state.update(dict.fromkeys(caches))
        before = dict(state)
        names = [*self.names, *map(str, range(len(self.args)))][: len(self.args)]
        named = dict(zip(names, self.args, strict=True)) | self.kwargs
        named = stand_ins(layer, scope, named, self.weight, self.takes_weight)
        out = _plain(seen.forward(*[named.pop(name) for name in names], **named))
        for name, value in state.items():
            if before.get(name, before) is not value and name not in caches:
                vars(layer)[name] = _plain(value)
        del seen, state, named, value
        settle(scope)
        return out

    def stock(self) -> Any:
        if self.weight is not None and not self.handovers:
            raise ValueError(f"edge_weight cannot reach {type(self.layer).__name__} in this call")
        args, kwargs = mapped(lambda a: a.edge_index() if isinstance(a, Graph) else a, (self.args, self.kwargs))
        return uncached(self.layer, self.forward, args, kwargs)

    def _caches(self) -> list[str]:
        """A perturbed graph is never cached, nor answered from a cache, even if the layer has no `cached` flag."""
        return cache_names(self.layer) if self.handovers or getattr(self.layer, "cached", False) else []

    def _transformed(self) -> bool:
        """Whether a tracer or a transform is at work, which the kernels would be hidden from."""
        if needs_reference(*self.tensors) or is_traced():
            return True
        return any(type(item) not in _PLAIN_TYPES and not isinstance(item, (Lazy, Graph)) for item in self.tensors)

    def _foreign_graph(self) -> str | None:
        if any(type(item).__name__ == "SparseTensor" for item in self.items):
            return "its graph is a torch_sparse.SparseTensor; torch's sparse tensors work"
        graphs = [self.kwargs.get("edge_index"), self.kwargs.get("adj_t"), *self.args[1:]]
        if self.handovers or not any(map(is_matrix, graphs)):
            return None
        if self.forward not in REGULAR or any(item is True for item in self.items):
            return "its graph is a sparse matrix; a list of edges works"
        return None

    def _mark(self, scope: Scope | None, failure: str | None) -> None:
        for handover in self.handovers + (self.outer.handovers if self.outer else []):
            used = scope is not None and (scope.weights_used or (self.outer is not None and self.outer.weights_used))
            if used or (handover.on_edges is None and handover.adjacency.weight is None):
                handover.reached.append(self.layer)
            else:
                handover.missed[self.layer] = failure or "it passes its messages along edges of its own"


_STEPS = ("message", "aggregate", "update")


@functools.cache
def parameters(forward: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names of the positional parameters, and whether `edge_weight` is one that the function takes."""
    found = list(inspect.signature(forward).parameters.values())[1:]
    names = [each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names, any(each.name == "edge_weight" or each.kind == each.VAR_KEYWORD for each in found)


def _plain(value: Any) -> Any:
    return ids_of(real(value))


def cache_names(layer: Any) -> list[str]:
    kinds = Tensor, tuple, type(None)
    return [name for name, value in vars(layer).items() if "cache" in name and isinstance(value, kinds)]


def uncached(layer: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The stock layer, which neither reads nor keeps what `cached=True` would."""
    names = cache_names(layer) if getattr(layer, "cached", False) else []
    for name in names:
        setattr(layer, name, None)
    out = forward(layer, *args, **kwargs)
    for name in names:
        setattr(layer, name, None)
    return out
