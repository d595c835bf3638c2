"""The sign-gradient step with its ℓ∞ projection."""

import math
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.graph.coalesce import CoalescedGraph
from graphadv_kernels.runtime.backends import bodies, resolve_backend, sum_dtype
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.operators import Operator
from graphadv_kernels.step import reference


def sign_step_(
    value: Tensor,
    grad: Tensor,
    clean: Tensor,
    step_size: float | Tensor,
    eps: float | Tensor,
    lower: float = 0.0,
    upper: float = math.inf,
    backend: str = "auto",
) -> Tensor:
    """Add `step_size · sign(grad)` to `value` and project it, in place and in one pass.

    Each element ends within `eps` of `clean`, at or above `lower`, and at or below `upper` unless
    its clean value was above that already. `step_size` and `eps` are numbers, or tensors shaped
    like `value`. Autograd does not record the step. Returns `value`.
    """
    named = {"value": value, "grad": grad, "clean": clean, "step_size": step_size, "eps": eps}
    for name, given in named.items():
        if not isinstance(given, Tensor):
            if name not in ("step_size", "eps"):
                raise ValueError(f"{name} must be a tensor, not {type(given).__name__}")
        elif not given.is_floating_point():
            raise ValueError(f"{name} must be floating point, not {given.dtype}")
        elif given.shape != value.shape or given.device != value.device:
            raise ValueError(
                f"{name} has shape {tuple(given.shape)} on {given.device}, but value has shape "
                f"{tuple(value.shape)} on {value.device}"
            )
    if not isinstance(eps, Tensor) and not eps >= 0:
        raise ValueError(f"eps must be at least 0, not {eps}")
    if not lower <= upper:
        raise ValueError(f"lower must not exceed upper, but they are {lower} and {upper}")
    backend, real = resolve_backend(backend, value.device), sum_dtype(value.dtype)
    with torch.no_grad():
        work, grad, clean = (t.to(real).resolve_neg().contiguous() for t in (value, grad, clean))
        sizes = (*_one_or_each(eps, real), *_one_or_each(step_size, real))
        sign_step_op(work, grad, clean, *sizes, float(lower), float(upper), backend)
        if work is not value:
            value.copy_(work)
    return value


def graph_step_(
    base: CoalescedGraph,
    weight: Tensor,
    eps: float | Tensor,
    fraction: float,
    upper: float,
    grads: tuple[Tensor | None, Tensor | None] = (None, None),
    key: int = 0,
    corners: bool = False,
) -> Tensor:
    """One move of an adversary on `weight`, by `fraction · eps`. Returns the new degrees.

    `grads` are the gradients of the weights at fixed degrees, and of the degrees. One pass joins
    them, adds the reverse edge's in a symmetric graph, steps, projects and sums the degrees. With
    no gradient, the move starts from the clean weights and follows the noise of `key`: uniform, or
    just its sign if `corners`. Self-loops keep their weight, and a clean weight of −∞ stays at 0.
    """
    graph = base.graph
    degree = empty((graph.num_targets,), weight)
    with torch.no_grad():
        bodies("step", graph.backend).graph_step(
            graph.incoming, graph.outgoing.eid if base.symmetric else None, weight, base.weight,
            *(None if grad is None else grad.contiguous() for grad in grads),
            *_one_or_each(eps, weight.dtype), float(fraction), float(upper), key, corners, degree,
        )  # fmt: skip
    torch.autograd.graph.increment_version(weight)
    return degree


def _one_or_each(size: float | Tensor, dtype: torch.dtype) -> tuple[float, Any]:
    return (0.0, size.to(dtype).contiguous()) if isinstance(size, Tensor) else (float(size), None)


def _sign_step(
    value: Tensor, grad: Tensor, clean: Tensor, eps: float, eps_each: Tensor | None, step: float,
    step_each: Tensor | None, lower: float, upper: float, backend: str,
) -> None:  # fmt: skip
    bodies("step", backend).sign_step(value, grad, clean, eps, eps_each, step, step_each, lower, upper)
    torch.autograd.graph.increment_version(value)


sign_step_op = Operator(
    "sign_step_",
    _sign_step,
    lambda *_: None,
    mutates=("value",),
    reference=lambda *inputs: reference.sign_step(*inputs[:-1]),
)
