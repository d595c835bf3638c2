"""The parts of the method side by side, on node and graph tasks."""

from functools import cache
from typing import Any

import torch

import graphadv
from bench import datasets
from bench.accuracy.robustness import poisoned
from bench.accuracy.runs import Runs, spread
from bench.speed.measure import Row

METHODS: dict[str, dict[str, Any]] = {
    "plain": {"lam": 0},
    "random noise": {"attack": "noise"},
    "FLAG": {"attack": "flag"},
    "structure (default)": {},
    "both": {"perturb": "both"},
}
VARIANTS: dict[str, dict[str, Any]] = {
    "default: sampled pairs, uniform ε, sign steps": {},
    "ε from the degrees": {"bounds": "degree"},
    "Gumbel flips": {"attack": "gumbel"},
    "every pair": {"candidates": "all"},
    "gated": {"model": "gated"},
    "no own loss": {"own_loss": 0},
    "no distilling": {"distil": 0},
    "no ramp": {"ramp": False},
    "no average": {"average": 0},
    "GCN, sampled pairs": {"model": "gcn"},
    "contrastive, adversarial view": {"loss": "contrastive"},
    "contrastive, random view": {"loss": "contrastive", "attack": "noise"},
}
NODE_TASKS = {"cora": "accuracy", "pubmed": "accuracy"}
GRAPH_TASKS = {
    "NCI1": "accuracy",
    "PROTEINS": "accuracy",
    "ogbg-molbace": "ROC-AUC",
    "ogbg-molbbbp": "ROC-AUC",
    "ogbg-molesol": "RMSE, lower is better",
}
SEEDS = 3


@cache
def task(name: str) -> Any:
    return datasets.graph_task(name) if name in GRAPH_TASKS else datasets.node_task(name)


def fit(name: str, settings: dict[str, Any], seed: int) -> dict[str, float]:
    """TU data sets have no split, so each seed draws its own: 80% / 10% / 10%."""
    data, split = task(name), None
    if name in ("NCI1", "PROTEINS"):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
        parts = order.tensor_split([len(data) * 8 // 10, len(data) * 9 // 10])
        split = dict(zip(("train", "valid", "test"), parts, strict=True))
    result = graphadv.train_fast(data, split=split, seed=seed, progress=False, **settings)
    if name != "cora":
        return result.metrics
    report = graphadv.evaluate(result.model, data, [], graphs={"meta": datasets.attacked(name, "meta", 0.25)})
    return result.metrics | {"attacked": report.score("meta")}


def _side_by_side(runs: Runs, tasks: dict[str, str]) -> list[Row]:
    found = runs.grid(lambda name, method, seed: (fit, name, METHODS[method], seed), tasks, METHODS, SEEDS)
    return [
        {"data": f"{name} ({metric})"} | {method: spread(found[name, method], "test") for method in METHODS}
        for name, metric in tasks.items()
    ]


def on_nodes(runs: Runs) -> list[Row]:
    return _side_by_side(runs, NODE_TASKS)


def on_graphs(runs: Runs) -> list[Row]:
    return _side_by_side(runs, GRAPH_TASKS)


def variants(runs: Runs) -> list[Row]:
    found = runs.grid(lambda name, variant, seed: (fit, name, VARIANTS[variant], seed), ["cora"], VARIANTS, SEEDS)
    misled = runs.grid(lambda n, v, seed: (poisoned, "defaults", VARIANTS[v], n, 0.25, seed), ["cora"], VARIANTS, SEEDS)
    columns = {"validation": "valid", "test": "test", "test, 25% Metattack": "attacked"}
    return [
        {"cora": variant}
        | {title: spread(found["cora", variant], name) for title, name in columns.items()}
        | {"trained on that graph": spread(misled["cora", variant], "test")}
        for variant in VARIANTS
    ]
