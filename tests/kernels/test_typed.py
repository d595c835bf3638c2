import pytest
import torch
from torch_geometric.nn import RGCNConv

from graphadv_kernels import Graph, TypedEdges, aggregate_typed
from tests.helpers import assert_all_close, with_gradients


@pytest.mark.parametrize(("edges", "used"), [(0, 1), (60, 3), (300, 6)])
@pytest.mark.parametrize("aggr", ["add", "mean"])
def test_matches_pyg_with_weight_zero_as_a_missing_edge(target, aggr, edges, used):
    edge_index, types, kept = torch.randint(6, (2, edges)), torch.randint(used, (edges,)), torch.rand(edges) < 0.7
    layer = RGCNConv(7, 7, 6, aggr=aggr, root_weight=False, bias=False).double()
    inputs = torch.randn(9, 7).double(), layer.weight

    def stock(x, matrices):
        arguments = (x, x[:6]), edge_index[:, kept], types[kept]
        return torch.func.functional_call(layer, {"weight": matrices}, arguments)

    graph, weight = Graph(edge_index.to(target.device), (9, 6), target.backend), kept.double().to(target.device)
    typed = graph, types.to(target.device), 6

    def dense(x, matrices):
        return torch.einsum("ntw,two->no", aggregate_typed(graph, x, *typed[1:], weight, aggr == "mean"), matrices)

    for ours in (dense, lambda x, matrices: TypedEdges(*typed).transform(x, matrices, weight, aggr == "mean")):
        assert_all_close(with_gradients(ours, *(t.to(target.device) for t in inputs)), with_gradients(stock, *inputs))


def test_unused_pairs_take_no_memory():
    """A row for each pair of target and type would be more rows than a graph can have."""
    nodes, types = 2**20, 2**12
    typed = TypedEdges(Graph(torch.tensor([[0, 0, 1], [5, 5, 5]]), (2, nodes)), torch.tensor([7, 4000, 7]), types)
    out = typed.transform(torch.tensor([[1.0], [2.0]]), torch.arange(float(types)).view(-1, 1, 1))
    assert out[5] == out.sum() == 7 * 3 + 4000


@pytest.mark.parametrize(
    ("types", "count", "message"),
    [([0, 3], 3, "edge_type holds 3"), ([0.0, 1.0], 3, "an integer for each"), ([0, 0], 0, "num_types must")],
)
def test_bad_types_are_named(types, count, message):
    with pytest.raises(ValueError, match=message):
        TypedEdges(Graph(torch.tensor([[0, 1], [1, 0]]), 2), torch.tensor(types), count)
