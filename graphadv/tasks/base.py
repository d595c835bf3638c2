"""What the trainer needs to know of a kind of label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from graphadv.settings import AdversarySettings
from graphadv.tasks.metrics import METRICS
from graphadv_kernels.cross_entropy import cross_entropy, sharpened
from graphadv_kernels.runtime.backends import widened

Loss = Callable[[Tensor], Tensor]  # of a model's output


@dataclass(frozen=True)
class Task:
    """Unless a subclass says otherwise, labels are rows × outputs, with NaN for unlabelled."""

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]  # the default comes first
    elementwise: ClassVar[Callable[..., Tensor]]
    outputs: int
    metric: str

    def labelled(self, y: Tensor) -> Tensor:
        return ~y.isnan().all(1)

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        """The mean over the labels that are known."""
        known, y = ~y.isnan(), y.nan_to_num().to(out.dtype)
        return (type(self).elementwise(out, y, reduction="none") * known).sum() / known.sum()

    def score(self, out: Tensor, y: Tensor) -> float:
        return METRICS[self.metric](out, y)

    def units(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The center and the spread of the labels, if a model had better learn them standardised."""
        return torch.zeros(()), torch.ones(())

    def fits(self, width: int) -> bool:
        return width == self.outputs

    @staticmethod
    def logits(out: Tensor) -> Tensor:
        """The output, as rows that a softmax turns into probabilities."""
        raise NotImplementedError

    @classmethod
    def distance(cls, clean: Tensor, settings: AdversarySettings, backend: str) -> Loss:
        """The consistency loss ℓ(clean, ·), averaged over all rows."""
        target, entropy = sharpened(cls.logits(clean), settings.temperature, backend)
        if settings.loss == "l2":
            return lambda out: (cls.logits(widened(out)).softmax(1) - target).square().sum(1).mean()
        return lambda out: cross_entropy(cls.logits(out), target, backend) - entropy
