"""Sparse aggregation with edge weights, normalisation and self-loops."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from graphadv_kernels.aggregate import reference
from graphadv_kernels.aggregate.hops import NARROW_WIDTH, NarrowHops, WideHops, hop_by_hop
from graphadv_kernels.aggregate.operator import aggregate_op, edge_dot_op
from graphadv_kernels.aggregate.sums import sum_rows
from graphadv_kernels.graph import Graph
from graphadv_kernels.graph.checks import check_floats
from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.runtime.dispatch import is_plain, needs_reference
from graphadv_kernels.scale import inverse_degree

Loops = bool | float | Tensor | Literal["all"]
_Factors = tuple[Tensor | None, Tensor | None, Tensor | None]


def aggregate(
    graph: Graph, x: Tensor, edge_weight: Tensor | None = None, norm: str | None = None, self_loops: Loops = False
) -> Tensor:
    """Sum each node's incoming features: out[i] = Σ c(e) · x[j] over the edges e from j to i.

    With d the weighted in-degree, c(e) is w(e) for `norm=None`, w(e) / d[i] for "row" and
    w(e) / √(d[i] · d[j]) for "sym". A degree of zero gives a factor of zero.

    `x` is sources × width, or sources × heads × width. `edge_weight` has one weight for each edge,
    in the order that the graph was given in, or is edges × heads; None means ones. `self_loops=True`
    adds a loop of weight 1 to each node that has none, and a number adds one of that weight. A
    tensor, nodes [× heads], adds those loops to all nodes, and "all" adds ones. The result has the type of `x`,
    and is differentiable to any order in `x` and the weights, through the degrees too.
    """
    return Adjacency(graph, edge_weight).aggregate(x, norm, self_loops)


class Adjacency:
    """A graph with weights, for one forward pass. Its layers share the degrees and their gradient.

    `degree`, if given, stands for the weighted in-degree, and gradients stop there. `mirrored` vouches
    that `graph.outgoing.eid` leads from each edge to one of the same weight, as in a symmetric `CoalescedGraph`.
    """

    def __init__(
        self, graph: Graph, weight: Tensor | None = None, degree: Tensor | None = None, mirrored: bool = False
    ) -> None:
        if not isinstance(graph, Graph):
            raise ValueError(f"graph must be a Graph, not {type(graph).__name__}")
        if weight is not None:
            check_values("edge_weight", weight, graph, graph.num_edges, "edges", (1, 2))
        self.graph, self.weight, self.degree, self.mirrored = graph, weight, degree, mirrored
        self._results: dict[tuple[object, ...], Tensor] = {}

    def aggregate(self, x: Tensor, norm: str | None = None, self_loops: Loops = False) -> Tensor:
        """See `graphadv_kernels.aggregate`."""
        graph, factors = self.graph, self._factors(x, norm, self_loops)
        backend = graph.backend
        if backend == "reference" or (not x.numel() and 0 in x.shape[1:]):
            return reference.aggregate(graph.incoming, x, *factors, norm == "sym")
        if x.dtype == torch.float16 and backend == "cpu":
            return aggregate_op(x.float(), *factors, graph.topology, norm == "sym", "cpu").half()
        return aggregate_op(x, *factors, graph.topology, norm == "sym", backend)

    def hops(self, x: Tensor, hop_weights: Tensor, norm: str | None, self_loops: bool) -> Tensor:
        """Σ hop_weights[k] · Âᵏ · x, where Â is `aggregate` with these options on a square graph."""
        graph = self.graph
        together = x.shape[1] * (len(hop_weights) - 1) if x.dim() == 2 else 0
        special = is_plain(x, hop_weights, self.weight, self.degree)
        if special or together <= 0 or graph.backend == "reference" or x.dtype == torch.float16:
            return hop_by_hop(lambda x: self.aggregate(x, norm, self_loops), x, hop_weights)
        if graph.num_sources != graph.num_targets:
            raise ValueError(f"hops need a square graph, not {graph}")
        factors = (None if t is None else t.contiguous() for t in self._factors(x, norm, self_loops))
        backend, width = graph.backend, x.shape[1]
        missing = -width % (16 // x.element_size()) if backend == "triton" else 0
        arguments = hop_weights, *factors, graph.topology, norm == "sym", backend
        if together <= NARROW_WIDTH:
            return NarrowHops.apply(x, *arguments, width + missing)
        padded = torch.nn.functional.pad(x, (0, missing)) if missing else x  # once, and not at every hop
        out = WideHops.apply(padded, *arguments, self.mirrored)
        return out[:, :width] if missing else out

    def _factors(self, x: Tensor, norm: str | None, self_loops: Loops) -> _Factors:
        """Checks `x`, and gives the weights, the scales and the loops in the type and shape for it."""
        graph = self.graph
        check_values("x", x, graph, graph.num_sources, "source nodes", (2, 3))
        real, weight = sum_dtype(x.dtype), self.weight
        loops = None if self_loops is False else self.loops(self_loops, real)
        if (norm == "sym" or loops is not None) and graph.num_sources != graph.num_targets:
            raise ValueError(f"norm='sym' and self_loops need a square graph, not {graph}")
        if weight is not None and weight.dtype != real:
            weight = weight.to(real)
        scale = None if norm is None else self.scale(norm, self_loops, real)
        if x.dim() == 2 and (weight is None or weight.dim() == 1) and (loops is None or loops.dim() == 1):
            return weight, scale, loops
        return _per_head(weight, x), _per_head(scale, x), _per_head(loops, x)

    def sparse_weight(self) -> Tensor | None:
        """The weights, for a layer that rescales each edge and so has to see all of them."""
        return self.weight

    def edge_dot(self, x: Tensor, y: Tensor) -> Tensor:
        """⟨x[source], y[target]⟩ for each edge, with no edges × width tensor."""
        graph = self.graph
        check_values("x", x, graph, graph.num_sources, "source nodes", (2, 3))
        check_values("y", y, graph, graph.num_targets, "target nodes", (2, 3))
        if x.shape[1:] != y.shape[1:]:
            raise ValueError(f"x and y differ in width: {tuple(x.shape)} and {tuple(y.shape)}")
        real = x.dtype if x.dtype == torch.bfloat16 else sum_dtype(x.dtype)
        x, y = x.to(real), y.to(real)
        if graph.backend == "reference" or 0 in x.shape[1:]:
            return reference.edge_dot(graph.incoming, x, y)
        return edge_dot_op(x, y, graph.topology, graph.backend)

    def scale(self, norm: str, self_loops: Loops, dtype: torch.dtype) -> Tensor:
        """Each target's degree, loops included, to the power that `norm` asks for."""
        if norm not in ("sym", "row"):
            raise ValueError(f"norm must be None, 'sym' or 'row', not {norm!r}")

        def compute() -> Tensor:
            return inverse_degree(
                self.in_degree(dtype), self.loops(self_loops, dtype), norm == "sym", self.graph.backend
            )

        return compute() if isinstance(self_loops, Tensor) else self._kept(compute, norm, self_loops, dtype)

    def _kept(self, compute: Callable[[], Tensor], *names: object) -> Tensor:
        key = *names, torch.is_grad_enabled(), torch.compiler.is_compiling() or torch.is_inference_mode_enabled()
        if key in self._results:
            return self._results[key]
        result = compute()
        if not needs_reference():
            self._results[key] = result
        return result

    def in_degree(self, dtype: torch.dtype) -> Tensor:
        incoming, backend = self.graph.incoming, self.graph.backend
        if self.degree is not None:
            return _as(self.degree, dtype)
        if self.weight is None:
            return incoming.degrees().to(dtype)
        return sum_rows(_as(self.weight, dtype), incoming, backend)

    def loops(self, self_loops: Loops, dtype: torch.dtype) -> Tensor | None:
        """The weight of the loop that is added to each node."""
        if isinstance(self_loops, Tensor):
            check_values("self_loops", self_loops, self.graph, self.graph.num_targets, "nodes", (1, 2))
            return _as(self_loops, dtype)
        if isinstance(self_loops, str):
            if self_loops != "all":
                raise ValueError(f"self_loops must be a number, a tensor or 'all', not {self_loops!r}")
            return self._kept(lambda: torch.ones_like(self.graph.missing_loops, dtype=dtype), dtype)
        if not self_loops:
            return None
        missing = _as(self.graph.missing_loops, dtype)
        return missing if self_loops == 1 else missing * self_loops


