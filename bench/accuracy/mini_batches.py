"""Neighbour sampling against full batch."""

from bench.accuracy.contenders import graph, trained
from bench.accuracy.runs import Runs, spread
from bench.speed.measure import Row

_WAYS = {"full batch": {}, "1,024 nodes, 50 epochs": {"batch_size": 1024, "epochs": 50}}


def batched(name: str, way: str, seed: int) -> dict[str, float]:
    return trained("defaults", _WAYS[way], graph(name), seed).metrics


def table(runs: Runs) -> list[Row]:
    names = ["coauthor_physics", "github"]
    found = runs.grid(lambda *case: (batched, *case), names, _WAYS, 2)
    return [{"graph": name} | {way: spread(found[name, way], "test") for way in _WAYS} for name in names]
