"""ogbn-arxiv's edges as OGB ships them, with generated features: clean and under each edge attack."""

import graphadv
from bench.accuracy.contenders import Options, graph, trained
from bench.accuracy.kinds import calibration_error
from bench.accuracy.runs import Runs, mean
from bench.speed.measure import Row

_OGB_GCN = {"layers": 3, "hidden": 256, "batch_norm": True, "weight_decay": 0.0, "undirected": True, "epochs": 500}
_COLUMNS: dict[str, tuple[str, Options]] = {
    "defaults": ("defaults", {}),
    "OGB's GCN": ("GCN", _OGB_GCN),
    "MLP": ("MLP", {"weight_decay": 0.0, "dropout": 0.2}),
}
SEEDS = 1


def on_arxiv(method: str, options: Options, seed: int) -> dict[str, float]:
    """With OGB's split, whose test nodes are in the training graph. The budget is 5% of all edges."""
    data = graph("arxiv-directed")
    model, attacks = trained(method, options, data, seed).model, ["prbcd", "grbcd", "lure", "search", "inject"]
    search = {"epochs": 25, "block_size": 1_000_000}
    report = graphadv.evaluate(model, data, attacks, [0.05], attack_options=search, seed=seed, progress=False)
    scores = {row["attack"]: row["accuracy"] for row in report.rows}
    return scores | {"calibration error": calibration_error(model, data)}


def table(runs: Runs) -> list[Row]:
    found = runs.grid(lambda column, _, seed: (on_arxiv, *_COLUMNS[column], seed), _COLUMNS, [0], SEEDS)
    return [{"model": column} | {case: mean(each, case) for case in each[0]} for (column, _), each in found.items()]
