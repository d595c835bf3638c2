"""The `forward` of a few of PyG's layers, written for the kernels.

Recording would serve these layers too. It cannot reorder a product and an aggregation, or merge a loop over the edge
types, and its Python takes as long as the kernels do on a small graph. Each function returns None for what it leaves
to recording.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from graphadv.memo import Memo
from graphadv.swap.ends import Ends
from graphadv.swap.helpers import gcn_norm
from graphadv.swap.lazy import Lazy, is_dense
from graphadv.swap.linear import added, hop_and_project, is_plain, project
from graphadv.swap.messages import Message
from graphadv.swap.route import Route
from graphadv.swap.views import child_view
from graphadv.torch_private import has_hooks
from graphadv_kernels import TypedEdges, aggregate_messages

Hop = Callable[[Tensor], Tensor]
_FIRST_CACHE = 32 << 10  # bytes


def shortcut(layer: Any, forward: Callable[..., Any], named: dict[str, Any]) -> Tensor | None:
    if (function := _FORWARDS.get(forward)) is None or not isinstance(ends := named.get("edge_index"), Ends):
        return None
    aggregation, x = layer.aggr_module, named.get("x")
    sent, root = x if type(x) is tuple and function in _BIPARTITE else (x, x)
    if type(aggregation) not in (pyg.SumAggregation, pyg.MeanAggregation) or has_hooks(aggregation):
        return None
    if not _is_float_matrix(sent) or not (root is None or _is_float_matrix(root)) or layer.node_dim not in (0, -2):
        return None
    edges, into = ends.edges, int(layer.flow == "source_to_target")
    size = sent.shape[0], None if root is None else root.shape[0]
    stated = named.get("size") or edges.hint
    misfit = any(None not in pair and pair[0] != pair[1] for pair in zip(size, stated, strict=True))
    if misfit or (into == 0 and root is not sent):
        return None
    targets = next(count for count in (size[1], stated[1], size[0]) if count is not None)
    edges.scope.weights_used |= edges.weighted
    return function(layer, Route(edges, into, targets, type(aggregation) is pyg.MeanAggregation), sent, root, named)


def _is_float_matrix(x: Any) -> bool:
    return is_dense(x) and x.dim() == 2 and x.is_floating_point()


def _hop(route: Route, sources: int, weight: Tensor | None) -> Hop:
    if (weight := route.edges.values if weight is None else weight) is None:
        return route.hop(sources, [])
    return route.hop(sources, [weight if isinstance(weight, Message) else Message.of(route.edges, weight.view(-1))])


def _normalised(layer: Any, route: Route, x: Tensor, named: dict[str, Any]) -> Hop:
    options, weight = vars(layer), named.get("edge_weight")
    if options.get("normalize", True):
        loops, improved = options.get("add_self_loops", False), options.get("improved", False)
        ends, weight = gcn_norm(named["edge_index"], weight, route.targets, improved, loops, layer.flow, x.dtype)
        route = Route(ends.edges, route.into, route.targets, route.mean)
    return _hop(route, route.targets, weight)


def _gcn(layer: Any, route: Route, x: Tensor, root: Any, named: dict[str, Any]) -> Tensor:
    hop, lin, backend = _normalised(layer, route, x, named), layer.lin, route.edges.scope.backend
    commutes = is_plain(lin) and lin.bias is None
    return added(hop_and_project(hop, lin, x, backend) if commutes else hop(lin(x)), layer.bias)


def _light(layer: Any, route: Route, x: Tensor, root: Any, named: dict[str, Any]) -> Tensor:
    return _normalised(layer, route, x, named)(x)


def _gcn2(layer: Any, route: Route, x: Tensor, root: Any, named: dict[str, Any]) -> Tensor | None:
    if layer.weight2 is not None or named["x_0"].dtype != x.dtype:
        return None
    x = torch.lerp(_light(layer, route, x, root, named), named["x_0"][: route.targets], layer.alpha)
    return torch.addmm(x, x, layer.weight1, beta=1 - layer.beta, alpha=layer.beta)


def _appnp(layer: Any, route: Route, x: Tensor, root: Tensor, named: dict[str, Any]) -> Tensor | None:
    if layer.training and layer.dropout > 0:
        return None
    hop = _normalised(layer, route, x, named)
    for _ in range(layer.K):
        x = torch.lerp(hop(x), root, layer.alpha)
    return x


def _simplified(layer: Any, route: Route, x: Tensor, root: Any, named: dict[str, Any]) -> Tensor:
    """SGConv and SSGConv. With `cached=True` the hops are kept, unless they are less work than comparing `x`."""
    edges, weight = route.edges, named.get("edge_weight")

    def hops(x: Tensor, *compared: Any) -> Tensor:
        hop = _normalised(layer, route, x, named)
        mean = layer.alpha * x if isinstance(layer, pyg.SSGConv) else None
        for _ in range(layer.K):
            x = hop(x)
            mean = None if mean is None else mean.add_(x, alpha=(1 - layer.alpha) / layer.K)
        return x if mean is None else mean

    inputs = [x] if weight is None else [x, weight]
    keeps = layer.cached and not edges.weighted and layer.K * edges.count * layer.out_channels > x.numel()
    if not keeps or edges.scope.static or any(isinstance(each, Lazy) or each.requires_grad for each in inputs):
        return hop_and_project(hops, layer.lin, x, edges.scope.backend)
    options = layer.K, layer.add_self_loops, layer.flow, getattr(layer, "alpha", None)
    return project(layer.lin, edges.kept(("hops", id(layer)), Memo)(hops, x, weight, options), edges.scope.backend)


def _sage(layer: Any, route: Route, x: Tensor, root: Tensor | None, named: dict[str, Any]) -> Tensor:
    backend = route.edges.scope.backend
    x = project(layer.lin, x, backend).relu() if layer.project else x
    out = hop_and_project(_hop(route, x.shape[0], None), layer.lin_l, x, backend)
    if layer.root_weight and root is not None:
        out = _joined(out, layer.lin_r, root, backend)
    return F.normalize(out, dim=-1) if layer.normalize else out


def _graph_conv(layer: Any, route: Route, x: Tensor, root: Tensor | None, named: dict[str, Any]) -> Tensor:
    backend = route.edges.scope.backend
    out = hop_and_project(_hop(route, x.shape[0], named.get("edge_weight")), layer.lin_rel, x, backend)
    return out if root is None else _joined(out, layer.lin_root, root, backend)


def _joined(out: Tensor, lin: Any, root: Tensor, backend: str) -> Tensor:
    """A hook may keep a module's output, so only our own product is added to in place."""
    return added(project(lin, root, backend), out) if is_plain(lin) else out + lin(root)


