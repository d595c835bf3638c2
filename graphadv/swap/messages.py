"""Stand-ins for values on edges. They record what a layer computes, and run none of it."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.swap.base import Unserved
from graphadv.swap.edge_lists import Edges
from graphadv.swap.lazy import Lazy
from graphadv.torch_private import count_of_writes

_ARITHMETIC = {"add", "sub", "mul", "div"}
_ACTIVATIONS = {"relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu", "elu", "neg"}


class OnEdges(Lazy):
    """In `dims`, -1 marks the dimension of the edges, whose number may take a pass over them to find."""

    def __init__(self, edges: Edges, dims: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__(edges.scope, dims, dtype, edges.device)
        self.edges, self.axis = edges, dims.index(-1)

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return torch.Size((*self.dims[: self.axis], self.edges.count, *self.dims[self.axis + 1 :]))


class Message(OnEdges):
    """`func(*args)`, where `args` are other messages and constants; a "gather" of `nodes`; or a known "value".

    `side` is a row of the index if the message depends on nothing but the nodes in that row.
    """

    side: int | None = None
    nodes: Any = None
    slope = 0.0

    def __init__(self, edges: Edges, op: str, dims: Any, dtype: torch.dtype, func: Any = None, *args: Any) -> None:
        super().__init__(edges, dims, dtype)
        self.op, self.func, self.args = op, func, args
        self.users: list[weakref.ref[Message]] = []
        self.parts = [arg for arg in args if isinstance(arg, Message)]
        self.inputs: list[tuple[Tensor, int]] = []
        for part in self.parts:
            part.users.append(weakref.ref(self))
        for arg in args:
            self.watch(arg.result if isinstance(arg, Message) else arg)
        if op != "softmax" and len({part.side for part in self.parts}) == 1:
            self.side = self.parts[0].side

    @staticmethod
    def of(edges: Edges, values: Tensor, axis: int = 0) -> "Message":
        known = Message(edges, "value", (*values.shape[:axis], -1, *values.shape[axis + 1 :]), values.dtype)
        known.result = values
        return known

    def watch(self, value: Any) -> None:
        if isinstance(value, Tensor) and not self.scope.static and not value.is_inference():
            self.inputs.append((value, count_of_writes(value)))

    def check_inputs(self) -> None:
        if any(count_of_writes(tensor) != count for tensor, count in self.inputs):
            raise Unserved("it changes a tensor in place that its messages are made of")
        for part in self.parts:
            part.check_inputs()

    def compute(self) -> Tensor:
        if self.side is not None and math.prod(self.dims) > -self.widest():  # narrower than what it is made of
            return self.on_nodes().index_select(self.axis, self.edges.index[self.side])
        if self.op == "gather":
            return self.nodes.index_select(self.axis, self.edges.index[self.side])
        if (pair := self.dot_product()) and len(self.dims) <= 2:
            first, second = (part.on_nodes() for part in sorted(pair, key=lambda part: part.side or 0))
            return self.edges.plain((len(first), len(second)), 1).edge_dot(first, second).to(self.dtype)
        return self.func(*(arg.value() if isinstance(arg, Message) else arg for arg in self.args))

    def release(self) -> Tensor:
        """What was recorded from this message is computed first, as the caller may go on to change it."""
        for reference in self.users:
            if (user := reference()) is not None and user.op != "value":
                user.release()
        self.check_inputs()
        self.result = self.value()
        self.op, self.side, self.args, self.nodes, self.func = "value", None, (), None, None
        self.parts, self.inputs = [], []
        return self.result

    def widest(self) -> int:
        return max([-math.prod(self.dims), *(part.widest() for part in self.parts)])

    def dot_product(self) -> "list[Message] | None":
        """The two ends, if this is ⟨a[j], b[i]⟩."""
        if self.op != "sum last" or self.parts[0].op != "mul":
            return None
        pair = self.parts[0].parts
        return pair if {part.side for part in pair} == {0, 1} and pair[0].dims == pair[1].dims else None

    def on_nodes(self, guarded: bool = False) -> Tensor:
        """A one-sided message, computed for each node instead of each edge."""
        if self.op != "gather":
            return self.func(*(arg.on_nodes(True) if isinstance(arg, Message) else arg for arg in self.args))
        if not guarded or math.prod(self.dims) != -1:
            return self.nodes
        # A node without edges may have a factor such as 1 / 0, which no stock message would ever see.
        nodes, ids = self.nodes, self.edges.index[self.side]
        if self.edges.weighted:
            return nodes.nan_to_num(1, 1, 1)
        unused = self.edges.kept(("unused", self.side, nodes.numel()), lambda: _absent(ids, nodes.numel()))
        return nodes.masked_fill(unused.view(nodes.shape), 1)

    def defer(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _ARITHMETIC and len(args) == 2 and not kwargs:
            return self._arithmetic(name, func, args)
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
        return self._reshaped(name, func, [*args[1:], *kwargs.values()])

    def _linear(self, weight: Tensor, bias: Tensor | None = None) -> "Message":
        """A product that narrows a sum is taken of each term, which may then be one of nodes."""
        both_ends = {part.side for part in self.parts if part.dims == self.dims} == {0, 1}
        if self.op in ("add", "sub") and both_ends and len(weight) < weight.shape[1]:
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
            if not isinstance(other, Tensor) or isinstance(other, Lazy) or other.layout != torch.strided:
                return None
            if other.dim() >= -back and other.shape[back] != 1:
                if other.shape[back] != self.edges.count:
                    return None
                other = Message.of(self.edges, other, other.dim() + back)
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


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    mixed = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if mixed else None


def _linear_in(mixed: torch.dtype | None, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With autocast as it was when the product was recorded."""
    if _autocast_dtype(x) == mixed:
        return F.linear(x, weight, bias)
    with torch.autocast(x.device.type, mixed, enabled=mixed is not None):
        return F.linear(x, weight, bias)


def _absent(ids: Tensor, nodes: int) -> Tensor:
    return torch.ones(nodes, dtype=torch.bool, device=ids.device).index_fill_(0, ids.long(), False)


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
