"""The few private parts of torch that the trainer uses."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_NO_VALUES = torch.empty(0, device="cpu")


def _modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, which names each and would show on a batch of small graphs, as `train()` would."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


@contextmanager
def frozen(model: nn.Module, evaluating: bool = True) -> Iterator[None]:
    """No parameter gradients and, if `evaluating`, no dropout and no change to batch statistics."""
    modules = _modules(model)
    training = [module for module in modules if module.training and evaluating]
    parameters = (p for module in modules for p in module._parameters.values() if p is not None)
    learning = [p for p in parameters if p.requires_grad and not nn.parameter.is_lazy(p)]

    def switch(on: bool) -> None:
        for module in training:
            module.__dict__["training"] = on
        for parameter in learning:
            parameter.requires_grad_(on)

    switch(False)
    try:
        yield
    finally:
        switch(True)


@contextmanager
def statistics_kept(model: nn.Module) -> Iterator[bool]:
    """Batch norm uses the batch, but its running statistics stay as they are. Yields whether the model has any."""
    norms = [m for m in _modules(model) if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.track_running_stats]
    for norm in norms:
        vars(norm)["track_running_stats"] = False
    try:
        yield bool(norms)
    finally:
        for norm in norms:
            vars(norm)["track_running_stats"] = True


def twin(module: nn.Module, own_parameters: bool) -> Any:
    """A copy that shares the module's tensors, or all but its parameters."""
    held = (leaf for part in module.modules() for leaf in tree_leaves(vars(part)) if isinstance(leaf, torch.Tensor))
    return copy.deepcopy(module, {id(t): t for t in held if not (own_parameters and isinstance(t, nn.Parameter))})


def copied_state(module: nn.Module) -> dict[str, Any]:
    """A copy of `state_dict()`, with one launch for the tensors of each type."""
    state = module.state_dict()
    copies = {k: torch.empty_like(v) if isinstance(v, Tensor) else copy.copy(v) for k, v in state.items()}
    for dtype in {v.dtype for v in state.values() if isinstance(v, Tensor)}:
        names = [k for k, v in state.items() if isinstance(v, Tensor) and v.dtype == dtype]
        torch._foreach_copy_([copies[k] for k in names], [state[k] for k in names])
    return copies


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def empty_subclass(kind: type[Tensor]) -> Any:
    """An instance of a tensor subclass that has no values, even while a tracer is at work."""
    return Tensor._make_subclass(kind, _NO_VALUES)


def in_custom_function() -> bool:
    """Whether this runs inside the `forward` of an `autograd.Function`, as under a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_grad_enabled() or torch.is_inference_mode_enabled())


def count_of_writes(tensor: Tensor) -> int:
    return tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """The host does not wait for the answer."""
    torch._assert_async(condition, message)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def shallow_copy(module: nn.Module, kind: type, child: Callable[[Any], Any]) -> Any:
    """An instance of `kind` with the module's own parameters and buffers, and `child(m)` for each of its modules."""
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(module), _modules={name: child(each) for name, each in module._modules.items()})
    return twin


def traced_by_running(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` records the operators that the function calls, and does not read its Python."""
    return torch._dynamo.nonstrict_trace(function)
