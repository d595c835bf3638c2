"""Sorting in plain PyTorch."""

import torch
from torch import Tensor


def survey(edge_index: Tensor, sources: int, targets: int) -> tuple[Tensor, Tensor]:
    """Three flags: all ids are valid, sources ascend, targets ascend. Then 1 for each target with no loop."""
    source, target = edge_index
    valid = (source >= 0) & (source < sources) & (target >= 0) & (target < targets)
    flags = torch.stack([valid.all(), (source.diff() >= 0).all(), (target.diff() >= 0).all()])
    missing = torch.ones(targets + 1, dtype=torch.float32, device=source.device)
    missing.index_fill_(0, torch.where(valid & (source == target), target, targets).long(), 0)
    return flags, missing[:targets]


def group(row: Tensor, col: Tensor, rows: int, ascending: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """A stable sort by `row`: `ptr`, `col` and `eid` of a CSR."""
    eid = None
    if not ascending:
        row, order = row.sort(stable=True)
        col, eid = col[order], order.int()
    bounds = torch.arange(rows + 1, dtype=row.dtype, device=row.device)
    ptr = torch.searchsorted(row, bounds, out_int32=True)
    return ptr, col.to(torch.int32, copy=True), eid
