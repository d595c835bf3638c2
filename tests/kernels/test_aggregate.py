from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_remaining_self_loops, scatter

from graphadv_kernels import Adjacency, Graph, aggregate
from graphadv_kernels.graph.build import moved_csr
from graphadv_kernels.graph.coalesce import coalesce
from graphadv_kernels.runtime.backends import bodies
from tests.helpers import HARD_GRAPHS, assert_all_close, assert_close, random_edges, sampled, with_gradients

MODES = [(None, False), (None, True), ("sym", False), ("sym", True), ("row", False), ("row", True)]


def inputs(name, width=7):
    edge_index, nodes, weight = HARD_GRAPHS[name]
    weight = torch.rand(edge_index.shape[1]) + 0.1 if weight is None else torch.tensor(weight)
    return edge_index, nodes, torch.randn(nodes, width).double(), weight.double()


def check(target, edge_index, nodes, x, weight, *mode):
    """Values and both gradients against the reference in fp64."""
    graph = Graph(edge_index.to(target.device), nodes, target.backend)
    oracle = Graph(edge_index, nodes, "reference")
    moved = x.to(target.device), weight.to(target.device)
    actual = with_gradients(lambda x, w: aggregate(graph, x, w, *mode), *moved)
    expected = with_gradients(lambda x, w: aggregate(oracle, x, w, *mode), x.double(), weight.double())
    assert actual[0].dtype == x.dtype
    assert all(tensor.isfinite().all() for tensor in actual)
    assert_all_close(actual, expected, x.dtype)


def pyg(edge_index, nodes, x, weight, norm, self_loops):
    if norm == "sym":
        edge_index, weight = gcn_norm(edge_index, weight, nodes, add_self_loops=self_loops)
    elif self_loops:
        edge_index, weight = add_remaining_self_loops(edge_index, weight, 1.0, nodes)
    if norm == "row":
        weight = weight / scatter(weight, edge_index[1], dim_size=nodes)[edge_index[1]]
    return scatter(weight[:, None] * x[edge_index[0]], edge_index[1], dim_size=nodes)


@pytest.mark.parametrize("name", [n for n in HARD_GRAPHS if n not in ("loop twice", "zero degree")])
@pytest.mark.parametrize("mode", MODES)
def test_reference_matches_pyg(name, mode):
    edge_index, nodes, x, weight = inputs(name)
    graph = Graph(edge_index, nodes, "reference")
    actual = with_gradients(lambda x, w: aggregate(graph, x, w, *mode), x, weight)
    expected = with_gradients(lambda x, w: pyg(edge_index, nodes, x, w, *mode), x, weight)
    assert_all_close(actual, expected)


def test_repeated_loops_add_up(target):
    edge_index, nodes, weight = HARD_GRAPHS["loop twice"]
    graph = Graph(edge_index.to(target.device), nodes, target.backend)
    x, weight = (torch.tensor(v, device=target.device).double() for v in ([[1.0], [10.0]], weight))
    assert aggregate(graph, x, weight, self_loops=True).tolist() == [[8.0], [10.0]]


@pytest.mark.parametrize("name", HARD_GRAPHS)
def test_hard_graphs(fused, name):
    for mode in MODES:
        check(fused, *inputs(name), *mode)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float32, width) for width in (1, 7, 47, 1433, 2100)]
    + [(torch.bfloat16, 7), (torch.bfloat16, 47), (torch.bfloat16, 256), (torch.float16, 47)],
)
def test_widths_and_types(target, dtype, width):
    edge_index, nodes, x, weight = inputs("hub", width)
    check(target, edge_index, nodes, x.to(dtype), weight.float(), "sym", True)


@sampled(
    sources=range(1, 31),
    targets=range(1, 31),
    edges=range(0, 601),
    heads=[(), (1,), (3,)],
    shared=(False, True),
    square=(False, True),
    mode=MODES,
    order=[None, 0, 1],
    seed=range(0, 100),
)
def test_random_graphs(fused, sources, targets, edges, heads, shared, square, mode, order, seed):
    torch.manual_seed(seed)
    if square or mode[0] == "sym" or mode[1]:
        targets = sources
    edge_index = torch.stack([torch.randint(sources, (edges,)), torch.randint(targets, (edges,))])
    if order is not None:
        edge_index = edge_index[:, edge_index[order].argsort()]
    weight = torch.rand(edges, *(() if shared else heads)).double() + 0.01
    check(fused, edge_index, (sources, targets), torch.randn(sources, *heads, 7).double(), weight, *mode)


def test_heads_are_independent(target):
    graph = Graph(random_edges(9, 40).to(target.device), 9, target.backend)
    x = torch.randn(9, 3, 7, device=target.device).double()
    weight = torch.rand(graph.num_edges, 3, device=target.device).double()
    out = aggregate(graph, x, weight, "sym", True)
    for head in range(3):
        assert_close(out[:, head], aggregate(graph, x[:, head], weight[:, head], "sym", True))
    assert_close(aggregate(graph, x)[:, 1], aggregate(graph, x[:, 1], torch.ones_like(weight[:, 0])))


