"""The graphs that speed is measured on."""

import os
from functools import cache
from typing import Any

import torch
from torch_geometric.utils import coalesce

from graphadv.data.synthetic import planted_graph

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# A generated graph of about the same size stands in wherever the real data is not at hand.
_SIZES: dict[str, dict[str, Any]] = {
    "cora": {"nodes": 2485, "degree": 4, "features": 1433, "classes": 7},
    "pubmed": {"nodes": 19717, "degree": 4.5, "features": 500, "classes": 3},
    "coauthor_physics": {"nodes": 34493, "degree": 14, "features": 512, "classes": 5},
    "amazon_computers": {"nodes": 13752, "degree": 36, "features": 767, "classes": 10},
    "tolokers": {"nodes": 11758, "degree": 88, "features": 10, "classes": 2},
    "arxiv": {"nodes": 169343, "degree": 13.7, "features": 128, "classes": 40, "skew": 1.0},
    "even": {"nodes": 80_000, "degree": 12},
    "skewed": {"nodes": 80_000, "degree": 12, "skew": 2.0},
}


def tiny() -> bool:
    """GRAPHADV_BENCH_TINY=1 shrinks everything, to show that the benchmarks still run."""
    return os.environ.get("GRAPHADV_BENCH_TINY") == "1"


def real_data() -> bool:
    return not tiny() and os.path.isdir(os.environ.get("GRAPHADV_DATA", ""))


@cache
def graph(name: str) -> Any:
    """Undirected, without loops or repeats, and sorted by target, which suits the peers best."""
    if real_data() and name not in ("even", "skewed"):
        from bench.datasets import node_task

        data = node_task(name)
    else:
        data = planted_graph(
            **_SIZES[name] | ({"nodes": 200, "degree": 4, "features": 7, "classes": 3} if tiny() else {})
        )
    data.edge_index = coalesce(data.edge_index, sort_by_row=False)
    return data


@cache
def molecules() -> list[Any]:
    if real_data():
        from bench.datasets import graph_task

        return list(graph_task("NCI1"))
    from torch_geometric.data import Data

    drawn = [planted_graph(20 + seed % 20, 2.2, 37, 2, seed=seed) for seed in range(40 if tiny() else 4110)]
    return [Data(x=g.x, edge_index=coalesce(g.edge_index), y=g.y[:1]) for g in drawn]
