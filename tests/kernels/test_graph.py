import itertools

import pytest
import torch

from graphadv_kernels import Graph, aggregate
from graphadv_kernels.graph.coalesce import coalesce
from graphadv_kernels.graph.csr import PIECE_EDGES
from graphadv_kernels.graph.locality import community_order
from tests.helpers import HARD_GRAPHS, assert_close, random_edges, sampled


def as_matrix(graph, weight):
    source, target = graph.edge_index()
    matrix = weight.new_zeros(graph.num_targets, graph.num_sources)
    return matrix.index_put_((target, source), weight, accumulate=True)


@sampled(nodes=range(1, 51), edges=[0, 1, 30, 100_000], seed=range(0, 100))
def test_both_directions_hold_the_edges_in_stable_order(target, nodes, edges, seed):
    edge_index = random_edges(nodes, edges, seed, loops=True).to(target.device)
    graph = Graph(edge_index, nodes, target.backend)
    assert torch.equal(graph.edge_index(), edge_index)
    assert torch.equal(torch.stack(graph.outgoing.ends()), edge_index.flip(0))
    if graph.incoming.eid is not None:
        assert torch.equal(graph.incoming.eid.long(), edge_index[1].argsort(stable=True))


@sampled(degrees=list(itertools.product([0, 1, 5, 255, 256, 257, 512, 2000], repeat=3)), copies=(1, 1, 50))
def test_schedule_covers_each_slot_once(triton_target, degrees, copies):
    degrees = torch.tensor(degrees).repeat(copies)
    rows = torch.repeat_interleave(degrees)
    csr = Graph(torch.stack([rows, rows]), len(degrees)).to(triton_target.device, "triton").incoming
    plan, spare = csr.plan.tolist(), (len(csr.plan) - len(degrees)) // 2
    pieces, split = plan[: len(degrees) + spare], [entry for entry in plan[len(degrees) + spare :] if entry[0] >= 0]
    covered = [(slot, row) for row, first, count, _ in pieces for slot in range(first, first + count)]
    assert sorted(covered) == list(enumerate(rows.tolist()))
    assert max(piece[2] for piece in pieces) <= PIECE_EDGES
    assert (spare > 0) == (degrees.max() > PIECE_EDGES)
    assert all(row // 128 == at // 128 for at, (row, *_) in enumerate(pieces[spare:]))
    partials = sorted((partial, row) for row, _, _, partial in pieces if partial >= 0)
    assert partials == [(at, row) for row, first, count, _ in split for at in range(first, first + count)]
    assert len(dict(partials)) == len(partials) and all(at <= 2 * spare for at, _ in partials)


@pytest.mark.parametrize("max_degree", [None, 3])
def test_an_unchecked_graph_is_right_whatever_its_hint(target, max_degree):
    edge_index, nodes, _ = HARD_GRAPHS["hub"]
    graph = Graph(edge_index.to(target.device), nodes, target.backend, check=False, max_degree=max_degree)
    x = torch.randn(nodes, 7).double()
    expected = aggregate(Graph(edge_index, nodes, "reference"), x, None, "sym", True)
    assert_close(aggregate(graph, x.to(target.device), None, "sym", True), expected)


def test_a_coalesced_graph_moves_between_back_ends(target):
    edge_index, nodes, _ = HARD_GRAPHS["hub"]
    edge_index, weight = torch.cat([edge_index, edge_index.flip(0)], 1), torch.ones(2 * edge_index.shape[1])
    base, merge = coalesce(Graph(edge_index, nodes), weight)
    there = torch.device(target.device), target.backend
    moved, x = base.to(*there), torch.randn(nodes, 7)
    assert moved.graph.backend == target.backend and moved.graph.outgoing.col is moved.graph.incoming.col
    assert torch.equal(merge.to(*there)(weight.to(target.device)), moved.weight)
    expected = aggregate(base.graph, x, base.weight)
    assert_close(aggregate(moved.graph, x.to(target.device), moved.weight), expected, torch.float32)


@pytest.mark.parametrize(
    ("edge_index", "nodes", "message"),
    [
        ([[0, -1], [1, 0]], 3, r"edge_index\[0, 1\] is -1"),
        ([[0, 1], [3, 0]], 3, r"edge_index\[1, 0\] is 3"),
        ([[2], [2]], (3, 2), r"edge_index\[1, 0\] is 2"),
        ([[2**32], [0]], 3, "is 4294967296"),
        ([[0, 1], [1, 0], [1, 1]], 3, r"shape \(2, edges\)"),
        ([[0.0], [1.0]], 3, "int64 or int32"),
        ([[0], [1]], 2**31, "num_nodes must be between"),
        ([[0], [1]], None, "num_nodes must be an integer"),
    ],
)
def test_bad_edges_are_named(target, edge_index, nodes, message):
    with pytest.raises(ValueError, match=message):
        Graph(torch.tensor(edge_index, device=target.device), nodes, target.backend)


def test_unknown_backend():
    with pytest.raises(ValueError, match="backend must be"):
        Graph(random_edges(3, 3), 3, "cuda")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_later_changes_to_edge_index_do_not_reach_the_graph(target, dtype):
    edge_index = torch.tensor([[0, 1], [0, 1]], dtype=dtype, device=target.device)
    graph = Graph(edge_index, 2, target.backend)
    edge_index.fill_(7)
    assert graph.edge_index().tolist() == [[0, 1], [0, 1]]


def test_graph_from_inference_mode_can_train():
    with torch.inference_mode():
        graph = Graph(random_edges(5, 9), 5)
    x = torch.ones(5, 7, requires_grad=True)
    aggregate(graph, x, None, "row", True).sum().backward()
    assert_close(x.grad.sum(), torch.tensor(35.0), torch.float32)


@sampled(edges=range(0, 81), mirrored=(False, True), seed=range(0, 100))
def test_coalescing_keeps_the_matrix(target, edges, mirrored, seed):
    edge_index = random_edges(7, edges, seed, loops=True)
    weight = torch.randint(1, 4, (edges,)).double()
    if mirrored:
        edge_index, weight = torch.cat([edge_index, edge_index.flip(0)], 1), weight.repeat(2)
    graph, weight = Graph(edge_index.to(target.device), 7, target.backend), weight.to(target.device)
    base, _ = coalesce(graph, weight)
    matrix = as_matrix(graph, weight)
    assert torch.equal(as_matrix(base.graph, base.weight), matrix)
    assert base.graph.num_edges == matrix.count_nonzero()
    assert base.symmetric == torch.equal(matrix, matrix.t())
    assert torch.equal(torch.stack(base.graph.outgoing.ends()).flip(0), base.graph.edge_index())


def test_the_order_for_locality_gathers_each_community():
    community = torch.arange(4000) % 8
    source = torch.randint(4000, (80_000,))
    target = torch.where(torch.rand(80_000) < 0.8, torch.randint(500, (80_000,)) * 8 + source % 8, source.flip(0))
    order = community_order(torch.stack([source, target]), 4000)
    assert torch.equal(order.sort().values, torch.arange(4000))
    assert (community[order].diff() == 0).float().mean() > 0.95


@pytest.mark.parametrize("edges", [33, 64, 301])
def test_a_long_list_is_sorted_in_parts(triton_target, edges, monkeypatch):
    monkeypatch.setattr("graphadv_kernels.graph.gpu.SORTED_AT_ONCE", 32)
    edge_index = torch.randint(3, 20, (2, edges))
    ours, expected = Graph(edge_index.to(triton_target.device), 25, "triton"), Graph(edge_index, 25, "reference")
    for one, other in ((ours.incoming, expected.incoming), (ours.outgoing, expected.outgoing)):
        assert all(torch.equal(a.cpu(), b) for a, b in zip(one[:3], other[:3], strict=True))
