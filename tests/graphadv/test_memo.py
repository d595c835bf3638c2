"""What is kept between calls is reused, never stale, and freed."""

import weakref
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg

import graphadv
from graphadv.batch import GraphBatch
from graphadv.data.synthetic import planted_graph
from graphadv.memo import Memo
from graphadv_kernels import Graph
from tests.pretend_gpu import PretendGPU

DATA = planted_graph(40, features=7)


def test_a_result_lasts_while_the_values_do():
    memo, compute, values = Memo(), mock.Mock(side_effect=lambda a, b: a * b), torch.tensor([1, torch.nan])
    assert memo(compute, values, 2) is memo(compute, values.clone(), 2) and compute.call_count == 1
    values.data[0] = 3
    assert memo(compute, values, 2)[0] == 6 and memo(compute, values, 4)[0] == 12


def test_on_a_gpu_only_another_tensor_makes_the_host_wait():
    with PretendGPU() as gpu:
        memo, values = Memo(), torch.ones(3, device="cuda")
        assert memo(torch.sum, values) is memo(torch.sum, values.detach()) and not gpu.waits
        for number in range(2, 6):  # each may lie where the last did
            del values
            values = torch.full((3,), float(number), device="cuda")
            assert memo(torch.sum, values).item() == 3 * number
        assert memo(torch.sum, values.zero_()).item() == 0
        values.data[0] = 1
        with pytest.raises(RuntimeError, match=r"changed through \.data"):
            memo(torch.sum, values)


@pytest.mark.parametrize("form", ["list", "Graph", "other arguments"])
def test_the_adversary_sorts_a_graph_once(form, monkeypatch):
    monkeypatch.setattr(
        GraphBatch, "coalesce", coalesce := mock.create_autospec(GraphBatch.coalesce, side_effect=GraphBatch.coalesce)
    )
    edges = Graph(DATA.edge_index, 40) if form == "Graph" else DATA.edge_index.clone()
    adversary = graphadv.Adversary(pyg.GCN(7, 4, 2), output=torch.clone if form == "other arguments" else None)
    first, second = (adversary(DATA.x, edges) for _ in range(2))
    assert first != second and coalesce.call_count == 1
    adversary.calls = 0
    assert adversary(DATA.x, edges) == first != adversary(DATA.x, DATA.edge_index[:, 9:])
    assert coalesce.call_count == 2


def test_typed_edges_do_not_keep_their_graph_alive():
    layer, graph = graphadv.accelerate(pyg.RGCNConv(7, 3, 2)), Graph(DATA.edge_index, 40)
    layer(DATA.x, graph, torch.arange(DATA.num_edges) % 2)
    graph = weakref.ref(graph)
    assert graph() is None
