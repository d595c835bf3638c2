"""Aggregation over typed edges, as `aggregate` on graphs that have a row for each target and type."""

import torch
from torch import Tensor

from graphadv_kernels.aggregate import aggregate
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
        self._used_pairs: tuple[Graph, Graph, list[int]] | None = None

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

        Only the pairs of target and type that have an edge take memory and time, except under a
        tracer, where shapes cannot depend on the types.
        """
        if x.dim() != 2 or matrices.dim() != 3 or matrices.shape[:2] != (self.num_types, x.shape[1]):
            raise ValueError(
                f"x must be sources × width and matrices {self.num_types} types × width × outputs, "
                f"not {tuple(x.shape)} and {tuple(matrices.shape)}"
            )
        if _is_symbolic(x):
            return self.aggregate(x, edge_weight, mean).flatten(1) @ matrices.flatten(0, 1)
        if self._used_pairs is None:
            self._used_pairs = self._find_pairs()
        into_pairs, into_targets, counts = self._used_pairs
        sums = aggregate(into_pairs, x, edge_weight, "row" if mean else None)
        products = [part @ matrix for part, matrix in zip(sums.split(counts), matrices.unbind(), strict=True)]
        return aggregate(into_targets, torch.cat(products))

    def _find_pairs(self) -> tuple[Graph, Graph, list[int]]:
        """Graphs from the sources to the pairs in use and on to the targets, and each type's number of pairs."""
        source, target = self.graph.incoming.ends()
        sources, targets = self.graph.num_sources, self.graph.num_targets
        pairs, pair = (self._types * targets + target).unique(return_inverse=True)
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
