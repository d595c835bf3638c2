"""The time and the memory of the default `evaluate`."""

import argparse
import time
from typing import Any

import graphadv
from bench import datasets
from bench.scale import SIZES, generated
from bench.speed.measure import Row, markdown, peaks, reset_peak

BRIEF: dict[str, Any] = {"lam": 0, "hidden": 64, "epochs": 30, "lr": 0.02, "average": 0}  # takes seconds on arxiv


def _timed(data: Any, epochs: int, options: argparse.Namespace) -> list[Row]:
    model = graphadv.train_fast(data, model="gpr", progress=False, **BRIEF | {"epochs": epochs}).model
    given: dict[str, Any] = {"budgets": options.budgets} if options.budgets else {}
    given["attacks"] = options.attacks
    given["attack_options"] = {"rounds": options.rounds} if options.rounds else {}
    loaded, start = reset_peak(), time.perf_counter()
    report = graphadv.evaluate(model, data, **given)
    taken = time.perf_counter() - start
    print(report, end="\n\n")
    return [{"edges": f"{data.num_edges:,}", "evaluate, s": taken, "loaded GiB": loaded} | peaks()]


def speed(options: argparse.Namespace) -> list[Row]:
    return _timed(datasets.node_task("arxiv"), BRIEF["epochs"], options)


def scale(options: argparse.Namespace) -> list[Row]:
    """On a generated graph of products' mean degree. The peak includes the data."""
    return _timed(generated(*SIZES[options.size]), 8, options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.attacks", description=__doc__)
    parser.add_argument("table", choices=["speed", "scale"])
    parser.add_argument("--attacks", nargs="+")
    parser.add_argument("--budgets", nargs="+", type=float)
    parser.add_argument("--rounds", type=int, help="of the search")
    parser.add_argument("--size", choices=SIZES, default="products", help="for scale")
    options = parser.parse_args()
    print(markdown({"speed": speed, "scale": scale}[options.table](options)))


if __name__ == "__main__":
    main()
