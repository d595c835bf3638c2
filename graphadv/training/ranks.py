"""The processes of a run under torchrun. A run on its own is a world of one."""

import atexit
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from graphadv.training.memory import available_bytes, cores

_PATIENCE = timedelta(days=1)  # while the first rank reads a checkpoint or evaluates a large graph


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    on_host: int = 1  # how many share this machine's memory and cores
    group: Any = None  # Gloo, for all but gradients: it waits long, and holds nothing on a GPU

    def each(self, compute: Callable[[], Any]) -> list[Any]:
        """Every rank's value, on the CPU. A refusal on one is raised on all."""
        if self.size == 1:
            return [compute()]
        try:
            value = _on_cpu(compute())
        except (ValueError, OSError) as error:
            value = error
        values = [value] * self.size
        dist.all_gather_object(values, value, self.group)
        for refusal in (value for value in values if isinstance(value, Exception)):
            raise refusal
        return values

    def first(self, compute: Callable[[], Any]) -> Any:
        """Compute on the first rank alone, with the cores of those that wait, and give every rank the value."""
        if self.size == 1:
            return compute()
        with at_least_threads(cores() if self.rank == 0 else 1):
            return self.each(compute if self.rank == 0 else lambda: None)[0]

    def send(self, tensor: Tensor, rank: int) -> Tensor:
        """Fill the tensor with the values that it has on `rank`."""
        dist.broadcast(tensor, rank, self.group if tensor.is_cpu else None)
        return tensor

    def available_bytes(self, device: Any) -> int:
        """What every rank can count on, so that all of them decide alike."""
        return min(self.each(lambda: available_bytes(device, self.on_host)))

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


@contextmanager
def at_least_threads(count: int) -> Iterator[None]:
    """Torchrun gives each rank one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, count))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def is_first() -> bool:
    """Whether this is the process that reports and saves."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return True


def join(device: torch.device) -> Ranks:
    """Use the caller's process group, or start the one that torchrun describes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks()
    world = Ranks(dist.get_rank(), dist.get_world_size(), group=_side_group(dist.group.WORLD))
    return replace(world, on_host=world.each(platform.node).count(platform.node()))


@cache
def _side_group(world: Any) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_on_cpu, value))
    return value.cpu() if isinstance(value, Tensor) else value
