"""The stand-in for `edge_index`. Selecting nodes by one of its rows starts a recorded message."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphadv.swap.base import Unserved
from graphadv.swap.edge_lists import Edges
from graphadv.swap.expressions import OnEdges
from graphadv.swap.lazy import is_dense, real
from graphadv.swap.messages import Message
from graphadv.swap.weighted import Weighted


class Ends(OnEdges):
    """An `edge_index`, or one `row` of it."""

    def __init__(self, edges: Edges, row: int | None = None) -> None:
        dtype = edges.index.dtype if type(edges) is Edges else torch.int64
        super().__init__(edges, (2, -1) if row is None else (-1,), dtype)
        self.row = row

    def compute(self) -> Tensor:
        ids = self.edges.index if self.row is None else self.edges.index[self.row]
        ids = ids if type(self.edges) is Edges else ids.clone()  # the memo's own must never change
        return ids if self.edges.weight is None else Weighted(self.scope, ids, self.edges.weight)

    def __getitem__(self, key: Any) -> Any:
        if self.row is None and type(key) is int and key in (0, 1):
            return Ends(self.edges, key)
        return self.value()[real(key)]

    def __iter__(self) -> Any:
        return iter((self[0], self[1]) if self.row is None else self.value())

    def defer(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if args[0] is self and (name in ("__setitem__", "__iadd__", "__isub__") or name[:-1] == name.rstrip("_")):
            raise Unserved("it changes its edges in place")
        if name != "index_select" or len(args) != 3 or args[2] is not self or self.row is None:
            return None
        x, axis = args[0], args[1] % args[0].dim()
        if not (self.scope.kernels and x.is_floating_point() and is_dense(x)):
            return None
        gathered = Message(self.edges, "gather", (*x.shape[:axis], -1, *x.shape[axis + 1 :]), x.dtype)
        gathered.side, gathered.nodes = self.row, x
        gathered.watch(x)
        return gathered
