"""The damage that each attack of `evaluate` does, and the time and the memory of the default `evaluate`."""

import argparse
import statistics
import time
from typing import Any

import torch

import graphadv
from bench import datasets
from bench.scale import SIZES, generated
from bench.speed.measure import Row, markdown, reset_peak, status_gib

MODELS: dict[str, dict[str, Any]] = {"GCN": {"model": "gcn", "lam": 0, "hidden": 64}, "defaults": {}}
BRIEF: dict[str, Any] = {"lam": 0, "hidden": 64, "epochs": 30, "lr": 0.02, "average": 0}  # takes seconds on arxiv


def _scores(name: str, settings: dict[str, Any], seed: int, options: argparse.Namespace) -> list[Row]:
    """On a citation graph, a tenth of the nodes is hidden in training and then attacked, as in `bench.accuracy`."""
    data, split, search = datasets.node_task(name), None, {"epochs": options.epochs or 40}
    if name == "arxiv":
        settings = {"model": "gpr"} | settings | BRIEF
    else:
        test = data.test_mask.nonzero()[:, 0]
        parts = test[torch.randperm(len(test), generator=torch.Generator().manual_seed(0))].tensor_split(8)
        split = {"train": data.train_mask, "valid": data.val_mask, "test": parts[seed % 8]}
        settings, search = settings | {"inductive": True}, search | {"block_size": 30_000 * (1 + (name == "pubmed"))}
    model = graphadv.train_fast(data, split=split, seed=seed, progress=False, **settings).model
    budgets = options.budgets or ([0.05] if name == "arxiv" else [0.1, 0.25])
    return graphadv.evaluate(
        model, data, options.attacks, budgets, split=split, local_budget=name != "arxiv", attack_options=search,
        metric="accuracy", seed=seed,
    ).rows  # fmt: skip


def damage(options: argparse.Namespace) -> list[Row]:
    table: dict[tuple[str, str, float], Row] = {}
    for name, model in ((name, model) for name in options.graphs for model in options.models):
        runs = [_scores(name, MODELS[model], seed, options) for seed in range(options.seeds)]
        clean, *means = (f"{statistics.mean(r['accuracy'] for r in rows):.3f}" for rows in zip(*runs, strict=True))
        for row, mean in zip(runs[0][1:], means, strict=True):
            start = {"graph": name, "model": model, "budget": f"{row['budget']:.0%}", "clean": clean}
            table.setdefault((name, model, row["budget"]), start)[row["attack"]] = mean
    return list(table.values())


def _timed(data: Any, epochs: int, options: argparse.Namespace) -> list[Row]:
    """It uses only what every release has, so another checkout on the path can be timed with it."""
    model = graphadv.train_fast(data, model="gpr", progress=False, **BRIEF | {"epochs": epochs}).model
    given: dict[str, Any] = {"budgets": options.budgets} if options.budgets else {}
    given["attack_options"] = {name: n for name in ("epochs", "rounds") if (n := getattr(options, name))}
    loaded, start = reset_peak(), time.perf_counter()
    report = graphadv.evaluate(model, data, **given)
    taken, peak = time.perf_counter() - start, status_gib("VmHWM")
    print(report, end="\n\n")
    return [{"edges": f"{data.num_edges:,}", "evaluate, s": taken, "loaded GiB": loaded, "peak GiB": peak}]


def speed(options: argparse.Namespace) -> list[Row]:
    return _timed(datasets.node_task("arxiv"), BRIEF["epochs"], options)


def scale(options: argparse.Namespace) -> list[Row]:
    """On a generated graph of products' mean degree. The peak includes the data."""
    return _timed(generated(*SIZES[options.size]), 8, options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.attacks", description=__doc__)
    parser.add_argument("table", choices=["damage", "speed", "scale"])
    parser.add_argument("--graphs", nargs="+", default=["cora", "citeseer"], help="also pubmed and arxiv")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--attacks", nargs="+", default=["prbcd", "grbcd", "lure", "search", "inject"])
    parser.add_argument("--budgets", nargs="+", type=float)
    parser.add_argument("--epochs", type=int, help="steps of PyG's attacks; by default 40 for damage")
    parser.add_argument("--rounds", type=int, help="of the search, for speed and scale")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--size", choices=SIZES, default="products", help="for scale")
    options = parser.parse_args()
    print(markdown({"damage": damage, "speed": speed, "scale": scale}[options.table](options)))


if __name__ == "__main__":
    main()
