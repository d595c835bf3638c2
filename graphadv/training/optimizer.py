"""The optimiser, and the schedules of the learning rate and of λ."""

import math
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from graphadv.nn.base import Model
from graphadv.settings import Settings


class Ramp:
    """λ for each epoch. A model that is still unsure would meet all of it by naming one class everywhere."""

    def __init__(self, settings: Settings) -> None:
        self.whole, self.warmup, third = settings.lam, settings.warmup, (settings.epochs - settings.warmup) // 3
        self.length = third if settings.ramp else 0
        wait = min(third, self.warmup or third)  # with the whole λ, for what the plain epochs taught to wear off
        self.settled = self.warmup + self.length + wait if settings.lam else 0  # epochs before this one are early

    def lam(self, epoch: int) -> float:
        return self.whole * min(max(epoch + 1 - self.warmup, 0) / max(self.length, 1), 1.0) ** 2


def make_scheduler(optimizer: torch.optim.Optimizer, settings: Settings, done: int) -> LambdaLR:
    turn = math.pi / settings.epochs if settings.schedule == "cosine" else 0.0
    return LambdaLR(optimizer, lambda since: (1 + math.cos(turn * (done + since))) / 2)


def make_optimizer(model: Model, settings: Settings) -> torch.optim.Optimizer:
    factory = settings.optimizer
    if isinstance(factory, str):
        known = {name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
        if (factory := known.get(factory.lower())) is None:
            raise ValueError(f"optimizer {settings.optimizer!r} is not in torch.optim")
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not learning:
        raise ValueError("model has no parameter to train")
    if factory is torch.optim.LBFGS:  # it has neither groups nor weight decay
        return factory(learning, lr=settings.lr)
    spared = set(model.undecayed())
    groups: list[Any] = [{"params": [parameter for parameter in learning if parameter not in spared]}]
    groups += [{"params": [p for p in learning if p in spared], "weight_decay": 0.0}] if spared else []
    fused = factory in (torch.optim.Adam, torch.optim.AdamW) and settings.device.type in ("cpu", "cuda")
    return factory(groups, lr=settings.lr, weight_decay=settings.weight_decay, **({"fused": True} if fused else {}))
