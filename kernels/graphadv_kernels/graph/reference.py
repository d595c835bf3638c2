"""Sorting in plain PyTorch."""

import torch
from torch import Tensor


def survey(edge_index: Tensor, sources: int, targets: int) -> tuple[bool, bool, bool, Tensor]:
    """Whether all ids are valid, sources ascend and targets ascend; 1 where a loop is missing."""
    source, target = edge_index
    valid = ((source >= 0) & (source < sources) & (target >= 0) & (target < targets)).all()
    flags = torch.stack([valid, (source.diff() >= 0).all(), (target.diff() >= 0).all()]).tolist()
    missing = torch.ones(targets + 1, dtype=torch.float32, device=source.device)
    if flags[0]:
        missing.index_fill_(0, torch.where(source == target, target, targets).long(), 0)
    return flags[0], flags[1], flags[2], missing[:targets]


def group(row: Tensor, col: Tensor, rows: int, ascending: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """A stable sort by `row`: `ptr`, `col` and `eid` of a CSR."""
    eid = None
    if not ascending:
        row, order = row.sort(stable=True)
        col, eid = col[order], order.int()
    bounds = torch.arange(rows + 1, dtype=row.dtype, device=row.device)
    ptr = torch.searchsorted(row, bounds, out_int32=True)
    return ptr, col.to(torch.int32, copy=True), eid
