"""Prints the tables of docs/results.md. Finished runs are kept, so the command can be resumed."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.accuracy import arxiv, defaults, kinds, methods, mini_batches, precision, robustness
from bench.accuracy.runs import Runs
from bench.speed.measure import Row, markdown

TABLES: dict[str, Callable[[Runs], list[Row]]] = {
    "kinds": kinds.kinds,
    "large-kinds": partial(kinds.kinds, names=kinds.LARGE),
    "arxiv": arxiv.table,
    "named-models": kinds.named_models,
    "rare-classes": defaults.rare_classes,
    "edits": defaults.edits,
    "cora": robustness.cora_table,
    "pubmed": robustness.pubmed_table,
    "poisoning": robustness.poisoning,
    "prbcd": robustness.prbcd,
    "leads": robustness.leads,
    "own-models": robustness.own_models,
    "node-methods": methods.on_nodes,
    "graph-methods": methods.on_graphs,
    "variants": methods.variants,
    "mini-batches": mini_batches.table,
    "precision": precision.table,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("build/accuracy"), help="delete it after changing the code")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"unknown table {unknown.pop()!r}")
    runs = Runs(options.out / "runs.jsonl", options.workers)
    for name in options.tables or TABLES:
        table = markdown(TABLES[name](runs))
        (options.out / f"{name}.md").write_text(table + "\n")
        print(f"\n## {name}\n\n{table}", flush=True)
        if name == "prbcd":
            robustness.plot(runs, options.out / "robustness.png")


if __name__ == "__main__":
    main()
