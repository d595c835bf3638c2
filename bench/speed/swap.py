"""`accelerate` against eager and compiled PyG: the time and the memory of a forward and a backward pass."""

import argparse
import copy
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.loader import DataLoader

import graphadv
from bench.layers import EDGE_WIDTH, HEADS, ON_KERNELS, STOCK, Inputs, mlp
from bench.speed.graphs import DEVICE, graph, molecules, tiny
from bench.speed.measure import (
    Job,
    Row,
    assert_same,
    extra_gib,
    fair_allocator,
    fastest,
    hardware,
    interleaved,
    markdown,
    ratio,
)

GRAPHS = ("cora", "molecules", "amazon_computers", "arxiv")
LAYERS = ON_KERNELS | STOCK


def _gine(inputs: int, hidden: int, layers: int, outputs: int) -> nn.Module:
    steps: list[Any] = [(nn.Linear(inputs, hidden), "x -> x")]
    for _ in range(layers):
        steps += [(pyg.GINEConv(mlp(hidden, hidden), edge_dim=EDGE_WIDTH), "x, edge_index, edge_attr -> x"), nn.ReLU()]
    return pyg.Sequential("x, edge_index, edge_attr", [*steps, nn.Linear(hidden, outputs)])


# From (inputs, hidden, layers, outputs). These read the graph's own features, and single layers drawn ones.
MODELS: dict[str, Callable[..., nn.Module]] = {
    "GCN": pyg.GCN,
    "SAGE": pyg.GraphSAGE,
    "GIN": pyg.GIN,
    "GINE": _gine,
    "GAT": lambda *sizes: pyg.GAT(*sizes[:3], HEADS * (sizes[3] // HEADS + 1), heads=HEADS),
    "SGC": lambda inputs, hidden, layers, outputs: pyg.SGConv(inputs, outputs, 2, cached=True),
}


def subject(kind: str, name: str, device: str, batch_size: int = 32) -> tuple[nn.Module, Callable[[Any], Job]]:
    """A stock model or layer, and its pass. On molecules, a job makes one on each of ten new batches."""
    torch.manual_seed(0)
    batches = list(itertools.islice(DataLoader(molecules(), batch_size), 10)) if name == "molecules" else [graph(name)]
    width = 8 if tiny() else 128 if name in GRAPHS[2:] and kind in MODELS else 64
    inputs = [Inputs.drawn(batch.edge_index.to(device), batch.num_nodes, width) for batch in batches]
    if kind in MODELS:
        stock = MODELS[kind](batches[0].num_features, width, 2 if tiny() else 3, int(batches[0].y.max()) + 1)
        inputs = [replace(given, x=batch.x.to(device)) for given, batch in zip(inputs, batches, strict=True)]
        call = LAYERS["GINEConv" if kind == "GINE" else "GCNConv"][1]
    else:
        stock, call = LAYERS[kind][0](width), LAYERS[kind][1]
        for given in inputs:  # as in a hidden layer, but a cached one comes first
            given.x.requires_grad_("cached" not in kind)

    def one_pass(model: Any, given: Inputs) -> torch.Tensor:
        model.zero_grad()
        given.x.grad = None
        out = call(model, replace(given, edge_index=given.edge_index.clone()) if name == "molecules" else given)
        out.backward(out.detach())
        return out.detach()

    return stock.to(device), lambda model: lambda: [one_pass(model, given) for given in inputs]


def accelerated_pass(kind: str, name: str, device: str) -> Job:
    stock, job = subject(kind, name, device)
    return job(graphadv.accelerate(stock))


def compared(kind: str, name: str, device: str, compiled: bool, batch_size: int) -> Row:
    stock, job = subject(kind, name, device, batch_size)
    jobs = {"ours": job(graphadv.accelerate(copy.deepcopy(stock))), "PyG": job(stock)}
    if compiled:
        torch.compiler.reset()
        jobs["PyG compiled"] = job(torch.compile(copy.deepcopy(stock), dynamic=name == "molecules"))
    large = name in GRAPHS[2:]
    ours, *theirs = (each() for each in jobs.values())
    for out in theirs:
        assert_same(ours, out, 1e-3)
    del ours, theirs, out
    times = interleaved(jobs, rounds=1 if tiny() else 3 if large else 15, warm=not large)
    row: Row = {"graph": name, "model": kind} | {f"{k} ms": 1e3 * statistics.median(t) for k, t in times.items()}
    row["speed"] = ratio(fastest(times, "PyG"), times["ours"])
    if large:
        memory = {label: extra_gib(each, device) for label, each in jobs.items()}
        row |= {"GiB": memory.pop("ours"), "PyG GiB": min(memory.values())}
    return row


def comparisons(
    kinds: Sequence[str], graphs: Sequence[str], device: str, compiled: bool, batch_size: int = 32
) -> Iterator[Row]:
    fair_allocator()
    warnings.filterwarnings("ignore", ".* runs as stock PyG")
    return (compared(kind, name, device, compiled, batch_size) for name, kind in itertools.product(graphs, kinds))


def accelerated(device: str) -> list[Row]:
    """PyG's ready-made models. Only molecules have edge features, and only whole graphs can be cached."""
    whole = comparisons(["GCN", "SAGE", "GIN", "GAT", "SGC"], GRAPHS[:1] + GRAPHS[2:], device, not tiny())
    return [*whole, *comparisons(["GCN", "SAGE", "GIN", "GINE", "GAT"], ["molecules"], device, not tiny())]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.speed.swap", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(MODELS | LAYERS)}; by default the layers on kernels")
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=GRAPHS[2:])
    parser.add_argument("--eager", action="store_true", help="leave out compiled PyG, which is slow to compile")
    parser.add_argument("--batch-size", type=int, default=32, help="of molecules")
    parser.add_argument("--device", default=DEVICE)
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(MODELS | LAYERS):
        parser.error(f"unknown model or layer {unknown.pop()!r}")
    print(hardware(options.device))
    ratios: list[float] = []
    kinds = options.kinds or list(ON_KERNELS)
    for row in comparisons(kinds, options.graphs, options.device, not options.eager, options.batch_size):
        print("\n".join(markdown([row]).splitlines()[2 if ratios else 0 :]), flush=True)
        ratios.append(row["speed"][0])
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    main()
