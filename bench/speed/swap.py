"""`accelerate` against stock PyG: a forward and a backward pass of its ready-made models."""

import copy
import itertools
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch_geometric.loader import DataLoader

import graphadv
from bench.speed.graphs import graph, molecules, tiny
from bench.speed.measure import Job, Row, assert_same, extra_gib, interleaved, milliseconds, ratio

MODELS = {"GCN": pyg.GCN, "SAGE": pyg.GraphSAGE, "GIN": pyg.GIN, "GAT": pyg.GAT}
GRAPHS = ("cora", "molecules", "amazon_computers", "arxiv")


def passes(kind: str, name: str, device: str) -> tuple[Job, Job]:
    """The stock and the accelerated pass. On molecules, a call makes one on each of ten new batches of 32."""
    batches = list(itertools.islice(DataLoader(molecules(), 32), 10)) if name == "molecules" else [graph(name)]
    batches = [batch.clone().to(device) for batch in batches]
    hidden, layers = (8, 2) if tiny() else (64, 3) if name in ("cora", "molecules") else (128, 3)
    options = {"heads": 4} if kind == "GAT" else {}
    outputs = 4 * (int(batches[0].y.max()) // 4 + 1) if kind == "GAT" else int(batches[0].y.max()) + 1
    stock = MODELS[kind](batches[0].num_features, hidden, layers, outputs, **options).to(device)

    def one_pass(model: Any, batch: Any) -> torch.Tensor:
        model.zero_grad()
        out = model(batch.x, batch.edge_index.clone() if name == "molecules" else batch.edge_index)
        out.square().mean().backward()
        return out.detach()

    def job(model: Any) -> Job:
        return lambda: [one_pass(model, batch) for batch in batches]

    return job(stock), job(graphadv.accelerate(copy.deepcopy(stock)))


def accelerated(device: str) -> list[Row]:
    rows = []
    for name, kind in itertools.product(GRAPHS, MODELS):
        large, memory = name in GRAPHS[2:], {}
        passes(kind, name, device)[1]()  # compiles, and is gone with its buffers before memory is measured
        stock, ours = passes(kind, name, device)
        found: list[Any] = []
        for label, job in (("GiB", ours), ("stock GiB", stock)):
            memory[label] = extra_gib(lambda job=job, found=found: found.append(job()), device)  # type: ignore[misc]
        assert_same(*found, 1e-3)  # type: ignore[call-arg]
        times = interleaved({"ours": ours, "stock": stock}, rounds=2 if large else 25, warm=not large)
        speed = {"ms": milliseconds(times["ours"]), "against stock": ratio(times["stock"], times["ours"])}
        rows.append({"graph": name, "model": kind} | speed | (memory if large else {}))
    return rows
