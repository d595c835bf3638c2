"""A module with arguments of any shape, such as a heterogeneous model or a link predictor, as a `Model`.

The clean pass shows which of the arguments its layers aggregate over. Each of those is perturbed
on its own, and reaches the layers through a `Handover`.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from graphadv.adversary.relations import Edges, Relation
from graphadv.batch import GraphBatch, View
from graphadv.memo import Memo
from graphadv.nn.base import Model, Prediction
from graphadv.settings import AdversarySettings
from graphadv.swap.base import NotAccelerated
from graphadv.torch_private import frozen
from graphadv_kernels.runtime.noise import noise_key


@dataclass(frozen=True, eq=False)
class Call(GraphBatch):
    """`x` has all the features end to end, if they are perturbed."""

    arguments: Any = None  # an `inspect.BoundArguments`
    features: list[Tensor] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)

    def view(self) -> "CallView":
        return CallView(self, self.adjacency)


@dataclass(frozen=True, eq=False)
class CallView(View):
    perturbed: Sequence[View] = ()  # one for each relation


class EachRelation:
    """One perturbation for each relation, moved together."""

    def __init__(self, make: Any, relations: list[Relation], key: int) -> None:
        self.relations = relations
        self.parts = [make(each.graph, each.settings, noise_key(key, at)) for at, each in enumerate(relations)]

    def leaves(self) -> list[Tensor]:
        return [leaf for part in self.parts for leaf in part.leaves()]

    def ascend(self, grads: Sequence[Tensor | None]) -> None:
        left = iter(grads)
        for part in self.parts:
            part.ascend([next(left) for _ in part.leaves()])

    def apply(self, view: Any) -> View:
        pairs = zip(self.parts, self.relations, strict=True)
        return replace(view, perturbed=[part.apply(relation.graph.view()) for part, relation in pairs])


class AnyArguments(Model):
    def __init__(self, module: nn.Module, settings: AdversarySettings, pick: Callable[[Any], Any] | None) -> None:
        super().__init__(backend=settings.backend)
        self.module, self.settings, self.pick = module, settings, pick
        self.unreported: set[nn.Module] | None = None  # the layers that ran, until a perturbed pass has been seen
        self.memos: dict[int, Memo] = {}  # each relation's sorted graph

    def clean_pass(self, arguments: inspect.BoundArguments, key: int) -> Prediction:
        named = dict(tensors(arguments.arguments))
        found, ran = dict[int, Edges](), set[nn.Module]()

        def watch(layer: nn.Module, args: Any, kwargs: Any) -> None:
            ran.add(layer)
            for edges in _edges_of(layer, args, kwargs, named):
                found.setdefault(id(edges.given), edges)

        with ExitStack() as stack, torch.no_grad(), frozen(self):
            for layer in (module for module in self.module.modules() if isinstance(module, MessagePassing)):
                stack.enter_context(layer.register_forward_pre_hook(watch, with_kwargs=True))
            out = self._rows(self.module(*arguments.args, **arguments.kwargs))
        if not found:
            raise ValueError("no PyG layer of model is called with edges from its arguments, so none can be perturbed")
        groups: list[list[Edges]] = []
        for edges in found.values():
            group = next((group for group in groups if len(group) == 1 and edges.is_reverse_of(group[0])), [])
            groups += [] if group else [group]
            group.append(edges)
        relations = [
            Relation(group, self.settings, self.dtype, noise_key(key, at), self.memos.setdefault(at, Memo()))
            for at, group in enumerate(groups)
        ]
        features = _features(arguments) if self.settings.moves_features else []
        x = torch.cat([each.flatten() for each in features]) if features else out.new_zeros(0)
        self.unreported = ran if self.unreported is None else self.unreported
        first: Any = vars(relations[0].graph) | {"x": x}
        call = Call(**first, arguments=arguments, features=features, relations=relations)
        return Prediction(call.view(), out)

    def perturbation(self, make: Any, graph: Any, settings: AdversarySettings, key: int) -> Any:
        return EachRelation(make, graph.relations, key)

    def propagate(self, view: Any) -> Tensor:
        call, arguments = view.graph, copy.copy(view.graph.arguments)
        pairs = zip(call.relations, view.perturbed, strict=False)
        handovers = [each for relation, perturbed in pairs for each in relation.handovers(perturbed)]
        instead = {id(handover.edge_index): handover.alias() for handover in handovers}
        shifted = view.encoded.split([each.numel() for each in call.features]) if call.features else ()
        instead |= {id(old): new.view_as(old).to(old.dtype) for old, new in zip(call.features, shifted, strict=True)}
        arguments.arguments = substituted(arguments.arguments, instead)
        out = self._rows(self.module(*arguments.args, **arguments.kwargs))
        if handovers:
            self._report({layer for handover in handovers for layer in handover.reached})
        return out

    def output(self, out: Tensor) -> Any:
        return out.whole  # type: ignore[attr-defined]

    def _rows(self, whole: Any) -> Tensor:
        """The output as rows for the consistency loss. It keeps the module's own form for the task's loss."""
        found = [t for _, t in tensors(whole if self.pick is None else self.pick(whole)) if t.is_floating_point()]
        found = [t.reshape(-1, t.shape[-1] if t.dim() > 1 else 1) for t in found]
        if len(widths := {t.shape[1] for t in found}) != 1:
            raise ValueError(
                f"model returns tensors of the widths {sorted(widths)}; pick its logits with Adversary(output=...)"
            )
        rows = torch.cat(found)
        rows.whole = whole  # type: ignore[attr-defined]
        return rows

    def _report(self, reached: set[nn.Module]) -> None:
        missed, self.unreported = (self.unreported or set()) - reached, set()
        if not reached:
            raise ValueError("the perturbation reaches no layer of model; pass its edge_index on to them as it is")
        if names := [name for name, layer in self.module.named_modules() if layer in missed]:
            warnings.warn(f"the perturbation does not reach: {', '.join(names)}", NotAccelerated, stacklevel=2)


def tensors(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """Those in dicts, lists, tuples and PyG's data objects, with the keys that lead to them."""
    value = value.to_dict() if hasattr(value, "stores") else value
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors(item, (*path, name))


