"""The operator of the maximum and minimum, and its derivatives.

With m = sign · w · x[j] for an edge from j to i, the forward pass keeps top[i] = max m, which is
-∞ without edges. The backward pass divides the gradient of each out[i] by the number of edges with
m = top[i], and then each source collects these shares over its outgoing edges.
"""

from typing import Any

from torch import Tensor

from graphadv_kernels.extreme import reference
from graphadv_kernels.graph.csr import directions
from graphadv_kernels.runtime.backends import bodies, sum_dtype
from graphadv_kernels.runtime.derivatives import contiguous, fused_operator, room_for
from graphadv_kernels.runtime.memory import empty


def _extreme(
    x: Tensor, weight: Tensor | None, topology: list[Tensor | None], backend: str, sign: int, skip_zeros: bool
) -> tuple[Tensor, Tensor]:
    incoming = directions(topology)[0]
    shape = incoming.rows, *x.shape[1:]
    out, top = empty(shape, x), empty(shape, x, sum_dtype(x.dtype))
    bodies("extreme", backend).forward(incoming, *contiguous(x, weight), sign, skip_zeros, out, top)
    return out, top


def _extreme_fake(x: Tensor, weight: Any, topology: Any, *_: Any) -> tuple[Tensor, Tensor]:
    shape = directions(topology)[0].rows, *x.shape[1:]
    return x.new_empty(shape), x.new_empty(shape, dtype=sum_dtype(x.dtype))


def _gradients(
    grad: Tensor, saved: list[Tensor | None], wanted: list[bool], topology: list[Tensor | None], backend: str,
    sign: int, skip_zeros: bool,
) -> list[Tensor]:  # fmt: skip
    grad, x, weight, top = contiguous(grad, *saved)
    grads = room_for([x, weight], [True, wanted[1]])
    bodies("extreme", backend).backward(*directions(topology), x, weight, sign, skip_zeros, grad, top, *grads)
    return [g for g, want in zip(grads, wanted, strict=True) if want]


extreme_op = fused_operator("aggregate_extreme", 2, _extreme, _extreme_fake, _gradients, reference.extreme)
