import pytest
import torch
from torch_geometric.utils import softmax

from graphadv_kernels import Graph, edge_softmax
from tests.helpers import HARD_GRAPHS, assert_all_close, assert_close, random_edges, with_gradients


@pytest.mark.parametrize("name", HARD_GRAPHS)
@pytest.mark.parametrize("heads", [(), (3,)])
def test_matches_pyg(target, name, heads):
    edge_index, nodes, _ = HARD_GRAPHS[name]
    scores = 30 * torch.randn(edge_index.shape[1], *heads).double()
    weight = torch.rand(len(scores)).double() + 0.1
    graph = Graph(edge_index.to(target.device), nodes, target.backend)
    actual = with_gradients(lambda s, w: edge_softmax(graph, s, w), scores.to(target.device), weight.to(target.device))
    shape = (-1, *[1] * len(heads))
    expected = with_gradients(
        lambda s, w: softmax(s + w.log().view(shape), edge_index[1], num_nodes=nodes), scores, weight
    )
    assert_all_close(actual, expected)


@pytest.mark.parametrize("heads", [1, 4, 47])
def test_a_hub_keeps_its_precision_in_fp32(heads):
    edges = 100_000
    scores = torch.randn(edges, heads)
    graph = Graph(torch.stack([torch.arange(edges), torch.zeros(edges, dtype=torch.long)]), edges)
    torch.testing.assert_close(edge_softmax(graph, scores).double(), scores.double().softmax(0), rtol=5e-6, atol=0)


def test_weight_zero_is_a_missing_edge_even_with_a_huge_score(target):
    graph = Graph(torch.tensor([[0, 1, 2, 0], [3, 3, 3, 1]], device=target.device), 4, target.backend)
    scores, weight = torch.tensor([[1e4, 0, 0, 5], [0, 1, 3, 0]], device=target.device)
    out, *grads = with_gradients(lambda s, w: edge_softmax(graph, s, w), scores, weight)
    assert out.tolist() == [0, 0.25, 0.75, 0]
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("name", ["hub", "loop twice", "zero degree"])
def test_second_derivatives(fused, name):
    edge_index, nodes, _ = HARD_GRAPHS[name]
    tensors = torch.randn(edge_index.shape[1], 2).double(), torch.rand(edge_index.shape[1]).double()

    def run(backend, device):
        leaves = [t.to(device).requires_grad_() for t in tensors]
        out = edge_softmax(Graph(edge_index.to(device), nodes, backend), *leaves)
        first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return out, *first, *torch.autograd.grad(sum(g.sin().sum() for g in first), leaves)

    assert_all_close(run(*fused), run("reference", "cpu"))


def test_opcheck_and_half_precision(fused):
    graph = Graph(random_edges(6, 20, loops=True).to(fused.device), 6, fused.backend)
    tensors = [torch.rand(s, device=fused.device, requires_grad=True) for s in ((20, 2), (20,))]
    report = torch.library.opcheck(torch.ops.graphadv.edge_softmax, (*tensors, list(graph.incoming), fused.backend))
    assert set(report.values()) == {"SUCCESS"}
    assert_close(edge_softmax(graph, tensors[0].bfloat16()), edge_softmax(graph, tensors[0]), torch.bfloat16)
