"""What every loader offers the trainer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.batch import GraphBatch
from graphadv.data.dataset import Dataset
from graphadv.nn.base import Model, Prediction
from graphadv.settings import Settings
from graphadv.training.ranks import Ranks


class Step(NamedTuple):
    """The data of one update."""

    graph: GraphBatch
    rows: Tensor  # of the output, that have training labels
    ids: Tensor  # the same, as rows of the data set
    weight: float = 1.0  # of this rank's part of the step
    clean: Prediction | None = None  # if validation has made it already


class Loader:
    def __init__(self, dataset: Dataset, model: Model, settings: Settings, ranks: Ranks) -> None:
        self.dataset, self.model, self.settings, self.ranks = dataset, model, settings, ranks
        self.device = torch.device(settings.device)
        self.labelled = {part: dataset.labelled(part) for part in dataset.split}

    def steps(self, generator: torch.Generator) -> Iterator[Step]:
        """This rank's steps for one epoch. All ranks get the same generator."""
        raise NotImplementedError

    def outputs(self, model: Model, ids: Tensor, final: bool) -> Tensor:
        """Exact outputs for these rows of the data set. Only the `final` ones may see test nodes."""
        raise NotImplementedError

    def whole(self, ids: Tensor) -> tuple[GraphBatch, Tensor]:
        """For nodes: all of the graph that training may see, and the rows of these nodes in it."""
        raise NotImplementedError

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.settings.precision == "bf16")

    def shards(self, generator: torch.Generator) -> Iterator[tuple[Tensor, float]]:
        """Shuffle the training rows into steps of even size, and yield this rank's shard of each with its weight."""
        ids, y = (self.labelled if self.settings.supervised else self.dataset.split)["train"], self.dataset.y
        ids = ids[torch.randperm(len(ids), generator=generator)]
        for step in ids.tensor_split(-(-len(ids) // (self.settings.batch_size or len(ids)))):
            shard = step.tensor_split(self.ranks.size)[self.ranks.rank]
            counted = self.ranks.size > 1 and self.settings.supervised
            weight = int((~pick(y, shard).isnan()).sum()) if counted else len(shard)
            yield shard if len(shard) else step[:2], weight  # an idle rank still has to take part

    def graph(self, *inputs: Any, as_given: bool = False) -> GraphBatch:
        """From x, edge_index, edge_weight, edge_attr and batch, on any device."""
        return self.model.graph(*(t.to(self.device) if isinstance(t, Tensor) else t for t in inputs), as_given=as_given)


def pick(values: Any, ids: Tensor) -> Any:
    """Rows of a tensor. Anything else, such as None or a single ε, stands for all rows."""
    return values.index_select(0, ids.to(values.device)) if isinstance(values, Tensor) else values


def ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """All of `starts[i] : starts[i] + counts[i]` end to end, and the `i` of each entry."""
    owner = torch.repeat_interleave(counts)
    return torch.arange(len(owner)) + (starts - counts.cumsum(0) + counts)[owner], owner
