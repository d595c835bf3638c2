"""A running average of a network's parameters: what is validated, attacked and returned."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_RAMP = 5  # at first the average spans the last fifth of the updates, so the untrained start fades fast


class Average:
    """With `decay` 0 it holds nothing, and the network is its own average."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.parameters = [p for p in network.parameters() if p.requires_grad and decay]
        self.values = [p.detach().clone() for p in self.parameters]
        self.decay, self.updates = decay, 0

    def update(self) -> None:
        share = max(1 - self.decay, _RAMP / (_RAMP + self.updates))
        for value, parameter in zip(self.values, self.parameters, strict=True):
            value.lerp_(parameter.data, share)
        self.updates += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """In this block the network computes with the average. Nothing is copied."""
        own = [parameter.data for parameter in self.parameters]
        try:
            self._point_at(self.values)
            yield
        finally:
            self._point_at(own)

    def _point_at(self, values: list[torch.Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.data = value
