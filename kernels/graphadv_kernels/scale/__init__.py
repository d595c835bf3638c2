"""The factors that normalise an aggregation: (degree + loops) to the power −1 or −½, and 0 where that sum is 0.

In torch this and its gradient are a dozen small operators, which on a small graph outlast the aggregation.
"""

from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.runtime.backends import bodies
from graphadv_kernels.runtime.dispatch import is_plain, two_way_backward
from graphadv_kernels.scale import reference


def inverse_degree(degree: Tensor, loops: Tensor | None, root: bool, backend: str) -> Tensor:
    """Both are nodes [× heads], in fp32 or fp64. `root` asks for the power −½."""
    if loops is not None and loops.shape != degree.shape:
        degree, loops = (t if t.dim() == 2 else t[:, None] for t in (degree, loops))
        degree, loops = degree + loops, None
    if backend == "reference" or is_plain(degree, loops):
        return reference.inverse_degree(degree, loops, root)
    if torch.is_grad_enabled() and (degree.requires_grad or (loops is not None and loops.requires_grad)):
        return _InverseDegree.apply(degree, loops, root, backend)
    return _elementwise(degree, loops, root, False, backend)


def _elementwise(first: Tensor, second: Tensor | None, root: bool, backward: bool, backend: str) -> Tensor:
    out = torch.empty_like(first := first.contiguous())
    bodies("scale", backend).power(out, first, None if second is None else second.contiguous(), root, backward)
    return out


class _InverseDegree(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, degree: Tensor, loops: Tensor | None, root: bool, backend: str) -> Tensor:
        scale, ctx.rest = _elementwise(degree, loops, root, False, backend), (root, backend)
        ctx.save_for_backward(scale)
        return scale

    @staticmethod
    @two_way_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (scale,), (root, backend) = ctx.saved_tensors, ctx.rest
        if torch.is_grad_enabled():
            slope = grad * (scale**3 / -2 if root else -(scale**2))
        else:
            slope = _elementwise(scale, grad, root, True, backend)
        return slope, slope if ctx.needs_input_grad[1] else None, None, None
