"""Estimates a run's memory before any of it is allocated, and chooses the batch size from that."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from graphadv.adversary.all_pairs import check_all_pairs
from graphadv.data.problem import Problem
from graphadv.memory import available_bytes, gib
from graphadv.models.gate import SKETCH
from graphadv.models.gpr import HOPS
from graphadv.ranks import Ranks
from graphadv.settings import Settings
from graphadv_kernels import Graph
from graphadv_kernels.graph.canonical import canonical

_GRAPHS_IN_A_BATCH, _MANY_GRAPHS = 128, 3000  # from so many on, twice the batch leaves enough steps
_NODES_IN_A_BATCH = (1024, 256, 64)
_HEADROOM = 1.15
_FIXED = 150 << 20  # Numba, compiled kernels and thread buffers


@dataclass(frozen=True)
class Size:
    nodes: int
    edges: int
    features: int  # values held for each node; for sparse features, their cost in dense ones
    outputs: int

    @classmethod
    def of(cls, problem: Problem, settings: Settings) -> "Size":
        x, edges = problem.x, problem.edge_index.shape[1] * (2 if settings.undirected else 1)
        features = settings.hidden * 4 if x is None else x.shape[1]  # an embedding, with Adam's state
        if x is not None and isinstance(settings.model, str) and not settings.moves_features and problem.sparse:
            filled = x.count_nonzero() if x.layout == torch.strided else x._nnz()
            features = math.ceil(12 * int(filled) / max(len(x), 1))
        outputs = problem.task.outputs if problem.task and settings.loss != "contrastive" else settings.hidden
        return cls(problem.nodes, edges, features, outputs)


def _shape(settings: Settings) -> tuple[str, int, int]:
    """The kind of model, its width and its depth. The user's own is taken for a GCN of its size."""
    if isinstance(settings.model, str):
        return settings.model, settings.hidden, settings.layers or 2
    widths = [len(p) for p in settings.model.parameters() if not torch.nn.parameter.is_lazy(p) and p.dim() == 1]
    layers = sum(hasattr(module, "message") for module in settings.model.modules())
    return "own", max(widths, default=settings.hidden), max(layers, 1)


def training_bytes(size: Size, settings: Settings) -> float:
    """The peak that training on one graph of this size adds to the data itself."""
    (model, hidden, layers), (n, e) = _shape(settings), (size.nodes, size.edges)
    item = 2 if settings.precision == "bf16" else 4
    passes, hops = (2 if settings.lam else 1), model in ("gpr", "gated")
    drawn = e * settings.candidates if settings.candidates != "all" else 0
    slots = e + drawn if settings.moves_edges else 0

    kept = 12 * e + n * (size.features * item + 40)  # the sorted graph, the features, labels and ids
    sorting = 62 * e + n * size.features * 4
    # Perturbed weights, their gradient, its parts, and with candidates the merged graph.
    on_edges = slots * (12 + (12 if drawn else 0))
    on_edges += {"gated": 8 * (slots + e), "gat": 96 * (slots + e)}.get(model, 0)
    values: float
    if hops:
        states = size.outputs * ((HOPS + 1) * passes + 5)  # freed before the MLP's backward pass
        values = hidden * (layers - 1) + max(states, 2 * hidden) + SKETCH * (model == "gated")
    else:
        per_layer = {"gin": 3, "own": 4, "sage": 2.5}.get(model, 1.5) + bool(settings.batch_norm)
        values = (
            hidden * (per_layer * (layers - 1) * passes + 2) + min(size.features, hidden) * passes + 4 * size.outputs
        )
    values += 8 * size.features * settings.moves_features
    values += 8 * hidden * (settings.loss == "contrastive")
    return _FIXED + max(sorting, kept + on_edges + n * (values * item + 8 * size.outputs))


def evaluation_bytes(size: Size, settings: Settings) -> float:
    """A pass over the whole graph without gradients, and the sorted graph that sampling draws from."""
    hidden = max(_shape(settings)[1], size.outputs)
    return _FIXED + max(46 * size.edges, 36 * size.edges + 4 * size.nodes * (2 * hidden + 2 * size.outputs + SKETCH))


def block_size(size: Size, settings: Settings, seeds: int) -> Size:
    fanout = min(settings.fanout, size.edges / max(size.nodes, 1))
    drawn = seeds * sum(fanout**hop for hop in range(1, _shape(settings)[2] + 1))
    return replace(size, nodes=int(min(seeds + drawn, size.nodes)), edges=int(min(2 * drawn, size.edges + size.nodes)))


def evaluation_fits(problem: Problem, settings: Settings) -> bool:
    size = Size.of(problem, settings)
    needed = evaluation_bytes(size, settings) + 4 * size.nodes * size.features
    return settings.device.type == "cpu" or _HEADROOM * needed < available_bytes(settings.device)


def choose_batch_size(problem: Problem, settings: Settings, ranks: Ranks) -> Any:
    """Full batch (None) where it fits, else the largest mini-batch that does, else a ValueError."""
    given = settings.batch_size
    if problem.graph_level:
        many = len(problem.split["train"]) >= _MANY_GRAPHS * ranks.size
        return _GRAPHS_IN_A_BATCH * (1 + many) * ranks.size if given == "auto" else given
    size, free = Size.of(problem, settings), ranks.least(available_bytes(settings.device))
    if settings.loader is not None:
        return None
    whole = training_bytes(size, settings)
    if given is None or (given == "auto" and ranks.size == 1 and _HEADROOM * whole < free):
        if whole > free * _HEADROOM:
            raise ValueError(
                f"full batch needs about {gib(whole)}, and {gib(free)} is available; use batch_size='auto'"
            )
        _check_pairs(problem, settings)
        return None

    if isinstance(settings.eps, Tensor):
        raise ValueError("eps for each edge needs full batch; for mini-batches use bounds='degree'")
    resident, host = evaluation_bytes(size, settings), ranks.least(available_bytes("cpu"))
    for seeds in _NODES_IN_A_BATCH if given == "auto" else [-(-given // ranks.size)]:
        step = training_bytes(block_size(size, settings, seeds), settings)
        if resident < host and step + resident * (settings.device.type == "cpu") < free:
            if given == "auto" and ranks.size == 1:
                warnings.warn(
                    f"full batch needs about {gib(whole)}, and {gib(free)} is available, so training "
                    f"uses mini-batches of {seeds} nodes",
                    stacklevel=2,
                )
            return seeds * ranks.size if given == "auto" else given
    raise ValueError(
        f"the run does not fit: full batch needs about {gib(whole)}, and mini-batches of {seeds} need "
        f"{gib(step)} on the device plus {gib(resident)} on the host, where {gib(free)} and {gib(host)} "
        "are available; lower hidden, fanout or batch_size"
    )


def _check_pairs(problem: Problem, settings: Settings) -> None:
    if settings.candidates == "all" and settings.moves_edges:
        check_all_pairs(problem.nodes, True, settings, settings.device)  # at once, before any sort
        graph, weight = Graph(problem.edge_index, problem.nodes), problem.edge_weight
        weight = torch.ones(graph.num_edges, device=graph.device) if weight is None else weight.float()
        symmetric = settings.undirected or canonical(graph, weight)[0].symmetric
        check_all_pairs(problem.nodes, symmetric, settings, settings.device)
