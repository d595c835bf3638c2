"""Neighbour sampling against full batch."""

from typing import Any

import graphadv
from bench.accuracy.contenders import graph
from bench.accuracy.robustness import clean
from bench.accuracy.runs import Runs, spread
from bench.speed.measure import Row


def sampled(name: str, seed: int) -> dict[str, float]:
    return graphadv.train_fast(graph(name), batch_size=1024, epochs=50, seed=seed, progress=False).metrics


def table(runs: Runs) -> list[Row]:
    names = ["coauthor_physics", "github"]
    jobs: dict[str, Any] = {
        "full batch": lambda n, s: (clean, "defaults", {}, n, s),
        "1,024 nodes, 50 epochs": lambda n, s: (sampled, n, s),
    }
    found = runs.grid(lambda name, kind, seed: jobs[kind](name, seed), names, jobs, 2)
    return [{"graph": name} | {kind: spread(found[name, kind], "test") for kind in jobs} for name in names]
