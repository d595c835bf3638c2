"""An operation whose first derivative is fused, and whose higher ones come from its reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphadv_kernels.graph.csr import directions
from graphadv_kernels.runtime.dispatch import materialised
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.operators import Operator


def fused_operator(
    name: str, tensors: int, forward: Callable[..., Any], fake: Callable[..., Any],
    gradients: Callable[..., list[Tensor]], reference: Callable[..., Tensor],
) -> Operator:  # fmt: skip
    """Registers `name` and `name_backward`. With `inputs` standing for `tensors` tensors or Nones:

        forward(*inputs, topology, backend, *options)                          -> out, or (out, *kept)
        gradients(grad, [*inputs, *kept], wanted, topology, backend, *options) -> the wanted gradients
        reference(incoming, *inputs, *options)                                 -> out

    `out` is not kept, so the caller may change it in place.
    """

    def gradients_fake(grad: Tensor, saved: list[Any], wanted: list[bool], *_: Any) -> list[Tensor]:
        return [t.new_empty(t.shape) for t, want in zip(saved, wanted, strict=False) if want]

    backward_op = Operator(f"{name}_backward", gradients, gradients_fake)

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rest, kept = inputs[tensors:], () if isinstance(output, Tensor) else output[1:]
        ctx.save_for_backward(*inputs[:tensors], *kept)
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:tensors])
        if grad is None:
            return (None,) * (tensors + len(ctx.rest))
        if torch.is_grad_enabled():
            incoming, options = directions(ctx.rest[0])[0], ctx.rest[2:]
            grads = reference_gradients(lambda *t: reference(incoming, *t, *options), saved[:tensors], wanted, grad)
            return *grads, *[None] * len(ctx.rest)
        found = iter(backward_op(grad, list(saved), wanted, *ctx.rest))
        return *[next(found) if want else None for want in wanted], *[None] * len(ctx.rest)

    return Operator(name, forward, fake, save, backward)


def reference_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Any], wanted: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The wanted gradients of `function(*inputs)`, which can be differentiated again, and None for the others."""
    # Fresh aliases keep the partial derivatives apart, as one input may depend on another.
    inputs = [None if t is None else t.view_as(t) for t in inputs]
    leaves = [t for t, want in zip(inputs, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(function(*inputs), leaves, grad, create_graph=True))
    return [next(found) if want else None for want in wanted]


def contiguous(*tensors: Tensor | None) -> list[Any]:
    """The tensors as a kernel can read them."""
    return [None if tensor is None else materialised(tensor).contiguous() for tensor in tensors]


def room_for(inputs: list[Any], needed: list[bool]) -> list[Any]:
    """An empty gradient for each input that is given and needs one, and None for the others."""
    return [empty(t.shape, t) if need and t is not None else None for t, need in zip(inputs, needed, strict=True)]
