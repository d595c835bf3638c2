"""Training against the peers: an arxiv epoch, and whole runs."""

import itertools
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch_geometric.nn as pyg
from torch_geometric.loader import DataLoader

import graphadv
from bench.peers.algorithm import StockTrainer
from bench.peers.csr import CsrGCN
from bench.peers.models import DenseTrainer, StockDefault, StockGIN
from bench.speed.graphs import graph, molecules, tiny
from bench.speed.measure import Job, Row, assert_same, interleaved, milliseconds, ratio
from graphadv.adversary import edges
from graphadv.settings import Settings
from graphadv.train import Trainer, prepare


def recipe() -> dict[str, Any]:
    """A 3 × 256 GCN with K = 3 and no candidates, on the features as they are."""
    model = {"model": "gcn", "hidden": 7 if tiny() else 256, "layers": 3, "standardise": False}
    return model | {"steps": 3, "eps": 0.5, "candidates": 0}


def started(data: Any, split: Any = None, **settings: Any) -> Trainer:
    """A run whose epochs are all alike, however many are taken. It is set up as too short for trials of models."""
    alike = {"warmup": 0, "ramp": False, "schedule": "constant", "epochs": 1, "progress": False}
    return prepare(data, split, Settings.of(alike | settings))


def epochs_of(run: Trainer) -> Job:
    """Each call is the next epoch of `train_fast`, with its validation."""
    count = itertools.count()
    return lambda: run.epoch(next(count))


def _peers(data: Any, run: Trainer, names: tuple[str, ...]) -> dict[str, StockTrainer]:
    """Each starts from our weights, and has to give our output on a weighted graph."""
    layers: Any = run.model.layers
    widths = [layers[0].weight.shape[1], *(len(layer.weight) for layer in layers)]
    weight, peers = torch.rand_like(data.edge_index[0], dtype=torch.float32), {}
    with torch.no_grad():
        expected = run.model.eval()(data.x, data.edge_index, weight)
    run.model.train()
    for name, bf16 in itertools.product(names, (False, True)):
        if name == "CSR":
            model: Any = CsrGCN(widths, 0.5, data.edge_index, data.num_nodes).to(data.x.device)
            theirs = model.layers
        else:
            model = pyg.GCN(widths[0], widths[1], 3, widths[-1], dropout=0.5).to(data.x.device)
            theirs = [conv.lin for conv in model.convs]
        with torch.no_grad():
            for own, other in zip(layers, theirs, strict=True):
                other.weight.copy_(own.weight)
                if other.bias is not None:
                    other.bias.zero_()
            if not bf16 and name != "PyG compiled":
                assert_same([model.eval()(data.x, data.edge_index, weight)], [expected], 1e-4)
        if name == "PyG compiled":
            torch._dynamo.config.recompile_limit = 256  # past the limit, layers would run eagerly
            model.compile(backend="eager" if tiny() else "inductor")
        peers[f"{name}, {'bf16' if bf16 else 'fp32'}"] = StockTrainer(model, 3, 0.5, False, bf16=bf16)
    return peers


def arxiv_epoch(device: str, names: tuple[str, ...] = ("CSR",)) -> list[Row]:
    """Against "CSR", "PyG" or "PyG compiled". On a CPU, PyG takes minutes and gets one round."""
    slow = "CSR" not in names
    data = graph("arxiv").clone().to(device)
    runs = {"ours": started(data, **recipe(), device=device)}
    runs["ours, fp32"] = started(data, **recipe(), device=device, precision="full")
    peers = _peers(data, runs["ours"], names)
    jobs = {name: epochs_of(run) for name, run in runs.items()}
    for name, peer in peers.items():
        jobs[name] = partial(peer.epoch, data)
        if "compiled" in name or device != "cpu":
            peer.epoch(data)
        else:
            peer.clean = peer.predict(data)
    if not slow:
        jobs["CSR, fp32, plain training"] = partial(peers["CSR, fp32"].epoch, data, False)
    for name in runs:
        jobs[name]()
    times = interleaved(jobs, rounds=1 if slow and device == "cpu" else 3, warm=False)
    rows = []
    for name, spent in times.items():
        against = {} if name in runs else {f"over {ours}": ratio(spent, times[ours]) for ours in runs}
        rows.append({"epoch": name, "ms": milliseconds(spent)} | against)
    return rows


def candidate_cost(device: str) -> list[Row]:
    fresh = epochs_of(started(graph("arxiv"), **recipe() | {"candidates": 1.0}, device=device))
    draw = edges.with_candidates
    kept: list[Any] = []

    def drawn_once(*arguments: Any) -> Any:
        if not kept:
            kept.append(draw(*arguments))
        return kept[0]

    times = interleaved({"ours": fresh, "fixed": mock.patch.object(edges, "with_candidates", drawn_once)(fresh)})
    extra = f"{ratio(times['ours'], times['fixed'])[0] - 1:+.1%}"
    return [
        {"fresh candidates, ms": milliseconds(times["ours"]), "fixed, ms": milliseconds(times["fixed"]), "cost": extra}
    ]


