"""The sorted form of an edge set that the kernels walk."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PIECE_EDGES = 256  # on a GPU, a longer row is split between programs


class CSR(NamedTuple):
    """Edges grouped by one end. Row r owns the slots `ptr[r] : ptr[r + 1]`. All are int32.

    `plan` cuts rows into pieces for the Triton kernels, and has four columns. It starts with
    `rows + spare_pieces` pieces, each (row, first slot, slots, partial). `partial` is -1 for a whole
    row, and otherwise the scratch row that takes the piece's sum. Then come `spare_pieces` split
    rows, each (row, first partial, partials, 0). Unused entries have row -1. Rows keep their order,
    so that neighbours stay in the cache. Only small windows are sorted by length, as in SELL-C-σ.
    """

    ptr: Tensor
    col: Tensor  # each slot's other end
    eid: Tensor | None  # each slot's position in the caller's order; None if that is the same
    plan: Tensor | None  # None on the CPU, where tasks find their rows from `ptr`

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


def spare_pieces(edges: int, max_degree: int | None) -> int:
    """A bound on the pieces beyond one for each row, and on the split rows, that needs no look at the device."""
    return 0 if max_degree is not None and max_degree <= PIECE_EDGES else edges // PIECE_EDGES
