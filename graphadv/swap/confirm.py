"""Confirms a kernel's result against the layer's own operations, once for each form of message."""

from typing import Any

import torch
import torch_geometric.utils as stock
from torch import Tensor

from graphadv.swap.base import Unserved
from graphadv.swap.messages import Message
from graphadv.swap.route import Route

_SAMPLED_EDGES = 8


def confirm(message: Message, route: Route, how: str, out: Tensor) -> None:
    """Replays the recorded operations on all edges into the targets of a few."""
    edges, confirmed = route.edges, route.edges.scope.confirmed
    if confirmed is None or edges.weighted or (form := (how, _form(message))) in confirmed or not edges.count:
        return
    with torch.no_grad():
        targets = edges.index[route.into].long()
        rows = targets[:: max(edges.count // _SAMPLED_EDGES, 1)].unique()
        picked = torch.isin(targets, rows).nonzero()[:, 0]
        places = torch.searchsorted(rows, targets[picked])
        if (values := _replayed(message, picked, route)) is None:
            return
        expected = stock.scatter(values.double(), places, message.axis, len(rows), how)
        size = stock.scatter(values.double().abs(), places, message.axis, len(rows), "sum").nan_to_num(0, 0, 0).max()
        tolerance = float(size) * torch.finfo(message.dtype).eps ** (1 / 3) + 1e-6
        found = out.index_select(message.axis, rows).double()
        if found.shape != expected.shape or not torch.allclose(found, expected, 0, tolerance, equal_nan=True):
            raise Unserved("the kernel that its message seemed to fit gave another result")
    confirmed.add(form)


def _form(message: Message) -> tuple[Any, ...]:
    return message.op, message.side, len(message.dims), *map(_form, message.parts)


def _replayed(message: Message, picked: Tensor, route: Route) -> Tensor | None:
    """None if the message depends on other edges than those into the same target."""
    index = route.edges.index
    if message.op == "gather":
        return message.nodes.index_select(message.axis, index[message.side][picked])
    if message.op == "value":
        return message.value().index_select(message.axis, picked)
    if message.op == "weights":
        return message.func()[picked]
    args = [_replayed(arg, picked, route) if isinstance(arg, Message) else arg for arg in message.args]
    if any(new is None and old is not None for new, old in zip(args, message.args, strict=True)):
        return None
    if message.op == "softmax":
        return stock.softmax(args[0], index[route.into][picked].long()) if args[1] == route.into else None
    return message.func(*args)
