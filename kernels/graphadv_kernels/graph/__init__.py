"""`Graph`: an edge list, checked once and sorted in both directions."""

import operator
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR, PIECE_EDGES, EdgeList, directions, schedule
from graphadv_kernels.runtime.backends import bodies, resolve_backend
from graphadv_kernels.runtime.dispatch import is_recorded, is_traced, needs_reference
from graphadv_kernels.runtime.operators import Operator
from graphadv_kernels.runtime.torch_private import has_storage, without_transforms

MAX_SIZE = 2**31 - 1024  # nodes or edges: slots are int32, with room to read a tile ahead


class Graph:
    """Edges from `edge_index[0]` to `edge_index[1]`, in any order, ready for the kernels.

    `num_nodes` is a count, or `(sources, targets)` for a rectangular graph. `backend` is "cpu",
    "triton", "reference", or "auto" to follow the device. The graph keeps no reference to
    `edge_index`, and never changes.
    """

    def __init__(self, edge_index: Tensor, num_nodes: int | tuple[int, int], backend: str = "auto") -> None:
        sources, targets = _check(edge_index, num_nodes)
        backend = resolve_backend(backend, edge_index.device)
        traced = is_traced(edge_index)
        if is_recorded() or edge_index.is_meta or not (traced or has_storage(edge_index)):
            self._adopt(*_unsorted(edge_index, sources, targets), "reference")
        elif traced:
            missing, *topology = _sort_op.registered(edge_index, sources, targets, backend)
            if backend != "triton":
                topology[3] = topology[7] = None
            self._adopt(*directions(topology), missing, backend)
        else:
            self._adopt(*_sort(edge_index, sources, targets, backend), backend)

    @classmethod
    def from_sorted(cls, incoming: CSR, outgoing: CSR, missing_loops: Tensor, backend: str) -> "Graph":
        """A graph from parts that a kernel made. Nothing is checked."""
        graph = cls.__new__(cls)
        graph._adopt(incoming, outgoing, missing_loops, backend)
        return graph

    def _adopt(self, incoming: CSR, outgoing: CSR, missing_loops: Tensor, backend: str) -> None:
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
        return Graph.from_sorted(self.outgoing, self.incoming, missing, self._backend)

    def edge_index(self) -> Tensor:
        """The edges as they were given, 2 × edges, as int64."""
        return torch.stack(self.incoming.ends())

    def __repr__(self) -> str:
        return (
            f"Graph(sources={self.num_sources}, targets={self.num_targets}, "
            f"edges={self.num_edges}, backend={self._backend!r})"
        )


def scheduled(ptr: Tensor, col: Tensor, eid: Tensor | None, backend: str) -> CSR:
    return CSR(ptr, col, eid, schedule(ptr, col.shape[0]) if backend == "triton" else None)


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
    if not (0 <= sources <= MAX_SIZE and 0 <= targets <= MAX_SIZE):
        raise ValueError(f"num_nodes must be between 0 and {MAX_SIZE}, not {num_nodes}")
    if edge_index.shape[1] > MAX_SIZE:
        raise ValueError(f"edge_index has {edge_index.shape[1]} edges; the limit is {MAX_SIZE}")
    return sources, targets  # type: ignore[return-value]


def _unsorted(edge_index: Tensor, sources: int, targets: int) -> tuple[CSR, CSR, Tensor]:
    source, target = edge_index[0], edge_index[1]
    incoming = EdgeList.of(target, source, targets)
    loops = source.new_zeros(targets).scatter_add(0, incoming.row, (source == target).to(source.dtype))
    return incoming, EdgeList.of(source, target, sources), (loops == 0).float()


def _sort(edge_index: Tensor, sources: int, targets: int, backend: str) -> tuple[CSR, CSR, Tensor]:
    """A graph that is built in inference mode or inside a transform must serve training later."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return _sort(edge_index, sources, targets, backend)
    with without_transforms():
        return _sorted(edge_index, sources, targets, backend)


def _sorted(edge_index: Tensor, sources: int, targets: int, backend: str) -> tuple[CSR, CSR, Tensor]:
    body = bodies("graph", backend)
    edge_index = edge_index.contiguous()
    valid, by_source, by_target, missing = body.survey(edge_index, sources, targets)
    source, target = edge_index[0], edge_index[1]
    if not valid:
        _refuse_ids(source, sources, 0)
        _refuse_ids(target, targets, 1)
    incoming = scheduled(*body.group(target, source, targets, by_target), backend)  # type: ignore[call-arg]
    outgoing = scheduled(*body.group(source, target, sources, by_source), backend)  # type: ignore[call-arg]
    return incoming, outgoing, missing


def _refuse_ids(ids: Tensor, count: int, end: int) -> None:
    wrong = ((ids < 0) | (ids >= count)).nonzero()
    if len(wrong):
        edge = int(wrong[0])
        raise ValueError(f"edge_index[{end}, {edge}] is {int(ids[edge])}, but node ids must be in [0, {count})")


def _sort_edges(edge_index: Tensor, sources: int, targets: int, backend: str) -> list[Tensor]:
    """The parts of a graph, with shapes that do not depend on the ids."""
    incoming, outgoing, missing = _sort(edge_index, sources, targets, backend)
    parts = [missing]
    for ptr, col, eid, plan in (incoming, outgoing):
        eid = torch.arange(len(col), dtype=col.dtype, device=col.device) if eid is None else eid
        parts += [ptr, col, eid, ptr.new_empty((0, 4)) if plan is None else plan]
    return parts


def _sort_edges_fake(edge_index: Tensor, sources: int, targets: int, backend: str) -> list[Tensor]:
    edges = edge_index.shape[1]
    parts = [edge_index.new_empty(targets, dtype=torch.float32)]
    for rows in (targets, sources):
        entries = rows + 2 * (edges // PIECE_EDGES) if backend == "triton" else 0
        shapes = (rows + 1,), (edges,), (edges,), (entries, 4)
        parts += [edge_index.new_empty(shape, dtype=torch.int32) for shape in shapes]
    return parts


_sort_op = Operator("sort_edges", _sort_edges, _sort_edges_fake)
