"""What every feed offers the trainer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.data.problem import Problem
from graphadv.models.network import Network, Prediction
from graphadv.ranks import Ranks
from graphadv.scene import Scene
from graphadv.settings import Settings


class Batch(NamedTuple):
    scene: Scene
    rows: Tensor  # of the output, that have training labels
    ids: Tensor  # the same, as rows of the problem
    counts: bool = True  # False for the filler of a rank that has no share of a step
    eps: Tensor | None = None  # the scene's part of a tensor of ε
    clean: Prediction | None = None  # if validation has made it already


class Feed:
    def __init__(self, problem: Problem, network: Network, settings: Settings, ranks: Ranks) -> None:
        self.problem, self.network, self.settings, self.ranks = problem, network, settings, ranks
        self.device = torch.device(settings.device)
        self.labelled = {part: problem.labelled(part) for part in problem.split}

    def batches(self, generator: torch.Generator) -> Iterator[Batch]:
        """This rank's batches for one epoch. All ranks get the same generator."""
        raise NotImplementedError

    def outputs(self, ids: Tensor, final: bool) -> Tensor:
        """Exact outputs for these rows of the problem. Only the `final` ones may see test nodes."""
        raise NotImplementedError

    def whole(self, ids: Tensor) -> tuple[Scene, Tensor]:
        """For nodes: all of the graph that training may see, and the rows of these nodes in it."""
        raise NotImplementedError

    def mixed(self) -> torch.autocast:
        """The context in which training runs at the chosen precision."""
        return torch.autocast(self.device.type, torch.bfloat16, self.settings.precision == "bf16")

    def shares(self, ids: Tensor, generator: torch.Generator) -> Iterator[tuple[Tensor, bool]]:
        """Shuffle `ids` into steps of even size, and yield this rank's share of each."""
        ids = ids[torch.randperm(len(ids), generator=generator)]
        for step in ids.tensor_split(-(-len(ids) // (self.settings.batch_size or len(ids)))):
            share = step.tensor_split(self.ranks.size)[self.ranks.rank]
            yield (share, True) if len(share) else (step[:2], False)

    def scene(self, *inputs: Any) -> Scene:
        """From x, edge_index, edge_weight, edge_attr and batch, on any device."""
        return self.network.scene(*(t.to(self.device) if isinstance(t, Tensor) else t for t in inputs))


def pick(values: Any, ids: Tensor) -> Any:
    """Rows of a tensor. Anything else, such as None or a single ε, gives None."""
    return values.index_select(0, ids.to(values.device)) if isinstance(values, Tensor) else None


def ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """All of `starts[i] : starts[i] + counts[i]` end to end, and the `i` of each entry."""
    owner = torch.repeat_interleave(counts)
    return torch.arange(len(owner)) + (starts - counts.cumsum(0) + counts)[owner], owner
