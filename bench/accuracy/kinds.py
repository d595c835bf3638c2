"""Clean scores on each kind of graph: the default call against tuned peers, and the named models against PyG's."""

from collections.abc import Callable
from itertools import chain, product
from typing import Any

import torch

from bench.accuracy.contenders import Options, graph, stock_model, trained
from bench.accuracy.runs import Runs, mean, spread
from bench.speed.measure import Row
from graphadv.tasks.metrics import LOWER_IS_BETTER

SEEDS = 3
KINDS = ["Cora", "CiteSeer", "PubMed", "polblogs", "squirrel_filtered 10%", "minesweeper 10%"]
KINDS += ["Cora 60%", "CiteSeer 60%", "polblogs 60%", "squirrel_filtered", "minesweeper"]
KINDS += ["Cora multi-label", "Cora 60% multi-label", "Cora 10% regression", "Cora 60% regression"]
LARGE = ["amazon_computers", "coauthor_physics", "github", "tolokers 10%"]
LARGE += ["PubMed 60%", "amazon_computers 60%", "coauthor_physics 60%", "github 60%", "tolokers"]

_PLAIN = [{"weight_decay": decay, "dropout": rate} for decay, rate in ((0.0, 0.2), (5e-4, 0.5), (5e-3, 0.8))]
PEERS = {"GCN": _PLAIN, "MLP": _PLAIN, "residual": [{"layers": 3, "dropout": 0.5}, {"layers": 6, "dropout": 0.2}]}
_PATIENCE = 50  # epochs without a better validation score, after which a peer stops


@torch.no_grad()
def calibration_error(model: Any, data: Any, bins: int = 15) -> float:
    """On the test nodes."""
    confidence, predicted = model(data.x, data.edge_index).cpu()[data.test_mask].softmax(1).max(1)
    gap = confidence - (predicted == data.y[data.test_mask]).float()
    return float(gap.new_zeros(bins + 1).index_add_(0, (confidence * bins).long(), gap).abs().sum() / len(gap))


def default_call(name: str, seed: int) -> dict[str, Any]:
    data = graph(name)
    result = trained("defaults", {}, data, seed)
    chosen = result.settings["model"] + ", undirected" * result.settings["undirected"]
    found = result.metrics | {"metric": result.metric, "model": chosen}
    if not data.y.is_floating_point():
        found["error"] = calibration_error(result.model, data)
    return found


def _patience(sign: int) -> Callable[[dict[str, float]], None]:
    scores: list[float] = []

    def callback(record: dict[str, float]) -> None:
        scores.append(sign * record["valid"])
        if len(scores) - scores.index(max(scores)) > _PATIENCE:
            raise KeyboardInterrupt  # the run keeps its best epoch

    return callback


def peer(method: str, options: Options, name: str, seed: int) -> dict[str, float]:
    sign = -1 if name.endswith("regression") else 1
    metrics = trained(method, options, graph(name), seed, callback=_patience(sign)).metrics
    return metrics | {"merit": sign * metrics["valid"]}


def _lead(ours: list[dict[str, Any]], peers: list[list[dict[str, float]]]) -> str:
    """In points, over the best of the peers."""
    sign = -1 if ours[0].get("metric") in LOWER_IS_BETTER else 1
    first, *others = (sign * float(mean(each, "test")) for each in (ours, *peers))
    return f"{100 * (first - max(others)):+.1f}"


def _row(name: str, ours: list[dict[str, Any]], peers: dict[str, list[dict[str, float]]]) -> Row:
    return (
        {"graph": name, "metric": ours[0]["metric"]}
        | {method: spread(found, "test") for method, found in peers.items()}
        | {"defaults": spread(ours, "test"), "lead": _lead(ours, list(peers.values()))}
        | {"chosen": " or ".join(sorted({run["model"] for run in ours}))}
        | {"calibration error": mean(ours, "error") if "error" in ours[0] else ""}
    )


def kinds(runs: Runs, names: list[str] = KINDS) -> list[Row]:
    """Each peer takes the options that validate best on the first seed."""
    trials = {(name, m): [(peer, m, options, name, 0) for options in PEERS[m]] for name in names for m in PEERS}
    runs(chain(*trials.values()))
    best = {cell: max(jobs, key=lambda job: runs([job])[0]["merit"])[:-1] for cell, jobs in trials.items()}
    peers = runs.grid(lambda name, m, seed: (*best[name, m], seed), names, PEERS, SEEDS)
    ours = runs.grid(lambda name, _, seed: (default_call, name, seed), names, ["defaults"], SEEDS)
    return [_row(name, ours[name, "defaults"], {m: peers[name, m] for m in PEERS}) for name in names]


def named_model(model: str, stock: bool, name: str, seed: int) -> dict[str, float]:
    """PyG's model is trained plainly, with the same weight decay."""
    data = graph(name)
    options = {"model": stock_model(model, data, seed), "lam": 0} if stock else {"model": model}
    return trained("defaults", options, data, seed).metrics


def named_models(runs: Runs) -> list[Row]:
    cases = list(product(("Cora", "minesweeper", "amazon_computers 60%"), ("gcn", "sage", "gat", "gin")))
    found = runs.grid(
        lambda case, stock, seed: (named_model, case[1], stock, case[0], seed), cases, (False, True), SEEDS
    )
    return [
        {"graph": case[0], "model": case[1], "PyG's": spread(found[case, True], "test")}
        | {"ours": spread(found[case, False], "test"), "lead": _lead(found[case, False], [found[case, True]])}
        for case in cases
    ]
