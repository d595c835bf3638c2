"""Time and memory of full-batch training against the size of the graph."""

import argparse
import json
import time
from dataclasses import replace
from importlib import import_module
from typing import Any

from bench.speed.measure import Row, in_new_process, markdown, peaks, reset_peak, seconds, status_gib
from graphadv.data.synthetic import planted_graph
from graphadv.settings import Settings
from graphadv.train import prepare, train_fast
from graphadv.training.footprint import Size, block_size, evaluation_bytes, training_bytes
from graphadv_kernels import Graph

# (nodes, undirected edges). The multiples of arxiv's edges keep products' mean degree.
SIZES = {f"{times}x": (round(times * 1_157_799 / 25.27), times * 1_157_799) for times in (1, 10, 50)}
SIZES["products"] = 2_449_029, 61_859_140


def generated(nodes: int, pairs: int) -> Any:
    return planted_graph(nodes, 2 * pairs / nodes, features=100, classes=47, skew=1.0)


def measure(name: str, **settings: Any) -> Row:
    """Adversarial epochs of the vote model, in a process of its own."""
    data = generated(*SIZES[name])
    Graph(data.edge_index[:, :9], data.num_nodes)
    loaded = reset_peak()  # the generator's temporaries do not count
    sort = seconds(lambda: Graph(data.edge_index, data.num_nodes))
    start = time.perf_counter()
    run = prepare(data, None, Settings(batch_size=None, warmup=0, epochs=2, progress=False, device="cpu", **settings))
    ready, times = (time.perf_counter() - start, [seconds(lambda e=epoch: run.epoch(e)) for epoch in range(2)])  # type: ignore[misc]
    peak = status_gib("VmHWM")
    return {
        "graph": name,
        "edges": f"{data.num_edges:,}",
        "hidden": run.settings.hidden,
        "Graph, s": sort,
        "set-up, s": ready,
        "epoch, s": times[-1],
        "ns for each edge": 1e9 * times[-1] / data.num_edges,
        "peak GiB": peak,
        "added GiB": peak - loaded,
        "estimate": training_bytes(Size.of(run.loader.dataset, run.settings), run.settings) / 2**30,
    }


def default_call(name: str, limit: float | None, **settings: Any) -> Row:
    """`train_fast` from start to end. After `limit` seconds it is stopped as by Ctrl-C, and still gives its result."""
    data, ends = generated(*SIZES[name]), []

    def note(record: dict[str, float]) -> None:
        ends.append(time.perf_counter() - start)
        if limit is not None and ends[-1] > limit:
            raise KeyboardInterrupt

    reset_peak()
    start = time.perf_counter()
    result = train_fast(data, callback=note, progress=False, **settings)
    used = result.settings
    return {
        "graph": name,
        "model": used["model"],
        "batch": used["batch_size"] or "full",
        "epochs": f"{len(ends)} of {used['epochs']}",
        "to the first's end, s": ends[0],
        "the last, s": ends[-1] - ends[-2] if len(ends) > 1 else None,
        "best epoch": result.best_epoch,
        "to its end, s": ends[result.best_epoch],
        "whole call, s": time.perf_counter() - start,
        **peaks(),
        "test": result.metrics["test"],
    }


def papers_estimate() -> list[Row]:
    """What the memory planner says of ogbn-papers100M, for a 3 × 256 GraphSAGE. Nothing is run."""
    size = Size(nodes=111_059_956, edges=1_615_685_872, features=128, outputs=172)
    settings = Settings(model="sage", hidden=256, layers=3, lam=1.0, candidates=1.0, precision="bf16")
    parts = {
        "full batch": training_bytes(size, settings),
        "a block of 1,024 nodes, on each GPU": training_bytes(block_size(size, settings, 1024), settings),
        "edge_index and the sorted graph, on the host for each rank": 16 * size.edges
        + evaluation_bytes(replace(size, nodes=0), settings),
        "the same with exact evaluation, for each of 4 ranks": 16 * size.edges + evaluation_bytes(size, settings, 4),
        "memory-mapped features, shared by the ranks": 4 * size.nodes * size.features,
    }
    return [{"part": name, "estimated GiB": needed / 2**30} for name, needed in parts.items()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["1x", "10x", "50x", "products"])
    parser.add_argument("--settings", type=json.loads, default={}, help='for train_fast, such as {"hidden": 128}')
    parser.add_argument("--default", action="store_true", help="the whole default call, on a GPU if there is one")
    parser.add_argument("--limit", type=float, help="with --default, the seconds after which no new epoch starts")
    parser.add_argument("--papers", action="store_true", help="print the estimate for ogbn-papers100M instead")
    options = parser.parse_args()
    rows, scale = papers_estimate() if options.papers else [], import_module("bench.scale")
    for name in () if options.papers else options.sizes:
        call = (scale.default_call, name, options.limit) if options.default else (scale.measure, name)
        rows.append(in_new_process(*call, **options.settings))
    print(markdown(rows))


if __name__ == "__main__":
    main()
