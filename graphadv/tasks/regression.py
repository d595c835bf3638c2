"""Numbers for each row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.settings import AdversarySettings
from graphadv.tasks.base import Loss, Task
from graphadv_kernels.runtime.backends import widened


class Regression(Task):
    name, metrics, elementwise = "regression", ("rmse", "mae"), F.mse_loss

    def units(self, y: Tensor) -> tuple[Tensor, Tensor]:
        center = y.nanmean(0).nan_to_num()
        spread = (y - center).square().nanmean(0).sqrt()
        return center, torch.where(spread > 0, spread, 1)

    def calibration(self, out: Tensor, y: Tensor) -> None:
        """Numbers are not probabilities."""

    @classmethod
    def distance(cls, clean: Tensor, settings: AdversarySettings, backend: str) -> Loss:
        target = widened(clean)
        return lambda out: (out - target).square().mean()
