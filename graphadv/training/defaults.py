"""Fills in the defaults that depend on the data, and checks the settings against it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphadv.data.checks import check_finite
from graphadv.data.problem import Problem
from graphadv.ranks import Ranks
from graphadv.settings import Settings
from graphadv.training.footprint import choose_batch_size
from graphadv_kernels import Graph
from graphadv_kernels.runtime.backends import resolve_backend

_FOR_NODES = {"hidden": 64, "layers": 2, "dropout": 0.5, "batch_norm": False, "epochs": 200, "schedule": "constant"}
_FOR_GRAPHS = {"hidden": 32, "layers": 4, "dropout": 0.0, "batch_norm": True, "epochs": 60, "schedule": "cosine"}
_OFF = {"own_loss": 0.0, "distil": 0.0, "size_prior": False, "standardise": False, "average": 0.0, "ramp": False}
# Mostly for the classes of nodes. A checkpoint keeps a copy, and its run goes on with that.
RECIPE: dict[str, Any] = {
    "model": "gpr",
    "most_lam": 0.6,
    "most_offset": 16.0,  # for bf16, whatever the model
    "settings": {
        "eps": 0.9,
        "dropout": 0.5,
        "own_loss": 0.5,
        "distil": 1.0,
        "ramp": True,
        "size_prior": True,
        "standardise": True,
        "average": 0.95,
    },
    # Dense features get no dropout, so an MLP that is pressed as hard just learns the nodes by heart.
    "if_dense": {"eps": 0.5, "dropout": 0.35, "own_loss": 0.4, "distil": 0.0, "ramp": False},
    "if_many_labels": {"dropout": 0.35},
    "blueprint": {"vote_size": 4.0, "vote_dropout": 0.25},
}
_GPR = ("gpr", "gated")
_ROWS = 512  # that the offset is measured on
_MANY_LABELS = 100  # for each class
_BF16_FROM = 1 << 22  # nodes × hidden; below this, activations stay in the cache in any type
_CANDIDATES_OF_A_NODE = 16


def resolve(given: Settings, problem: Problem, device: torch.device, ranks: Ranks, recipe: dict[str, Any]) -> Settings:
    """The settings with no None or "auto" left that the data decides."""
    defaults: dict[str, Any] = {"weight_decay": 0.0, "lam": 1.0 if given.loss == "contrastive" else 0.3}
    if not problem.graph_level and given.loss != "contrastive":
        # With labels on under a twentieth of the nodes, the model's own guesses would outvote them.
        labels, enough = len(problem.labelled("train")), problem.nodes / 20
        defaults = {"weight_decay": min(1 / max(labels, enough, 1), 5e-3), "lam": min(max(labels / enough, 0.3), 1.0)}
    edges = max(problem.edge_index.shape[1] * (1 + given.undirected), 1)
    defaults["candidates"] = min(_CANDIDATES_OF_A_NODE * problem.nodes / edges, 1.0)
    defaults |= _FOR_GRAPHS if problem.graph_level else _FOR_NODES
    defaults["warmup"] = 0 if given.loss == "contrastive" else (given.epochs or defaults["epochs"]) // 4
    if problem.task is not None:
        defaults |= {"task": problem.task.kind, "metric": problem.task.metric}
    model = _default_model(given, problem, recipe["model"]) if given.model == "auto" else given.model
    defaults |= _OFF | {"eps": 0.5}
    if model in _GPR and not problem.graph_level:
        defaults["dropout"] = 0.3  # with more, a node leans on its neighbours, whom an attacker picks
    if model in _GPR and classifies_nodes(problem, given):
        defaults |= recipe["settings"] | {"lam": min(defaults["lam"], recipe["most_lam"])}
        defaults["distil"] *= min(labels / enough, 1.0)
        if problem.task is not None and labels >= _MANY_LABELS * problem.task.outputs:
            defaults |= recipe["if_many_labels"]
        if problem.x is None:
            defaults["standardise"] = False
        elif not problem.sparse:
            defaults |= recipe["if_dense"]
        if given.batch_norm:  # its running statistics are those of the latest weights
            defaults["average"] = 0.0
    chosen = {name: value for name, value in defaults.items() if getattr(given, name) is None}
    resolve_backend(given.backend, device)
    settings = replace(given, **chosen, model=model, device=device)
    _check(settings, problem, ranks)
    settings = replace(settings, precision=_precision(settings, problem, recipe["most_offset"]))
    return replace(settings, batch_size=choose_batch_size(problem, settings, ranks))


def classifies_nodes(problem: Problem, settings: Settings) -> bool:
    classes = problem.task is not None and problem.task.kind == "multiclass"
    return classes and not problem.graph_level and settings.loss != "contrastive"


def _default_model(given: Settings, problem: Problem, for_classes: str) -> str:
    if problem.graph_level:
        return "gin"
    if problem.x is None or given.loss == "contrastive":
        return "gcn"
    if given.candidates == "all":
        return "gpr"
    return for_classes if classifies_nodes(problem, given) else "gated"


def _check(settings: Settings, problem: Problem, ranks: Ranks) -> None:
    if settings.model == "gated" and (problem.x is None or problem.graph_level):
        raise ValueError("model='gated' is for one graph whose nodes have features x; use model='gpr'")
    for name in ("own_loss", "distil", "size_prior", "standardise"):
        if getattr(settings, name) and not (settings.model in _GPR and classifies_nodes(problem, settings)):
            raise ValueError(f"{name} is for model='gpr' or 'gated', trained on one class for each node")
    if settings.standardise and problem.x is None:
        raise ValueError("standardise needs features x")
    if settings.candidates == "all" and settings.model in ("gat", "gated"):
        raise ValueError(f"candidates='all' cannot serve model={settings.model!r}, which rescales each edge")
    if settings.loader is not None and (problem.graph_level or settings.inductive or ranks.size > 1):
        raise ValueError("loader is for the nodes of one graph, in one process, without inductive=True")
    if isinstance(settings.eps, Tensor):
        check_finite("eps", settings.eps, least=0)
        if settings.eps.shape != problem.edge_index.shape[1:]:
            edges = problem.edge_index.shape[1]
            raise ValueError(
                f"eps must have one value for each of {edges} edges, not shape {tuple(settings.eps.shape)}"
            )
        if settings.undirected:
            raise ValueError("eps for each edge needs the reverse edges in the data, not undirected=True")
    if settings.inductive and not problem.graph_level:
        Graph(problem.edge_index, problem.nodes)  # names a bad id before it is used as an index


def _precision(settings: Settings, problem: Problem, most_offset: float) -> str:
    device, double = settings.device, dtype_of(problem) == torch.float64
    if settings.precision == "bf16" and double:
        raise ValueError("precision='bf16' does not apply to fp64 features")
    if settings.precision != "auto":
        return settings.precision
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    large = not problem.graph_level and problem.nodes * settings.hidden >= _BF16_FROM
    # Against an unsharpened target, the whole signal is the perturbation's effect, which rounding hides.
    sharpened = settings.temperature < 1 and settings.task != "regression" and settings.loss != "contrastive"
    fine = sharpened or settings.lam == 0
    suited = native and large and fine and not double and isinstance(settings.model, str)
    return "bf16" if suited and _offset(problem) <= most_offset else "full"


def _offset(problem: Problem) -> float:
    """How many of its standard deviations a column lies from zero, at most. bf16 would round them away."""
    if problem.sparse or (x := problem.compact()) is None:
        return 0.0
    spread, mean = torch.std_mean(x[:: max(len(x) // _ROWS, 1)].float(), 0, correction=0)
    return float(torch.where(spread > 0, mean.abs() / spread, 0).max())


def dtype_of(problem: Problem) -> torch.dtype:
    return torch.float64 if problem.x is not None and problem.x.dtype == torch.float64 else torch.float32
