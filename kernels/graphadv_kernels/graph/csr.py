"""The sorted form of an edge set that the kernels walk."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PIECE_EDGES = 256  # on a GPU, a longer row is split between programs


class CSR(NamedTuple):
    """Edges grouped by one end. Row r owns the slots `ptr[r] : ptr[r + 1]`. All are int32."""

    ptr: Tensor
    col: Tensor  # each slot's other end
    eid: Tensor | None  # each slot's position in the caller's order; None if that is the same
    plan: Tensor | None  # the Triton kernels' schedule; CPU tasks find theirs from `ptr`

    @property
    def rows(self) -> int:
        return self.ptr.shape[0] - 1

    @property
    def edges(self) -> int:
        return self.col.shape[0]

    def degrees(self) -> Tensor:
        """How many edges each row has."""
        return self.ptr[1:] - self.ptr[:-1]

    def row_of_slot(self) -> Tensor:
        return torch.repeat_interleave(self.degrees(), output_size=self.edges)

    def ends(self) -> tuple[Tensor, Tensor]:
        """Each edge's column and row as int64, in the caller's order."""
        ends = torch.stack([self.col, self.row_of_slot()]).long()
        if self.eid is not None:
            ends = torch.empty_like(ends).scatter(1, self.eid.long().expand_as(ends), ends)
        return ends[0], ends[1]


class EdgeList(CSR):
    """Edges left in the caller's order, for tracers and transforms. Only the reference back end reads them."""

    row: Tensor

    @classmethod
    def of(cls, row: Tensor, col: Tensor, rows: int) -> "EdgeList":
        row, col = row.to(torch.int64, copy=True), col.to(torch.int64, copy=True)
        edges = cls(row.new_zeros(rows + 1).scatter_add(0, row + 1, torch.ones_like(row)).cumsum(0), col, None, None)
        edges.row = row
        return edges

    def row_of_slot(self) -> Tensor:
        return self.row

    def ends(self) -> tuple[Tensor, Tensor]:
        return self.col, self.row


def directions(topology: Sequence[Any]) -> tuple[CSR, CSR]:
    """The incoming and outgoing edges, from the flat list that operators take."""
    return CSR(*topology[:4]), CSR(*topology[4:])


def schedule(ptr: Tensor, edges: int) -> Tensor:
    """Cut rows into pieces of at most PIECE_EDGES slots, longest first, for the Triton kernels.

    The plan has four columns. It starts with `rows + edges // PIECE_EDGES` pieces, each (row,
    first slot, slots, partial). `partial` is -1 for a whole row, and otherwise the scratch row
    that takes the piece's sum. Then come `edges // PIECE_EDGES` split rows, each (row, first
    partial, partials, 0). Unused entries have row -1. These sizes are upper bounds, so nothing
    waits for the device.
    """
    rows, spare = ptr.shape[0] - 1, edges // PIECE_EDGES
    if rows == 0:
        return ptr.new_empty((0, 4))
    ptr = ptr.long()
    counts = ((ptr.diff() + PIECE_EDGES - 1) // PIECE_EDGES).clamp(min=1)
    partials = torch.where(counts > 1, counts, 0)
    first_partial, stops = partials.cumsum(0) - partials, counts.cumsum(0)

    piece = torch.arange(rows + spare, device=ptr.device)
    used = piece < stops[-1]
    row = torch.searchsorted(stops, piece, right=True).clamp(max=rows - 1)
    within = piece - (stops - counts)[row]
    start = (ptr[row] + within * PIECE_EDGES) * used
    length = (ptr[row + 1] - start).clamp(max=PIECE_EDGES) * used
    partial = torch.where(used & (counts[row] > 1), first_partial[row] + within, -1)
    pieces = torch.stack([torch.where(used, row, -1), start, length, partial], dim=1)

    rank = torch.arange(1, spare + 1, device=ptr.device)
    found = torch.searchsorted((counts > 1).cumsum(0), rank)
    hub, used = found.clamp(max=rows - 1), found < rows
    columns = [torch.where(used, hub, -1), first_partial[hub], partials[hub] * used, 0 * hub]
    longest_first = length.argsort(descending=True, stable=True)
    return torch.cat([pieces[longest_first], torch.stack(columns, dim=1)]).int()
