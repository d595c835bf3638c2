"""`evaluate`: a model's score on one graph's nodes, against the budget of attacks on its edges."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.attacks.pairs import Edges
from graphadv.attacks.report import Robustness
from graphadv.attacks.victim import Victim
from graphadv.data.checks import check_inputs
from graphadv.data.reading import edges_of, fields_of, read, tensor
from graphadv.edges import both_ways
from graphadv.nn.base import Model
from graphadv.nn.wrapper import Wrapper
from graphadv.registry import ATTACKS, part
from graphadv.settings import Settings
from graphadv.torch_private import frozen
from graphadv.training.devices import own_random_state
from graphadv_kernels import Graph


def evaluate(
    model: nn.Module,
    data: Any,
    attacks: Sequence[Any] = ("random", "dice", "prbcd", "lure"),
    budgets: Sequence[float] = (0.05, 0.1, 0.25),
    *,
    graphs: Mapping[str, Any] | None = None,
    split: Any = None,
    nodes: str | Tensor = "test",
    local_budget: bool = False,
    attack_options: Mapping[str, Any] | None = None,
    new_edge_weight: float | None = None,
    task: str | None = None,
    metric: str | None = None,
    fold: int = 0,
    seed: int = 0,
) -> Robustness:
    """Score `nodes` on the clean graph, under each attack at each budget, and on each of `graphs`.

    `attacks` are among "random", "dice", "lure", "prbcd" and "grbcd"; `attack_options` go to PyG's last two.
    Your own attack is a function of a `Victim` and a number of flips, and returns the pairs to flip.
    A budget is a share of the graph's edges or, with `local_budget`, of the scored nodes' edges.
    `graphs` maps names to attacked graphs: an `edge_index`, a `Data`, a SciPy matrix or its `.npz`.
    `nodes` is "train", "valid", "test", or ids. `split`, `task`, `metric`, `fold` and `seed` read
    the data as they do in `train_fast`. Stock PyG layers are accelerated in place.
    """
    attacks = [attacks] if isinstance(attacks, str) or callable(attacks) else list(attacks)
    if unknown := [name for name in attacks if not callable(name) and name not in ATTACKS]:
        raise ValueError(f"attacks must be among {tuple(ATTACKS)}, or your own functions, not {unknown[0]!r}")
    if wrong := [share for share in budgets if not 0 <= share <= 10]:
        raise ValueError(f"budgets are shares of the edges from 0 to 10, such as 0.05, not {wrong[0]}")
    if new_edge_weight is not None and not 0 < new_edge_weight < float("inf"):
        raise ValueError(f"new_edge_weight must be a number above 0, not {new_edge_weight}")
    wrapped = model if isinstance(model, Model) else Wrapper(model)
    if not isinstance(nodes, str):
        split, nodes = {"test": nodes}, "test"
    dataset = read(data, split, Settings(task=task, metric=metric, fold=fold, seed=seed), training=False)
    if dataset.graph_level:
        raise ValueError("evaluate attacks one graph with labelled nodes, but data holds many graphs")
    if nodes not in dataset.split or not len(scored := dataset.labelled(nodes)):
        raise ValueError(f"nodes={nodes!r} selects no labelled node")

    with own_random_state(next(model.parameters(), scored).device, seed), torch.no_grad(), frozen(wrapped):
        victim = Victim(wrapped, dataset, scored, dict(attack_options or {}), new_edge_weight)
        pairs, edges = victim.pairs, float(len(victim.pairs.keys))
        if local_budget:
            edges = float(torch.isin(pairs.ends_of(pairs.keys), victim.scored).sum()) / 2
        rows = [("clean", 0.0, 0, victim.score(victim.edges))]
        for name, graph in (graphs or {}).items():
            given = _supplied(victim, name, graph)
            count = len(pairs.flips_to(given.edge_index))
            rows.append((str(name), count / max(edges, 1), count, victim.score(given)))
        for attack in attacks:
            name = attack if isinstance(attack, str) else getattr(attack, "__name__", type(attack).__name__)
            for share in budgets:
                flips = _flips(victim, name, attack if callable(attack) else part(ATTACKS[attack]), int(share * edges))
                rows.append((name, share, len(flips), victim.score(pairs.flipped(flips))))
    names = "attack", "budget", "flips", victim.task.metric
    return Robustness(victim.task.metric, [dict(zip(names, row, strict=True)) for row in rows])


def _flips(victim: Victim, name: str, attack: Any, budget: int) -> Tensor:
    if budget == 0:
        return victim.pairs.keys[:0]
    ends = Graph(attack(victim, budget), victim.pairs.nodes).edge_index().to(victim.y.device)
    if len(keys := victim.pairs.keys_of(ends[:, ends[0] != ends[1]]).unique()) > budget:
        raise ValueError(f"{name} made {len(keys)} flips with a budget of {budget}")
    return keys


def _supplied(victim: Victim, name: str, graph: Any) -> Edges:
    if isinstance(graph, str | os.PathLike):
        from scipy.sparse import load_npz

        graph = load_npz(graph)
    graph, nodes = tensor(graph), victim.pairs.nodes
    if not isinstance(graph, Tensor):
        edges = Edges(*map(fields_of(graph).get, Edges._fields))  # type: ignore[arg-type]
    elif graph.layout == torch.strided and not graph.is_floating_point():
        edges = Edges(graph)
    elif graph.shape == (nodes, nodes):
        edges = Edges(*edges_of(graph))
    else:
        raise ValueError(f"graphs[{name!r}] has shape {tuple(graph.shape)}, but the data has {nodes} nodes")
    check_inputs(None, *edges[1:])
    edge_index, weight, attr = (None if t is None else t.to(victim.y.device) for t in edges)
    checked = Graph(edge_index, nodes)  # type: ignore[arg-type]
    if victim.model.undirected:
        checked, weight, attr = both_ways(checked, weight, attr)
    return Edges(checked.edge_index(), weight, attr)