def test_strided_inputs_int32_ids_and_autocast(target):
    edge_index, nodes, _, weight = inputs("hub")
    x, weight = torch.randn(7, 2 * nodes).t()[::2], weight.float().repeat_interleave(2)[::2]
    with torch.autocast(target.device, torch.bfloat16):
        check(target, edge_index.int().t().contiguous().t(), nodes, x, weight, "sym", True)


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_input_frozen(target, wanted):
    edge_index, nodes, *tensors = inputs("hub")
    oracle = Graph(edge_index, nodes, "reference")
    expected = with_gradients(lambda x, w: aggregate(oracle, x, w, "sym", True), *tensors)
    graph = Graph(edge_index.to(target.device), nodes, target.backend)
    x, weight = tensors = [tensor.to(target.device) for tensor in tensors]
    actual = with_gradients(
        lambda v: aggregate(graph, *((x, v) if wanted else (v, weight)), "sym", True), tensors[wanted]
    )
    assert_close(actual[1], expected[1 + wanted])


def test_nan_passes_through(target):
    graph = Graph(torch.tensor([[0, 1], [1, 2]], device=target.device), 3, target.backend)
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.ones(3, 7, dtype=dtype, device=target.device)
        x[0] = torch.nan
        assert aggregate(graph, x).isnan().all(1).tolist() == [False, True, False]


def test_two_forward_passes_retained_graph_and_output_changed_in_place(target):
    edge_index, nodes, x, weight = inputs("hub")

    def twice(backend, device):
        graph = Graph(edge_index.to(device), nodes, backend)
        leaves = [tensor.to(device).requires_grad_() for tensor in (x, weight)]
        adjacency = Adjacency(graph, leaves[1])
        hidden = adjacency.aggregate(leaves[0], "sym", True).relu_()
        loss = (adjacency.aggregate(hidden, "sym", True) * aggregate(graph, *leaves)).sum()
        return torch.autograd.grad(loss, leaves, retain_graph=True) + torch.autograd.grad(loss, leaves)

    assert_all_close(twice(*target), twice("reference", "cpu"))


@pytest.mark.parametrize("mode", [(None, False), ("sym", True), ("row", True)])
@pytest.mark.parametrize("heads", [(), (3,)])
def test_higher_derivatives(fused, mode, heads):
    edge_index = random_edges(8, 30, loops=True)
    x, weight = torch.randn(8, *heads, 7).double(), torch.rand(30, *heads).double() + 0.1

    def derivatives(backend, device):
        graph = Graph(edge_index.to(device), 8, backend)
        leaves = [tensor.to(device).requires_grad_() for tensor in (x, weight)]
        grads, found = [aggregate(graph, *leaves, *mode)], []
        for _ in range(3):
            grads = torch.autograd.grad(sum(g.sin().sum() for g in grads), leaves, create_graph=True)
            found += grads
        return found

    assert_all_close(derivatives(*fused), derivatives("reference", "cpu"))


def test_gradients_of_loop_weights(fused):
    edge_index, nodes, x, weight = inputs("hub")

    def run(backend, device):
        graph = Graph(edge_index.to(device), nodes, backend)
        tensors = (tensor.to(device) for tensor in (x, weight, x[:, 0].abs()))
        return with_gradients(lambda x, w, loops: aggregate(graph, x, w, "sym", loops), *tensors)

    assert_all_close(run(*fused), run("reference", "cpu"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_weight": torch.ones(5)}, "edge_weight has 5 rows, but the graph has 2 edges"),
        ({"edge_weight": torch.ones(2, 4)}, "has 4 heads"),
        ({"edge_weight": torch.ones(2, dtype=torch.long)}, "edge_weight must be floating point"),
        ({"x": torch.ones(4, 2)}, "x has 4 rows, but the graph has 3 source nodes"),
        ({"x": torch.ones(3)}, "x must have 2 or 3 dimensions"),
        ({"x": torch.ones(3, 2).to_sparse()}, "x must be a dense tensor"),
        ({"x": torch.ones(3, 2, device="meta")}, "x is on meta"),
        ({"norm": "mean"}, "norm must be"),
        ({"norm": "sym"}, "need a square graph"),
        ({"self_loops": True}, "need a square graph"),
    ],
)
def test_bad_input_is_named(target, change, message):
    graph = Graph(torch.tensor([[0, 2], [1, 0]], device=target.device), (3, 2), target.backend)
    arguments = {"x": torch.ones(3, 2)} | change
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and not value.is_meta:
            arguments[name] = value.to(target.device)
    with pytest.raises(ValueError, match=message):
        aggregate(graph, **arguments)


