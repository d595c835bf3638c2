"""Estimates a run's memory before any of it is allocated, and chooses the batch size from that."""

import math
import warnings
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from graphadv.adversary.all_pairs import check_all_pairs
from graphadv.data.dataset import Dataset, count_nonzero
from graphadv.registry import OBJECTIVES, part
from graphadv.settings import Settings
from graphadv.training.memory import available_bytes, gib
from graphadv.training.ranks import Ranks
from graphadv_kernels import Graph
from graphadv_kernels.graph.coalesce import coalesce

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
    rim: float = 0.0  # the fraction of the nodes that no layer gives outputs for

    @classmethod
    def of(cls, dataset: Dataset, settings: Settings) -> "Size":
        x, edges = dataset.x, dataset.edge_index.shape[1] * (2 if settings.undirected else 1)
        features = settings.hidden * 4 if x is None else x.shape[1]  # an embedding, with Adam's state
        if x is not None and settings.model_type.built_in and not settings.moves_features and dataset.sparse:
            features = math.ceil(12 * count_nonzero(x) / max(len(x), 1))
        outputs = dataset.task.outputs if dataset.task and settings.supervised else settings.hidden
        return cls(dataset.nodes, edges, features, outputs)


def training_bytes(size: Size, settings: Settings) -> float:
    """The peak that training on one graph of this size adds to the data itself."""
    model, n, e = settings.model_type, size.nodes, size.edges
    item = 2 if settings.precision == "bf16" else 4
    drawn = e * settings.candidates if settings.candidates != "all" else 0
    slots = e + drawn if settings.moves_edges else 0

    kept = 12 * e + n * (size.features * item + 40)  # the sorted graph, the features, labels and ids
    sorting = 62 * e + n * size.features * 4
    # Perturbed weights, their gradient, its parts, and with candidates the merged graph.
    on_edges = slots * (12 + (12 if drawn else 0)) + model.edge_bytes * (slots + e)
    passes = 2 if settings.lam else 1
    values = model.activations(size, settings, passes)
    on_rim = min(values, 3 * model.shape(settings)[0] * passes)  # the first layer's inputs, and their gradient
    values += size.rim * (on_rim - values) + 8 * size.features * settings.moves_features
    values += part(OBJECTIVES[settings.objective]).activations * model.shape(settings)[0]
    return _FIXED + max(sorting, kept + on_edges + n * (values * item + 8 * size.outputs * (1 - size.rim)))


def shard_count(settings: Settings, ranks: int) -> int:
    """Among how many ranks a graph's evaluation is spread. A model that reads each edge needs the graph whole."""
    return ranks if settings.model_type.built_in and not settings.model_type.rescales_edges else 1  # type: ignore[attr-defined]


def evaluation_bytes(size: Size, settings: Settings, shards: int = 1) -> float:
    """A pass over the whole graph without gradients, and the sorted graph that sampling draws from.

    With several `shards`, a rank also holds another's rows and their sums.
    """
    hidden = max(settings.model_type.shape(settings)[0], size.outputs)
    values = ((settings.model_type.layer_peak + 2 * (shards > 1)) * hidden + 2 * size.outputs + 32) / shards
    return _FIXED + max(46 * size.edges, 36 * size.edges + 4 * size.nodes * values)


def trims_blocks(settings: Settings) -> bool:
    """Every pair, or the user's own perturbation, may join a seed to a node that a trimmed layer leaves out."""
    return settings.model_type.trims and settings.candidates != "all" and not callable(settings.attack)


def block_size(size: Size, settings: Settings, seeds: int) -> Size:
    fanout = min(settings.fanout, size.edges / max(size.nodes, 1))
    trims = trims_blocks(settings)
    seeds *= 2 if trims and settings.lam else 1  # at most as many unlabelled ones join
    within = [seeds * count for count in accumulate(fanout**hop for hop in range(settings.layers + 1))]
    inner, nodes = (min(count, size.nodes) for count in within[-2:])
    edges = min(2 * (within[-1] - seeds), size.edges + size.nodes)
    return replace(size, nodes=int(nodes), edges=int(edges), rim=1 - inner / nodes if trims else 0.0)


def evaluation_fits(dataset: Dataset, settings: Settings, ranks: int) -> bool:
    size, shards = Size.of(dataset, settings), shard_count(settings, ranks)
    needed = evaluation_bytes(size, settings, shards) + 4 * size.nodes * size.features / shards
    return settings.device.type == "cpu" or _HEADROOM * needed < available_bytes(settings.device)


def choose_batch_size(dataset: Dataset, settings: Settings, ranks: Ranks) -> Any:
    """Full batch (None) where it fits, else the largest mini-batch that does, else a ValueError."""
    given = settings.batch_size
    if dataset.graph_level:
        many = len(dataset.split["train"]) >= _MANY_GRAPHS * ranks.size
        return _GRAPHS_IN_A_BATCH * (1 + many) * ranks.size if given == "auto" else given
    size, free = Size.of(dataset, settings), ranks.available_bytes(settings.device)
    if settings.loader is not None:
        return None
    whole = training_bytes(size, settings)
    if given is None or (given == "auto" and ranks.size == 1 and _HEADROOM * whole < free):
        if whole > free * _HEADROOM:
            raise ValueError(
                f"full batch needs about {gib(whole)}, and {gib(free)} is available; use batch_size='auto'"
            )
        _check_pairs(dataset, settings)
        return None

    if isinstance(settings.eps, Tensor):
        raise ValueError("eps for each edge needs full batch; for mini-batches use bounds='degree'")
    resident, host = evaluation_bytes(size, settings, shard_count(settings, ranks.size)), ranks.available_bytes("cpu")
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


def _check_pairs(dataset: Dataset, settings: Settings) -> None:
    if settings.candidates == "all" and settings.moves_edges:
        check_all_pairs(dataset.nodes, True, settings, settings.device)  # at once, before any sort
        graph, weight = Graph(dataset.edge_index, dataset.nodes), dataset.edge_weight
        weight = torch.ones(graph.num_edges, device=graph.device) if weight is None else weight.float()
        symmetric = settings.undirected or coalesce(graph, weight)[0].symmetric
        check_all_pairs(dataset.nodes, symmetric, settings, settings.device)
