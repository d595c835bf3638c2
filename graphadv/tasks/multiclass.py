"""One class for each row."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.tasks.base import Task

_DOMINANT = 2 / 3  # of the labels


class Multiclass(Task):
    """Labels are int64, with -1 for unlabelled. One logit may stand for two classes."""

    name, metrics = "multiclass", ("accuracy", "balanced_accuracy", "rocauc", "ap")

    def is_skewed(self, y: Tensor) -> bool:
        counts = y[y >= 0].bincount(minlength=1)
        return bool(_DOMINANT * counts.sum() < counts.max() < counts.sum())

    def suited_to(self, y: Tensor) -> Task:
        metric = "rocauc" if self.outputs == 2 else "balanced_accuracy"
        return replace(self, metric=metric) if self.is_skewed(y) else self

    def labelled(self, y: Tensor) -> Tensor:
        return y >= 0

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(out), y, ignore_index=-1)

    def score(self, out: Tensor, y: Tensor) -> float:
        out = self.logits(out)
        if self.metric == "accuracy":
            return int((out.argmax(1) == y).sum()) / max(int((y >= 0).sum()), 1)
        if self.metric == "balanced_accuracy":  # the mean recall of the classes that occur
            rows, hits = (each.bincount(minlength=self.outputs) for each in (y[y >= 0], y[out.argmax(1) == y]))
            return float((hits.double() / rows).nanmean())
        return super().score(out[:, 1:2] - out[:, :1], y.double().masked_fill(y < 0, torch.nan)[:, None])

    def calibration(self, out: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._fit_line(out, y, 1, len(y))

    def fits(self, width: int) -> bool:
        return width >= self.outputs or (width, self.outputs) == (1, 2)

    @staticmethod
    def logits(out: Tensor) -> Tensor:
        return F.pad(out, (1, 0)) if out.shape[1] == 1 else out
