"""Attention, extremes, elementwise messages and typed edges against the same formulas as PyG writes them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter, softmax

from bench.speed.graphs import graph, tiny
from bench.speed.kernels import with_gradients
from bench.speed.measure import Job, Row, assert_same, extra_gib, fastest, interleaved, milliseconds, ratio
from graphadv_kernels import Graph, TypedEdges, aggregate_extreme, aggregate_messages, attend

GRAPHS = ("cora", "amazon_computers", "arxiv")
FORMS = ("additive", "gatv2", "dot", "max", "edge features", "gate", "typed")
HEADS, WIDTH, TYPES = 4, 16, 8


class Form(NamedTuple):
    ours: Callable[..., Tensor]
    stock: Callable[..., Any]
    shapes: list[tuple[int, ...]]


def _form(name: str, edge_index: Tensor, nodes: int) -> Form:
    (j, i), edges = edge_index, Graph(edge_index, nodes)
    heads, flat, types = (nodes, HEADS, WIDTH), (nodes, HEADS * WIDTH), (i + j) % TYPES
    sent, received = partial(torch.index_select, dim=0, index=j), partial(torch.index_select, dim=0, index=i)
    total = partial(scatter, index=i, dim_size=nodes)

    def mixed(messages: Tensor, scores: Tensor) -> Tensor:
        return total(messages * softmax(scores, i, num_nodes=nodes)[:, :, None])

    def gatv2(x: Tensor, target: Tensor, vector: Tensor) -> Tensor:
        return mixed(sent(x), (F.leaky_relu(sent(x) + received(target), 0.2) * vector).sum(2))

    if name == "typed":
        parts = edge_index[:, types.argsort(stable=True)].split(types.bincount(minlength=TYPES).tolist(), dim=1)
        return Form(
            partial(TypedEdges(edges, types, TYPES).transform, mean=True),
            lambda x, matrices: sum(
                scatter(x.index_select(0, part[0]), part[1], 0, nodes, "mean") @ matrix
                for part, matrix in zip(parts, matrices, strict=True)
            ),
            [flat, (TYPES, flat[1], flat[1])],
        )
    return {
        "additive": Form(
            partial(attend, edges, score="additive"),
            lambda x, source, target: mixed(sent(x), F.leaky_relu(sent(source) + received(target), 0.2)),
            [heads, heads[:2], heads[:2]],
        ),
        "gatv2": Form(
            lambda x, target, vector: attend(edges, x, x, target, "gatv2", vector=vector),
            gatv2,
            [heads, heads, heads[1:]],
        ),
        "dot": Form(
            partial(attend, edges, score="dot", scale=0.25),
            lambda x, key, query: mixed(sent(x), 0.25 * (sent(key) * received(query)).sum(2)),
            [heads] * 3,
        ),
        "max": Form(partial(aggregate_extreme, edges), lambda x: total(sent(x), reduce="max"), [flat]),
        "edge features": Form(
            partial(aggregate_messages, edges, activation="relu"),
            lambda x, edge: total((sent(x) + edge).relu()),
            [flat, (len(j), flat[1])],
        ),
        "gate": Form(
            lambda x, key, value: aggregate_messages(edges, x, None, key, "sigmoid", value=value),
            lambda x, key, value: total((sent(x) + received(key)).sigmoid() * sent(value)),
            [flat] * 3,
        ),
    }[name]


def jobs(graph_name: str, name: str, device: str) -> dict[str, Job]:
    """The result and all gradients of one form: ours, and stock both eager and compiled."""
    data = graph(graph_name)
    form = _form(name, data.edge_index.to(device), data.num_nodes)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in form.shapes]
    functions: dict[str, Any] = {"ours": form.ours, "stock": form.stock}
    if not tiny():
        torch.compiler.reset()
        functions["stock compiled"] = torch.compile(form.stock, dynamic=False)
    upstream = torch.randn_like(inputs[0])
    return {key: partial(with_gradients, function, upstream, *inputs) for key, function in functions.items()}


def _row(graph_name: str, name: str, device: str) -> Row:
    each = jobs(graph_name, name, device)
    assert_same(each["ours"](), each["stock"](), 1e-3)
    times = interleaved(each, rounds=3)
    memory = {key: 1024 * extra_gib(job, device) for key, job in each.items()}
    return {
        "graph": graph_name,
        "form": name,
        "ms": milliseconds(times["ours"]),
        "against stock": ratio(fastest(times, "stock"), times["ours"]),
        "MiB": memory.pop("ours"),
        "stock MiB": min(memory.values()),
    }


def table(device: str, graphs: tuple[str, ...] = GRAPHS, forms: tuple[str, ...] = FORMS) -> list[Row]:
    return [_row(graph_name, name, device) for graph_name in graphs for name in forms]