def check_values(name: str, values: Tensor, graph: Graph, count: int, of: str, dims: tuple[int, int]) -> None:
    """Refuse anything but a dense float tensor on the graph's device with `count` rows."""
    check_floats(name, values, graph)
    if values.dim() not in dims:
        shape = tuple(values.shape)
        raise ValueError(f"{name} must have {dims[0]} or {dims[1]} dimensions, not shape {shape}")
    if type(rows := values.shape[0]) is not Tensor and rows != count:  # it is a tensor in `torch.jit.trace`
        raise ValueError(f"{name} has {rows} rows, but the graph has {count} {of}")


def _as(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes a microsecond to do nothing."""
    return values if values.dtype == dtype else values.to(dtype)


def _per_head(factor: Tensor | None, x: Tensor) -> Tensor | None:
    if factor is None:
        return None
    heads = x.shape[1] if x.dim() == 3 else 1
    if factor.dim() == 2 and factor.shape[1] not in (1, heads):
        raise ValueError(
            f"edge_weight or self_loops has {factor.shape[1]} heads, so x must be nodes × "
            f"{factor.shape[1]} × width, not {tuple(x.shape)}"
        )
    if x.dim() == 2:
        return factor[:, 0] if factor.dim() == 2 else factor
    return (factor if factor.dim() == 2 else factor[:, None]).expand(-1, heads)
