import pytest
import torch

from graphadv_kernels import Graph
from graphadv_kernels.graph.coalesce import coalesce
from graphadv_kernels.sample import Sampler, trimmed
from tests.helpers import random_edges, sampled


def sampler_of(edge_index, nodes, backend="cpu", device="cpu"):
    graph = Graph(edge_index.to(device), nodes, backend)
    base = coalesce(graph, 1 + edge_index[0].to(device) / 8)[0]
    return Sampler(base.graph, base.weight, torch.arange(nodes, device=device) + 0.5)


def assert_consistent(graph):
    assert torch.equal(torch.stack(graph.outgoing.ends()).flip(0), graph.edge_index())


@sampled(nodes=[1, 9, 60], degree=[0, 1, 12], seeds=[1, 5], hops=[1, 3], fanout=[1, 3, 10**12], key=range(1 << 31))
def test_a_block_holds_distinct_edges_of_the_graph_in_the_order_of_the_hops(
    target, nodes, degree, seeds, hops, fanout, key
):
    edge_index, seeds = random_edges(nodes, degree * nodes, key, loops=True), torch.randperm(nodes)[:seeds]
    sampler = sampler_of(edge_index, nodes, *target)
    sampler.block(seeds.flip(0), hops, fanout, key ^ 1)  # leaves nothing behind
    block = sampler.block(seeds, hops, fanout, key)
    ends, inner, drawn = block.graph.edge_index(), block.nodes_within[-2], len(block.slots)

    assert block.nodes[: len(seeds)].tolist() == seeds.tolist()
    assert len(block.nodes.unique()) == len(block.nodes)
    assert len(block.slots.unique()) == drawn
    assert torch.equal(block.nodes[ends[:, :drawn]], sampler.graph.edge_index()[:, block.slots])
    counts = sampler.degrees[block.nodes[:inner]].clamp(max=min(fanout, nodes))
    assert torch.equal(block.graph.incoming.degrees()[:inner], counts)
    assert ends[:, drawn:].tolist() == [list(range(inner, len(block.nodes)))] * 2
    assert torch.equal(block.weight[drawn:], sampler.rim_weight[block.nodes[inner:]])
    assert torch.equal(block.graph.missing_loops, Graph(ends, len(block.nodes)).missing_loops)
    assert_consistent(block.graph)
    part = trimmed(block.graph, block.nodes_within[1], block.edges_within[0])
    assert torch.equal(part.edge_index(), ends[:, ends[1] < len(seeds)])
    assert_consistent(part)

    oracle = sampler_of(edge_index, nodes, "reference").block(seeds, hops, fanout, key)
    assert (block.nodes.tolist(), block.slots.tolist()) == (oracle.nodes.tolist(), oracle.slots.tolist())
    torch.testing.assert_close(block.weight.cpu(), oracle.weight)


def test_sampled_sums_are_unbiased():
    star = torch.stack([torch.arange(1, 12), torch.zeros(11, dtype=torch.long)])
    sampler, totals = sampler_of(star, 12), torch.zeros(11)
    for key in range(1500):
        block = sampler.block(torch.tensor([0]), 1, 3, key)
        totals[block.slots] += block.weight[:3] / 1500
    assert (totals / sampler.weight - 1).abs().max() < 0.15


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="sorted by target"):
        Sampler(Graph(torch.tensor([[0, 1], [1, 0]]), 2), torch.ones(2), torch.ones(2))
    with pytest.raises(IndexError):
        sampler_of(random_edges(5, 9), 5).block(torch.tensor([5]), 1, 2, 0)
