"""Recognises attention: a message times a softmax, and the forms of scores that the kernel computes itself."""

from typing import Any

from torch import Tensor

from graphadv.swap.loops import Looped, Loopless
from graphadv.swap.messages import Message
from graphadv.swap.route import Route
from graphadv.swap.terms import split_terms, summands
from graphadv_kernels import attend


def attended(message: Message, route: Route, factors: list[Message]) -> Tensor | None:
    """The sum of the message times the factors, if one of them is a softmax."""
    softmaxes = [factor for factor in factors if factor.op == "softmax" and factor.args[1] == route.into]
    if len(softmaxes) != 1 or message.axis != 0 or message.dim() not in (2, 3):
        return None
    scores, heads = softmaxes[0].parts[0], message.dims[1] if message.dim() == 3 else 1
    value, extra = _with_edge_term(message, route.origin)
    if value is None or scores.dims not in ((-1, heads), (-1,) * (heads == 1)):
        return None
    found = _dot(scores, value, extra, route.into)
    if found is None and extra is not None:
        return None
    sent = value.on_nodes()
    found = found or _sum(scores, value, route.into)
    if found is None:  # any other scores are computed for each edge, and their softmax and sum are still fused
        found = {"score": "additive", "slope": 1.0, "source": sent.new_zeros(len(sent), heads), "edge": scores.value()}
    found.setdefault("target", None)
    shape = heads, *([] if found["score"] == "additive" else [message.dims[-1]])
    values = sent if sent.dim() == 3 else sent[:, None]
    for name in ("source", "target", "edge"):
        if (term := found.get(name)) is not None:
            found[name] = values if term is sent and len(shape) == 2 else term.reshape(term.shape[0], *shape)
    keep = route.scale([factor for factor in factors if factor is not softmaxes[0]], weighted=False)
    keep = None if keep is None else keep.expand(-1, heads)

    edges, loops = route.edges, False
    if isinstance(edges, Looped) and isinstance(inner := edges.parent, Loopless):
        in_place = inner.ids is None or (keep is None and found.get("edge") is None)
        if in_place and edges.nodes == min(len(values), route.targets):  # the kernel replaces the loops itself
            edges, loops = inner.parent, True
    graph = Route(edges, route.into, route.targets).graph(values)
    out = attend(graph, values, **found, edge_weight=edges.weight, self_loops=loops, keep=keep)
    return route.averaged(out if sent.dim() == 3 else out[:, 0])


def _with_edge_term(message: Message, origin: int) -> tuple[Message | None, Message | None]:
    """x[j] and edge[e] of a message that is their sum, or the first alone."""
    signs, parts = zip(*sorted(summands(message), key=lambda pair: pair[1].side is None), strict=True)
    if min(signs) < 0 or [part.side for part in parts] not in ([origin], [origin, None]):
        return None, None
    return parts[0], _underlying(parts[1]) if len(parts) == 2 else None


def _underlying(message: Message) -> Any:
    """What tells two uses of one edge term from two terms."""
    return message.result if message.op == "value" else message


def _dot(scores: Message, value: Message, extra: Any, into: int) -> dict[str, Any] | None:
    """scale · ⟨source[j] + edge[e], target[i]⟩, where the edge's term is the value's too."""
    scale, gains = 1.0, []
    while scores.op in ("mul", "div") and len(scores.parts) == 1 and scores.parts[0].dims == scores.dims:
        first = scores.args[0] is scores.parts[0]
        constant = scores.args[1] if first else scores.args[0]
        if scores.op == "div" and not first:
            return None
        constant = constant if scores.op == "mul" else 1 / constant
        if isinstance(constant, Tensor):
            gains.append(constant[..., None])
        else:
            scale *= constant
        scores = scores.parts[0]
    if scores.op != "sum last" or scores.parts[0].op != "mul":
        return None
    pair = sorted(scores.parts[0].parts, key=lambda part: part.side != into)
    if [part.dims for part in pair] != [value.dims] * 2 or pair[0].side != into:
        return None
    key, edge = _with_edge_term(pair[1], 1 - into)
    if key is None or edge is not extra:
        return None
    target = pair[0].on_nodes()
    for gain in gains:
        target = target * gain
    term = extra.value() if isinstance(extra, Message) else extra
    return {"score": "dot", "source": key.on_nodes(), "target": target, "edge": term, "scale": scale}


def _sum(scores: Message, value: Message, into: int) -> dict[str, Any] | None:
    """leaky_relu(source[j] + target[i] + edge[e]), or its dot product with a vector."""
    found: dict[str, Any] = {"score": "additive", "slope": 1.0}
    if scores.op == "sum last" and scores.side is None:
        product = scores.parts[0]
        vector = next((arg for arg in product.args if not isinstance(arg, Message)), None)
        if product.op != "mul" or not isinstance(vector, Tensor) or product.parts[0].dims != value.dims:
            return None
        scores = product.parts[0]
        found = {
            "score": "gatv2",
            "slope": 1.0,
            "vector": vector.expand(1, *value.dims[1:]).reshape(-1, value.dims[-1]),
        }
    if scores.op in ("leaky_relu", "relu"):
        found["slope"], scores = scores.slope if scores.op == "leaky_relu" else 0.0, scores.parts[0]
    if (terms := split_terms(scores, into)) is None:
        return None
    return found | {"source": terms.source, "target": terms.target, "edge": terms.edge}
