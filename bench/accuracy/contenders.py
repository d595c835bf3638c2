"""The columns of the robustness tables: how each is trained, and tuned on validation data."""

import statistics
from functools import cache
from typing import Any

import torch
import torch_geometric.nn as pyg

import graphadv
from bench import datasets
from bench.accuracy import baselines
from bench.accuracy.runs import Runs
from graphadv.settings import Settings
from graphadv.train import prepare
from graphadv.training.devices import choose_device, own_random_state

Options = dict[str, Any]
_PLAIN_GRID = [{"weight_decay": decay, "dropout": rate} for decay in (5e-5, 5e-4, 5e-3) for rate in (0.5, 0.8)]
_RESIDUAL = {"model": "residual", "lam": 0, "standardise": True}  # a residual GraphSAGE, trained plainly
_DEFENCES = {"GCN-Jaccard": baselines.JaccardGCN, "GCN-SVD": baselines.SvdGCN, "GNNGuard": baselines.GNNGuard}
_PYG = {"gcn": pyg.GCN, "sage": pyg.GraphSAGE, "gat": pyg.GAT, "gin": pyg.GIN}

# name: (fixed settings, choices to tune). Those built on a GCN start from the tuned GCN's settings.
CONTENDERS: dict[str, tuple[Options, list[Options]]] = {
    "GCN": ({"model": "gcn", "lam": 0}, _PLAIN_GRID),
    "GCN-Jaccard": ({"lam": 0}, [{"threshold": t} for t in (0.01, 0.03, 0.1)]),
    "GCN-SVD": ({"lam": 0}, [{"rank": k} for k in (15, 50, 100)]),
    "GNNGuard": ({"lam": 0}, [{"threshold": t} for t in (0.01, 0.1)]),
    "GraphDefense": ({"model": "gcn", "cap": False, "warmup": 100}, [{"eps": e} for e in (0.1, 0.5)]),
    "FLAG": (
        {"model": "gcn", "attack": "flag", "warmup": 0, "epochs": 100},
        [{"feature_eps": e} for e in (1e-4, 1e-3)],
    ),
    "MLP": ({"model": "mlp", "lam": 0}, _PLAIN_GRID),
    "noise control": ({"attack": "noise"}, [{}]),
    "literal GCN": (dict(graphadv.PAPER), [{"eps": e} for e in (0.1, 0.5)]),
    "defaults": ({}, [{}]),
}


@cache
def graph(name: str) -> Any:
    return datasets.prognn("pubmed", nettack=True) if name == "pubmed-nettack" else datasets.node_task(name)


def stock_model(kind: str, data: Any, seed: int) -> Any:
    """PyG's model with the width, depth, heads and dropout of the built-in one."""
    torch.manual_seed(seed)
    heads = {"heads": 4} if kind == "gat" else {}
    return _PYG[kind](data.num_features, 64, 2, int(data.y.max()) + 1, 0.5, **heads)


def trained(method: str, options: Options, data: Any, seed: int, **protocol: Any) -> Any:
    settings = (
        (_RESIDUAL if method == "residual" else CONTENDERS[method][0])
        | options
        | protocol
        | {"seed": seed, "progress": False}
    )
    if method not in ("defaults", "noise control"):  # as they are published
        settings = {"standardise": False, "calibrate": False} | settings
    device = choose_device("cpu" if method in _DEFENCES else None)
    with own_random_state(device, seed):
        if method in _DEFENCES:
            own = {name: settings.pop(name) for name in ("threshold", "rank") if name in settings}
            sizes = data.num_features, int(data.y.max()) + 1, settings["dropout"]
            settings["model"] = _DEFENCES[method](*sizes, **own)
        run = prepare(data, settings.pop("split", None), Settings.of(settings | {"device": device}))
        if method == "GraphDefense":
            run.objective = baselines.GraphDefense(run.model, run.average.model, run.settings)
        return run.train()


def validate(method: str, options: Options, name: str) -> dict[str, float]:
    """A defence is also scored on the 25% Metattack graph, or tuning would switch it off."""
    data = graph(name)
    result = trained(method, options, data, seed=100)
    if method in ("GCN", "MLP"):
        return {"valid": result.metrics["valid"]}
    report = graphadv.evaluate(
        result.model, data, [], graphs={"meta": datasets.attacked(name, "meta", 0.25)}, nodes="valid"
    )
    return {"valid": statistics.mean(row["accuracy"] for row in report.rows)}


def tuned(runs: Runs, names: list[str], methods: list[str]) -> dict[tuple[str, str], Options]:
    """The best options of each method on each graph."""
    best: dict[tuple[str, str], Options] = {}
    for stage in ({"GCN", "MLP"}, set(methods) - {"GCN", "MLP"}):
        choices = {}
        for name, method in ((name, method) for name in names for method in sorted(stage)):
            grid = CONTENDERS[method][1]
            start = best.get((name, "GCN"), {}) if len(grid) > 1 else {}
            choices[name, method] = [(validate, method, start | options, name) for options in grid]
        runs(job for jobs in choices.values() if len(jobs) > 1 for job in jobs)
        for cell, jobs in choices.items():
            scores = [result["valid"] for result in runs(jobs)] if len(jobs) > 1 else [0.0]
            best[cell] = jobs[scores.index(max(scores))][2]
    return best
