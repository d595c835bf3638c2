"""`evaluate`: a model's score on one graph's nodes, against the budget of attacks on its edges."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.attacks.pairs import Edges
from graphadv.attacks.report import Robustness
from graphadv.attacks.scored import scored_nodes
from graphadv.attacks.victim import Victim
from graphadv.data.checks import check_inputs
from graphadv.data.dataset import Dataset
from graphadv.data.edge_data import as_weights, for_model
from graphadv.data.reading import edges_of, fields_of, read, tensor
from graphadv.edges import both_ways
from graphadv.nn.base import Model
from graphadv.nn.wrapper import Wrapper
from graphadv.registry import ATTACKS, part
from graphadv.settings import Settings
from graphadv.torch_private import frozen, twin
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
    fold: int | None = None,
    seed: int = 0,
) -> Robustness:
    """Score `nodes` on the clean graph, under each attack at each budget, and on each of `graphs`.

    `attacks` are among "random", "dice", "lure", "prbcd" and "grbcd"; `attack_options` go to PyG's last two.
    Your own attack is a function of a `Victim` and a number of flips, and returns the pairs to flip.
    A budget is a share of the graph's edges or, with `local_budget`, of the scored nodes' edges.
    `graphs` maps names to attacked graphs: an `edge_index`, a `Data`, a SciPy matrix or its `.npz`.
    `nodes` is "train", "valid", "test", or ids. Without `split`, `task`, `metric` and `fold`, a
    model from `train_fast` is scored as it was there. The model is left as it is.
    """
    attacks = [attacks] if isinstance(attacks, str) or callable(attacks) else list(attacks)
    if unknown := [name for name in attacks if not callable(name) and name not in ATTACKS]:
        raise ValueError(f"attacks must be among {tuple(ATTACKS)}, or your own functions, not {unknown[0]!r}")
    if wrong := [share for share in budgets if not 0 <= share <= 10]:
        raise ValueError(f"budgets are shares of the edges from 0 to 10, such as 0.05, not {wrong[0]}")
    if new_edge_weight is not None and not 0 < new_edge_weight < float("inf"):
        raise ValueError(f"new_edge_weight must be a number above 0, not {new_edge_weight}")
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, such as result.model, not {type(model).__name__}")
    wrapped = model if isinstance(model, Model) else Wrapper(twin(model, own_parameters=False), accelerate=False)
    record = wrapped.record or {}
    if not isinstance(nodes, str):
        split, nodes = {"test": nodes}, "test"
    named = split is not None or fold not in (None, record.get("fold"))
    same_task = task in (None, record.get("task"))
    task, metric = task or record.get("task"), metric or (record.get("metric") if same_task else None)
    settings = Settings(task=task, metric=metric, fold=record.get("fold", 0) if fold is None else fold, seed=seed)
    dataset = read(data, split, settings, training=False, classes=record.get("classes") if same_task else None)
    if dataset.graph_level:
        raise ValueError("evaluate attacks one graph with labelled nodes, but data holds many graphs")
    scored = scored_nodes(dataset, nodes, None if named else record)
    dataset = _as_trained(wrapped, dataset)
    if wrapped is not model:
        wrapped = Wrapper(wrapped.module, record.get("undirected", False))  # type: ignore[arg-type]

    with own_random_state(next(model.parameters(), scored).device, seed), torch.no_grad(), ExitStack() as stack:
        victim = Victim(wrapped, dataset, scored, dict(attack_options or {}), new_edge_weight)
        stack.enter_context(frozen(wrapped))
        pairs, edges = victim.pairs, float(len(victim.pairs.keys))
        if local_budget:
            edges = float(torch.isin(pairs.ends_of(pairs.keys), victim.scored).sum()) / 2
        rows = [("clean", 0.0, 0, victim.score(victim.edges))]
        if (
            not named
            and not dataset.split
            and nodes == "test"
            and abs(record.get("test", rows[0][3]) - rows[0][3]) > 1e-6
        ):
            raise ValueError("the model's file does not hold its split, and data has none; pass nodes= or split=")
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


def _as_trained(model: Model, dataset: Dataset) -> Dataset:
    """The edge data that the model was trained with. One from the user's own loop gets what its code reads."""
    module = getattr(model, "module", None)
    if dataset.edge_attr is not None:
        dataset = for_model(dataset, not model.attr_is_weight and model.reads_edge_attr(dataset, module))
    if (
        isinstance(model, Wrapper)
        and not model.record
        and dataset.edge_weight is not None
        and not model.uses(dataset, 2)
    ):
        warnings.warn("the edges' weights are not used, as model does not read them", stacklevel=3)
        dataset = replace(dataset, edge_weight=None)
    return dataset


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
    if victim.edges.edge_attr is None:
        weight = as_weights(edges.edge_attr) if edges.edge_weight is None else edges.edge_weight
        edges = Edges(edges.edge_index, weight)
    elif edges.edge_attr is None:
        raise ValueError(f"graphs[{name!r}] has no edge_attr, which the data has; pass it as a Data")
    check_inputs(None, *edges[1:])
    edge_index, weight, attr = (None if t is None else t.to(victim.y.device) for t in edges)
    checked = Graph(edge_index, nodes)  # type: ignore[arg-type]
    if victim.model.undirected:
        checked, weight, attr = both_ways(checked, weight, attr)
    return Edges(checked.edge_index(), weight, attr)
