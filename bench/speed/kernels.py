"""Each kernel against stock PyTorch, through the public calls, allocation included."""

import statistics
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import softmax

from bench.peers.csr import CsrAggregate, CsrGraph
from bench.speed.graphs import graph, tiny
from bench.speed.measure import (
    FAIR_ALLOCATOR,
    Job,
    Row,
    assert_same,
    fastest,
    in_new_process,
    interleaved,
    milliseconds,
    ratio,
)
from graphadv_kernels import Graph, aggregate, edge_softmax, sign_step_
from graphadv_kernels.cross_entropy import cross_entropy
from graphadv_kernels.dense import dense
from graphadv_kernels.runtime.memory import empty

GRAPHS = ("cora", "pubmed", "coauthor_physics", "tolokers", "arxiv", "even", "skewed")
WIDTHS = (3, 7, 40, 47, 128, 256, 512)
BF16, FP32 = torch.bfloat16, torch.float32


def with_gradients(function: Any, upstream: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, upstream)


def _aggregate_row(name: str, width: int, device: str, ours: Graph, routes: list[CsrGraph]) -> Row:
    nodes, edges = ours.num_targets, ours.num_edges
    weight = torch.rand(edges, device=device, requires_grad=True)
    x, upstream = torch.randn(2, nodes, width, device=device)
    forward: dict[str, Job] = {"ours": partial(aggregate, ours, x, weight.detach())}
    for index, route in enumerate(routes):  # the peer's matrix is built outside the timing
        forward[f"stock {index}"] = partial(route.product, route.matrix(weight.detach()), x)
    alone = interleaved(forward, rounds=3)
    best = routes[min(range(len(routes)), key=lambda index: statistics.median(alone[f"stock {index}"]))]

    both: dict[str, Job] = {}
    for dtype, route in ((FP32, best), (BF16, routes[-1])):
        inputs = upstream.to(dtype), x.to(dtype).detach().requires_grad_(), weight
        both[f"ours {dtype}"] = partial(with_gradients, partial(aggregate, ours), *inputs)
        both[f"stock {dtype}"] = partial(with_gradients, lambda x, w, g=route: CsrAggregate.apply(x, w, g), *inputs)
    expected = both[f"stock {FP32}"]()
    assert_same(both[f"ours {FP32}"](), expected, 1e-4)
    assert_same(both[f"ours {BF16}"](), expected, 2e-2)
    times = interleaved(both, rounds=3)
    full = times[f"ours {FP32}"]
    moved = 4 * (2 * edges * width + 3 * nodes * width + 6 * edges)  # neighbours count each time
    return {
        "graph": name,
        "width": width,
        "ms": milliseconds(full),
        "GB/s": moved / milliseconds(full) / 1e6,
        "both gradients": ratio(times[f"stock {FP32}"], full),
        "in bf16": ratio(fastest(times, "stock"), times[f"ours {BF16}"]),
        "forward alone": ratio(fastest(alone, "stock"), alone["ours"]),
    }


def aggregation(device: str, graphs: tuple[str, ...] = GRAPHS, widths: tuple[int, ...] = WIDTHS) -> list[Row]:
    rows = []
    for name in graphs:
        edge_index, nodes = graph(name).edge_index.to(device), graph(name).num_nodes
        routes = [CsrGraph(edge_index, nodes, reduce) for reduce in ((False, True) if device == "cpu" else (False,))]
        ours = Graph(edge_index, nodes)
        rows += [_aggregate_row(name, width, device, ours, routes) for width in ((7,) if tiny() else widths)]
    return rows


