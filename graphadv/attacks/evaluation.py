"""`evaluate`: a model's score against the budget of attacks on its graph."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from graphadv.attacks.changes import attacked, supplied
from graphadv.attacks.report import Robustness, Row, shown
from graphadv.attacks.scored import scored_nodes, seen_in_training
from graphadv.attacks.scores import constant, described
from graphadv.attacks.victim import Victim
from graphadv.data.dataset import Dataset
from graphadv.data.edge_data import for_model
from graphadv.data.reading import read
from graphadv.nn.base import Model
from graphadv.nn.wrapper import Wrapper
from graphadv.registry import ATTACKS, BY_EDITS, part
from graphadv.settings import Settings
from graphadv.torch_private import frozen, twin
from graphadv.training.devices import own_random_state


def evaluate(
    model: nn.Module,
    data: Any,
    attacks: Sequence[Any] | None = None,
    budgets: Sequence[float] = (0.05, 0.1, 0.25),
    *,
    edits: Sequence[int] = (1, 5),
    graphs: Mapping[str, Any] | None = None,
    split: Any = None,
    nodes: str | Tensor = "test",
    local_budget: bool = False,
    node_limit: int | Tensor | None = None,
    attack_options: Mapping[str, Any] | None = None,
    new_edge_weight: float | None = None,
    task: str | None = None,
    metric: str | None = None,
    fold: int | None = None,
    seed: int = 0,
    keep_graphs: bool = False,
    progress: bool = True,
) -> Robustness:
    """Score `nodes` on the clean graph, under each attack at each budget, and on each of `graphs`.

    `attacks` are names from `graphadv.registry.ATTACKS`: by default, those of "random", "dice", "lure", "search"
    and "inject" that suit the task. Your own attack is a function of a `Victim` and a number of flips, and returns
    the pairs to flip or a `Change`.
    A budget is a share of the graph's edges or, with `local_budget`, of the scored nodes' edges.
    "features" has `edits` instead: the numbers of entries of x that it changes for each scored node.
    `node_limit` is the most flips that may touch a node: one number, or one for each node.
    `graphs` maps names to attacked graphs: an `edge_index`, a `Data`, a SciPy matrix or its `.npz`.
    `nodes` is "train", "valid", "test", or ids, and in a graph-level task selects graphs. Without `split`,
    `task`, `metric` and `fold`, a model from `train_fast` is scored as it was there. The model is left as it is.
    """
    if attacks is not None:
        attacks = [attacks] if isinstance(attacks, str) or callable(attacks) else list(attacks)
    _check(model, attacks or [], budgets, edits, new_edge_weight)
    wrapped = model if isinstance(model, Model) else Wrapper(twin(model, own_parameters=False), accelerate=False)
    record = wrapped.record or {}
    if not isinstance(nodes, str):
        split, nodes = {"test": nodes}, "test"
    named = split is not None or fold not in (None, record.get("fold"))
    same_task = task in (None, record.get("task"))
    task, metric = task or record.get("task"), metric or (record.get("metric") if same_task else None)
    settings = Settings(task=task, metric=metric, fold=record.get("fold", 0) if fold is None else fold, seed=seed)
    dataset = read(data, split, settings, training=False, classes=record.get("classes") if same_task else None)
    _check_data(wrapped, dataset, node_limit)
    dataset = _as_trained(wrapped, dataset)
    if wrapped is not model:
        wrapped = Wrapper(wrapped.module, record.get("undirected", False))  # type: ignore[arg-type]

    device = next(model.parameters(), dataset.edge_index).device
    with own_random_state(device, seed), torch.no_grad(), ExitStack() as stack:
        victim_of = partial(Victim, wrapped, dataset, dict(attack_options or {}), new_edge_weight, node_limit)
        victim = victim_of(scored := scored_nodes(dataset, nodes, None if named else record, victim_of))
        stack.enter_context(frozen(wrapped))
        pairs, y, metric, kept = victim.pairs, victim.y[victim.scored], victim.task.metric, {}
        edges = float(len(pairs.keys))
        if local_budget and not dataset.graph_level:
            edges = float(torch.isin(pairs.ends_of(pairs.keys), victim.scored).sum()) / 2

        def row(name: str, budget: float, flips: int, out: Tensor) -> Row:
            start = {"attack": name, "budget": budget, "flips": flips}
            return start | described(victim.task, out[victim.scored], y, dataset.classes)

        rows = [row("clean", 0.0, 0, victim.clean)]
        references = [
            row("constant", 0.0, 0, constant(victim.task, victim.clean, y).expand(len(victim.clean), -1)),
            row("no edges", 1.0, len(pairs.keys), victim.alone),
        ]
        for name, graph in (graphs or {}).items():
            found = supplied(victim, name, graph)
            rows.append(row(str(name), found.flips / max(edges, 1), found.flips, victim.output(found.edges, found.x)))
        attacks = _suitable(victim) if attacks is None else attacks
        runs = [(attack, share) for attack in attacks for share in (edits if attack in BY_EDITS else budgets)]
        bar = stack.enter_context(tqdm(total=len(runs), unit="attack", leave=False, disable=not (progress and runs)))
        for attack, share in runs:
            name = attack if isinstance(attack, str) else getattr(attack, "__name__", type(attack).__name__)
            bar.set_description(f"{name} {shown(name, share)}")
            budget = int(share if attack in BY_EDITS else share * edges)
            found = attacked(victim, name, attack if callable(attack) else part(ATTACKS[attack]), budget)
            rows.append(row(name, share, found.flips, victim.output(found.edges, found.x)))
            if keep_graphs:
                kept[name, share] = found.data(victim)
            del found  # as large as the data
            bar.update()
    used = {
        "level": "graph" if dataset.graph_level else "node", "scored": len(scored), "task": victim.task.name,
        "seed": seed, "local_budget": local_budget, "new_edge_weight": pairs.new_weight,
        "node_limit": "for each node" if isinstance(node_limit, Tensor) else node_limit,
        "attack_options": victim.options,
    }  # fmt: skip
    return Robustness(metric, rows, references, seen_in_training(dataset, scored, record), used, kept)


def _suitable(victim: Victim) -> list[str]:
    return ["random", *["dice", "lure"] * victim.has_classes, "search", *["inject"] * (not victim.cannot_grow)]


def _check(
    model: Any, attacks: Sequence[Any], budgets: Sequence[float], edits: Sequence[int], new_edge_weight: float | None
) -> None:
    if unknown := [name for name in attacks if not callable(name) and name not in ATTACKS]:
        raise ValueError(f"attacks must be among {tuple(ATTACKS)}, or your own functions, not {unknown[0]!r}")
    if wrong := [share for share in budgets if not 0 <= share <= 10]:
        raise ValueError(f"budgets are shares of the edges from 0 to 10, such as 0.05, not {wrong[0]}")
    if wrong := [count for count in edits if not isinstance(count, Integral) or count < 0]:
        raise ValueError(f"edits are numbers of entries for each node, such as 5, not {wrong[0]}")
    if new_edge_weight is not None and not 0 < new_edge_weight < float("inf"):
        raise ValueError(f"new_edge_weight must be a number above 0, not {new_edge_weight}")
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, such as result.model, not {type(model).__name__}")


def _check_data(model: Model, dataset: Dataset, node_limit: Any) -> None:
    if model.built_in:
        dataset.check_level(model.config.graph_level)
    if isinstance(node_limit, int | Tensor):
        limit, shapes = torch.as_tensor(node_limit), [(), *[(dataset.nodes,)] * (not dataset.graph_level)]
        if limit.shape in shapes and not limit.is_floating_point() and limit.dtype != torch.bool and limit.min() >= 0:
            return
    if node_limit is not None:
        raise ValueError("node_limit must be a whole number from 0 or, in a node task, a tensor of one for each node")


def _as_trained(model: Model, dataset: Dataset) -> Dataset:
    """The edge data that the model was trained with. One from the user's own loop gets what its code reads."""
    module = getattr(model, "module", None)
    if dataset.edge_attr is not None:
        dataset = for_model(dataset, not model.attr_is_weight and model.reads_edge_attr(dataset, module))
    if not isinstance(model, Wrapper) or model.record or dataset.edge_weight is None or model.uses(dataset, 2):
        return dataset
    warnings.warn("the edges' weights are not used, as model does not read them", stacklevel=3)
    return replace(dataset, edge_weight=None)
