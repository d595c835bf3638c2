"""What a node's sizes say of its class. An average over neighbours cannot see them."""

from typing import Any

import torch
from torch import Tensor, nn

from graphadv.batch import cached
from graphadv.nn.features import SparseFeatures
from graphadv_kernels import Adjacency, aggregate
from graphadv_kernels.dense import dense
from graphadv_kernels.runtime.backends import widened
from graphadv_kernels.runtime.dispatch import is_plain
from graphadv_kernels.runtime.matmul import is_widened

SIZES = 3
_CHUNK = 1 << 20  # values that are copied at a time
_PSEUDO_COUNT = 20  # each class is taken to have this many more nodes, of the mean size
_LEAST_VARIANCE = 0.01  # of a logarithm: sizes within a tenth of each other are alike


def feature_mass(x: Any, scale: Tensor | None, clean: Adjacency) -> Tensor:
    """Each node's sum of absolute features, after the columns are multiplied by `scale`."""

    def compute() -> Tensor:
        if isinstance(x, SparseFeatures):
            values = widened(x.values).abs()
            columns = values.new_ones(x.shape[1]) if scale is None else scale.to(values)
            return aggregate(x.graph, columns[:, None], values)[:, 0]
        chunks = [x] if is_plain(x) else x.split(max(_CHUNK // x.shape[1], 1))  # a trace would fix their number
        parts = (part if scale is None else part * scale.to(x.device) for part in chunks)
        return widened(torch.cat([torch.linalg.vector_norm(part, 1, dim=1) for part in parts]))

    return cached(clean, "mass", x, compute)


def sizes(mass: Tensor, clean: Adjacency) -> Tensor:
    """The logarithms of each node's degree, its neighbours' degrees and its features' mass, then a 1."""

    def compute() -> Tensor:
        ones = torch.ones_like(mass)
        degree = -clean.scale("row", ones, mass.dtype).log()
        return torch.stack([degree, clean.aggregate(degree[:, None], "row", True)[:, 0], mass.log1p(), ones], 1)

    return cached(clean, "sizes", mass, compute)


class SizePrior(nn.Module):
    """Logits that are linear in `sizes`. They are fitted once, as a linear discriminant, and not trained."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.zeros(SIZES + 1, classes))

    def fitted(self, sizes: Tensor, rows: Tensor, y: Tensor) -> Tensor:
        """The weight for these rows of `sizes`, whose classes are `y`."""
        x = sizes.cpu()[rows.cpu(), :SIZES].double()
        y, classes = y.cpu(), self.weight.shape[1]
        center, count = x.mean(0), y.bincount(minlength=classes) + _PSEUDO_COUNT
        means = x.new_zeros(classes, SIZES).index_add_(0, y, x - center) / count[:, None]
        within = x - center - means[y]
        slope = torch.linalg.solve(within.t() @ within / len(x) + _LEAST_VARIANCE * torch.eye(SIZES), means.t())
        offset = count.double().log() - ((center + means / 2) * slope.t()).sum(1)
        return torch.cat([slope, offset[None] - offset.mean()])

    def forward(self, out: Tensor, sizes: Tensor, backend: str) -> Tensor:
        """Adds to `out`, in place wherever torch has a fast product."""
        if is_widened(out):
            return dense(sizes.to(out.dtype), self.weight.t(), backend=backend, addend=out)
        return out.addmm_(sizes.to(out.dtype), self.weight.to(out.dtype))
