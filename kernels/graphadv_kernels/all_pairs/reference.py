"""Every pair in plain PyTorch, a band of rows at a time."""

import torch
from torch import Tensor

from graphadv_kernels.all_pairs.codes import AS_GIVEN, FIXED, FROM_EPS, FROM_NOISE, FROM_ZERO, SYMMETRIC, Box
from graphadv_kernels.runtime.noise import pair_bits, signed_unit


def _bands(codes: Tensor) -> tuple[Tensor, ...]:
    return torch.arange(len(codes), device=codes.device).split(256)


def weights(codes: Tensor, rows: Tensor, order: int, box: Box, dtype: torch.dtype) -> Tensor:
    row, col = rows[:, None], torch.arange(len(codes), device=codes.device)
    first = row.maximum(col) if order == SYMMETRIC else row if order == AS_GIVEN else col
    noise = signed_unit(pair_bits(box.key, first, row + col - first).to(dtype))
    code = codes[rows].to(dtype)
    value = (box.start * noise).clamp(0, box.eps) + (code - FROM_NOISE) * box.step
    value = torch.where(code >= FROM_ZERO - 32, (code - FROM_ZERO) * box.step, value)
    value = torch.where(code >= FROM_EPS - 32, box.eps + (code - FROM_EPS) * box.step, value)
    return value.masked_fill(code == FIXED, 0)


def pair_sum(codes: Tensor, order: int, box: Box, columns: Tensor, out: Tensor) -> None:
    for rows in _bands(codes):
        out[rows] = weights(codes, rows, order, box, out.dtype) @ columns.t()


def pair_step(codes: Tensor, order: int, box: Box, left: Tensor, right: Tensor, degree: Tensor) -> None:
    for rows in _bands(codes):
        slope = left[:, rows].t() @ right
        sign = (slope + right[:, rows].t() @ left if order == SYMMETRIC else slope).sign()
        sign = sign.masked_fill(codes[rows] == FIXED, 0)
        moved = weights(codes, rows, order, box, degree.dtype) + sign * box.step
        code = (codes[rows] + sign).masked_fill(moved < 0, FROM_ZERO).masked_fill(moved > box.eps, FROM_EPS)
        codes[rows], degree[rows] = code.to(codes.dtype), moved.clamp(0, box.eps).sum(1)
