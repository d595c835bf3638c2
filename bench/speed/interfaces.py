"""Every feature through its public interface, on a tiny and a large graph that nothing was tuned to."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import polars as pl
import torch
import torch_geometric.nn as pyg

import graphadv
from bench.speed.graphs import tiny
from bench.speed.measure import Job, Row, seconds
from graphadv.cli import main
from graphadv.data.synthetic import planted_graph
from graphadv.data.tables import read_for_training
from graphadv.registry import ATTACKS

SIZES = {"tiny": (60, 5), "large": (200_000, 14)}  # nodes, and edges for each
PARTS: dict[str, dict[str, Any]] = {
    "default": {},
    "plain": {"lam": 0},
    "features too": {"perturb": "both"},
    "FLAG": {"attack": "flag"},
    "degree bounds": {"bounds": "degree"},
    "Gumbel": {"attack": "gumbel"},
    "contrastive": {"loss": "contrastive"},
    "sampled": {"batch_size": 1024},
}
_SETTINGS = PARTS | {model: {"model": model} for model in ("gcn", "sage", "gin", "gat")}
_SETTINGS |= {"inductive": {"inductive": True}, "undirected": {"undirected": True}}


@cache
def _graph(size: str) -> Any:
    """Directed, weighted, unsorted, with hubs and a few repeated edges."""
    nodes, degree = SIZES["tiny" if tiny() else size]
    data = planted_graph(nodes, 2 * degree, 7 if tiny() else 50, 3 if tiny() else 12, skew=1.5, seed=7)
    data.edge_index = data.edge_index[:, : data.num_edges // 2].clone()
    data.edge_weight = torch.rand(data.num_edges, generator=torch.Generator().manual_seed(7)) + 0.5
    return data


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _train(data: Any, **settings: Any) -> Any:
    return graphadv.train_fast(data, epochs=2, warmup=0, progress=False, **settings)


def _stock(data: Any) -> Any:
    return pyg.GCN(data.num_features, 7 if tiny() else 64, 2, int(data.y.max()) + 1)


def _adversary(data: Any) -> Job:
    adversary = graphadv.Adversary(_stock(data))
    return lambda: adversary(data.x, data.edge_index, data.edge_weight).backward()


def _predict(data: Any) -> Job:
    return torch.no_grad()(partial(_train(data, device="cpu").model, data.x, data.edge_index, data.edge_weight))


def _evaluate(attack: str, data: Any) -> Job:
    options = {"epochs": 5} if attack.endswith("bcd") else {}
    return partial(graphadv.evaluate, _train(data).model, data, [attack], [0.05], attack_options=options)


def _stored(data: Any) -> Job:
    result, path = _train(data), Path(_scratch().name) / "model.npz"
    return lambda: (result.save(path), graphadv.load(path))  # type: ignore[func-returns-value]


def _tables(data: Any) -> tuple[Path, Path]:
    edges, nodes = (Path(_scratch().name) / f"{name}{data.num_edges}.csv" for name in ("edges", "nodes"))
    if not edges.exists():
        ids = "user" + pl.int_range(0, 3 * data.num_nodes, 3, eager=True).cast(pl.String)
        source, target = (ids.gather(end.numpy()) for end in data.edge_index)
        pl.DataFrame({"source": source, "target": target}).write_csv(edges)
        pl.DataFrame(data.x.numpy()).with_columns(id=ids, label=data.y.numpy()).write_csv(nodes, float_precision=3)
    return edges, nodes


def _command(name: str, data: Any) -> Job:
    (edges, nodes), out = _tables(data), Path(_scratch().name) / "run"
    inputs = [str(edges), "--nodes", str(nodes), "--overwrite"]
    commands = {
        "train": ["train", *inputs, "--out", str(out), "--epochs", "2", "--no-progress"],
        "evaluate": ["evaluate", str(out), *inputs, "--attacks", "dice", "--budgets", "0.05"],
        "predict": ["predict", str(out), *inputs, "--out", str(out / "predictions.csv")],
    }

    def run(name: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
            if main(commands[name]):
                raise RuntimeError(said.getvalue())

    if name != "train":
        run("train")
    return partial(run, name)


def _ten_million_edges(data: Any) -> Job:
    large = data.num_nodes > 1000
    return partial(read_for_training, *_tables(planted_graph(500_000, 20, 7) if large else data))


def _training(settings: dict[str, Any], data: Any) -> Job:
    return partial(_train, data, **settings)


CASES: dict[str, Callable[[Any], Job]] = {
    **{f"train_fast, {name}": partial(_training, settings) for name, settings in _SETTINGS.items()},
    "train_fast, own model": lambda data: lambda: _train(data, model=_stock(data)),
    "Adversary": _adversary,
    "result.model": _predict,
    "save and load": _stored,
    **{f"evaluate, {attack}": partial(_evaluate, attack) for attack in ATTACKS},
    **{f"graphadv {name}": partial(_command, name) for name in ("train", "evaluate", "predict")},
    "reading tables; large: 10 million edges": _ten_million_edges,
}


def job(case: str, size: str) -> Job:
    return CASES[case](_graph(size))


def table(device: str) -> list[Row]:
    """The second call of each, as the first may compile."""
    rows: list[Row] = []
    for case in CASES:
        rows.append({"call": case})
        for size in list(SIZES)[: 1 if tiny() else None]:
            (call := job(case, size))()
            rows[-1][f"{size}, s"] = seconds(call)
    return rows
