"""From the arguments that a layer was called with to the stand-ins that its view gets."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from graphadv.edges import sparse_edges
from graphadv.handover import Handover
from graphadv.swap.base import Scope, Unserved
from graphadv.swap.edge_lists import Edges, Sorted
from graphadv.swap.ends import Ends
from graphadv.swap.lazy import mapped
from graphadv.swap.messages import Weights
from graphadv.swap.views import is_edge_index
from graphadv_kernels import Adjacency, Graph

_EDGE_WORDS = ("edge", "attr", "weight", "norm", "pseudo")


def is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def stand_ins(layer: Any, scope: Scope, named: dict[str, Any], weight: Tensor | None, takes_weight: bool) -> Any:
    """`weight` is an `edge_weight` that the stock layer does not take. If it does, that is among the `named`."""
    named, given = dict(named), named.get("edge_weight") if takes_weight else None

    if weight is not None and weight.dim() != 1:
        weight = weight.reshape(-1)

    def convert(name: str, value: Any) -> Any:
        if (handover := getattr(value, "graphadv_handover", None)) is not None:
            return Ends(_handed(scope, handover, named, name, given if takes_weight else weight, takes_weight, layer))
        if isinstance(value, Graph):
            return Ends(Sorted(scope, Adjacency(value, weight)))
        if name in ("edge_index", "adj_t") and is_matrix(value):
            if given is not None or weight is not None or layer.flow != "source_to_target" or value.dim() != 2:
                raise Unserved("it has a sparse matrix together with weights, or in reverse")
            index, values = sparse_edges(value)
            edges = Edges(scope, index, owner=value)
            edges.matrix, edges.hint = True, (value.shape[1], value.shape[0])
            if takes_weight:
                named["edge_weight"] = values
            elif layer.fuse:  # such a layer multiplies by the matrix, and any other ignores its values
                edges.values = values
            return Ends(edges)
        if isinstance(value, EdgeIndex):
            edges = Edges(scope, value.as_tensor(), weight, value)
            edges.hint = value.num_rows, value.num_cols
            return Ends(edges)
        return Ends(Edges(scope, value, weight)) if is_edge_index(value) and not is_matrix(value) else value

    for name in list(named):
        value = named[name]
        if isinstance(value, Tensor) and value.is_floating_point() and not is_matrix(value):
            continue
        if value is not None and (changed := mapped(functools.partial(convert, name), value)) is not value:
            named[name] = changed
    return named


def _handed(
    scope: Scope, handover: Handover, named: dict[str, Any], own: str, weight: Any, takes_weight: bool, layer: Any
) -> Edges:
    adjacency, matrix = handover.adjacency, is_matrix(handover.edge_index)
    if weight is not None and not _is_alias(weight, handover.edge_weight):
        raise Unserved("it was called with other weights than the model's own edge_weight")
    if handover.on_edges is not None:
        if layer.explain:
            raise Unserved("it is being explained")
        aligned = [name for name in named if name != own and _is_on_edges(name, named[name], handover)]
        if aligned and not matrix and _has_repeats(handover, scope):
            return _repeats_apart(scope, handover, named, aligned, takes_weight and weight is not None)
        for name in aligned:
            laid = handover.on_edges(named[name], True)
            named[name] = (laid if named[name].is_floating_point() else laid.round()).to(named[name].dtype)
    edges = Sorted(scope, adjacency)
    if takes_weight and weight is not None and weight is adjacency.weight:
        edges, scope.weights_used = Sorted(scope, Adjacency(adjacency.graph)), True
    elif takes_weight and (weight is not None or (matrix and not handover.unweighted)):
        dtype = handover.edge_index.dtype if weight is None else weight.dtype
        factors = functools.cache(lambda: _given_factors(handover, dtype))
        whole, edges = edges, Sorted(scope, adjacency, factors) if edges.weighted else edges
        named["edge_weight"] = Weights(edges, dtype, factors, whole) if scope.kernels else factors()
    edges.matrix = matrix
    return edges


def _is_on_edges(name: str, value: Any, handover: Handover) -> bool:
    """Where there are as many edges as nodes, only the argument's name can tell."""
    if (
        name == "edge_weight"
        or "index" in name
        or not isinstance(value, Tensor)
        or value.shape[:1] != (handover.listed,)
    ):
        return False
    graph = handover.adjacency.graph
    return handover.listed not in (graph.num_sources, graph.num_targets) or any(word in name for word in _EDGE_WORDS)


def _counts(handover: Any) -> Tensor:
    """How often the caller listed each of the handed-over edges."""
    return handover.on_edges(torch.ones(handover.listed, device=handover.edge_index.device), False)


def _has_repeats(handover: Handover, scope: Scope) -> bool:
    return Edges(scope, handover.edge_index).kept("repeats", lambda: bool((_counts(handover) > 1).any()))


def _repeats_apart(scope: Scope, handover: Any, named: dict[str, Any], aligned: list[str], passed: bool) -> Edges:
    """The caller's edges and then the candidates. The hand-over merges repeats, whose types or features may differ."""
    merged, listed, counts = Sorted(scope, handover.adjacency), handover.edge_index, _counts(handover)
    weight = torch.ones_like(counts) if merged.weight is None else merged.weight
    own, new, sources = (
        (counts > 0).nonzero()[:, 0],
        (counts == 0).nonzero()[:, 0],
        handover.adjacency.graph.num_sources,
    )
    keys, order = (merged.index[1, own] * sources + merged.index[0, own]).sort()
    place = own[order[torch.searchsorted(keys, listed[1].long() * sources + listed[0])]]
    given = weight.new_ones(len(place)) if handover.edge_weight is None else handover.edge_weight.detach()
    total = handover.on_edges(given, False)[place]
    share = (1 if passed else given) / total.masked_fill(total == 0, 1)
    for name in aligned:
        named[name] = torch.cat([named[name], named[name].new_zeros(len(new), *named[name].shape[1:])])
    if passed:
        named["edge_weight"] = torch.cat([given, given.new_ones(len(new))])
    return Edges(scope, torch.cat([listed, merged.index[:, new]], 1), torch.cat([weight[place] * share, weight[new]]))


def _is_alias(weight: Tensor, given: Tensor | None) -> bool:
    """Reentrant checkpoints detach their inputs."""
    return weight is given or (given is not None and type(weight) is Tensor and weight.is_set_to(given))


def _given_factors(handover: Handover, dtype: torch.dtype) -> Tensor:
    """The caller's weights for the handed-over edges: the mean of repeats, and 1 for a candidate."""
    graph, given = handover.adjacency.graph, handover.edge_weight
    if given is None or handover.unweighted or handover.adjacency.weight is None:
        return torch.ones(graph.num_edges, dtype=dtype, device=graph.device)
    given = given.detach()
    if handover.on_edges is not None:
        given = handover.on_edges(given, False) / _counts(handover).clamp(min=1)
    return given.masked_fill(given == 0, 1).to(dtype)
