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
        """Compute on the first rank alone, and give every rank the value or the refusal."""
        if self.size == 1:
            return compute()
        try:
            box = [compute() if self.rank == 0 else None]
        except (ValueError, OSError) as error:
            box = [error]
        dist.broadcast_object_list(box)
        if isinstance(box[0], Exception):
            raise box[0]
        return box[0]

    def least(self, value: int) -> int:
        """The smallest of the ranks' values, so that all of them decide alike."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return min(values)

    def broadcast(self, model: nn.Module) -> None:
        """Give every rank the first one's parameters and buffers."""
        for tensor in (*model.parameters(), *model.buffers()) if self.size > 1 else ():
            dist.broadcast(tensor.detach(), 0)

    def average(self, model: nn.Module, loss: Tensor, weight: float) -> Tensor:
        """Turn the ranks' gradients and losses into those of their joined batch, in one exchange."""
        if self.size == 1:
            return loss
        learning = [p for p in model.parameters() if p.requires_grad]
        parts = [p.new_zeros(p.numel()) if p.grad is None else p.grad.to_dense().flatten() for p in learning]
        total = torch.cat([*parts, loss[None], loss.new_ones(1)]) * weight
        dist.all_reduce(total)
        *grads, loss, _ = (total / total[-1]).split([*map(len, parts), 1, 1])
        for parameter, grad in zip(learning, grads, strict=True):
            if parameter.grad is not None or grad.any():  # one that no rank used gets no weight decay either
                parameter.grad = grad.view_as(parameter).to(parameter.dtype)
        return loss[0]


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
