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

from graphadv.handover import Handover
from graphadv.swap.arguments import is_matrix, stand_ins
from graphadv.swap.base import NotAccelerated, Scope
from graphadv.swap.graphs import cache_names, uncached
from graphadv.swap.lazy import Lazy, mapped, real, settle
from graphadv.swap.messages import Message
from graphadv.swap.shortcuts import shortcut
from graphadv.swap.views import is_pygs_own, obstacle, view
from graphadv.swap.weighted import along, ids_of
from graphadv.torch_private import in_custom_function
from graphadv_kernels import Graph
from graphadv_kernels.runtime.backends import resolve_backend
from graphadv_kernels.runtime.dispatch import is_traced, needs_reference

# Each of these treats a sparse matrix as it does its list of edges, and has no shape that depends on the ids.
_REGULAR = [pyg.APPNP, pyg.ARMAConv, pyg.GATConv, pyg.GATv2Conv, pyg.GCN2Conv, pyg.GCNConv, pyg.GINConv, pyg.GraphConv]
_REGULAR += [pyg.LGConv, pyg.MixHopConv, pyg.SAGEConv, pyg.SGConv, pyg.SSGConv, pyg.TAGConv]
REGULAR = {kind.forward for kind in _REGULAR}

_PLAIN_TYPES = (Tensor, nn.Parameter, EdgeIndex, Graph)
_FAILURES = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)
_OWN_EDGES = "it passes its messages along edges of its own"


