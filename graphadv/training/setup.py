"""Fills in the defaults that depend on the data, and builds the model, the feed and the optimiser."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphadv.data.checks import check_finite
from graphadv.data.problem import Problem
from graphadv.feeds.base import Feed, pick
from graphadv.feeds.full import FullBatch
from graphadv.feeds.graphs import GraphBatches
from graphadv.feeds.sampled import Neighbourhoods, UsersLoader
from graphadv.models import Blueprint, BuiltIn, build
from graphadv.models.builtin import DEGREE_CLASSES, is_sparse
from graphadv.models.gpr import GPR
from graphadv.models.hosted import Hosted
from graphadv.models.network import Network
from graphadv.ranks import Ranks
from graphadv.settings import Settings
from graphadv.training.footprint import choose_batch_size
from graphadv_kernels import Graph
from graphadv_kernels.runtime.backends import resolve_backend

_FOR_NODES = {"hidden": 64, "layers": 2, "dropout": 0.5, "batch_norm": False, "epochs": 200, "schedule": "constant"}
_FOR_GRAPHS = {"hidden": 32, "layers": 4, "dropout": 0.0, "batch_norm": True, "epochs": 60, "schedule": "cosine"}
_BF16_FROM = 1 << 22  # nodes × hidden; below this, activations stay in the cache in any type
_CANDIDATES_OF_A_NODE = 16
_MAX_CATEGORIES = 4096
_GATE_SAMPLE = 4096  # nodes


def resolve(given: Settings, problem: Problem, device: torch.device, ranks: Ranks) -> Settings:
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
    model = _default_model(given, problem) if given.model == "auto" else given.model
    if model in ("gated", "gpr") and not problem.graph_level:
        defaults["dropout"] = 0.3  # with more, a node leans on its neighbours, whom an attacker picks
    chosen = {name: value for name, value in defaults.items() if getattr(given, name) is None}
    resolve_backend(given.backend, device)
    settings = replace(given, **chosen, model=model, device=device)
    _check(settings, problem, ranks)
    settings = replace(settings, precision=_precision(settings, problem))
    return replace(settings, batch_size=choose_batch_size(problem, settings, ranks))


def _default_model(given: Settings, problem: Problem) -> str:
    if problem.graph_level:
        return "gin"
    if problem.x is None or given.loss == "contrastive":
        return "gcn"
    return "gpr" if given.candidates == "all" else "gated"


def _check(settings: Settings, problem: Problem, ranks: Ranks) -> None:
    if settings.model == "gated" and (problem.x is None or problem.graph_level):
        raise ValueError("model='gated' is for one graph whose nodes have features x; use model='gpr'")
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


def _precision(settings: Settings, problem: Problem) -> str:
    device, double = settings.device, _dtype(problem) == torch.float64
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
    return "bf16" if native and large and fine and not double and isinstance(settings.model, str) else "full"


def _dtype(problem: Problem) -> torch.dtype:
    return torch.float64 if problem.x is not None and problem.x.dtype == torch.float64 else torch.float32


def _categories(name: str, codes: Tensor | None) -> list[int] | None:
    if codes is None or codes.is_floating_point() or codes.dtype == torch.bool or codes.numel() == 0:
        return None
    check_finite(name, codes, least=0)
    sizes = (codes.reshape(len(codes), -1).amax(0).long() + 1).tolist()
    if sum(sizes) > _MAX_CATEGORIES:
        raise ValueError(
            f"{name} has integer columns with {sum(sizes)} categories, and the limit is "
            f"{_MAX_CATEGORIES}; if they are quantities, convert them to floats"
        )
    return sizes


def make_network(problem: Problem, settings: Settings) -> Network:
    if not isinstance(settings.model, str):
        return Hosted(settings.model, settings.undirected, settings.backend).to(settings.device).train()
    graphs, x, contrastive = problem.graph_level, problem.x, settings.loss == "contrastive"
    outputs = 0 if problem.task is None else problem.task.outputs
    attr = problem.edge_attr if graphs and settings.model not in ("mlp", "gpr", "gated") else None
    attr = None if attr is None or attr.numel() == 0 else attr
    bonds = _categories("edge_attr", attr)
    assert settings.layers and settings.dropout is not None
    plan = Blueprint(
        model=settings.model,
        features=x.shape[1] if x is not None else DEGREE_CLASSES if graphs else problem.nodes,
        outputs=settings.hidden if contrastive else outputs,
        hidden=settings.hidden,
        layers=settings.layers,
        dropout=settings.dropout,
        batch_norm=bool(settings.batch_norm),
        input_dropout=not graphs and (x is None or is_sparse(x) or contrastive),
        votes=settings.task == "multiclass" and not graphs and not contrastive,
        undirected=settings.undirected,
        featureless=x is None,
        graph_level=graphs,
        categories=_categories("x", x) if graphs else None,
        edge_features=0 if attr is None else sum(bonds) if bonds else attr[0].numel(),
        edge_categories=bonds,
        probe=outputs if contrastive else 0,
    )
    network = build(plan).to(settings.device, _dtype(problem))
    network.backend = settings.backend
    if isinstance(network, GPR) and network.gate is not None:
        network.gate.fit(_sample_features(problem, settings))
    if settings.task == "regression" and problem.y is not None:
        y = problem.y[problem.labelled("train")]
        center = y.nanmean(0).nan_to_num()
        spread = (y - center).square().nanmean(0).sqrt()
        network.center.copy_(center)
        network.spread.copy_(torch.where(spread > 0, spread, 1))
    return network


def _sample_features(problem: Problem, settings: Settings) -> Tensor:
    assert problem.x is not None
    order = torch.randperm(problem.nodes)
    if settings.inductive:
        order = order[~torch.isin(order, problem.split["test"])]
    x = problem.x if problem.x.layout == torch.strided else problem.x.to_sparse_coo()
    return pick(x, order[: min(_GATE_SAMPLE, max((1 << 25) // x.shape[1], 64))]).to_dense()


def make_feed(problem: Problem, network: Network, settings: Settings, ranks: Ranks) -> Feed:
    kind: type[Feed] = FullBatch if settings.batch_size is None else Neighbourhoods
    kind = GraphBatches if problem.graph_level else kind if settings.loader is None else UsersLoader
    return kind(problem, network, settings, ranks)


def make_optimizer(network: Network, settings: Settings) -> torch.optim.Optimizer:
    factory = settings.optimizer
    if isinstance(factory, str):
        known = {name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
        if (factory := known.get(factory.lower())) is None:
            raise ValueError(f"optimizer {settings.optimizer!r} is not in torch.optim")
    learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not learning:
        raise ValueError("model has no parameter to train")
    if factory is torch.optim.LBFGS:  # it has neither groups nor weight decay
        return factory(learning, lr=settings.lr)
    spared = set(network.undecayed()) if isinstance(network, BuiltIn) else set()
    groups: list[Any] = [{"params": [parameter for parameter in learning if parameter not in spared]}]
    groups += [{"params": [p for p in learning if p in spared], "weight_decay": 0.0}] if spared else []
    fused = factory in (torch.optim.Adam, torch.optim.AdamW) and settings.device.type in ("cpu", "cuda")
    return factory(groups, lr=settings.lr, weight_decay=settings.weight_decay, **({"fused": True} if fused else {}))
