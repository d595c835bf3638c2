"""Aggregation over typed edges, as `aggregate` on graphs that have a row for each target and type."""

from functools import cached_property

import torch
from torch import Tensor

from graphadv_kernels.aggregate import aggregate
from graphadv_kernels.dense import dense
from graphadv_kernels.graph import MAX_SIZE, Graph
from graphadv_kernels.graph.build import unsorted
from graphadv_kernels.runtime.dispatch import is_traced, needs_reference


def aggregate_typed(
    graph: Graph, x: Tensor, edge_type: Tensor, num_types: int, edge_weight: Tensor | None = None, mean: bool = False
) -> Tensor:
    """out[i, t] = Σ w(e) · x[j] over the edges e of type t from j to i: targets × types × width.

    `mean` divides by the sum of those weights. Each call sorts the edges; `TypedEdges` does so once.
    """
    return TypedEdges(graph, edge_type, num_types).aggregate(x, edge_weight, mean)


class TypedEdges:
    """A graph with a type in [0, num_types) for each edge. Keep it for as long as both stay the same."""

    def __init__(self, graph: Graph, edge_type: Tensor, num_types: int) -> None:
        _check(graph, edge_type, num_types)
        self.graph, self.num_types = graph, num_types
        types = edge_type.long()
        wrong = (types < 0) | (types >= num_types)
        if not _is_symbolic(types) and wrong.any():
            raise ValueError(f"edge_type holds {int(types[wrong][0])}, but types must be in [0, {num_types})")
        self._types = types.masked_fill(wrong, -MAX_SIZE)  # a traced program refuses these as node ids
        self._every_pair: Graph | None = None

    def aggregate(self, x: Tensor, edge_weight: Tensor | None = None, mean: bool = False) -> Tensor:
        """See `aggregate_typed`."""
        targets, pairs = self.graph.num_targets, self._every_pair
        if pairs is None:
            source, target = self.graph.incoming.ends()
            sizes = self.graph.num_sources, targets * self.num_types
            pairs = self._link(source, target * self.num_types + self._types, sizes)
            self._every_pair = None if _is_symbolic(x) else pairs
        out = aggregate(pairs, x, edge_weight, "row" if mean else None)
        return out.unflatten(0, (targets, self.num_types))

    def transform(self, x: Tensor, matrices: Tensor, edge_weight: Tensor | None = None, mean: bool = False) -> Tensor:
        """Σₜ aggregate(x)[:, t] @ matrices[t], as in R-GCN. `matrices` is types × width × outputs.

        Where most pairs of a target and a type have no edge, only the others take memory and time. That
        is not so under a tracer, where shapes cannot depend on the types.
        """
        if x.dim() != 2 or matrices.dim() != 3 or matrices.shape[:2] != (self.num_types, x.shape[1]):
            raise ValueError(
                f"x must be sources × width and matrices {self.num_types} types × width × outputs, "
                f"not {tuple(x.shape)} and {tuple(matrices.shape)}"
            )
        backend = self.graph.backend
        if _is_symbolic(x) or self._used_pairs is None:
            return dense(self.aggregate(x, edge_weight, mean).flatten(1), matrices.flatten(0, 1).T, backend=backend)
        into_pairs, into_targets, counts = self._used_pairs
        sums = aggregate(into_pairs, x, edge_weight, "row" if mean else None)
        products = [dense(a, b.T, backend=backend) for a, b in zip(sums.split(counts), matrices.unbind(), strict=True)]
        return aggregate(into_targets, torch.cat(products))

    @cached_property
    def _used_pairs(self) -> tuple[Graph, Graph, list[int]] | None:
        """Graphs from the sources to the pairs in use and on to the targets, and each type's number of pairs.

        That way each pair in use has two rows, its sum and its product. None if a row for every pair is no more.
        """
        source, target = self.graph.incoming.ends()
        sources, targets = self.graph.num_sources, self.graph.num_targets
        pairs, pair = (self._types * targets + target).unique(return_inverse=True)
        if 2 * len(pairs) >= targets * self.num_types:
            return None
        counts = (pairs // targets).bincount(minlength=self.num_types).tolist()
        onward = self._link(torch.arange(len(pairs), device=pairs.device), pairs % targets, (len(pairs), targets))
        return self._link(source, pair, (sources, len(pairs))), onward, counts

    def _link(self, source: Tensor, target: Tensor, sizes: tuple[int, int]) -> Graph:
        edge_index = torch.stack([source, target])
        if needs_reference(edge_index):
            return Graph.from_sorted(*unsorted(edge_index, *sizes), "reference")
        return Graph(edge_index, sizes, self.graph.backend, check=False)


def _is_symbolic(x: Tensor) -> bool:
    return needs_reference(x) or is_traced(x)


def _check(graph: Graph, edge_type: Tensor, num_types: int) -> None:
    if not isinstance(graph, Graph):
        raise ValueError(f"graph must be a Graph, not {type(graph).__name__}")
    if not isinstance(num_types, (int, torch.SymInt)) or num_types < 1:
        raise ValueError(f"num_types must be a positive integer, not {num_types!r}")
    if not isinstance(edge_type, Tensor) or edge_type.is_floating_point() or edge_type.shape != (graph.num_edges,):
        raise ValueError(f"edge_type must be a tensor with an integer for each of the {graph.num_edges} edges")
    if edge_type.device != graph.device:
        raise ValueError(f"edge_type is on {edge_type.device}, but the graph is on {graph.device}")
