import copy
import gc
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.utils import coalesce, to_torch_csr_tensor

import graphadv
from graphadv.data.synthetic import planted_graph
from graphadv.swap.base import NotAccelerated
from graphadv_kernels import Graph
from tests.helpers import assert_all_close, assert_close, random_edges

pytestmark = pytest.mark.filterwarnings("error::graphadv.swap.base.NotAccelerated")

N, REVERSE = 12, {"flow": "target_to_source"}
EDGES = torch.cat([random_edges(N, 50), torch.tensor([[3, 5], [3, 5]])], 1)


def gin(**options):
    return pyg.GINConv(nn.Sequential(nn.Linear(7, 3), nn.Tanh()), **options)


def cases(make, *options):
    return [pytest.param(lambda o=o: make(**o), id=f"{make(**o).__class__.__name__}{o}") for o in ({}, *options)]


def sized(kind, width_in=7):
    return lambda out_channels=3, in_channels=width_in, **o: kind(in_channels, out_channels, **o)


WIDE, NO_LOOPS, NO_BIAS = {"out_channels": 9}, {"add_self_loops": False}, {"bias": False}
RAW, CACHED, MEAN = {"normalize": False}, {"cached": True}, {"aggr": "mean"}
WEIGHTED = [
    *cases(sized(pyg.GCNConv), WIDE, {"improved": True}, NO_LOOPS, RAW, NO_BIAS, CACHED, REVERSE),
    *cases(sized(pyg.GraphConv), WIDE, MEAN, NO_BIAS, REVERSE),
    *cases(sized(pyg.SGConv), {"K": 3}, NO_LOOPS, CACHED, NO_BIAS, REVERSE),
    *cases(
        lambda **o: pyg.APPNP(3, 0.2, **o),
        {"dropout": 0.3},
        NO_LOOPS,
        RAW,
        CACHED,
        REVERSE,
        NO_LOOPS | {"dropout": 0.3},
    ),
    *cases(
        lambda **o: pyg.GCN2Conv(7, 0.2, **o),
        {"theta": 0.5, "layer": 2},
        {"shared_weights": False},
        NO_LOOPS,
        RAW,
        CACHED,
    ),
    *cases(pyg.LGConv, RAW, REVERSE),
]
UNWEIGHTED = [
    *cases(
        sized(pyg.SAGEConv),
        WIDE,
        {"aggr": "sum"},
        {"normalize": True},
        {"root_weight": False},
        {"project": True},
        NO_BIAS,
        REVERSE,
    ),
    *cases(gin, {"eps": 0.3}, {"train_eps": True}, MEAN, REVERSE),
    *cases(
        sized(pyg.GATConv),
        {"heads": 3},
        {"heads": 2, "concat": False},
        {"negative_slope": 0.5},
        NO_LOOPS,
        {"dropout": 0.4},
        {"residual": True},
        NO_BIAS,
        REVERSE,
        {"in_channels": (7, 7)},
    ),
]


def pair(make, backend="auto"):
    stock = make().double()
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    with warnings.catch_warnings(action="error", category=NotAccelerated):
        fast = graphadv.accelerate(copy.deepcopy(stock), backend)
    assert type(fast) is not type(stock) or hasattr(fast, "convs")
    assert list(fast.state_dict()) == list(stock.state_dict())
    return stock, fast


def outcome(layer, call, *inputs):
    """The output, and the gradients of the inputs and of the parameters."""
    inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    torch.manual_seed(1)
    out = call(layer, *inputs)
    return [out, *torch.autograd.grad(out.sin().sum(), [*inputs, *layer.parameters()], materialize_grads=True)]


def assert_same(layers, call, *inputs):
    assert_all_close(*(outcome(layer, call, *inputs) for layer in reversed(layers)))


def apply(layer, x, *rest, **named):
    return layer(x, x.cos(), *rest, **named) if isinstance(layer, pyg.GCN2Conv) else layer(x, *rest, **named)


@pytest.mark.parametrize("make", WEIGHTED + UNWEIGHTED)
def test_layer_matches_stock(make):
    assert_same(pair(make), lambda layer, x: apply(layer, x, EDGES), torch.randn(N, 7))


@pytest.mark.parametrize("make", WEIGHTED)
def test_weighted_layer_matches_stock(make):
    edges = torch.cat([EDGES, torch.stack([torch.arange(N), torch.arange(N).roll(1)])], 1)
    assert_same(
        pair(make), lambda layer, x, w: apply(layer, x, edges, w), torch.randn(N, 7), torch.rand(edges.shape[1]) + 0.1
    )


