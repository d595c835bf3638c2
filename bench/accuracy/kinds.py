"""Clean scores on each kind of graph: the default call against tuned peers, and the named models against PyG's."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from bench.accuracy.contenders import Options, graph, trained
from bench.accuracy.runs import Runs, mean, spread
from bench.speed.measure import Row
from graphadv.tasks.metrics import LOWER_IS_BETTER

SEEDS = 3
_SMALL = ["Cora", "CiteSeer", "PubMed", "polblogs", "squirrel_filtered 10%", "minesweeper 10%"]
_SMALL += ["Cora 60%", "CiteSeer 60%", "polblogs 60%", "squirrel_filtered", "minesweeper"]
_SMALL += ["Cora multi-label", "Cora 60% multi-label", "Cora 10% regression", "Cora 60% regression"]
_LARGE = ["amazon_computers", "coauthor_physics", "github", "tolokers 10%"]
_LARGE += ["PubMed 60%", "amazon_computers 60%", "coauthor_physics 60%", "github 60%", "tolokers"]
KINDS = dict.fromkeys(_SMALL, SEEDS) | dict.fromkeys(_LARGE, 1)
NAMED = {"Cora": SEEDS, "minesweeper": SEEDS, "amazon_computers 60%": 1}

_PLAIN = [{"weight_decay": decay, "dropout": rate} for decay, rate in ((0.0, 0.2), (5e-4, 0.5), (5e-3, 0.8))]
PEERS = {"GCN": _PLAIN, "MLP": _PLAIN, "residual": [{"layers": 3, "dropout": 0.5}, {"layers": 6, "dropout": 0.2}]}
_PATIENCE = 50  # epochs without a better validation score, after which a peer stops
_OGB_GCN = {"layers": 3, "hidden": 256, "batch_norm": True, "dropout": 0.5, "weight_decay": 0.0, "undirected": True}
_OGB_GCN["epochs"] = 100  # of the recipe's 500
_PYG = {"gcn": pyg.GCN, "sage": pyg.GraphSAGE, "gat": pyg.GAT, "gin": pyg.GIN}


def calibration_error(logits: Tensor, y: Tensor, bins: int = 15) -> float:
    confidence, predicted = logits.softmax(1).max(1)
    gap = confidence - (predicted == y).float()
    return float(gap.new_zeros(bins + 1).index_add_(0, (confidence * bins).long(), gap).abs().sum() / len(y))


def default_call(name: str, seed: int) -> dict[str, Any]:
    data = graph(name)
    result = trained("defaults", {}, data, seed)
    chosen = result.settings["model"] + ", undirected" * result.settings["undirected"]
    found = result.metrics | {"metric": result.metric, "model": chosen}
    if not data.y.is_floating_point():
        with torch.no_grad():
            out = result.model(data.x, data.edge_index)
        found["error"] = calibration_error(out[data.test_mask], data.y[data.test_mask])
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


def _score(found: list[dict[str, float]]) -> str:
    return (spread if len(found) > 1 else mean)(found, "test")


def _lead(ours: list[dict[str, Any]], peers: list[list[dict[str, float]]]) -> str:
    """In points, over the best of the peers."""
    sign = -1 if ours[0].get("metric") in LOWER_IS_BETTER else 1
    first, *others = (sign * float(mean(each, "test")) for each in (ours, *peers))
    return f"{100 * (first - max(others)):+.1f}"


def _row(name: str, ours: list[dict[str, Any]], peers: dict[str, list[dict[str, float]]]) -> Row:
    return (
        {"graph": name, "seeds": len(ours), "metric": ours[0]["metric"]}
        | {method: _score(found) for method, found in peers.items()}
        | {"defaults": _score(ours), "lead": _lead(ours, list(peers.values()))}
        | {"chosen": " or ".join(sorted({run["model"] for run in ours}))}
        | {"calibration error": mean(ours, "error") if "error" in ours[0] else ""}
    )


def tuned_peer(runs: Runs, method: str, name: str) -> list[dict[str, float]]:
    """Each seed's results, with the options that validate best on the first."""
    merits = [found["merit"] for found in runs((peer, method, options, name, 0) for options in PEERS[method])]
    return runs((peer, method, PEERS[method][merits.index(max(merits))], name, seed) for seed in range(KINDS[name]))


def kinds(runs: Runs) -> list[Row]:
    return [
        _row(name, runs((default_call, name, s) for s in range(seeds)), {m: tuned_peer(runs, m, name) for m in PEERS})
        for name, seeds in KINDS.items()
    ]


def arxiv(runs: Runs) -> list[Row]:
    name = "arxiv-directed"
    return [_row(name, runs([(default_call, name, 0)]), {"OGB's GCN": runs([(peer, "GCN", _OGB_GCN, name, 0)])})]


def named_model(model: str, stock: bool, name: str, seed: int) -> dict[str, float]:
    """PyG's model has the same width, depth, heads, dropout and weight decay, and is trained plainly."""
    data = graph(name)
    options: Options = {"model": model}
    if stock:
        torch.manual_seed(seed)
        heads = {"heads": 4} if model == "gat" else {}
        options = {"model": _PYG[model](data.num_features, 64, 2, int(data.y.max()) + 1, 0.5, **heads), "lam": 0}
    return trained("defaults", options, data, seed).metrics


def named_models(runs: Runs) -> list[Row]:
    rows = []
    for (name, seeds), model in product(NAMED.items(), _PYG):
        ours, stock = (runs((named_model, model, each, name, s) for s in range(seeds)) for each in (False, True))
        scores = {"PyG's": _score(stock), "ours": _score(ours), "lead": _lead(ours, [stock])}
        rows.append({"graph": name, "seeds": seeds, "model": model} | scores)
    return rows