def with_avx2(device: str) -> list[Row]:
    """On arxiv, with Numba, torch and MKL all held to AVX2."""
    limits = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi2"}
    limits |= {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return []
    return in_new_process(aggregation, "cpu", ("arxiv",), (47, 256), environment=limits | FAIR_ALLOCATOR)


def odd_widths(device: str) -> list[Row]:
    """Nanoseconds for each edge of a forward pass on a random graph far beyond the cache."""
    nodes, rows = 200 if tiny() else 1_200_000, []
    target = torch.arange(nodes, device=device).repeat_interleave(25)
    random = Graph(torch.stack([torch.randint_like(target, nodes), target]), nodes)
    weight = torch.rand(len(target), device=device)
    for dtype, odd, aligned in ((BF16, 7, 8), (BF16, 47, 64), (BF16, 48, 64), (FP32, 47, 48))[: 1 if tiny() else None]:
        inputs = {f"ours {width}": empty((nodes, width), weight, dtype).fill_(1) for width in (odd, aligned)}
        times = interleaved({name: partial(aggregate, random, x, weight) for name, x in inputs.items()}, rounds=3)
        each = [1e6 * milliseconds(spent) / len(target) for spent in times.values()]
        rows.append({"type": str(dtype)[6:], "width": odd, "ns": each[0], "aligned": aligned, "its ns": each[1]})
    return rows


def other_jobs(device: str) -> dict[str, tuple[Job, Job, int]]:
    """For each other kernel: our call, the stock one, and the bytes that have to move."""
    data = graph("arxiv")
    edge_index, nodes, edges = data.edge_index.to(device), data.num_nodes, data.num_edges
    sorted_graph, backend = Graph(edge_index, nodes), "cpu" if device == "cpu" else "triton"
    shuffled = edge_index[:, torch.randperm(edges, device=device)]
    count = 10 * edges
    clean, grad = torch.rand(count, device=device), torch.randn(count, device=device)
    value, other, low, high = clean.clone(), clean.clone(), (clean - 0.3).clamp(min=0), clean + 0.3
    scores, by_score = torch.randn(2, edges, 4, device=device)
    x, by_x = torch.randn(2, nodes, 256, device=device)
    logits, target = torch.randn(2, nodes, 40, device=device).softmax(2)
    bias, functional = torch.randn(256, device=device), torch.nn.functional

    def stock_sort() -> Any:
        return CsrGraph(shuffled[:, shuffled[1].argsort(stable=True)], nodes)

    def both(ours: Any, stock: Any, upstream: Tensor | None, leaf: Tensor) -> tuple[Job, Job]:
        leaf = leaf.detach().requires_grad_()
        return partial(with_gradients, ours, upstream, leaf), partial(with_gradients, stock, upstream, leaf)

    return {
        "copy": (partial(other.copy_, clean), partial(other.copy_, clean), 8 * count),
        "sign_step_": (
            lambda: [sign_step_(value, grad, clean, 0.1, 0.3)],
            lambda: [other.add_(grad.sign(), alpha=0.1).clamp_(low, high)],
            16 * count,
        ),
        "Graph": (partial(Graph, shuffled, nodes), stock_sort, 80 * edges),
        "edge_softmax": (
            *both(
                partial(edge_softmax, sorted_graph),
                lambda s: softmax(s, edge_index[1], num_nodes=nodes),
                by_score,
                scores,
            ),
            20 * scores.numel(),
        ),
        "bias, ReLU, dropout": (
            *both(
                lambda x: dense(x, None, bias, True, 0.5, backend),
                lambda x: functional.dropout((x + bias).relu_()),
                by_x,
                x,
            ),
            20 * x.numel(),
        ),
        "soft cross-entropy": (
            *both(
                lambda z: cross_entropy(z, target, backend), lambda z: functional.cross_entropy(z, target), None, logits
            ),
            20 * logits.numel(),
        ),
    }


def others(device: str) -> list[Row]:
    rows = []
    for name, (ours, stock, moved) in other_jobs(device).items():
        if name in ("sign_step_", "edge_softmax", "soft cross-entropy"):
            assert_same(ours(), stock(), 1e-4)
        times = interleaved({"ours": ours, "stock": stock})
        spent = milliseconds(times["ours"])
        against = None if name == "copy" else ratio(times["stock"], times["ours"])
        rows.append({"kernel": name, "ms": spent, "GB/s": moved / spent / 1e6, "against stock": against})
    return rows


def summary(rows: list[Row]) -> list[Row]:
    """For each graph and for all: the geometric mean, the worst and the best ratio over the widths."""
    summaries = []
    for name in (*dict.fromkeys(row["graph"] for row in rows), "all"):
        own = [row for row in rows if name in (row["graph"], "all")]
        entry: Row = {"graph": name, "GB/s": statistics.geometric_mean(row["GB/s"] for row in own)}
        for column in ("both gradients", "in bf16", "forward alone"):
            ratios = [row[column][0] for row in own]
            entry[column] = [statistics.geometric_mean(ratios), min(ratios), max(ratios)]
        summaries.append(entry)
    return summaries
