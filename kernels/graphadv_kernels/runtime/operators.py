"""One definition of an operation serves both `torch.library` and plain eager calls."""

from collections.abc import Callable
from typing import Any

import torch

from graphadv_kernels.runtime.dispatch import eager_tensors, is_traced, needs_reference, two_way_backward


class Operator:
    """Registers `function` as `torch.ops.graphadv.<name>`, with its shapes and its derivative.

    Tracers see the registered operator. Eager calls go straight to the function, because the
    dispatcher takes longer than the kernels do on a small graph. `reference` is the same function
    in plain PyTorch. An operator needs one if a backward pass calls it, as a transform may begin there.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        fake: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
        mutates: tuple[str, ...] = (),
        reference: Callable[..., Any] | None = None,
    ) -> None:
        self.name, self.reference = name, reference
        definition = torch.library.custom_op(f"graphadv::{name}", function, mutates_args=mutates)
        definition.register_fake(fake)
        self.registered = getattr(torch.ops.graphadv, name).default
        self.function = self.differentiable = function
        if save is not None and backward is not None:
            backward = two_way_backward(backward)
            definition.register_autograd(_with_lists(backward), setup_context=_noting_lists(save))

            def forward(ctx: Any, *inputs: Any) -> Any:
                output = function(*inputs)
                save(ctx, inputs, output)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            self.differentiable = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __call__(self, *inputs: Any) -> Any:
        if (tensors := eager_tensors(inputs)) is None:
            if needs_reference(*inputs):
                if self.reference is None:
                    raise NotImplementedError(f"{self.name} cannot run under this transform; use backend='reference'")
                return self.reference(*inputs)
            if is_traced(*inputs):
                return self.registered(*inputs)
            tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        for tensor in tensors:
            if tensor.requires_grad and torch.is_grad_enabled():
                return self.differentiable(*inputs)
        return self.function(*inputs)


def _noting_lists(save: Callable[..., None]) -> Callable[..., None]:
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.no_gradients = [
            [None] * len(v) if isinstance(v, list) and all(t is not None for t in v) else None for v in inputs
        ]
        save(ctx, inputs, output)

    return setup_context


def _with_lists(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.library` wants a list of Nones as the gradient of a list that holds only tensors."""

    def wrapped(ctx: Any, *grads: Any) -> Any:
        pairs = zip(backward(ctx, *grads), ctx.no_gradients, strict=True)
        return tuple(nothing if grad is None else grad for grad, nothing in pairs)

    return wrapped
