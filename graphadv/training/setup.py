"""Builds the model, the feed and the optimiser."""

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
from graphadv.models.builtin import DEGREE_CLASSES
from graphadv.models.gpr import GPR
from graphadv.models.hosted import Hosted
from graphadv.models.network import Network
from graphadv.ranks import Ranks
from graphadv.settings import Settings
from graphadv.training.defaults import classifies_nodes, dtype_of

_MAX_CATEGORIES = 4096
_SAMPLE = 4096  # nodes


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


def make_network(problem: Problem, settings: Settings, recipe: dict[str, Any]) -> Network:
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
        input_dropout=not graphs and (problem.sparse or contrastive),
        votes=classifies_nodes(problem, settings),
        undirected=settings.undirected,
        featureless=x is None,
        graph_level=graphs,
        categories=_categories("x", x) if graphs else None,
        edge_features=0 if attr is None else sum(bonds) if bonds else attr[0].numel(),
        edge_categories=bonds,
        probe=outputs if contrastive else 0,
        own_loss=settings.own_loss or 0.0,
        distil=settings.distil or 0.0,
        size_prior=bool(settings.size_prior),
        standardise=bool(settings.standardise),
        **recipe["blueprint"],
    )
    network = build(plan).to(settings.device, dtype_of(problem))
    network.backend = settings.backend
    if isinstance(network, GPR) and (network.gate or network.standardiser):
        sample = _sample_features(problem, settings)
        if network.gate is not None:
            network.gate.fit(sample)
        if network.standardiser is not None:
            network.standardiser.fit(sample, centered=not problem.sparse)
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
    return pick(x, order[: min(_SAMPLE, max((1 << 25) // x.shape[1], 64))]).to_dense()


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
