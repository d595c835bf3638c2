"""The forms of input features: dense, mostly zero, and either of them standardised."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels import Graph, aggregate
from graphadv_kernels.dense import dense
from graphadv_kernels.runtime.dispatch import is_plain
from graphadv_kernels.runtime.memory import moved

_CACHED_VALUES = 1 << 18  # up to so many, torch's temporaries stay in the cache


@dataclass(frozen=True, eq=False)
class SparseFeatures:
    """A graph from columns to nodes."""

    graph: Graph
    values: Tensor

    @classmethod
    def of(cls, x: Tensor, backend: str) -> "SparseFeatures":
        x = x.to_sparse_coo().coalesce()
        return cls(Graph(x.indices().flip(0), (x.shape[1], x.shape[0]), backend, check=False), x.values())

    @property
    def shape(self) -> tuple[int, int]:
        return self.graph.num_targets, self.graph.num_sources

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def to_dense(self) -> Tensor:
        column, row = self.graph.edge_index()
        return self.values.new_zeros(self.shape).index_put_((row, column), self.values)


@dataclass(frozen=True, eq=False)
class Standardised:
    """(x − center) · scale. `linear` folds that into its weights, so `x` is not copied and stays sparse.

    A column of scale 0 was constant in training. It reads as its sign then, since a sum of ones counts neighbours.
    """

    x: Any
    center: Tensor
    scale: Tensor
    constants: Tensor  # those signs, and 0 for the other columns
    origin: Tensor  # what a row of zeros reads as

    def to_dense(self) -> Tensor:
        x = self.x.to_dense()
        if not x.is_cpu or x.requires_grad or is_plain(x) or x.numel() <= _CACHED_VALUES or x.dtype == torch.float16:
            return torch.addcmul(self.constants, x - self.center, self.scale).to(x.dtype)
        from graphadv_kernels.runtime.copies import rescaled  # Numba is slow to import

        return rescaled(x.resolve_neg(), self.center, self.scale, self.constants)


Features = Tensor | SparseFeatures | Standardised


def dropped(x: Any, rate: float, backend: str) -> Features:
    if isinstance(x, SparseFeatures):
        return replace(x, values=dense(x.values[None], dropout=rate, backend=backend)[0])
    return dense(x, dropout=rate, backend=backend)


def linear(
    x: Features, weight: Tensor, bias: Tensor | None, backend: str, relu: bool = False, dropout: float = 0.0
) -> Tensor:
    """dropout(relu(x · weightᵀ + bias)), for features of any form."""
    if isinstance(x, Standardised):
        bias = weight.mv(x.origin) if bias is None else bias.addmv(weight, x.origin)
        return linear(x.x, weight * x.scale, bias, backend, relu, dropout)
    if not isinstance(x, SparseFeatures):
        return dense(x, weight, bias, relu, dropout, backend)
    device = weight.device.type
    if torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        weight = weight.to(torch.get_autocast_dtype(device))
    return dense(aggregate(x.graph, weight.t(), x.values), None, bias, relu, dropout, backend)


def one_hot(codes: Tensor, sizes: list[int], dtype: torch.dtype) -> Tensor:
    """Each column of category codes as `sizes[column]` indicators. An unseen code sets none."""
    codes = codes[:, None] if codes.dim() == 1 else codes
    if codes.shape[1] != len(sizes):
        raise ValueError(f"expected {len(sizes)} columns of categories, not {codes.shape[1]}")
    column, value = moved(torch.tensor([(c, v) for c, size in enumerate(sizes) for v in range(size)]), codes.device).t()
    return (codes.index_select(1, column) == value).to(dtype)
