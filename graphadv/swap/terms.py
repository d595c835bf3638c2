"""Takes a recorded message apart: a sum into its terms, and a product into its factors."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphadv.swap.messages import Message


@dataclass
class Terms:
    """gain[i] · source[j] + target[i] + edge[e]."""

    source: Tensor
    target: Tensor | None
    edge: Tensor | None
    gain: Tensor | None


def per_edge(message: Message) -> bool:
    """Whether it is one number for each edge."""
    return math.prod(message.dims) == -1


def summands(message: Message) -> list[tuple[int, Message]]:
    """With their signs."""
    whole = len(message.parts) == 2 and all(part.dims == message.dims for part in message.parts)
    if message.op not in ("add", "sub") or message.side is not None or not whole:
        return [(1, message)]
    sign = 1 if message.op == "add" else -1
    return summands(message.parts[0]) + [(sign * inner, part) for inner, part in summands(message.parts[1])]


def split_terms(message: Message, into: int, with_gain: bool = False) -> Terms | None:
    """None if no term comes from the sources."""
    found, gain = summands(message), None
    if with_gain and not any(part.side == 1 - into for _, part in found):
        for place, (sign, part) in enumerate(found):
            sides = {factor.side: factor for factor in part.parts if factor.dims == part.dims}
            if part.op == "mul" and sides.keys() == {0, 1}:
                found[place], gain = (sign, sides[1 - into]), sides[into].on_nodes()
                break
    if not any(part.side == 1 - into for _, part in found):
        return None
    sums: dict[int | None, Any] = {}
    for sign, part in found:
        term = part.value() if part.side is None else part.on_nodes()
        term = term if sign > 0 else -term
        sums[part.side] = sums[part.side] + term if part.side in sums else term
    return Terms(sums[1 - into], sums.get(into), sums.get(None), gain)


def split_factors(message: Message) -> list[Message]:
    """Of a message with one number for each edge, or for each edge and head."""
    if message.op == "view" or (message.op == "mul" and len(message.parts) == 2 and _same_layout(message)):
        return [factor for part in message.parts for factor in split_factors(part)]
    return [message]


def _same_layout(message: Message) -> bool:
    return all(part.dims == message.dims or per_edge(part) for part in message.parts)