@pytest.mark.parametrize(
    "make", [case for case in WEIGHTED + UNWEIGHTED if "flow" not in case.id and "dropout" not in case.id]
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrix_matches_stock(make):
    edges = coalesce(EDGES)
    adj_t = to_torch_csr_tensor(edges.flip(0), torch.rand(edges.shape[1]).double() + 0.1, size=N)
    stock, fast = pair(make)
    x = torch.randn(N, 7).double()
    with torch.no_grad():
        assert_close(apply(fast, x, adj_t), apply(stock, x, adj_t))


@pytest.mark.parametrize("make", [case for case in UNWEIGHTED if "dropout" not in case.id])
def test_weight_one_is_stock_and_weight_zero_is_no_edge(make):
    stock, fast = pair(make)
    x, kept = torch.randn(N, 7).double(), torch.rand(EDGES.shape[1]) < 0.5
    assert_close(fast(x, EDGES, edge_weight=torch.ones(len(kept))), stock(x, EDGES))
    assert_close(fast(x, EDGES, edge_weight=kept.float()), stock(x, EDGES[:, kept]))


@pytest.mark.parametrize(
    "make",
    [
        case
        for case in UNWEIGHTED + WEIGHTED
        if "flow" not in case.id and case.id.startswith(("SAGE", "GIN", "GAT", "GraphConv"))
    ],
)
@pytest.mark.parametrize("targets", [5, 20])
def test_bipartite_input(make, targets):
    edges, layers = torch.stack([EDGES[0], EDGES[1] % targets]), pair(make)
    assert_same(layers, lambda layer, *x: layer(x, edges), torch.randn(N, 7), torch.randn(targets, 7))
    assert_same(layers, lambda layer, x: layer((x, None), edges, size=(N, targets)), torch.randn(N, 7))


@pytest.mark.parametrize("options", [{}, {"fill_value": 0.5}, NO_LOOPS])
def test_gat_edge_features_and_returned_attention(options):
    layers = pair(lambda: pyg.GATConv(7, 3, heads=2, edge_dim=4, **options))
    x, attr = torch.randn(N, 7).double(), torch.randn(EDGES.shape[1], 4).double()
    assert_same(layers, lambda layer, x, attr: layer(x, EDGES, attr), x, attr)
    stock, fast = (layer(x, EDGES, attr, return_attention_weights=True)[1] for layer in layers)
    assert_all_close(fast, stock)
    kept = torch.rand(EDGES.shape[1]) < 0.5
    weighted = layers[1](x, EDGES, attr, return_attention_weights=True, edge_weight=kept.double())[1][1]
    assert_close(weighted[weighted[:, 0] > 0], layers[0](x, EDGES[:, kept], attr[kept], None, True)[1][1])


def test_batch_dimension_lazy_size_and_other_graph_types():
    layers = stock, fast = pair(sized(pyg.GCNConv))
    assert_same(layers, lambda layer, x: layer(x, EDGES), torch.randn(2, N, 7))
    x = torch.randn(N, 7).double()
    for edges in (Graph(EDGES, N), EdgeIndex(EDGES), EDGES.int()):
        assert_close(fast(x, edges), stock(x, EDGES))
    for kind in (pyg.GCNConv, pyg.SAGEConv, pyg.GATConv, pyg.SGConv):
        assert graphadv.accelerate(kind(-1, 3))(x.float(), EDGES).shape == (N, 3)


MODELS = [pyg.GCN, pyg.GraphSAGE, pyg.GIN, pyg.GAT]


@pytest.mark.parametrize("kind", MODELS)
def test_fifty_training_steps_end_at_the_same_loss(kind):
    data, losses = planted_graph(60, features=7), []
    for model in pair(lambda: kind(7, 7, 2, 5, dropout=0.3)):
        torch.manual_seed(1)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(50):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data.x.double(), data.edge_index), data.y)
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-7)


@pytest.mark.parametrize("kind", MODELS)
def test_on_every_back_end(target, kind):
    stock, fast = pair(lambda: kind(7, 7, 2, 3, jk="cat"), target.backend)
    x, edges = torch.randn(N, 7, device=target.device), EDGES.to(target.device)
    assert_same((stock.to(target.device), fast.to(target.device)), lambda model, x: model(x, edges), x)


