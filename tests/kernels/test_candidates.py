import torch

from graphadv_kernels import Graph
from graphadv_kernels.candidates import merge_values, with_candidates
from graphadv_kernels.graph.coalesce import coalesce
from tests.helpers import random_edges, sampled


def base_of(edge_index, nodes, backend="cpu", device="cpu"):
    graph = Graph(edge_index.to(device), nodes, backend)
    return coalesce(graph, torch.ones(graph.num_edges, device=device))[0]


def pairs(merged, chosen):
    return [tuple(pair) for pair in merged.graph.edge_index()[:, chosen].t().tolist()]


@sampled(
    sizes=[[1], [2], [9], [12], [3, 4], [1, 8, 2, 5], [6, 6, 11]],
    mirrored=(False, True),
    per_edge=[0.3, 1.0, 2.5, 100.0],
    key=range(0, 100),
)
def test_candidates_are_distinct_absent_pairs_within_one_graph(target, sizes, mirrored, per_edge, key):
    batch = torch.repeat_interleave(torch.tensor(sizes))
    edge_index = random_edges(len(batch), 3 * len(batch), key, loops=True)
    edge_index = edge_index[:, batch[edge_index[0]] == batch[edge_index[1]]]
    edge_index = torch.cat([edge_index, edge_index.flip(0)], 1) if mirrored else edge_index
    base = base_of(edge_index, len(batch), *target)
    merged = with_candidates(base, per_edge, key, batch.to(target.device))
    edges, drawn = pairs(base, slice(None)), pairs(merged, merged.weight == 0)

    assert pairs(merged, merged.weight > 0) == edges
    assert len(set(drawn)) == len(drawn)
    assert not set(drawn) & set(edges)
    assert all(i != j and batch[i] == batch[j] for i, j in drawn)
    assert torch.equal(torch.stack(merged.graph.outgoing.ends()).flip(0), merged.graph.edge_index())
    assert torch.equal(merge_values(base.weight, base.graph, merged.graph, 0), merged.weight.clamp(min=0))
    if mirrored:
        assert torch.equal(merged.weight, merged.weight[merged.graph.outgoing.eid])
    if per_edge == 100 and edges:
        absent = sum(n * (n - 1) for n in sizes) - sum(i != j for i, j in edges)
        assert len(drawn) == absent
    oracle = with_candidates(base_of(edge_index, len(batch), "reference"), per_edge, key, batch)
    assert drawn == pairs(oracle, oracle.weight == 0)


def test_count_follows_the_setting():
    base = base_of(random_edges(2000, 7000), 2000)
    for per_edge in (0.1, 1.0, 2.0):
        drawn = int((with_candidates(base, per_edge, key=1).weight == 0).sum())
        assert abs(drawn / (per_edge * base.graph.num_edges) - 1) < 0.01


def test_every_absent_pair_is_equally_likely():
    ring = torch.stack([torch.arange(12), (torch.arange(12) + 1) % 12])
    base, counts = base_of(torch.cat([ring, ring.flip(0)], 1), 12), torch.zeros(12, 12)
    for key in range(1100):
        merged = with_candidates(base, 1.0, key * 7919)
        counts[tuple(merged.graph.edge_index()[:, merged.weight == 0])] += 1
    counts = counts[counts > 0]
    assert len(counts) == 12 * 9
    assert (counts - 200).abs().max() < 5 * 200**0.5
