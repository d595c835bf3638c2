"""One class for each row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.tasks.base import Task


class Multiclass(Task):
    """Labels are int64, with -1 for unlabelled. One logit may stand for two classes."""

    name, metrics = "multiclass", ("accuracy", "rocauc", "ap")

    def labelled(self, y: Tensor) -> Tensor:
        return y >= 0

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(out), y, ignore_index=-1)

    def score(self, out: Tensor, y: Tensor) -> float:
        out = self.logits(out)
        if self.metric == "accuracy":
            return int((out.argmax(1) == y).sum()) / max(int((y >= 0).sum()), 1)
        return super().score(out[:, 1:2] - out[:, :1], y.double().masked_fill(y < 0, torch.nan)[:, None])

    def fits(self, width: int) -> bool:
        return width >= self.outputs or (width, self.outputs) == (1, 2)

    @staticmethod
    def logits(out: Tensor) -> Tensor:
        return F.pad(out, (1, 0)) if out.shape[1] == 1 else out
