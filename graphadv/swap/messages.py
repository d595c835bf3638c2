"""Stand-ins for values on edges. They record what a layer computes, and run none of it."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.swap.edge_lists import Edges
from graphadv.swap.expressions import Expression
from graphadv.swap.lazy import Lazy, is_dense

_ARITHMETIC = {"add", "sub", "mul", "div"}
_ACTIVATIONS = {"relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu", "elu", "neg"}


class Message(Expression):
    """Each operation that it understands gives another message."""

    parts: list["Message"]

    @staticmethod
    def of(edges: Edges, values: Tensor, axis: int = 0) -> "Message":
        known = Message(edges, "value", (*values.shape[:axis], -1, *values.shape[axis + 1 :]), values.dtype)
        known.result = values
        return known

    def defer(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _ARITHMETIC and len(args) == 2 and not kwargs:
            return self._arithmetic(name, func, args)
        if name == "cat" and "out" not in kwargs:
            return self._joined(*args, *kwargs.values())
        if args[0] is not self or kwargs.get("inplace") or "out" in kwargs:
            return None
        if name in _ACTIVATIONS:
            out = self._then(name, self.dims, lambda values: func(values, *args[1:], **kwargs))
            out.slope = kwargs.get("negative_slope", 0.01) if len(args) == 1 else args[1]
            return out
        if name == "dropout" and func is F.dropout:
            if not kwargs["training"] or kwargs["p"] == 0:
                return self
            if self.op == "softmax":  # the same draws as on the values themselves
                return self * func(torch.ones(self.shape, dtype=self.dtype, device=self.device), **kwargs)
        if self.axis != 0 or any(isinstance(arg, Lazy) for arg in args[1:]):
            return None
        if name == "linear" and len(self.dims) > 1 and not kwargs:
            return self._linear(*args[1:]) if args[1].shape[1:] == self.dims[-1:] else None
        if name in ("matmul", "mm") and len(self.dims) > 1 and not kwargs:
            fits = is_dense(args[1]) and args[1].shape[:-1] == self.dims[-1:]
            return self._linear(args[1].t()) if fits else None
        if name == "__getitem__" and _is_new_axis(args[1]):
            return self._reshaped("unsqueeze", None, [-1 if args[1][0] is ... else 1])
        if kwargs.get("keepdim") and len(options := [*args[1:], *kwargs.values()]) == 2 and name in ("sum", "mean"):
            dim = kwargs.get("dim", options[0])
            return (
                None if (out := self._reshaped(name, func, [dim])) is None else out._reshaped("unsqueeze", None, [dim])
            )
        return self._reshaped(name, func, [*args[1:], *kwargs.values()])

    def _joined(self, parts: Any, dim: Any = 0) -> "Message | None":
        """Messages, and tensors with a row for each edge, side by side."""
        if self.axis != 0 or len(self.dims) < 2 or dim not in (-1, len(self.dims) - 1):
            return None
        rows = self.edges.count, *self.dims[1:-1]
        for part in parts:
            known = part.edges is self.edges and part.axis == 0 if isinstance(part, Message) else is_dense(part)
            if not known or part.dtype != self.dtype or part.shape[:-1] != rows:
                return None
        parts = [part if isinstance(part, Message) else Message.of(self.edges, part) for part in parts]
        dims = *self.dims[:-1], sum(part.dims[-1] for part in parts)
        return Message(self.edges, "cat", dims, self.dtype, lambda *values: torch.cat(values, -1), *parts)

    def _columns(self, values: Tensor) -> Any:
        """Each part of a concatenation, with its columns of `values`."""
        return zip(self.parts, values.split([part.dims[-1] for part in self.parts], -1), strict=True)

    def _linear(self, weight: Tensor, bias: Tensor | None = None) -> "Message":
        """Unless it widens, a product with a sum or a concatenation is taken of each part, which may be of nodes."""
        if self.op == "cat" and self.side is None and len(weight) <= weight.shape[1]:
            (first, columns), *rest = self._columns(weight)
            return sum((part._linear(each) for part, each in rest), first._linear(columns, bias))
        both_ends = {part.side for part in self.parts if part.dims == self.dims} == {0, 1}
        if self.op in ("add", "sub") and both_ends and len(weight) <= weight.shape[1]:
            return self.func(self.parts[0]._linear(weight, bias), self.parts[1]._linear(weight))
        mixed = _autocast_dtype(self)
        dims, func = (*self.dims[:-1], len(weight)), partial(_linear_in, mixed)
        return Message(self.edges, "linear", dims, mixed or self.dtype, func, self, weight, bias)

    def _then(self, op: str, dims: Any, func: Any, *rest: Any) -> "Message":
        return Message(self.edges, op, tuple(dims), self.dtype, func, self, *rest)

    def _reshaped(self, name: str, func: Any, options: list[Any]) -> "Message | None":
        dims = list(self.dims)
        if name in ("view", "reshape") and options and not isinstance(options[0], torch.dtype):
            rows, *tail = options[0] if isinstance(options[0], (tuple, list)) else options
            if rows != -1 and rows != self.edges.count:
                return None
            tail = [math.prod(dims) // math.prod(tail) if size == -1 else size for size in tail]
            dims = [-1, *tail] if math.prod(tail) == -math.prod(dims) else []
        elif name in ("unsqueeze", "squeeze", "sum", "mean") and len(options) == 1 and type(options[0]) is int:
            room = len(dims) + (name == "unsqueeze")
            if not -room <= options[0] < room or (dim := options[0] % room) == 0:
                return None
            if name in ("sum", "mean"):
                op = "sum last" if name == "sum" and dim == len(dims) - 1 else "sum"
                if op == "sum last" and self.op == "cat":
                    return reduce(torch.add, [part.sum(-1) for part in self.parts])  # type: ignore[return-value]
                return self._then(op, dims[:dim] + dims[dim + 1 :], lambda values: func(values, dim))
            dims[dim:dim + (name == "squeeze" and dims[dim] == 1)] = [1] if name == "unsqueeze" else []  # fmt: skip
        else:
            return None
        return self._then("view", dims, lambda values: values.reshape(values.shape[0], *dims[1:])) if dims else None

    def _arithmetic(self, name: str, func: Any, args: Any) -> "Message | None":
        other = args[1] if args[0] is self else args[0]
        if isinstance(other, (int, float)):
            return Message(self.edges, name, self.dims, self.dtype, func, *args)
        back = self.axis - len(self.dims)  # where the edges are, counted from the end
        if not isinstance(other, Message):
            if not is_dense(other):
                return None
            if other.dim() >= -back and other.shape[back] != 1:
                if other.shape[back] != self.edges.count:
                    return None
                other = Message.of(self.edges, other, other.dim() + back)
            elif name == "mul" and self.op == "cat" and other.shape[-1:] == self.dims[-1:]:
                return torch.cat([part * each for part, each in self._columns(other)], -1)  # type: ignore[return-value]
        elif other.edges is not self.edges or other.axis - len(other.dims) != back:
            return None
        shapes = self.dims, other.dims if isinstance(other, Message) else tuple(other.shape)
        rank = max(map(len, shapes))
        pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
        if any(one != two and one != 1 and two != 1 for one, two in pairs):
            return None
        dims = tuple(two if one == 1 else one for one, two in pairs)
        dtype = torch.promote_types(self.dtype, other.dtype) if shapes[1] else self.dtype
        return Message(self.edges, name, dims, dtype, func, *((self, other) if args[0] is self else (other, self)))


def _is_new_axis(key: Any) -> bool:
    """`[:, None]` or `[..., None]`."""
    pair = type(key) is tuple and len(key) == 2 and key[1] is None
    return pair and (key[0] is ... or (type(key[0]) is slice and key[0] == slice(None)))


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    mixed = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if mixed else None


def _linear_in(mixed: torch.dtype | None, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With autocast as it was when the product was recorded."""
    if _autocast_dtype(x) == mixed:
        return F.linear(x, weight, bias)
    with torch.autocast(x.device.type, mixed, enabled=mixed is not None):
        return F.linear(x, weight, bias)


class Weights(Message):
    """Factors on the edges, from `make()`, that the aggregation kernel can also apply by itself.

    `source.aggregate(x, norm, loops)` sums these times the edges' own weights, if the targets are in row `into`.
    """

    def __init__(
        self, edges: Edges, dtype: torch.dtype, make: Callable[[], Tensor], source: Edges,
        norm: str | None = None, loops: Any = False, into: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__(edges, "weights", (-1,), dtype, make)
        self.source, self.normalisation, self.loops, self.into = source, norm, loops, into
