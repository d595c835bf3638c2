import functools

import pytest
import torch
import torch_geometric.nn as pyg

from graphadv_kernels import Graph, aggregate_messages
from tests.helpers import HARD_GRAPHS, assert_close, assert_matches_reference, random_edges, rectangular_edges, sampled

# Each is a compilation: the activation, a row's shape, the type and the optional tensors.
FORMS = [
    ("tanh", (7,), torch.float64, ["target"]),
    ("sigmoid", (2, 5), torch.bfloat16, ["edge", "target", "gain", "value"]),
    ("relu", (1024,), torch.float32, ["edge"]),
    (None, (), torch.float16, ["value"]),
    ("tanh", (2, 300), torch.float64, ["edge", "basis"]),
    ("sigmoid", (5,), torch.bfloat16, ["edge", "basis", "target"]),
]


def check(target, form, edge_index, sources, targets, weight):
    activation, row, dtype, names = form
    rows = {"x": sources, "edge": edge_index.shape[1], "target": targets, "gain": targets, "value": sources, "basis": 3}
    tensors = {name: torch.randn(rows[name], *row) for name in ["x", *names]}
    tensors |= {"edge": torch.randn(rows["edge"], 3)} if "basis" in names else {}
    tensors |= {} if weight is None else {"edge_weight": weight}
    function = functools.partial(aggregate_messages, activation=activation)
    assert_matches_reference(target, function, edge_index, (sources, targets), tensors, dtype)


@sampled(form=FORMS, sizes=[(9, 9, 30), (12, 7, 60), (5, 11, 600)], order=[None, 0, 1], weighted=[False, True])
def test_matches_the_reference(fused, form, sizes, order, weighted):
    edge_index = rectangular_edges(*sizes)
    edge_index = edge_index if order is None else edge_index[:, edge_index[order].argsort()]
    check(fused, form, edge_index, *sizes[:2], torch.randint(4, sizes[2:]) / 2 if weighted else None)


@pytest.mark.parametrize("form", [FORMS[1], FORMS[-1]])
@pytest.mark.parametrize("name", HARD_GRAPHS)
def test_hard_graphs(fused, name, form):
    edge_index, nodes, weight = HARD_GRAPHS[name]
    check(fused, form, edge_index, nodes, nodes, weight and torch.tensor(weight))


def test_the_formulas_are_those_of_pyg():
    edge_index, (x, a, b), edge = random_edges(9, 40, loops=True), torch.randn(3, 9, 4), torch.randn(40, 4)
    ours = functools.partial(aggregate_messages, Graph(edge_index, 9, "reference"), x)
    gine, gated, film = pyg.GINEConv(torch.nn.Identity()), pyg.ResGatedGraphConv(4, 4), pyg.FiLMConv(4, 4, aggr="add")
    for actual, expected in [
        (ours(edge, None, "relu"), gine.propagate(edge_index, x=x, edge_attr=edge)),
        (ours(None, a, "sigmoid", value=b), gated.propagate(edge_index, k=a, q=x, v=b, edge_attr=None)),
        (ours(None, a, "relu", gain=b), film.propagate(edge_index, x=x, beta=a, gamma=b)),
    ]:
        assert_close(actual, expected, torch.float32)


def test_bad_input_is_named():
    graph, x = Graph(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4), torch.ones(4, 2)
    with pytest.raises(ValueError, match=r"edge must have shape \(3, 2\)"):
        aggregate_messages(graph, x, x)
    with pytest.raises(ValueError, match=r"basis must have shape \(5, 2\)"):
        aggregate_messages(graph, x, torch.ones(3, 5), basis=x)
    with pytest.raises(ValueError, match="basis needs edge"):
        aggregate_messages(graph, x, basis=x)
    with pytest.raises(ValueError, match="activation must be"):
        aggregate_messages(graph, x, activation="gelu")
    with pytest.raises(ValueError, match="graph must be a Graph"):
        aggregate_messages(graph.edge_index(), x)