def substituted(value: Any, instead: dict[int, Tensor]) -> Any:
    if hasattr(value, "stores"):
        return copy.copy(value).apply(lambda tensor: instead.get(id(tensor), tensor))
    if isinstance(value, Mapping):
        return {name: substituted(item, instead) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(substituted(item, instead) for item in value)
    return instead.get(id(value), value)


def _features(arguments: inspect.BoundArguments) -> list[Tensor]:
    first = next(iter(arguments.arguments.values()))
    found = [
        t for path, t in tensors(first) if t.is_floating_point() and (not hasattr(first, "stores") or path[-1] == "x")
    ]
    if not found:
        raise ValueError("the model's first argument holds no features to perturb; use perturb='structure'")
    return found


def _edges_of(layer: Any, args: Any, kwargs: Any, named: dict[tuple[Any, ...], Tensor]) -> Iterator[Edges]:
    """Those of the model's arguments that this call of a layer has as its edges."""
    given, own = inspect.signature(layer.forward).bind(*args, **kwargs).arguments, set(map(id, named.values()))
    x, weight = next(iter(given.values())), given.get("edge_weight", kwargs.get("edge_weight"))
    batches = {len(t): t for path, t in named.items() if "batch" in str(path) and t.dim() == 1}
    for path, edges in tensors(given):
        if id(edges) not in own or not any(word in str(path[0]) for word in ("edge_index", "adj")):
            continue
        ends = (x[path[-1][0]], x[path[-1][-1]]) if isinstance(x, Mapping) else (x, x) if isinstance(x, Tensor) else x
        counts = [None if end is None else end.shape[layer.node_dim if end.dim() > 1 else 0] for end in ends]
        size: Any = [a or b or counts[0] for a, b in zip(given.get("size") or (None, None), counts, strict=True)]
        sizes = (size[0], size[1]) if layer.flow == "source_to_target" else (size[1], size[0])
        bipartite = sizes[0] != sizes[1] or (ends[1] is not None and ends[0] is not ends[1])
        yield Edges(
            edges,
            weight if id(weight) in own else None,
            sizes,
            bipartite,
            (batches.get(sizes[0]), batches.get(sizes[1])),
        )
