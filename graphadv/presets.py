"""The defaults, as a table. A row applies if the run has all of its traits, and later rows win."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch

from graphadv.data.checks import check_eps
from graphadv.data.dataset import Dataset
from graphadv.loaders.base import pick
from graphadv.registry import MODELS, part
from graphadv.settings import Settings
from graphadv.training.devices import gains_from_bf16
from graphadv.training.footprint import choose_batch_size
from graphadv.training.ranks import Ranks
from graphadv_kernels.runtime.backends import resolve_backend

MANY_FEATURES = 256  # above so many, as with words or embeddings, no single one is needed
_BF16_FROM = 1 << 22  # nodes × hidden; below this, activations stay in the cache in any type
_BF16_OFFSET = 16.0  # standard deviations that a column may lie from zero before bf16 rounds it away


class Run(NamedTuple):
    """What formulas may depend on."""

    nodes: int
    edges: int
    labels: int  # for training
    epochs: int

    @property
    def supervision(self) -> float:
        """The training labels over a twentieth of the nodes. Below 1, the model's own guesses would outvote them."""
        return self.labels / (self.nodes / 20)


class Formula(NamedTuple):
    text: str
    value: Callable[[Run], Any]


PRESETS: dict[str, dict[str, Any]] = {
    "any": {
        **{"eps": 0.5, "lam": 0.3, "weight_decay": 0.0, "average": 0.0, "ramp": False, "undirected": False},
        "detach": True,
        "candidates": Formula("1, but at most 16 for each node", lambda run: min(16 * run.nodes / run.edges, 1.0)),
        "warmup": Formula("a quarter of the epochs", lambda run: run.epochs // 4),
    },
    "built-in model": {"standardise": True, "calibrate": True},
    "graphs": dict(model="gin", hidden=32, layers=4, dropout=0.0, batch_norm=True, epochs=60, schedule="cosine"),
    "nodes": dict(model="gpr", hidden=64, layers=2, dropout=0.5, batch_norm=False, epochs=200, schedule="constant"),
    "nodes, supervised": {
        "lam": Formula("supervision, within 0.3 and 1", lambda run: min(max(run.supervision, 0.3), 1.0)),
        "weight_decay": Formula(
            "1 / training labels, at most 20 / nodes and 0.005",
            lambda run: min(1 / max(run.labels, run.nodes / 20, 1), 5e-3),
        ),
    },
    "nodes, regression": {"detach": False, "lam": 0.05},
    "nodes, no features": {"model": "gcn"},
    "nodes, unsupervised": {"model": "gcn"},
    "unsupervised": {"lam": 1.0, "warmup": 0},
}  # fmt: skip
BATCH_NORM = {"batch norm": {"average": 0.0}}  # its running statistics are those of the latest weights

# With model="auto": the traits that call for a trial, what it changes, and the standard errors that it must lead by.
RACE: list[tuple[str, dict[str, Any], float]] = [
    ("nodes, supervised, one-way edges", {"undirected": True}, 0),
    ("nodes, classification", {"model": "residual"}, 2),  # so that poisoning cannot switch the votes' defence off
    ("nodes, regression", {"model": "residual"}, 0),
]


def table() -> str:
    """The rows for every model and then each model's own, in Markdown. The manual prints this."""
    owners: dict[int, list[str]] = {}
    for name, place in MODELS.items():
        owners.setdefault(id(part(place).presets), []).append(name)
    tables = {"any": PRESETS} | {", ".join(names): part(MODELS[names[0]]).presets for names in owners.values()}
    lines = ["| Model | Traits | Defaults |", "|---|---|---|"]
    for models, rows in tables.items():
        for when, row in rows.items():
            cells = (f"`{k}`: {v.text}" if isinstance(v, Formula) else f"`{k}={v!r}`" for k, v in row.items())
            lines.append(f"| {models} | {when} | {'; '.join(cells)} |".replace("'", '"'))
    return "\n".join(lines)


def traits(dataset: Dataset, given: Settings) -> set[str]:
    nodes, task = not dataset.graph_level, dataset.task
    kind = task.name if task is not None and given.supervised else None
    holds = {
        "any": True,
        "built-in model": isinstance(given.model, str),
        "nodes" if nodes else "graphs": True,
        "supervised" if given.supervised else "unsupervised": True,
        "regression" if kind == "regression" else "classification": kind is not None,
        "node classes": nodes and kind == "multiclass",
        "many labels": task is not None and len(dataset.labelled("train")) >= 100 * task.outputs,
        "skewed classes": task is not None and task.is_skewed(pick(dataset.y, dataset.labelled("train"))),
        "no features": dataset.x is None,
        "dense features": nodes and not dataset.sparse,
        "many features": dataset.x is None or dataset.x.shape[1] > MANY_FEATURES,
        "batch norm": given.batch_norm,
    }
    return {name for name, value in holds.items() if value}


def _applied(presets: dict[str, dict[str, Any]], found: set[str]) -> dict[str, Any]:
    return {k: v for when, row in presets.items() if set(when.split(", ")) <= found for k, v in row.items()}


def with_model(given: Settings, dataset: Dataset) -> Settings:
    return replace(given, model=_applied(PRESETS, traits(dataset, given))["model"]) if given.model == "auto" else given


def resolve(given: Settings, dataset: Dataset, ranks: Ranks) -> Settings:
    """The settings with no None or "auto" left that the data decides, checked against the data."""
    given, found = with_model(given, dataset), traits(dataset, given)
    defaults = _applied(PRESETS, found) | _applied(given.model_type.presets, found)
    for entry in fields(given):
        if (user := entry.metadata["only"]) and entry.name not in defaults:
            if getattr(given, entry.name):
                raise ValueError(f"{entry.name} is for {user}")
            defaults[entry.name] = entry.metadata["off"]
    if dataset.task is not None:
        defaults |= {"task": dataset.task.name, "metric": dataset.task.metric}
    edges = max(dataset.edge_index.shape[1] * (2 if given.undirected else 1), 1)
    run = Run(dataset.nodes, edges, len(dataset.labelled("train")), given.epochs or defaults["epochs"])
    chosen = {
        k: v.value(run) if isinstance(v, Formula) else v for k, v in defaults.items() if getattr(given, k) is None
    }
    settings = replace(given, **chosen)
    _check(settings, dataset, ranks)
    settings = replace(settings, precision=_precision(settings, dataset))
    return replace(settings, batch_size=choose_batch_size(dataset, settings, ranks))


def _check(settings: Settings, dataset: Dataset, ranks: Ranks) -> None:
    resolve_backend(settings.backend, settings.device)
    settings.model_type.check(dataset, settings)
    check_eps(settings.eps, dataset.edge_index.shape[1])
    if isinstance(settings.eps, torch.Tensor) and settings.undirected:
        raise ValueError("eps for each edge needs the reverse edges in the data, not undirected=True")
    if settings.loader is not None and (dataset.graph_level or settings.inductive or ranks.size > 1):
        raise ValueError("loader is for the nodes of one graph, in one process, without inductive=True")
    if settings.precision == "bf16" and dataset.dtype == torch.float64:
        raise ValueError("precision='bf16' does not apply to fp64 features")


def _precision(settings: Settings, dataset: Dataset) -> str:
    if settings.precision != "auto":
        return settings.precision
    large = not dataset.graph_level and dataset.nodes * settings.hidden >= _BF16_FROM
    # Against an unsharpened target, the whole signal is the perturbation's effect, which rounding hides.
    sharpened = settings.temperature < 1 and settings.task != "regression" and settings.supervised
    suited = large and (sharpened or settings.lam == 0) and dataset.dtype != torch.float64
    suited = suited and settings.model_type.built_in and gains_from_bf16(settings.device, settings.backend)
    return "bf16" if suited and _offset(dataset) <= _BF16_OFFSET else "full"


def _offset(dataset: Dataset) -> float:
    if dataset.sparse or (x := dataset.compact()) is None:
        return 0.0
    spread, mean = torch.std_mean(x[:: max(len(x) // 512, 1)].float(), 0, correction=0)
    return float(torch.where(spread > 0, mean.abs() / spread, 0).max())
