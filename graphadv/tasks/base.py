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

    def is_skewed(self, y: Tensor) -> bool:
        """Whether a constant answer would do well by the first of `metrics`."""
        return False

    def suited_to(self, y: Tensor) -> "Task":
        """The same task, with a metric that a constant answer cannot win on these labels."""
        return self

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

    def calibration(self, out: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
        """The offsets and the factors that make the logits `out` as sure as these labels bear out."""
        return self._fit_line(out, y, out.shape[1], int((~y.isnan()).sum()))

    def _fit_line(self, out: Tensor, y: Tensor, factors: int, labels: int) -> tuple[Tensor, Tensor]:
        """Platt scaling. The offsets and the factors' logarithms have a standard normal prior, for few labels.

        Offsets move decisions, which a rare class needs. A model that was chosen by its accuracy keeps its own.
        """
        out, line = out.detach(), out.new_zeros(out.shape[1] + factors, requires_grad=True)
        optimizer = torch.optim.LBFGS([line], max_iter=30, tolerance_change=1e-7, line_search_fn="strong_wolfe")

        def parts() -> tuple[Tensor, Tensor]:
            return line[:-factors] * (self.metric != "accuracy"), line[-factors:].exp()

        def loss() -> Tensor:
            optimizer.zero_grad()
            offset, factor = parts()
            value = self.loss(offset + factor * out, y) + line.square().sum() / (2 * labels)
            value.backward()
            return value

        optimizer.step(loss)
        line.requires_grad_(False)
        return parts()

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
        return lambda out: cross_entropy(cls.logits(out), target, backend, entropy)