@pytest.mark.parametrize("kind", MODELS)
def test_modes_copies_and_compilation(kind):
    stock, fast = (model.float() for model in pair(lambda: kind(7, 7, 2, 3)))
    x, weight = torch.randn(N, 7), torch.rand(EDGES.shape[1])
    expected = stock(x, EDGES)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            assert_close(fast(x, EDGES), expected, torch.float32)
    fast(x, EDGES).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fast(x, EDGES) / 4, expected / 4, torch.bfloat16)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert type(twin.convs[0]) is type(fast.convs[0])
        assert_close(twin(x, EDGES), expected, torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(fast.double(), fullgraph=True, backend="aot_eager")
    assert_same((fast, compiled), lambda model, x: model(x, EDGES), x)
    assert_same((fast, compiled), lambda model, x, w: model(x, EDGES, w), x, weight)


@pytest.mark.parametrize("kind", MODELS)
def test_second_derivatives(kind):
    fast = pair(lambda: kind(7, 7, 2, 3, act="tanh"))[1]
    x, weight = torch.randn(N, 7).double(), torch.rand(EDGES.shape[1]).double() + 0.1
    leaves = x.requires_grad_(), weight.requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, w: fast(x, EDGES, w), leaves, fast_mode=True)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.filterwarnings("ignore:.*experimental")
def test_pygs_own_attack_runs(kind):
    from torch_geometric.contrib.nn import PRBCDAttack

    data = planted_graph(100, features=7, signal=0.3)
    edges, module = coalesce(data.edge_index), kind(7, 7, 2, 5)
    result = graphadv.train_fast(data, model=module, epochs=30, lam=0, progress=False)
    for model in (module, result.model):
        attacked, _ = PRBCDAttack(model, 2000, 8, 4, log=False).attack(data.x, edges, data.y, 60)
        before, after = ((model(data.x, e).argmax(1) == data.y).sum() for e in (edges, attacked))
        assert after < before


@pytest.mark.parametrize(
    "make", [sized(pyg.GCNConv), sized(pyg.SGConv), partial(pyg.SSGConv, 7, 9, 0.1), partial(pyg.EGConv, 7, 8)]
)
def test_a_changed_tensor_never_meets_a_stale_graph(make):
    stock, fast = pair(lambda: make(cached=True))
    stock.cached, x, edges = False, torch.randn(N, 7).double(), EDGES.clone()
    fast(x, edges)
    edges.numpy()[1, :9] = 0
    assert_close(fast(x, edges), stock(x, edges))
    x.numpy()[0] = 1
    assert_close(fast(x, edges), stock(x, edges))


def test_layers_share_one_graph_and_a_stream_does_not_pile_up(monkeypatch):
    model, built, x = graphadv.accelerate(pyg.GCN(7, 7, 3)), [], torch.randn(N, 7)
    monkeypatch.setattr(
        "graphadv_kernels.Graph.__init__", lambda *a, init=Graph.__init__: (built.append(1), init(*a))[1]
    )
    model(x, EDGES), model(x, EDGES)
    assert len(built) == 1
    stream = [random_edges(N, 30, seed) for seed in range(50)]
    for edges in stream:
        model(x, edges)
    assert len(model.convs[0].graphs._entries) <= 8
    del stream, edges
    gc.collect()
    assert not model.convs[0].graphs._entries


def test_what_is_left_alone_is_reported():
    x, model = torch.randn(N, 7), nn.ModuleDict({"a": pyg.EdgeConv(nn.Linear(14, 3)), "b": pyg.GCNConv(7, 3)})
    hook = model["b"].register_message_forward_hook(lambda layer, inputs, out: 0 * out)
    with pytest.warns(NotAccelerated, match=r"b \(GCNConv\): it has hooks"):
        graphadv.accelerate(model)
    assert not hasattr(pyg.GCNConv(7, 3), "graphs")
    with pytest.warns(NotAccelerated, match="hooks"):
        assert model["b"](x, EDGES).abs().sum() == 0
    hook.remove()
    with pytest.warns(NotAccelerated, match="EdgeConv runs as stock PyG: no kernel"):
        model["a"](x, EDGES)
    with warnings.catch_warnings(action="error"):
        model["a"](x, EDGES), model["b"](x, EDGES)


def test_wrong_arguments_are_refused():
    x, layer = torch.randn(N, 7), graphadv.accelerate(pyg.SAGEConv(7, 3))
    with pytest.raises(TypeError, match="edge_attr"):
        layer(x, EDGES, edge_attr=x)
    with pytest.raises(ValueError, match="edge_weight has 3 rows"):
        layer(x, EDGES, edge_weight=torch.ones(3))
    with pytest.raises(ValueError, match="backend must be"):
        graphadv.accelerate(pyg.SAGEConv(7, 3), "fast")(x, EDGES)
    assert type(layer)(7, 3)(x, EDGES).shape == (N, 3)
