"""Trial runs that find out how the user's module treats its input and what it returns."""

import types
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.batch import GraphBatch
from graphadv.nn.base import Model
from graphadv.tasks.base import Task
from graphadv.torch_private import frozen, uncompiled
from graphadv.training.devices import own_random_state

_ACCEPTED = (
    "forward may take (x, edge_index), (x, adj_t) or (data), and gets edge_weight, edge_attr and batch if it names "
    "them; it returns one tensor of logits or log-probabilities, or of values for regression"
)
_LIBRARIES = ("torch", "torch_geometric", "graphadv", "builtins")


def output(model: Model, *inputs: Any) -> Tensor:
    """For x, edge_index, edge_weight, edge_attr and batch, with the same noise each time."""
    with own_random_state(inputs[1].device, 0), frozen(model):
        return model.run(model.graph(*inputs, as_given=True).view())


def check_output(model: Model, graph: GraphBatch, task: Task | None, wider: bool = False) -> None:
    """The module must run, and give what the task needs. It may be `wider` than the classes that the data shows."""
    modes = [module.training for module in model.modules()]
    try:
        out = model.predict(graph).output
        bounded = task is not None and task.name != "regression" and bool(((out >= 0) & (out <= 1)).all())
        with torch.enable_grad():
            squashed = bounded and _ends_in_probabilities(model.eval().run(graph.view()))
    except (TypeError, AttributeError, RuntimeError, IndexError, AssertionError, KeyError) as error:
        raise ValueError(
            f"model cannot be called on this data ({type(error).__name__}: {error}); {_ACCEPTED}"
        ) from error
    finally:
        for module, training in zip(model.modules(), modes, strict=False):
            module.training = training
    rows = len(graph.x) if graph.batch is None else graph.members.num_targets
    if task is not None:
        fits = out.dim() == 2 and task.fits(out.shape[1]) and (wider or out.shape[1] <= task.outputs)
        if len(out) != rows or not fits:
            raise ValueError(
                f"model must return {rows} × {task.outputs} values for these labels, not {tuple(out.shape)}"
            )
    if squashed or (bounded and out.shape[1] > 1 and bool(((out.sum(1) - 1).abs() < 1e-3).all())):
        raise ValueError(f"model returns probabilities, so leave its last sigmoid or softmax out; {_ACCEPTED}")


def _ends_in_probabilities(out: Tensor) -> bool:
    """Whether nothing but steps without parameters, such as a reshape or a mean, follow a sigmoid or a softmax."""
    steps = [out.grad_fn]
    while len(steps) == 1 and (step := steps[0]) is not None:
        if step.name().startswith(("Sigmoid", "Softmax")):
            return True
        steps = [before for before, _ in step.next_functions if before is not None]
    return False


def depends_on(model: Model, inputs: list[Any], at: int) -> bool:
    """Whether the output depends on one of the inputs, by its gradient or by its value."""

    def given(value: Tensor) -> Tensor:
        return output(model, *inputs[:at], value, *inputs[at + 1 :])

    with torch.enable_grad():
        out = given(inputs[at].detach().requires_grad_(inputs[at].is_floating_point()))
    return out.requires_grad or not torch.equal(out, given(torch.zeros_like(inputs[at])))


@torch.no_grad()
def zero_is_absent(model: Model, x: Tensor, edges: Tensor, attr: Tensor | None, batch: Tensor | None = None) -> bool:
    """Whether the model takes an edge of weight 0 for a missing one."""
    kept = edges.sum(0) % 2 == 0  # both directions alike, and every self-loop
    weight = kept.to(model.dtype)
    removed = output(model, x, edges[:, kept], weight[kept], None if attr is None else attr[kept], batch)
    return _close(output(model, x, edges, weight, attr, batch), removed)


def gradient_is_whole(
    model: Model, x: Tensor, edges: Tensor, weight: Tensor | None, attr: Tensor | None, batch: Tensor | None
) -> bool:
    """Whether the weights' gradient accounts for what a small change of them does, where that is smooth."""
    weight = (torch.ones_like(edges[0]) if weight is None else weight).to(model.dtype)
    step = weight * (edges.sum(0) % 2) * torch.finfo(model.dtype).eps ** 0.3
    change = output(model, x, edges, weight, attr, batch) - output(model, x, edges, weight - step, attr, batch)
    if not len(sizes := (size := change.norm(dim=1))[size > 0]):
        return True
    change = change * (size <= sizes.median())[:, None]
    with torch.enable_grad():
        out = output(model, x, edges, middle := (weight - step / 2).requires_grad_(), attr, batch)
        explained = torch.autograd.grad(out, middle, change)[0] @ step
    return bool((explained / change.square().sum() - 1).abs() < 0.15)


@torch.no_grad()
def has_own_graph(model: Model, x: Tensor, edges: Tensor, weight: Tensor | None, attr: Tensor | None) -> bool:
    """Whether the module holds a graph, or something made from one, instead of reading the edges that it is given.

    One that follows a renumbering of the nodes holds none, however it mixes them. One that does not may just have
    parameters for each node. Then, given self-loops alone, swapping the features among half of the nodes must not
    change the other half. And a module that ignores the edges must be a function of each node's own features.
    """
    clean, ids = output(model, x, edges, weight, attr), torch.arange(len(x), device=x.device)
    half = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[: len(x) // 2].to(x.device)
    order = ids.index_copy(0, half, half.roll(1))
    if _close(output(model, x[order], order.argsort()[edges], weight, attr), clean[order]):
        return False
    loops = ids.expand(2, -1).contiguous(), torch.ones_like(ids, dtype=model.dtype), None
    loops = loops if attr is None or not len(attr) else (*loops[:2], attr[0 * ids])  # type: ignore[assignment]
    alone, swapped = output(model, x, *loops), output(model, x[order], *loops)
    if not _close(swapped[order == ids], alone[order == ids]):
        return True
    return bool((edges[0] != edges[1]).any()) and torch.equal(alone, clean) and not _close(swapped, alone[order])


def _close(first: Tensor, second: Tensor) -> bool:
    first, second = first.nan_to_num().double(), second.nan_to_num().double()
    return bool((first - second).norm() <= 1e-2 * (second - second.mean(0)).norm() + 1e-6 * second.norm())


def description(module: nn.Module) -> dict[str, str]:
    """What a module computes, as far as that shows: each part's class and options, and what its own code calls."""
    found = {}
    for path, part in uncompiled(module).named_modules():
        found[f"{path}.class".lstrip(".")] = type(part).__name__
        for name, value in vars(part).items():
            value = value.__name__ if isinstance(value, types.FunctionType | types.BuiltinFunctionType) else value
            if isinstance(value, bool | int | float | str) and name[0] != "_" and name != "training":
                found[f"{path}.{name}".lstrip(".")] = repr(value)
        code = getattr(forward := type(part).forward, "__code__", None)
        if code is not None and forward.__module__.split(".")[0] not in _LIBRARIES:
            numbers = [value for value in code.co_consts if isinstance(value, float)]
            found[f"{path}.forward".lstrip(".")] = repr([*sorted(code.co_names), *numbers])
    return found
