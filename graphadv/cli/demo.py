"""`graphadv demo`: adversarial beside plain training, on a generated graph."""

from argparse import Namespace
from typing import Any

from graphadv import evaluate, train_fast
from graphadv.data.synthetic import planted_graph

_RUNS: dict[str, dict[str, Any]] = {
    "plain GCN": {"model": "gcn", "lam": 0},
    "default model, plain": {"lam": 0},
    "default model, adversarial": {},
}


def run(options: Namespace) -> None:
    data, rows = planted_graph(3000, signal=0.3), []
    print(f"A generated graph: {data.num_nodes:,} nodes, {data.num_edges // 2:,} edges, 5 classes.")
    for name, settings in _RUNS.items():
        report = evaluate(train_fast(data, **settings).model, data, ["dice"], [0.25, 0.5])
        rows.append(f"{name:<28}" + "".join(f"{row['accuracy']:>12.3f}" for row in report.rows))
    print(f"\n{'test accuracy':<28}{'clean':>12}{'25% DICE':>12}{'50% DICE':>12}", *rows, sep="\n")
    print("\nDICE rewires that share of the edges, from within the classes to between them.")
