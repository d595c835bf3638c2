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
from graphadv.swap.lazy import mapped
from graphadv.swap.messages import Ends, Weights
from graphadv.swap.views import is_edge_index
from graphadv_kernels import Adjacency, Graph

_EDGE_WORDS = ("edge", "attr", "weight", "norm", "pseudo")


def is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def stand_ins(layer: Any, scope: Scope, named: dict[str, Any], weight: Tensor | None, takes_weight: bool) -> Any:
    """`weight` is an `edge_weight` that the stock layer does not take. If it does, that is among the `named`."""
    named, given = dict(named), named.get("edge_weight") if takes_weight else None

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
        if (changed := mapped(functools.partial(convert, name), named[name])) is not named[name]:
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
        nodes = adjacency.graph.num_sources, adjacency.graph.num_targets
        for name, value in named.items():
            if name in (own, "edge_weight") or not isinstance(value, Tensor) or value.shape[:1] != (handover.listed,):
                continue
            if is_edge_index(value) and "index" in name:
                continue
            if handover.listed not in nodes or any(word in name for word in _EDGE_WORDS):
                laid = handover.on_edges(value, True)
                named[name] = (laid if value.is_floating_point() else laid.round()).to(value.dtype)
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
        given = handover.on_edges(given, False) / handover.on_edges(torch.ones_like(given), False).clamp(min=1)
    return given.masked_fill(given == 0, 1).to(dtype)
