"""From an edge list to the CSRs of both directions."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR, EdgeList, spare_pieces
from graphadv_kernels.runtime.backends import bodies
from graphadv_kernels.runtime.memory import moved
from graphadv_kernels.runtime.operators import Operator
from graphadv_kernels.runtime.torch_private import without_transforms


@contextmanager
def _lasting() -> Iterator[None]:
    """A graph that is built in inference mode or inside a transform must serve training later."""
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(), without_transforms():
        yield


def sort(edge_index: Tensor, sources: int, targets: int, backend: str, check: bool = True) -> tuple[CSR, CSR, Tensor]:
    """The incoming and the outgoing edges, with no plan yet, and the missing loops."""
    with _lasting():
        body, edge_index = bodies("graph", backend), edge_index.contiguous()
        flags, missing = body.survey(edge_index, sources, targets)
        valid, by_source, by_target = flags.tolist() if check or flags.is_cpu else (True, False, False)
        source, target = edge_index[0], edge_index[1]
        if not valid:
            _refuse_ids(source, sources, 0)
            _refuse_ids(target, targets, 1)
        incoming = CSR._make((*body.group(target, source, targets, by_target), None))
        return incoming, CSR._make((*body.group(source, target, sources, by_source), None)), missing


def unsorted(edge_index: Tensor, sources: int, targets: int) -> tuple[CSR, CSR, Tensor]:
    source, target = edge_index[0], edge_index[1]
    incoming = EdgeList.of(target, source, targets)
    loops = source.new_zeros(targets).scatter_add(0, incoming.row, (source == target).to(source.dtype))
    return incoming, EdgeList.of(source, target, sources), (loops == 0).float()


def scheduled(ptr: Tensor, col: Tensor, eid: Tensor | None, backend: str, max_degree: int | None = None) -> CSR:
    """A CSR with the plan that `backend` needs."""
    if backend != "triton":
        return CSR(ptr, col, eid, None)
    with _lasting():
        return CSR(ptr, col, eid, bodies("graph", backend).schedule(ptr, col.shape[0], max_degree))


def moved_csr(csr: CSR, device: torch.device, backend: str, max_degree: int | None) -> CSR:
    return scheduled(moved(csr.ptr, device), moved(csr.col, device), moved(csr.eid, device), backend, max_degree)


def longest_row(*sides: CSR) -> int:
    """Reading it waits for the device."""
    return int(torch.cat([csr.degrees() for csr in sides]).max()) if sides[0].edges else 0


def _refuse_ids(ids: Tensor, count: int, end: int) -> None:
    wrong = ((ids < 0) | (ids >= count)).nonzero()
    if len(wrong):
        edge = int(wrong[0])
        raise ValueError(f"edge_index[{end}, {edge}] is {int(ids[edge])}, but node ids must be in [0, {count})")


def _sort_edges(edge_index: Tensor, sources: int, targets: int, backend: str) -> list[Tensor]:
    """The parts of a graph, with shapes that do not depend on the ids."""
    incoming, outgoing, missing = sort(edge_index, sources, targets, backend)
    parts = [missing]
    for csr in (incoming, outgoing):
        ptr, col, eid, plan = scheduled(*csr[:3], backend)
        eid = torch.arange(len(col), dtype=col.dtype, device=col.device) if eid is None else eid
        parts += [ptr, col, eid, ptr.new_empty((0, 4)) if plan is None else plan]
    return parts


def _sort_edges_fake(edge_index: Tensor, sources: int, targets: int, backend: str) -> list[Tensor]:
    edges = edge_index.shape[1]
    parts = [edge_index.new_empty(targets, dtype=torch.float32)]
    for rows in (targets, sources):
        entries = rows + 2 * spare_pieces(edges, None) if backend == "triton" else 0
        shapes = (rows + 1,), (edges,), (edges,), (entries, 4)
        parts += [edge_index.new_empty(shape, dtype=torch.int32) for shape in shapes]
    return parts


sort_op = Operator("sort_edges", _sort_edges, _sort_edges_fake)
