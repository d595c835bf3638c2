"""Values on edges, held as the expressions that give them, and computed only if something needs them."""

import math
import weakref
from typing import Any, Self

import torch
from torch import Tensor

from graphadv.swap.base import Unserved
from graphadv.swap.edge_lists import Edges
from graphadv.swap.lazy import Lazy
from graphadv.torch_private import count_of_writes


class OnEdges(Lazy):
    """In `dims`, -1 marks the dimension of the edges, whose number may take a pass over them to find."""

    def __init__(self, edges: Edges, dims: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__(edges.scope, dims, dtype, edges.device)
        self.edges, self.axis = edges, dims.index(-1)

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return torch.Size((*self.dims[: self.axis], self.edges.count, *self.dims[self.axis + 1 :]))


class Expression(OnEdges):
    """`func(*args)`, where `args` are other expressions and constants; a "gather" of `nodes`; or a known "value".

    `side` is a row of the index if the message depends on nothing but the nodes in that row.
    """

    side: int | None = None
    nodes: Any = None
    slope = 0.0

    def __init__(self, edges: Edges, op: str, dims: Any, dtype: torch.dtype, func: Any = None, *args: Any) -> None:
        super().__init__(edges, dims, dtype)
        self.op, self.func, self.args = op, func, args
        self.users: list[weakref.ref[Any]] = []
        self.parts: list[Any] = [arg for arg in args if isinstance(arg, Expression)]
        self.inputs: list[tuple[Tensor, int]] = []
        for part in self.parts:
            part.users.append(weakref.ref(self))
        for arg in args:
            self.watch(arg.result if isinstance(arg, Expression) else arg)
        if op != "softmax" and len({part.side for part in self.parts}) == 1:
            self.side = self.parts[0].side

    def watch(self, value: Any) -> None:
        if isinstance(value, Tensor) and not self.scope.static and not value.is_inference():
            self.inputs.append((value, count_of_writes(value)))

    def check_inputs(self) -> None:
        if any(count_of_writes(tensor) != count for tensor, count in self.inputs):
            raise Unserved("it changes a tensor in place that its messages are made of")
        for part in self.parts:
            part.check_inputs()

    def compute(self) -> Tensor:
        saved = self.widest() + math.prod(self.dims)  # how much narrower it is than what it is made of
        if self.side is not None and (saved > 0 or (saved == 0 and self.op == "linear")):
            return self.on_nodes().index_select(self.axis, self.edges.index[self.side])
        if self.op == "gather":
            return self.nodes.index_select(self.axis, self.edges.index[self.side])
        if (pair := self.dot_product()) and len(self.dims) <= 2:
            first, second = (part.on_nodes() for part in sorted(pair, key=lambda part: part.side or 0))
            return self.edges.plain((len(first), len(second)), 1).edge_dot(first, second).to(self.dtype)
        return self.func(*(arg.value() if isinstance(arg, Expression) else arg for arg in self.args))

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

    def dot_product(self) -> list[Self] | None:
        """The two ends, if this is ⟨a[j], b[i]⟩."""
        if self.op != "sum last" or self.parts[0].op != "mul":
            return None
        pair = self.parts[0].parts
        return pair if {part.side for part in pair} == {0, 1} and pair[0].dims == pair[1].dims else None

    def on_nodes(self, guarded: bool = False) -> Tensor:
        """A one-sided message, computed for each node instead of each edge."""
        if self.op != "gather":
            return self.func(*(arg.on_nodes(True) if isinstance(arg, Expression) else arg for arg in self.args))
        if not guarded or math.prod(self.dims) != -1:
            return self.nodes
        # A node without edges may have a factor such as 1 / 0, which no stock message would ever see.
        nodes, ids = self.nodes, self.edges.index[self.side]
        if self.edges.weighted:
            return nodes.nan_to_num(1, 1, 1)
        unused = self.edges.kept(("unused", self.side, nodes.numel()), lambda: _absent(ids, nodes.numel()))
        return nodes.masked_fill(unused.view(nodes.shape), 1)


def _absent(ids: Tensor, nodes: int) -> Tensor:
    return torch.ones(nodes, dtype=torch.bool, device=ids.device).index_fill_(0, ids.long(), False)
