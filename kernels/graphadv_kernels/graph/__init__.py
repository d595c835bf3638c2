"""`Graph`: an edge list, checked once and sorted in both directions."""

import operator
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.graph.build import longest_row, moved_csr, scheduled, sort, sort_op, unsorted
from graphadv_kernels.graph.csr import CSR, EdgeList, directions
from graphadv_kernels.runtime.backends import resolve_backend
from graphadv_kernels.runtime.dispatch import is_recorded, is_traced, needs_reference
from graphadv_kernels.runtime.memory import moved
from graphadv_kernels.runtime.torch_private import has_storage

MAX_SIZE = 2**31 - 1024  # nodes or edges: slots are int32, with room to read a tile ahead


class Graph:
    """Edges from `edge_index[0]` to `edge_index[1]`, in any order, ready for the kernels.

    `num_nodes` is a count, or `(sources, targets)` for a rectangular graph. `backend` is "cpu",
    "triton", "reference", or "auto" to follow the device. The graph keeps no reference to
    `edge_index`, and never changes.

    On a GPU, checking the ids waits for the device. `check=False` vouches for them, and nothing
    waits. `max_degree` is then a hint: if no node has more than 256 edges, every sum saves a launch.
    """

    def __init__(
        self, edge_index: Tensor, num_nodes: int | tuple[int, int], backend: str = "auto", *, check: bool = True,
        max_degree: int | None = None,
    ) -> None:  # fmt: skip
        sources, targets = _check(edge_index, num_nodes)
        backend = resolve_backend(backend, edge_index.device)
        traced = is_traced(edge_index)
        if is_recorded() or edge_index.is_meta or not (traced or has_storage(edge_index)):
            self._adopt(*unsorted(edge_index, sources, targets), "reference", None)
        elif traced:
            missing, *topology = sort_op.registered(edge_index, sources, targets, backend)
            if backend != "triton":
                topology[3] = topology[7] = None
            self._adopt(*directions(topology), missing, backend, None)
        else:
            incoming, outgoing, missing = sort(edge_index, sources, targets, backend, check)
            if backend == "triton":
                max_degree = longest_row(incoming, outgoing) if check else max_degree
                incoming, outgoing = (scheduled(*csr[:3], backend, max_degree) for csr in (incoming, outgoing))
            self._adopt(incoming, outgoing, missing, backend, max_degree)

    @classmethod
    def from_sorted(
        cls, incoming: CSR, outgoing: CSR, missing_loops: Tensor, backend: str, max_degree: int | None = None
    ) -> "Graph":
        """A graph from parts that a kernel made. Nothing is checked."""
        graph = cls.__new__(cls)
        graph._adopt(incoming, outgoing, missing_loops, backend, max_degree)
        return graph

    def _adopt(self, incoming: CSR, outgoing: CSR, missing_loops: Tensor, backend: str, max_degree: int | None) -> None:
        self.max_degree = max_degree  # a bound for both directions, where the host knows one
        self.incoming, self.outgoing, self._backend = incoming, outgoing, backend
        self.missing_loops = missing_loops  # fp32: 1 for a target without a self-loop, else 0
        self.topology: list[Any] = [*incoming, *outgoing]
        self.num_sources, self.num_targets = outgoing.rows, incoming.rows
        self.num_edges, self.device = incoming.edges, incoming.ptr.device

    @property
    def backend(self) -> str:
        """The back end for a call that is made now: "reference" under a transform or a tracer."""
        return "reference" if needs_reference() else self._backend

    def reversed(self) -> "Graph":
        """The same edges in the same order, pointing the other way. Nothing is sorted again."""
        missing = torch.nn.functional.pad(self.missing_loops, (0, self.num_sources - self.num_targets), value=1)
        return Graph.from_sorted(self.outgoing, self.incoming, missing, self._backend, self.max_degree)

    def to(self, device: torch.device | str, backend: str = "auto") -> "Graph":
        """The same graph on `device`. Nothing is sorted again, and a graph from the CPU waits for nothing."""
        device = torch.device(device)
        backend, max_degree = resolve_backend(backend, device), self.max_degree
        if isinstance(self.incoming, EdgeList):
            return Graph(self.edge_index().to(device), (self.num_sources, self.num_targets), backend)
        if max_degree is None and backend == "triton" and self.device.type == "cpu":
            max_degree = longest_row(self.incoming, self.outgoing)
        incoming = moved_csr(self.incoming, device, backend, max_degree)
        if self.outgoing.col is self.incoming.col:
            outgoing = incoming._replace(eid=moved(self.outgoing.eid, device))
        else:
            outgoing = moved_csr(self.outgoing, device, backend, max_degree)
        return Graph.from_sorted(incoming, outgoing, moved(self.missing_loops, device), backend, max_degree)

    def edge_index(self) -> Tensor:
        """The edges as they were given, 2 × edges, as int64."""
        return torch.stack(self.incoming.ends())

    def __repr__(self) -> str:
        return (
            f"Graph(sources={self.num_sources}, targets={self.num_targets}, "
            f"edges={self.num_edges}, backend={self._backend!r})"
        )


def _check(edge_index: Tensor, num_nodes: Any) -> tuple[int, int]:
    sizes: Any = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
    if torch.jit.is_tracing():  # sizes are tensors there, and reading them would fix them in the trace
        return sizes
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        raise ValueError(f"edge_index must be a dense tensor, not {type(edge_index).__name__}")
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"edge_index must have shape (2, edges), not {tuple(edge_index.shape)}")
    if edge_index.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"edge_index must be int64 or int32, not {edge_index.dtype}")
    try:
        sources, targets = (n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in sizes)
    except (TypeError, ValueError):
        raise ValueError(f"num_nodes must be an integer or two, not {num_nodes!r}") from None
    # In an export, a batch's number of graphs is a symbol with no value to compare.
    if not is_recorded() and not (0 <= sources <= MAX_SIZE and 0 <= targets <= MAX_SIZE):
        raise ValueError(f"num_nodes must be between 0 and {MAX_SIZE}, not {num_nodes}")
    if edge_index.shape[1] > MAX_SIZE:
        raise ValueError(f"edge_index has {edge_index.shape[1]} edges; the limit is {MAX_SIZE}")
    return sources, targets  # type: ignore[return-value]
