"""The default call: on rare classes, and under edits of features and edges."""

import torch

from bench.accuracy.contenders import Options, graph, trained, tuned
from bench.accuracy.robustness import CITATIONS, attacked, on_hidden_part
from bench.accuracy.runs import Runs, mean, paired_lead
from bench.speed.measure import Row

SEEDS = 3


def rare_class(method: str, options: Options, poison: float, seed: int) -> dict[str, float]:
    """Each seed takes another class of Cora against the rest."""
    from sklearn.metrics import average_precision_score, f1_score

    data = graph("cora").clone()
    data.y = (data.y == seed).long()
    data.edge_index = attacked("cora", "meta", poison) if poison else data.edge_index
    with torch.no_grad():
        out = trained(method, options, data, seed).model(data.x, data.edge_index)[data.test_mask].diff()[:, 0]
    y = data.y[data.test_mask]
    return {"F1": float(f1_score(y, out > 0)), "average precision": float(average_precision_score(y, out))}


def rare_classes(runs: Runs) -> list[Row]:
    best: dict[str, Options] = {"GCN": tuned(runs, ["cora"], ["GCN"])["cora", "GCN"], "defaults": {}}
    found = runs.grid(lambda poison, m, seed: (rare_class, m, best[m], poison, seed), (0, 0.25), best, 7)
    return [
        {"Metattack": f"{poison:.0%}", "model": m} | {name: mean(each, name) for name in each[0]}
        for (poison, m), each in found.items()
    ]


def edited(method: str, options: Options, name: str, seed: int) -> dict[str, float]:
    report = on_hidden_part(method, options, name, seed)(["features", "search"], [0.25], edits=[5])
    return dict(zip(("none", "5 features", "search 25%"), (row["accuracy"] for row in report.rows), strict=True))


def edits(runs: Runs) -> list[Row]:
    best, rows = tuned(runs, CITATIONS, ["GCN"]), []
    for name in CITATIONS:
        columns = {"GCN": ("GCN", best[name, "GCN"]), "defaults": ("defaults", {})}
        if name != "pubmed":
            columns["eps=0.9"] = "defaults", {"eps": 0.9, "model": "gpr"}
        if name == "cora":
            columns["residual"] = "defaults", {"model": "residual"}
        parts = SEEDS if name == "pubmed" else 8
        found = {title: runs((edited, *each, name, s) for s in range(parts)) for title, each in columns.items()}
        for case in found["GCN"][0]:
            lead = paired_lead(found["defaults"], found["GCN"], case)
            means = {t: mean(found[t], case) if t in found else "" for t in ("GCN", "defaults", "eps=0.9", "residual")}
            rows.append({"graph": name, "attack": case} | means | {"defaults over GCN": lead})
    return rows
