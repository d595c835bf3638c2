"""Makes a model indifferent to the units and the origin of its features."""

import torch
from torch import Tensor, nn

_SPREAD = 3.0  # the typical distance of a standardised node from the mean
_ROWS, _LEAST_VALUES = 512, 8  # that a column's size is measured on
_OTHER_UNITS = 10  # times the usual size of a column, or that part of it
_OUTLIER = 30  # times the usual distance of a node


class Standardiser(nn.Module):
    """(x − center) · scale, folded into the layer that reads x, so that x is not copied and stays sparse.

    Columns in like units keep their proportions, which often say how much each one matters.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.center, self.scale = nn.Buffer(torch.zeros(features)), nn.Buffer(torch.ones(features))

    def fit(self, sample: Tensor, centered: bool) -> None:
        """`sample` has nodes in random order, and is overwritten."""
        sample = sample.to(self.center)
        middle = sample[:_ROWS].median(0)[0]
        units = _units(sample[:_ROWS] - middle)
        distance = torch.linalg.vector_norm(sample.sub_(middle).div_(units), dim=1)
        if (far := distance > _OUTLIER * distance[distance > 0].median()).any():
            sample = sample[~far]
        mean = sample.mean(0)
        spread = sample.sub_(mean).square_().sum(1).mean().sqrt()
        self.scale.copy_(torch.where(spread > 0, _SPREAD / spread, 1) / units)
        self.center.copy_((mean * units + middle) * centered)

    def forward(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        weight = weight * self.scale
        return weight, bias - weight @ self.center


def _units(deviation: Tensor) -> Tensor:
    """1 for each column, or its size over the usual one if the two are far apart. Zeros say nothing of size."""
    varies = deviation != 0
    size = deviation.abs().masked_fill(~varies, torch.nan).nanmedian(0)[0]
    size = size.masked_fill(varies.sum(0) < _LEAST_VALUES, torch.nan)
    ratio = size / size.nanmedian()
    return torch.where((ratio > _OTHER_UNITS) | (ratio < 1 / _OTHER_UNITS), ratio, 1)
