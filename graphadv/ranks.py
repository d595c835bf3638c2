"""The processes of a run under torchrun. A run on its own is a world of one."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def first(self, compute: Callable[[], Any]) -> Any:
        """Compute on the first rank alone, and give every rank the value."""
        box = [compute() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def least(self, value: int) -> int:
        """The smallest of the ranks' values, so that all of them decide alike."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return min(values)

    def total(self, value: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(value)
        return value

    def synchronised(self, model: nn.Module) -> Callable[[Callable[[], Any]], Any]:
        """Wraps whole loss computations in DistributedDataParallel.

        It sees one forward pass for each backward pass, however many the loss is made of, and the
        inner loop inside needs no communication.
        """
        if self.size == 1:
            return lambda compute: compute()
        return nn.parallel.DistributedDataParallel(_Calls(model), find_unused_parameters=True)


class _Calls(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


def is_first() -> bool:
    """Whether this is the process that reports and saves."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return True


def join(device: torch.device) -> Ranks:
    """Use the caller's process group, or start the one that torchrun describes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    return Ranks()
