"""What every loader offers the trainer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphadv.batch import GraphBatch
from graphadv.data.dataset import Dataset
from graphadv.nn.base import Model, Prediction
from graphadv.settings import Settings
from graphadv.training.ranks import Ranks
from graphadv_kernels.runtime.memory import empty, moved


class Step(NamedTuple):
    """The data of one update."""

    graph: GraphBatch
    rows: Tensor  # of the output, that have training labels
    ids: Tensor  # the same, as rows of the data set
    weight: float = 1.0  # of this rank's part of the step


class Loader:
    def __init__(self, dataset: Dataset, model: Model, settings: Settings, ranks: Ranks) -> None:
        self.dataset, self.model, self.settings, self.ranks = dataset, model, settings, ranks
        self.device = torch.device(settings.device)
        self.narrows = model.built_in and settings.precision == "bf16"
        self.labelled = {part: dataset.labelled(part) for part in dataset.split}
        self.training_rows = (self.labelled if settings.supervised else dataset.split)["train"]

    def steps(self, generator: torch.Generator, unlabelled: bool = True) -> Iterator[Step]:
        """This rank's steps for one epoch. All ranks get the same generator.

        `unlabelled` says whether a loss will be taken on rows that have no training label.
        """
        raise NotImplementedError

    def take_prediction(self) -> Prediction | None:
        """The clean prediction for this step, if validation has made it already. The loader lets go of it."""
        return None

    def outputs(self, model: Model, ids: Tensor, final: bool) -> Tensor:
        """Exact outputs for these rows of the data set, on every rank. Only the `final` ones may see test nodes."""
        raise NotImplementedError

    def whole(self, ids: Tensor) -> tuple[GraphBatch, Tensor]:
        """For nodes: all of the graph that training may see, and the rows of these nodes in it."""
        raise NotImplementedError

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.settings.precision == "bf16")

    def shards(self, generator: torch.Generator) -> Iterator[tuple[Tensor, float]]:
        """Shuffle the training rows into steps of even size, and yield this rank's shard of each with its weight."""
        ids, y = self.training_rows, self.dataset.y
        ids = ids[torch.randperm(len(ids), generator=generator)]
        for step in ids.tensor_split(-(-len(ids) // (self.settings.batch_size or len(ids)))):
            shard = step.tensor_split(self.ranks.size)[self.ranks.rank]
            counted = self.ranks.size > 1 and self.settings.supervised
            weight = int((~pick(y, shard).isnan()).sum()) if counted else len(shard)
            yield shard if len(shard) else step[:2], weight  # an idle rank still has to take part

    def graph(self, *inputs: Any, **options: Any) -> GraphBatch:
        """From x, edge_index, edge_weight, edge_attr and batch, on any device."""
        return self.model.graph(*(t.to(self.device) if isinstance(t, Tensor) else t for t in inputs), **options)

    def training_graph(self, x: Any, *inputs: Any, **options: Any) -> GraphBatch:
        """The same, with a built-in model's dense features in the type that it trains in, so no pass casts them."""
        if self.narrows and x is not None and x.layout == torch.strided and x.dtype == torch.bfloat16:
            return self.graph(x, *inputs, read=False, **options)
        graph = self.graph(x, *inputs, **options)
        if not self.narrows or not isinstance(graph.x, Tensor):
            return graph
        return replace(graph, x=empty(graph.x.shape, graph.x, torch.bfloat16).copy_(graph.x))

    def features(self, x: Any, nodes: Tensor) -> Any:
        """Those of these nodes, whose ids are in range. They are narrowed on the way if that saves a pass."""
        if self.narrows and x.is_cpu and x.layout == torch.strided and x.dtype == torch.float32 and x.is_contiguous():
            from graphadv_kernels.runtime.copies import rows_in_bf16  # Numba is slow to import

            return rows_in_bf16(x, nodes)
        return pick(x, nodes)


def pick(values: Any, ids: Tensor) -> Any:
    """Rows of a tensor. Anything else, such as None or a single ε, stands for all rows."""
    if not isinstance(values, Tensor):
        return values
    ids = moved(ids, values.device)
    if values.is_cpu and values.layout == torch.strided and not values.requires_grad:
        return torch.index_select(values, 0, ids, out=empty((len(ids), *values.shape[1:]), values))
    return values.index_select(0, ids)


def ranges(ptr: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All of `ptr[i] : ptr[i + 1]` for `i` in `ids`, end to end; each entry's range; how far each range has moved."""
    starts = ptr.numpy()[ids.numpy()]
    counts = ptr.numpy()[ids.numpy() + 1] - starts
    owner, shift = np.repeat(np.arange(len(ids)), counts), counts.cumsum() - counts - starts
    return torch.from_numpy(np.arange(len(owner)) - shift[owner]), torch.from_numpy(owner), torch.from_numpy(shift)