def test_offsets_beyond_int32(fused):
    """The features take 4 GiB of address space, of which two rows are ever touched."""
    torch.use_deterministic_algorithms(False)
    width, sources = 256, 2**23 + 2
    x = torch.empty(sources, width, dtype=torch.bfloat16, device=fused.device)
    x[0], x[-1] = 1, 2
    host = Graph(torch.tensor([[0, sources - 1], [0, 0]]), (sources, 1))
    incoming = moved_csr(host.incoming, x.device, fused.backend, None)  # the other direction has too many rows
    graph = Graph.from_sorted(incoming, host.outgoing, host.missing_loops, fused.backend)
    assert aggregate(graph, x).unique().tolist() == [3]


@pytest.mark.parametrize("mode", [(None, False), ("sym", True), ("row", True)])
@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("narrow", [0, 128])
def test_fused_hops_equal_repeated_aggregation(fused, mode, second_order, narrow, monkeypatch):
    monkeypatch.setattr(import_module("graphadv_kernels.aggregate"), "NARROW_WIDTH", narrow)
    edge_index, nodes, x, weight = inputs("hub")
    tensors = x, weight / 20, torch.randn(2 if second_order else 4).double()

    def run(backend, device):
        x, weight, shares = leaves = [tensor.to(device).requires_grad_() for tensor in tensors]
        out = Adjacency(Graph(edge_index.to(device), nodes, backend), weight).hops(x, shares, *mode)
        grads = torch.autograd.grad(out.sin().sum(), leaves, create_graph=second_order)
        if second_order:
            grads = torch.autograd.grad(sum(grad.sin().sum() for grad in grads), leaves)
        return out, *grads

    assert_all_close(run(*fused), run("reference", "cpu"))


@pytest.mark.parametrize("wanted", [(0, 1), (2,)])
def test_wide_hops_on_a_mirrored_graph_go_backward_twice(fused, wanted):
    edge_index = random_edges(30, 200)
    edge_index, weight = torch.cat([edge_index, edge_index.flip(0)], 1), torch.randint(1, 9, (edge_index.shape[1],))
    x, hop_weights = torch.randn(30, 47).double(), torch.randn(4).double()

    def run(backend, device):
        base = coalesce(Graph(edge_index.to(device), 30, backend), weight.repeat(2).double().to(device))[0]
        assert base.symmetric
        inputs = x.to(device).clone(), hop_weights.to(device).clone(), base.weight
        leaves = [inputs[index].requires_grad_() for index in wanted]
        out = Adjacency(base.graph, base.weight, mirrored=True).hops(*inputs[:2], "row", True)
        first = torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True)
        return out, *first, *torch.autograd.grad(out.cos().sum(), leaves)

    assert_all_close(run(*fused), run("reference", "cpu"))


@pytest.mark.parametrize("width", [7, 47, 259])
def test_padding_rows_to_cache_lines_changes_nothing(width, monkeypatch):
    monkeypatch.setattr(import_module("graphadv_kernels.aggregate.cpu"), "_CACHED", 0)
    edge_index, tensors = torch.randint(9, (2, 6000)), (torch.randn(9, width), torch.rand(6000), torch.rand(30))
    assert bodies("aggregate", "cpu").row_pitch(tensors[0], 6000) in (8, 48, 272)

    def run(backend):
        x, weight, hop_weights = leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        graph = Graph(edge_index, 9, backend)
        out = Adjacency(graph).hops(aggregate(graph, x, weight, "sym", True), hop_weights / 9, "row", True)
        return out, *torch.autograd.grad(out.sin().sum(), leaves)

    torch.testing.assert_close(run("cpu"), run("reference"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("width", [7, 47])
def test_padded_rows_of_bf16(width, monkeypatch):
    monkeypatch.setattr(import_module("graphadv_kernels.aggregate.cpu"), "_CACHED", 0)
    x = torch.randn(9, width).bfloat16()
    assert bodies("aggregate", "cpu").row_pitch(x, 600) > width
    check(SimpleNamespace(backend="cpu", device="cpu"), torch.randint(9, (2, 600)), 9, x, torch.rand(600), "sym", True)


def test_fp16_keeps_edge_gradients_that_fp16_could_not_hold(target):
    graph = Graph(random_edges(9, 40).to(target.device), 9, target.backend)
    x, weight = torch.full((9, 7), 2.0**-14, device=target.device), torch.ones(graph.num_edges, device=target.device)
    with torch.autocast(target.device, torch.float16):
        assert Adjacency(graph).hops(x, weight[:3], "row", True).dtype == torch.float32
        out = aggregate(graph, x.half(), weight.requires_grad_())
        assert torch.autograd.grad(out, weight, x.half())[0].unique().tolist() == [7 * 2.0**-28]


def test_all_adds_a_loop_to_a_node_that_has_one_too(target):
    graph = Graph(torch.tensor([[0, 0], [0, 1]], device=target.device), 2, target.backend)
    x = torch.tensor([[1.0], [10.0]], device=target.device)
    assert aggregate(graph, x, self_loops="all").tolist() == [[2.0], [11.0]]
    with pytest.raises(ValueError, match="self_loops"):
        aggregate(graph, x, self_loops="some")