class Call:
    def __init__(self, layer: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.layer, self.forward, self.args, self.kwargs = layer, forward, args, dict(kwargs)
        self.names, self.takes_weight = parameters(forward)
        self.weight = None if self.takes_weight else self.kwargs.pop("edge_weight", None)
        self.positions = [*self.names, *map(str, range(len(args)))][: len(args)]
        self.named = dict(zip(self.positions, args, strict=True)) | self.kwargs
        self.tensors: list[Any] = []
        self.handovers: list[Handover] = []
        self.outer: Scope | None = None  # that of an accelerated layer which calls this one
        self.foreign: str | None = None  # why its graph is in a form that the kernels do not take
        self.ordinary = True  # whether no argument is a tensor subclass of others, such as a tracer's
        self._survey((*args, *kwargs.values()))
        if not self.handovers and is_matrix(self.named.get("edge_index", self.named.get("adj_t"))):
            flagged = any(value is True for value in self.named.values())  # attention would come back as a matrix
            if flagged or forward not in REGULAR:
                self.foreign = "its graph is a sparse matrix; a list of edges works"

    def _survey(self, items: Any) -> None:
        for item in items:
            if isinstance(item, (Tensor, Graph)):
                self.tensors.append(item)
                if (handover := getattr(item, "graphadv_handover", None)) is not None:
                    self.handovers.append(handover)
                elif isinstance(item, Lazy):
                    self.outer = item.scope
                elif type(item) not in _PLAIN_TYPES:
                    self.ordinary = False
            elif type(item) in (tuple, list, dict):
                self._survey(item.values() if type(item) is dict else item)
            elif type(item).__name__ == "SparseTensor":
                self.foreign = "its graph is a torch_sparse.SparseTensor; torch's sparse tensors work"

    def run(self) -> Any:
        if not self.tensors:
            return self.stock()
        if self.handovers and in_custom_function() and any(map(_is_ascending, self.handovers)):
            raise ValueError(
                f"{type(self.layer).__name__} runs in a reentrant checkpoint or a custom autograd.Function, which "
                "hides the edges' gradient from the adversary; pass use_reentrant=False, or checkpoint only in training"
            )
        layer, cache = self.layer, self.layer.graphs
        backend, notes = resolve_backend(cache.backend, self.tensors[0].device), cache.notes(layer)
        weighted = bool(self.handovers) or self.weight is not None or self.outer is not None
        kind = (layer.training, weighted, *[getattr(item, "dtype", None) for item in self.tensors])
        reason, failure = obstacle(layer) or self.foreign or notes.get(kind), None
        traced = not self.ordinary or needs_reference(self.tensors[0]) or is_traced()
        scope: Scope | None
        for kernels in [True] * (not reason and not traced) + [False] * weighted:
            try:
                out = self.steered(scope := Scope(cache, backend, kernels, traced, handovers=self.handovers))
                break
            except torch.OutOfMemoryError:
                raise
            except _FAILURES as error:
                failure = failure or str(error)
        else:
            scope, out = None, self.stock()
        if self.weight is not None and not self.handovers and not (scope and scope.weights_used):
            raise ValueError(f"edge_weight cannot reach {type(layer).__name__}: {failure or reason or _OWN_EDGES}")
        if weighted:
            self._mark(scope, failure)
        if failure and not reason and (scope or not weighted):  # only now is it clear that the input was right
            reason = notes[kind] = failure
        elif scope and scope.kernels and scope.fused is False:
            reason = "no kernel computes its message"
        if reason and cache.warns and reason not in notes:
            notes[reason] = True
            warnings.warn(f"{type(layer).__name__} runs as stock PyG: {reason}", NotAccelerated, stacklevel=7)
        return out

    def steered(self, scope: Scope) -> Any:
        layer, unchanged = self.layer, is_pygs_own(self.layer.__class__)
        named = stand_ins(layer, scope, self.named, self.weight, self.takes_weight)
        usual = scope.kernels and unchanged and named.keys() <= set(self.names)
        if usual and (out := shortcut(layer, self.forward, named)) is not None:
            return out
        if not unchanged and not scope.static:
            scope.confirmed = layer.graphs.notes(layer).setdefault("confirmed", set())
        # A perturbed graph is never cached, nor answered from a cache, even if the layer has no `cached` flag.
        seen, caches = view(layer, scope), cache_names(layer) if self.handovers or vars(layer).get("cached") else []
        state = vars(seen)
        state.update(dict.fromkeys(caches))
        before = dict(state)
        out = _plain(seen.forward(*[named.pop(name) for name in self.positions], **named))
        changed = [name for name in state if before.get(name, before) is not state[name] and name not in caches]
        vars(layer).update({name: _plain(state[name]) for name in changed})
        state.clear()
        named.clear()
        settle(scope)
        return out

    def stock(self) -> Any:
        args, kwargs = mapped(lambda a: a.edge_index() if isinstance(a, Graph) else a, (self.args, self.kwargs))
        return uncached(self.layer, self.forward, args, kwargs)

    def _mark(self, scope: Scope | None, failure: str | None) -> None:
        used = scope is not None and (scope.weights_used or (self.outer is not None and self.outer.weights_used))
        for handover in self.handovers + (self.outer.handovers if self.outer else []):
            if used or (handover.on_edges is None and handover.adjacency.weight is None):
                handover.reached.append(self.layer)
            else:
                handover.missed[self.layer] = failure or _OWN_EDGES


@functools.cache
def parameters(forward: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names of the positional parameters, and whether `edge_weight` is one that the function takes."""
    found = list(inspect.signature(forward).parameters.values())[1:]
    names = [each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names, any(each.name == "edge_weight" or each.kind == each.VAR_KEYWORD for each in found)


def _is_ascending(handover: Handover) -> bool:
    """Whether a gradient is wanted for weights that the model does not pass on itself."""
    weight = handover.adjacency.weight
    return weight is not None and weight.requires_grad and weight is not handover.edge_weight


def _plain(value: Any) -> Any:
    """Without stand-ins. Attention that a layer gives out includes the edges' weights, which its sums apply."""

    def plain(item: Any) -> Any:
        if isinstance(item, Message) and item.edges.weighted and "softmax" in [m.op for m in (item, *item.parts)]:
            return real(item) * along(item.edges.weight, item.axis, item.dim()).to(item.dtype)  # type: ignore[arg-type]
        return ids_of(real(item))

    return mapped(plain, value)
