"""Recognises the form of a recorded message, and aggregates it with the kernel for that form."""

import math
from typing import Any

import torch
from torch import Tensor

from graphadv.swap.messages import Message
from graphadv.swap.route import Route
from graphadv.swap.scores import attended
from graphadv.swap.terms import Terms, per_edge, split_factors, split_terms
from graphadv_kernels import aggregate_extreme, aggregate_messages


def total(message: Message, route: Route, factors: list[Message]) -> Tensor:
    """The sum or mean of the message times the factors. Sums are linear, so most steps can wait until after them."""
    op, args = message.op, message.args
    if (out := attended(message, route, factors)) is not None:
        return out
    if message.side == route.origin:
        return route.of_sources(message.on_nodes(), message.axis, factors)
    if message.side == route.into:
        return message.on_nodes(guarded=True) * route.counts(message, factors)
    if op in ("add", "sub") and all(part.dims == message.dims for part in message.parts) and _gathers(message):
        sums = (
            total(a, route, factors) if isinstance(a, Message) else a * route.counts(message, factors) for a in args
        )
        return message.func(*sums)
    if op in ("view", "sum", "sum last", "neg", "cat") and all(map(per_edge, factors)) and _gathers(message):
        return message.func(*(total(part, route, factors) for part in message.parts))
    if op == "linear" and all(map(per_edge, factors)) and _gathers(message):
        out = message.func(total(args[0], route, factors), args[1])
        return out if args[2] is None else out + args[2] * route.counts(message, factors)
    if op == "div" and not isinstance(args[1], Message) and args[0].dims == message.dims:
        return total(args[0], route, factors) / args[1]
    if op == "mul" and (out := _product(message, route, factors)) is not None:
        return out
    if (out := _elementwise(message, None, route, factors)) is not None:
        return out
    return route.of_edges(message.value(), message.axis, factors)


def _gathers(message: Message) -> bool:
    return message.side is not None or any(map(_gathers, message.parts))


def _product(message: Message, route: Route, factors: list[Message]) -> Tensor | None:
    for main in sorted(message.parts, key=lambda part: part.side != route.origin):
        other = message.args[1] if main is message.args[0] else message.args[0]
        if main.dims != message.dims or not _gathers(main):
            continue
        if not isinstance(other, Message):
            return total(main, route, factors) * other
        if other.side == route.into:
            return total(main, route, factors) * other.on_nodes(guarded=True)
        if per_edge(other) or (main.dim() == other.dim() == 3 and main.axis == 0 and other.dims[2] == 1):
            return total(main, route, [*factors, *split_factors(other)])
        if main.side == route.origin and other.dims == main.dims:
            if other.op == "softmax" and main.dim() == 2 and other.parts[0].side == main.side:
                heads: Any = main.unsqueeze(-1)  # each column is one
                return total(heads, route, [*factors, other]).squeeze(-1)
            return _elementwise(other, main, route, factors)
    return None


def _elementwise(message: Message, value: Message | None, route: Route, factors: list[Message]) -> Tensor | None:
    """act(gain[i] · x[j] + edge[e] + target[i]) · value[j]."""
    activation = message.op if message.op in ("relu", "sigmoid", "tanh") else None
    if (activation is None and value is None) or message.axis != 0 or not all(map(per_edge, factors)):
        return None
    inner, sent = message.parts[0] if activation else message, None if value is None else value.on_nodes()
    terms = split_terms(inner, route.into, with_gain=True)
    if terms is None and sent is not None and not _gathers(inner):  # a filter for each edge
        terms = Terms(torch.zeros_like(sent), None, inner.value(), None)
    if terms is None:
        return None
    x, scale = terms.source, route.scale(factors)
    rest: dict[str, Any] = {"gain": terms.gain, "value": sent}
    weight = None if scale is None else scale[:, 0]
    return route.averaged(aggregate_messages(route.graph(x), x, terms.edge, terms.target, activation, weight, **rest))


def extreme(message: Message, route: Route, how: str) -> Tensor | None:
    """The maximum or minimum of x[j], which may have a factor for each edge."""
    weight, parts = route.edges.weight, sorted(message.parts, key=lambda part: -math.prod(part.dims))
    scaled = message.side is None and message.op == "mul" and len(parts) == 2 and per_edge(parts[0]) and weight is None
    if scaled and parts[1].dims == message.dims and parts[1].side == route.origin:
        message, weight = parts[1], parts[0].value().reshape(-1)
    if message.side != route.origin:
        return None
    x = message.on_nodes().movedim(message.axis, 0)
    return aggregate_extreme(route.graph(x), x, weight, how, skip_zeros=not scaled).movedim(0, message.axis)
