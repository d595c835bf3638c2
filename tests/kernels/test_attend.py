import pytest
import torch
import torch_geometric.nn as pyg

from graphadv_kernels import Graph, attend
from tests.helpers import (
    HARD_GRAPHS,
    assert_all_close,
    assert_close,
    assert_matches_reference,
    random_edges,
    rectangular_edges,
    sampled,
    with_gradients,
)

# Each is a compilation: score, heads, width, type, whether the source is the value, and edge terms.
FORMS = [
    ("additive", 4, 16, torch.bfloat16, False, True),
    ("gatv2", 3, 5, torch.float64, False, True),
    ("gatv2", 4, 130, torch.float32, True, False),
    ("dot", 1, 7, torch.float16, False, True),
    ("dot", 3, 2, torch.float64, True, False),
]


def check(target, form, edge_index, sources, targets, loops, weight, keeps):
    score, heads, width, dtype, shared, has_edge = form
    term, rows = (
        (heads,) if score == "additive" else (heads, width),
        edge_index.shape[1] + loops * min(sources, targets),
    )
    tensors = {
        "value": torch.randn(sources, heads, width),
        "source": None if shared else torch.randn(sources, *term),
        "target": torch.randn(targets, *term),
        "vector": torch.randn(heads, width) / width**0.5 if score == "gatv2" else None,
        "edge": torch.randn(rows, *term) if has_edge else None,
        "edge_weight": weight,
        "keep": 2 * torch.rand(rows, heads).round() if keeps else None,
    }

    def function(graph, value, source=None, **rest):
        return attend(graph, value, value if shared else source, score=score, scale=0.3, self_loops=loops, **rest)

    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    assert_matches_reference(target, function, edge_index, (sources, targets), tensors, dtype)


@sampled(
    form=FORMS,
    sizes=[(9, 9, 30), (12, 7, 60), (5, 11, 600)],
    order=[None, 0, 1],
    loops=[False, True],
    weighted=[False, True],
    keeps=[False, True],
)
def test_matches_the_reference(fused, form, sizes, order, loops, weighted, keeps):
    edge_index = rectangular_edges(*sizes)
    edge_index = edge_index if order is None else edge_index[:, edge_index[order].argsort()]
    weight = torch.randint(4, sizes[2:]) / 2 if weighted else None
    check(fused, form, edge_index, *sizes[:2], loops, weight, keeps)


@pytest.mark.parametrize("name", HARD_GRAPHS)
def test_hard_graphs(fused, name):
    edge_index, nodes, weight = HARD_GRAPHS[name]
    for loops in (False, True):
        check(fused, FORMS[1], edge_index, nodes, nodes, loops, weight and torch.tensor(weight), True)


def test_the_formulas_are_those_of_pyg():
    edge_index, x, attr = random_edges(9, 40, loops=True), torch.randn(9, 4), torch.randn(40, 3)
    graph, with_loops = Graph(edge_index, 9, "reference"), torch.cat([attr, torch.full((9, 3), 0.5)])
    options = {"heads": 2, "edge_dim": 3, "bias": False}

    def heads(linear, rows):
        return linear(rows).unflatten(1, (2, 5))

    gat = pyg.GATConv(4, 5, fill_value=0.5, **options)
    value, edge = heads(gat.lin, x), (heads(gat.lin_edge, with_loops) * gat.att_edge).sum(2)
    terms = (value * gat.att_src).sum(2), (value * gat.att_dst).sum(2)
    found = {gat: attend(graph, value, *terms, "additive", edge=edge, self_loops=True)}
    v2 = pyg.GATv2Conv(4, 5, fill_value=0.5, **options)
    value, edge = heads(v2.lin_l, x), heads(v2.lin_edge, with_loops)
    found[v2] = attend(graph, value, value, heads(v2.lin_r, x), "gatv2", vector=v2.att[0], edge=edge, self_loops=True)
    dot = pyg.TransformerConv(4, 5, root_weight=False, **options)
    terms = (heads(linear, x) for linear in (dot.lin_value, dot.lin_key, dot.lin_query))
    found[dot] = attend(graph, *terms, "dot", scale=5**-0.5, edge=heads(dot.lin_edge, attr))
    for layer, out in found.items():
        assert_close(out.flatten(1), layer(x, edge_index, attr), torch.float32)


def test_weight_zero_is_a_missing_edge_with_the_gradient_of_adding_it(target):
    edge_index, x = random_edges(9, 60).to(target.device), torch.randn(9, 3, 2).double().to(target.device)
    weight = (torch.arange(edge_index.shape[1], device=target.device) % 3).clamp(max=1).double()

    def run(edges, weight):
        return attend(Graph(edges, 9, target.backend), x, x, x, "dot", edge_weight=weight, self_loops=True)

    out = run(edge_index, weight.requires_grad_())
    assert_close(out, run(edge_index[:, weight > 0], None))
    rise = (run(edge_index, weight + 1e-7 * (weight == 0)) - out).sum() / 1e-7
    assert float(torch.autograd.grad(out.sum(), weight)[0][weight == 0].sum()) == pytest.approx(rise.item(), 1e-4)


def test_huge_scores_that_rise_along_a_hub(fused):
    """The last edge has by far the top score but is missing, so the one before it takes all."""
    graph = Graph(torch.tensor([range(600), [0] * 600], device=fused.device), (600, 1), fused.backend)
    x = torch.arange(600.0, device=fused.device).double()[:, None, None].expand(600, 3, 2)
    weight = (x[:, 0, 0] < 599).double()
    out, *grads = with_gradients(lambda x, w: attend(graph, x, x, x[500:501], "dot", edge_weight=w), x, weight)
    assert out.unique().tolist() == [598]
    assert all(grad.isfinite().all() for grad in grads)


def test_each_gradient_alone(fused):
    graph = Graph(random_edges(6, 20, loops=True).to(fused.device), 6, fused.backend)
    shapes = {"value": (6, 3, 5), "source": (6, 3, 5), "target": (6, 3, 5), "vector": (3, 5), "edge": (20, 3, 5)}
    shapes |= {"edge_weight": (20,), "keep": (20, 3)}
    tensors = {name: torch.rand(shape, device=fused.device).double() for name, shape in shapes.items()}

    def gradients(*names):
        leaves = {name: tensors[name].clone().requires_grad_() for name in names}
        return torch.autograd.grad(attend(graph, score="gatv2", **tensors | leaves).sum(), list(leaves.values()))

    assert_all_close([gradients(name)[0] for name in tensors], gradients(*tensors))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": torch.ones(4, 6)}, "sources × heads × width"),
        ({"value": torch.ones(5, 2, 3)}, "4 source nodes"),
        ({"source": torch.ones(4, 2, 3)}, r"source must have shape \(4, 2\)"),
        ({"source": None}, "source must be a dense tensor"),
        ({"target": torch.ones(4, 2).long()}, "target must be floating point"),
        ({"score": "cosine"}, "score must be"),
        ({"score": "gatv2"}, "needs a vector"),
        ({"keep": torch.ones(3, 2), "self_loops": True}, r"keep must have shape \(7, 2\)"),
        ({"edge_weight": torch.ones(3, 2)}, r"edge_weight must have shape \(3,\)"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {"value": torch.ones(4, 2, 3), "source": torch.ones(4, 2), "target": None, "score": "additive"}
    with pytest.raises(ValueError, match=message):
        attend(Graph(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4), **good | change)
