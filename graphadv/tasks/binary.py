"""Several labels of 0 or 1 for each row."""

import torch.nn.functional as F
from torch import Tensor

from graphadv.tasks.base import Task


class Binary(Task):
    name, metrics, elementwise = "binary", ("rocauc", "accuracy", "ap"), F.binary_cross_entropy_with_logits

    @staticmethod
    def logits(out: Tensor) -> Tensor:
        return F.pad(out.reshape(-1, 1), (1, 0))
