"""`Dataset`: the user's data, checked and in one form."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from graphadv.tasks.base import Task

SPARSE_BELOW = 0.15  # the fraction of non-zero entries under which the sparse product is faster


@dataclass(frozen=True, eq=False)
class Dataset:
    """One graph with labels on its nodes, or many graphs end to end with a label each."""

    nodes: int
    x: Tensor | None
    edge_index: Tensor
    edge_weight: Tensor | None
    edge_attr: Tensor | None
    task: Task | None  # None if there are no labels
    y: Tensor | None
    split: dict[str, Tensor]
    node_ptr: Tensor | None = None  # for many graphs: where each one's nodes and edges start
    edge_ptr: Tensor | None = None
    attr_is_weight: bool = False  # whether the weights came as `edge_attr`
    classes: list[int] | None = None  # the label that each output stands for
    fingerprints: tuple[str, str] = ("", "")  # of the labels and of the data's own masks, to know the data again

    @property
    def graph_level(self) -> bool:
        return self.node_ptr is not None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.x is not None and self.x.dtype == torch.float64 else torch.float32

    @cached_property
    def sparse(self) -> bool:
        """Whether the features are mostly zero, as the one-hot ids that stand in for none are."""
        return self.x is None or is_sparse(self.x)

    def compact(self) -> Tensor | None:
        """The features in the layout that is faster to multiply."""
        return None if self.x is None else self.x.to_sparse_coo() if self.sparse else self.x.to_dense()

    @cached_property
    def has_label(self) -> Tensor:
        assert self.task is not None and self.y is not None
        return self.task.labelled(self.y).cpu()

    def check_level(self, graph_level: bool) -> None:
        """Refuse a model that predicts for graphs if this is one graph, and the other way round."""
        if graph_level != self.graph_level:
            kind = "many graphs" if graph_level else "the nodes of one graph"
            raise ValueError(f"the model predicts for {kind}, which this data is not")

    def labelled(self, part: str) -> Tensor:
        ids = self.split[part]
        return ids[:0] if self.task is None else ids[self.has_label[ids]]


def is_sparse(x: Tensor) -> bool:
    """Whether few enough entries are non-zero, whatever the layout."""
    return count_nonzero(x) < SPARSE_BELOW * x.numel()


def count_nonzero(x: Tensor) -> int:
    return int((x if x.layout == torch.strided else x.to_sparse_coo().coalesce().values()).count_nonzero())


def digest(*values: Any) -> str:
    """A SHA-256 of those that are tensors."""
    found = hashlib.sha256()
    for tensor in (value for value in values if isinstance(value, Tensor)):
        found.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
        sparse = None if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce()
        for part in (tensor,) if sparse is None else (sparse.indices(), sparse.values()):
            found.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()
