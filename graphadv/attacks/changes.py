"""From what an attack returns, or a graph that the user supplies, to checked inputs for the victim."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.attacks.pairs import Edges
from graphadv.attacks.victim import Change, Victim
from graphadv.data.checks import check_inputs
from graphadv.data.edge_data import as_weights
from graphadv.data.reading import edges_of, fields_of, tensor
from graphadv.edges import both_ways, same_values
from graphadv_kernels import Graph


class Attacked(NamedTuple):
    edges: Edges
    x: Tensor | None = None  # None if the features are the clean ones
    flips: int = 0

    def data(self, victim: Victim) -> Any:
        """As a PyG `Data` on the CPU."""
        from torch_geometric.data import Data

        x = victim.x if self.x is None else self.x
        nodes = victim.pairs.nodes if x is None else len(x)
        fields = {"batch": victim.batch, "num_nodes": nodes, "features_changed": self.x is not None}
        return Data(x=x, **self.edges._asdict(), **fields).cpu()


def attacked(victim: Victim, name: str, attack: Any, budget: int) -> Attacked:
    """Run an attack, and count its flips. Those beyond a node's limit are dropped."""
    pairs, device = victim.pairs, victim.y.device
    change = attack(victim, budget) if budget else Change()
    ends, x = change if isinstance(change, Change) else Change(change)
    x, nodes = _features(victim, name, x)
    ends = pairs.ends_of(pairs.keys[:0]) if ends is None else Graph(ends, nodes).edge_index().to(device)
    ends = ends[:, ends[0] != ends[1]]
    source, target = ends.sort(0).values if pairs.symmetric else ends
    if len(keys := (source * nodes + target).unique()) > budget:
        raise ValueError(f"{name} made {len(keys)} flips with a budget of {budget}")
    ends = torch.stack([keys // nodes, keys % nodes])
    if victim.batch is not None and not torch.equal(*victim.batch[ends]):
        raise ValueError(f"{name} joined nodes of two graphs")
    ends = ends[:, pairs.within_limit(ends)]
    old = (ends < pairs.nodes).all(0)
    edges = pairs.flipped(pairs.keys_of(ends[:, old]))
    return Attacked(edges if old.all() else edges.joined(pairs.new_pairs(ends[:, ~old])), x, ends.shape[1])


def _features(victim: Victim, name: str, x: Tensor | None) -> tuple[Tensor | None, int]:
    """The features if they are not the clean ones, and the number of nodes."""
    clean, x = victim.x, None if x is None else x.to(victim.y.device)
    if x is None or same_values(x, clean):
        return None, victim.pairs.nodes
    if clean is None:
        raise ValueError(f"{name} has features x, but the data has none")
    if x.shape[1:] != clean.shape[1:] or len(x) < len(clean) or (victim.batch is not None and len(x) > len(clean)):
        raise ValueError(f"{name} has features of shape {tuple(x.shape)}, but the data's are {tuple(clean.shape)}")
    check_inputs(x, None, None)
    return x, len(x)


def supplied(victim: Victim, name: str, graph: Any) -> Attacked:
    if isinstance(graph, str | os.PathLike):
        from scipy.sparse import load_npz

        graph = load_npz(graph)
    graph, pairs, x, name = tensor(graph), victim.pairs, None, f"graphs[{name!r}]"
    if not isinstance(graph, Tensor):
        fields = fields_of(graph)
        edges, x = Edges(*map(fields.get, Edges._fields)), fields["x"]  # type: ignore[arg-type]
    elif graph.layout == torch.strided and not graph.is_floating_point():
        edges = Edges(graph)
    elif graph.shape == (pairs.nodes, pairs.nodes):
        edges = Edges(*edges_of(graph))
    else:
        raise ValueError(f"{name} has shape {tuple(graph.shape)}, but the data has {pairs.nodes} nodes")
    if victim.edges.edge_attr is None:
        weight = as_weights(edges.edge_attr) if edges.edge_weight is None else edges.edge_weight
        edges = Edges(edges.edge_index, weight)
    elif edges.edge_attr is None:
        raise ValueError(f"{name} has no edge_attr, which the data has; pass it as a Data")
    check_inputs(None, *edges[1:])
    x, nodes = _features(victim, name, x)
    edge_index, weight, attr = (None if t is None else t.to(victim.y.device) for t in edges)
    checked = Graph(edge_index, nodes)  # type: ignore[arg-type]
    if victim.model.undirected:
        checked, weight, attr = both_ways(checked, weight, attr)
    ends = checked.edge_index()
    old = (ends < pairs.nodes).all(0)
    added = ends[:, ~old].sort(0).values if pairs.symmetric else ends[:, ~old]
    flips = len(pairs.flips_to(ends[:, old])) + len((added[0] * nodes + added[1]).unique())
    return Attacked(Edges(ends, weight, attr), x, flips)