def _gin(layer: Any, route: Route, x: Tensor, root: Tensor | None, named: dict[str, Any]) -> Tensor | None:
    edges = route.edges
    if isinstance(layer, pyg.GINEConv):
        attr: Any = named.get("edge_attr")
        if not _is_float_matrix(attr) or (layer.lin is None and attr.shape[1] != x.shape[1]):
            return None
        sent, basis, lin = x, None, layer.lin
        if lin is not None and is_plain(lin) and lin.weight.nbytes <= _FIRST_CACHE:  # then the kernel takes the product
            sent, basis = x if lin.bias is None else x + lin.bias, lin.weight.t()
        elif lin is not None:
            attr = project(lin, attr, edges.scope.backend)
        out = route.averaged(aggregate_messages(route.graph(x), sent, attr, None, "relu", edges.weight, basis=basis))
    elif root is x and not route.mean and edges.values is None:  # the root's term is a loop
        own, root = (1 + layer.eps).expand(route.targets), None
        out = edges.adjacency((route.targets, route.targets), route.into).aggregate(x, None, own)
    else:
        out = _hop(route, x.shape[0], None)(x)
    return child_view(layer.nn, edges.scope)(out if root is None else torch.addcmul(out, 1 + layer.eps, root))


def _relational(layer: Any, route: Route, x: Tensor, root: Tensor | None, named: dict[str, Any]) -> Tensor | None:
    types, weight = named.get("edge_type"), layer.weight
    if layer.num_blocks is not None or root is None or types is None or x.itemsize < 4:
        return None
    if layer.num_bases is not None:
        weight = (layer.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
    graph = copy.copy(route.graph(x))  # what is kept for a graph must not keep it alive
    memo = route.edges.kept(("types", route.into, graph.num_sources, graph.num_targets), Memo)
    typed = memo(partial(TypedEdges, graph), types, layer.num_relations)
    out = typed.transform(x, weight, route.edges.weight, route.mean)
    return added(added(out, None if layer.root is None else root @ layer.root), layer.bias)


_BIPARTITE = (_sage, _graph_conv, _gin, _relational)
_FORWARDS: dict[Any, Callable[..., Tensor | None]] = {
    pyg.APPNP.forward: _appnp,
    pyg.FastRGCNConv.forward: _relational,
    pyg.GCN2Conv.forward: _gcn2,
    pyg.GCNConv.forward: _gcn,
    pyg.GINConv.forward: _gin,
    pyg.GINEConv.forward: _gin,
    pyg.GraphConv.forward: _graph_conv,
    pyg.LGConv.forward: _light,
    pyg.RGCNConv.forward: _relational,
    pyg.SAGEConv.forward: _sage,
    pyg.SGConv.forward: _simplified,
    pyg.SSGConv.forward: _simplified,
}