def epoch_memory(device: str) -> list[Row]:
    """The peak of a whole process that loads a graph and calls `train_fast` for two epochs."""
    rows = []
    for case, name, settings in (
        ("arxiv, 3 × 256 GCN, K = 3", "arxiv", recipe()),
        ("pubmed, every pair, K = 3", "pubmed", {"candidates": "all", "steps": 3}),
    ):
        code = (
            "import graphadv; from bench.speed import graphs, measure; "
            f"graphadv.train_fast(graphs.graph({name!r}), **{settings!r}, epochs=2, warmup=0, device='cpu'); "
            "print(measure.status_gib('VmHWM'))"
        )
        printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        rows.append({"case": case, "peak GiB": float(printed)})
    return rows


def _versus(name: str, ours: Job, theirs: Job, rounds: int, warm: bool = True) -> Row:
    times = interleaved({"ours": ours, "peer": theirs}, rounds, warm)
    spent = {"ours, ms": milliseconds(times["ours"]), "peer, ms": milliseconds(times["peer"])}
    return {"case": name, **spent, "ratio": ratio(times["peer"], times["ours"])}


def _default_run(name: str, device: str) -> Row:
    data = graph(name).clone().to(device)
    ours = partial(graphadv.train_fast, data, progress=False, device=device, epochs=4 if tiny() else None)
    result = ours()
    used, peer = result.settings, StockDefault(result.model, data.x, data.edge_index).to(device).eval()
    with torch.no_grad():
        calibrated = result.model.output(peer(peer.encode(data.x), data.edge_index))
        assert_same([calibrated], [result.model(data.x, data.edge_index)], 1e-3)

    def theirs() -> None:
        same = {name: used[name] for name in ("eps", "lam", "weight_decay", "own_loss", "distil", "average")}
        trainer = StockTrainer(peer, used["steps"] or 1, candidates=True, **same)
        for epoch in range(used["epochs"]):
            trainer.epoch(data, epoch >= used["warmup"])

    return _versus(f"default run, {name}, against PyG layers", ours, theirs, rounds=1 + (name == "cora"), warm=False)


def _molecule_epoch(device: str, batch_size: int) -> Row:
    graphs = molecules()
    cut = len(graphs) * 4 // 5
    split = {"train": range(cut), "valid": range(cut, len(graphs) * 9 // 10)}
    run = started(graphs, split, batch_size=batch_size, device=device)
    network: Any = run.model
    peer = StockTrainer(
        StockGIN(network.config).to(device), run.settings.inner_steps, run.settings.eps, True, run.settings.lam
    )
    training = DataLoader(graphs[:cut], run.settings.batch_size, shuffle=True)
    validation = [batch.to(device) for batch in DataLoader(graphs[cut : len(graphs) * 9 // 10], 512)]

    def theirs() -> None:
        for batch in training:
            peer.update(batch.to(device), slice(None), True, batch.batch)
        for batch in validation:
            peer.predict(batch, batch.batch)

    return _versus(f"epoch, NCI1, batches of {batch_size}, against PyG layers", epochs_of(run), theirs, rounds=7)


def molecule_epochs(device: str) -> list[Row]:
    return [_molecule_epoch(device, batch_size) for batch_size in (128, 256)]


def all_pairs_epoch(device: str) -> Row:
    data = graph("cora").clone().to(device)
    run = started(data, model="gcn", candidates="all", steps=3, eps=0.5, device=device)
    peer = DenseTrainer(data, run.settings.hidden, steps=3, eps=0.5)
    return _versus("epoch with every pair, cora, against dense PyTorch", epochs_of(run), peer.epoch, rounds=5)


def whole_runs(device: str) -> list[Row]:
    return [_default_run("cora", device), _default_run("pubmed", device), all_pairs_epoch(device)]


FIRST_CALL = {
    "aggregate": (
        "import torch; from graphadv_kernels import Graph, aggregate; "
        "e, x, w = torch.randint(999, (2, 9999)), torch.randn(999, 64), torch.rand(9999); "
        "x.requires_grad_(); w.requires_grad_()",
        "aggregate(Graph(e, 999), x, w, 'sym', True).sum().backward()",
    ),
    "train_fast": (
        "from graphadv import train_fast; from graphadv.data.synthetic import planted_graph; data = planted_graph()",
        "train_fast(data, epochs=2, progress=False, device='cpu')",
    ),
}


def first_call(name: str, cache: str) -> float:
    """Seconds for the first call of a new process, after its imports, with this compile cache."""
    setup, call = FIRST_CALL[name]
    code = f"import os, time; os.environ['NUMBA_CACHE_DIR'] = {cache!r}; {setup}; "
    code += f"start = time.perf_counter(); {call}; print(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout)


def first_calls(device: str) -> list[Row]:
    rows = []
    for name in FIRST_CALL:
        with tempfile.TemporaryDirectory() as cache:
            rows.append({"first call": name, "cold, s": first_call(name, cache), "warm, s": first_call(name, cache)})
    return rows
