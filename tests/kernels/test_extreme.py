import functools

import pytest
import torch
from torch_geometric.utils import scatter

from graphadv_kernels import Graph, aggregate_extreme
from tests.helpers import (
    HARD_GRAPHS,
    assert_all_close,
    assert_matches_reference,
    rectangular_edges,
    sampled,
    with_gradients,
)


@sampled(
    form=[((7,), torch.float64), ((2, 5), torch.bfloat16), ((1024,), torch.float16)],
    sizes=[(9, 9, 30), (12, 7, 60), (5, 11, 600)],
    reduce=["max", "min"],
    weighted=[False, True],
    skip=[False, True],
)
def test_matches_the_reference(fused, form, sizes, reduce, weighted, skip):
    tensors = {"x": (2 * torch.randn(sizes[0], *form[0])).round()}
    tensors |= {"edge_weight": torch.randint(-1, 3, sizes[2:]) / 2} if weighted else {}
    function = functools.partial(aggregate_extreme, reduce=reduce, skip_zeros=skip)
    assert_matches_reference(fused, function, rectangular_edges(*sizes), sizes[:2], tensors, form[1])


@pytest.mark.parametrize("name", HARD_GRAPHS)
def test_ties_share_the_gradient_as_in_pyg(target, name):
    (source, into), nodes, _ = edge_index, *_ = HARD_GRAPHS[name]
    inputs = torch.randn(nodes, 7).double().round(), torch.randint(3, source.shape).double()
    graph = Graph(edge_index.to(target.device), nodes, target.backend)
    for reduce in ("max", "min"):
        ours = functools.partial(aggregate_extreme, graph, reduce=reduce, skip_zeros=False)
        expected = with_gradients(
            lambda x, w, how=reduce: scatter(w[:, None] * x[source], into, 0, nodes, how), *inputs
        )
        assert_all_close(with_gradients(ours, *(t.to(target.device) for t in inputs)), expected)


def test_weight_zero_is_a_missing_edge_with_the_gradient_of_adding_it(target):
    graph = Graph(torch.tensor([[0, 1, 2, 2], [0, 0, 0, 1]], device=target.device), (3, 2), target.backend)
    x = torch.tensor([[-3.0], [-1], [-4]], device=target.device).double().expand(3, 7)
    weight = torch.tensor([1.0, 0, 0, 0], device=target.device, requires_grad=True)
    out = aggregate_extreme(graph, x, weight)[:, 0]
    assert out.tolist() == [-3, 0]
    assert torch.autograd.grad(out.sum(), weight)[0].tolist() == [-3, 2, 0, -4]


@pytest.mark.parametrize("edges", [3, 600])
def test_nan_and_infinity_pass_through(target, edges):
    graph = Graph(torch.tensor([range(edges), [0] * edges], device=target.device), (edges, 2), target.backend)
    x = torch.ones(edges, 7, device=target.device).double()
    x[1, 0], x[:, 1], x[1, 2] = torch.nan, -torch.inf, torch.inf
    expected = torch.tensor([[torch.nan, -torch.inf, torch.inf, 1, 1, 1, 1], [0] * 7]).to(x)
    torch.testing.assert_close(aggregate_extreme(graph, x), expected, equal_nan=True)


def test_an_unknown_reduction_is_named():
    with pytest.raises(ValueError, match="reduce must be"):
        aggregate_extreme(Graph(torch.tensor([[0], [1]]), 2), torch.ones(2, 7), reduce="sum")
