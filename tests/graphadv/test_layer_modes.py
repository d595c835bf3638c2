"""Whatever ran before `accelerate` runs after it, with the same result."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import coalesce, to_torch_csr_tensor

import graphadv
from graphadv.data.synthetic import planted_graph
from graphadv.handover import Handover
from graphadv.swap.base import NotAccelerated
from graphadv.swap.classes import accelerated_class
from graphadv_kernels import Adjacency, Graph
from tests.helpers import assert_all_close, assert_close, random_edges

pytestmark = pytest.mark.filterwarnings("error::graphadv.swap.base.NotAccelerated")

N, EDGES = 12, coalesce(random_edges(12, 50, loops=True))
MODELS = {
    "GCN": lambda: pyg.GCN(7, 8, 2, 3),
    "SAGE": lambda: pyg.GraphSAGE(7, 8, 2, 3),
    "GAT": lambda: pyg.GAT(7, 8, 2, 3, heads=2),
    "Transformer": lambda: pyg.TransformerConv(7, 3),
}


def pair(make):
    stock = make().eval()
    return stock, graphadv.accelerate(copy.deepcopy(stock))


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.cos())
        return torch.autograd.forward_ad.unpack_dual(model(dual, EDGES)).tangent


def checkpointed(model, x, reentrant):
    x = x.clone().requires_grad_()
    checkpoint(model, x, EDGES, use_reentrant=reentrant).sin().sum().backward()
    return x.grad


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


USES = {
    "vmap": lambda model, x: torch.func.vmap(lambda x: model(x, EDGES))(torch.stack([x, x.cos()])),
    "jacrev": lambda model, x: torch.func.jacrev(lambda x: model(x, EDGES)[0])(x),
    "jvp": lambda model, x: torch.func.jvp(lambda x: model(x, EDGES), (x,), (x.cos(),))[1],
    "forward mode": forward_mode,
    "functional_call": lambda model, x: torch.func.functional_call(
        model, {name: 2 * value for name, value in model.named_parameters()}, (x, EDGES)
    ),
    "checkpoint": lambda model, x: checkpointed(model, x, False),
    "reentrant checkpoint": lambda model, x: checkpointed(model, x, True),
    "trace": lambda model, x: reloaded(torch.jit.trace(model, (x, EDGES)))(x.cos(), EDGES.flip(0)),
    "script": lambda model, x: torch.jit.script(model)(x, EDGES),
    "export": lambda model, x: torch.export.export(model, (x, EDGES)).module()(x.cos(), EDGES.flip(0)),
    "no edges": lambda model, x: model(x, EDGES[:, :0]),
    "keywords": lambda model, x: model(edge_index=EDGES, x=x),
}


# PyG's own attention layers cannot be scripted like this.
@pytest.mark.parametrize(
    ("name", "use"), [(m, u) for m in MODELS for u in USES if u != "script" or m in ("GCN", "SAGE")]
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_use(name, use):
    x, (stock, fast) = torch.randn(N, 7), pair(MODELS[name])
    assert_close(USES[use](fast, x), USES[use](stock, x), torch.float32)
    assert_close(fast(x, Graph(EDGES, N)), stock(x, EDGES), torch.float32)  # it is still accelerated


@pytest.mark.parametrize("use", ["jacrev", "trace", "export"])
@pytest.mark.parametrize("name", ["SAGE", "GAT"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_weights_count_in_plain_pytorch_too(name, use):
    x, weight, fast = torch.randn(N, 7), torch.rand(EDGES.shape[1]), pair(MODELS[name])[1]
    ways = {
        "jacrev": lambda: torch.func.jacrev(lambda x: (fast(x, EDGES, weight),) * 2, has_aux=True)(x)[1],
        "trace": lambda: torch.jit.trace(fast, (x, EDGES[:, 20:23], weight[:3]))(x, EDGES, weight),
        "export": lambda: torch.export.export(fast, (x, EDGES.flip(0), 1 - weight)).module()(x, EDGES, weight),
    }
    assert_close(ways[use](), fast(x, EDGES, weight), torch.float32)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_onnx(dynamo, tmp_path):
    runtime, x, (stock, fast) = pytest.importorskip("onnxruntime"), torch.randn(N, 7), pair(MODELS["SAGE"])
    torch.onnx.export(fast, (x, EDGES), tmp_path / "model.onnx", input_names=["x", "edges"], dynamo=dynamo)
    out = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy(), "edges": EDGES.flip(0).numpy()})
    assert_close(torch.from_numpy(out[0]), stock(x, EDGES.flip(0)), torch.float32)


def test_inductor():
    x, (stock, fast) = torch.randn(N, 7), pair(MODELS["GCN"])
    torch.compiler.reset()
    outs = [
        model(x, edges) for model, edges in ((torch.compile(fast, fullgraph=True), Graph(EDGES, N)), (stock, EDGES))
    ]
    grads = [
        torch.autograd.grad(out.sin().sum(), [*m.parameters()]) for out, m in zip(outs, (fast, stock), strict=True)
    ]
    assert_all_close([outs[0], *grads[0]], [outs[1], *grads[1]], torch.float32)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_compilation_follows_other_graphs_layers_and_modes():
    def make():
        layers = pyg.GATConv(7, 7, dropout=1.0), pyg.SSGConv(7, 7, 0.1, cached=True), pyg.TransformerConv(7, 3)
        return pyg.Sequential("x, edge_index", [(layer, "x, edge_index -> x") for layer in layers])

    x, (stock, fast) = torch.randn(N, 7), pair(make)
    stock[1].cached = False
    torch.compiler.reset()
    compiled = torch.compile(fast, backend="aot_eager")
    for training, nodes in ((False, N), (True, N), (False, N - 2)):
        inputs = x[:nodes], EDGES[:, (nodes > EDGES).all(0)]
        assert_close(compiled.train(training)(*inputs), stock.train(training)(*inputs), torch.float32)
    stock[1].alpha = fast[1].alpha = 0.7
    assert_close(compiled(*inputs), stock(*inputs), torch.float32)
    stock, fast = pair(MODELS["SAGE"])
    adj_t = to_torch_csr_tensor(EDGES, size=N)
    assert_close(torch.compile(fast, backend="aot_eager")(x, adj_t), stock(x, adj_t), torch.float32)


def test_a_handover_reaches_a_compiled_layer():
    x, fast = torch.randn(N, 7), pair(lambda: pyg.GCNConv(7, 3))[1]
    weight, found = torch.rand(EDGES.shape[1], requires_grad=True), []
    torch.compiler.reset()
    for layer in (fast, torch.compile(fast, fullgraph=True, backend="aot_eager")):
        handover = Handover(Adjacency(Graph(EDGES, N), weight), EDGES[:, :5])
        out = layer(x, handover.alias())
        found.append([out, *torch.autograd.grad(out.sin().sum(), weight)])
        assert handover.reached == [fast]
    assert_all_close(*found, torch.float32)


@pytest.mark.parametrize("first", [True, False])
def test_to_hetero_in_either_order(first):
    kinds = [("user", "buys", "item"), ("item", "sold_to", "user")]
    x = {"user": torch.randn(N, 7), "item": torch.randn(5, 7)}
    edges = {kinds[0]: torch.stack([EDGES[0], EDGES[1] % 5]), kinds[1]: torch.stack([EDGES[0] % 5, EDGES[1]])}
    stock, fast = MODELS["SAGE"](), MODELS["SAGE"]()
    stock = pyg.to_hetero(stock, (list(x), kinds))
    fast = pyg.to_hetero(graphadv.accelerate(fast) if first else fast, (list(x), kinds))
    (fast if first else graphadv.accelerate(fast)).load_state_dict(stock.state_dict())
    assert_all_close(fast(x, edges).values(), stock(x, edges).values(), torch.float32)

    kept, handovers = torch.rand(EDGES.shape[1]) < 0.5, {}
    for kind, index in edges.items():
        handovers[kind] = Handover(Adjacency(Graph(index, (len(x[kind[0]]), len(x[kind[2]]))), kept.float()), index)
    out = fast(x, {kind: handover.alias() for kind, handover in handovers.items()})
    assert_all_close(out.values(), stock(x, {k: index[:, kept] for k, index in edges.items()}).values(), torch.float32)
    assert [len(handover.reached) for handover in handovers.values()] == [2, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_do_not_change_the_adversarys_gradient(reentrant):
    class Net(nn.Module):
        def __init__(self, wrap):
            super().__init__()
            self.lin, self.first, self.last, self.wrap = nn.Linear(7, 7), pyg.GCNConv(7, 7), pyg.GCNConv(7, 3), wrap

        def forward(self, x, edge_index):
            x = self.lin(x)
            if self.wrap and (x.requires_grad or not reentrant):
                return self.last(checkpoint(self.first, x, edge_index, use_reentrant=reentrant), edge_index)
            return self.last(self.first(x, edge_index), edge_index)

    def gradients(wrap):
        torch.manual_seed(0)
        model = Net(wrap)
        graphadv.Adversary(model)(data.x, data.edge_index).backward()
        return [1e3 * parameter.grad for parameter in model.parameters()]

    data = planted_graph(60, features=7)
    assert_all_close(gradients(True), gradients(False), torch.float32)


def test_a_reentrant_checkpoint_that_would_hide_the_ascent_is_refused():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.GCNConv(7, 3)

        def forward(self, x, edge_index):
            return checkpoint(self.conv, x, edge_index, use_reentrant=True)

    data = planted_graph(60, features=7)
    with pytest.warns(UserWarning, match="requires_grad"), pytest.raises(ValueError, match="use_reentrant=False"):
        graphadv.Adversary(Net())(data.x, data.edge_index)


def test_explainers_find_the_same_mask_and_leave_the_layer_accelerated():
    x, masks, models = torch.randn(N, 7), [], pair(MODELS["GCN"])
    kind = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    for model in models:
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore", category=NotAccelerated):
            masks.append(Explainer(model, GNNExplainer(3), "model", kind, edge_mask_type="object")(x, EDGES).edge_mask)
    assert_close(*masks, torch.float32)
    assert_close(models[1](x, Graph(EDGES, N)), models[0](x, EDGES), torch.float32)


def test_inputs_that_the_kernels_do_not_take():
    stock, fast = pair(pyg.SimpleConv)
    for x in (torch.randint(9, (N, 3)), torch.randn(N, 3, dtype=torch.cfloat), torch.randn(N, 0)):
        with pytest.warns(NotAccelerated) if x.dtype == torch.int64 else torch.no_grad():
            torch.testing.assert_close(fast(x, EDGES), stock(x, EDGES))
    with pytest.raises(IndexError, match="larger than 11"):
        fast(torch.randn(N, 3), EDGES + 1)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def changes_in_place(layer, x_j):
    doubled = x_j * 2
    x_j[:, 0] = 0
    return doubled + x_j


def changes_a_factor(layer, x_j):
    factor = torch.ones(7)
    out = x_j + factor
    factor.zero_()
    return out


def keeps(layer, x_j):
    layer.kept = x_j.tanh()
    layer.log.append(x_j + 1)
    return x_j


class Custom(pyg.MessagePassing):
    def __init__(self, step):
        super().__init__()
        self.step, self.log = step, []

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        return self.step(self, x_j)


@pytest.mark.parametrize(
    "step",
    [
        changes_in_place,
        changes_a_factor,
        keeps,
        lambda _, x_j: Square.apply(x_j),
        lambda _, x_j: x_j - x_j.mean(0),
        lambda _, x_j: x_j.relu_(),
        lambda _, x_j: x_j * torch.arange(len(x_j))[:, None],
        lambda _, x_j: checkpoint(torch.tanh, x_j, use_reentrant=False),
    ],
)
def test_a_message_may_do_anything(step):
    x, found, layers = torch.randn(N, 7, requires_grad=True), [], pair(lambda: Custom(step))
    for layer in layers:
        with warnings.catch_warnings(action="ignore", category=NotAccelerated):
            out = layer(x, EDGES)
        found.append([out, *torch.autograd.grad(out.sin().sum(), x), getattr(layer, "kept", out), *layer.log])
    assert_all_close(*found, torch.float32)
    assert type(found[1][2]) is torch.Tensor


def test_a_match_that_stock_does_not_confirm_is_dropped(monkeypatch):
    x, (stock, fast) = torch.randn(N, 7), pair(lambda: Custom(lambda _, x_j: x_j))
    monkeypatch.setattr(Adjacency, "aggregate", lambda self, x, **options: x)
    with pytest.warns(NotAccelerated, match="another result"):
        assert_close(fast(x, EDGES), stock(x, EDGES), torch.float32)


@pytest.mark.parametrize(
    ("module", "name"), [("spectral", "LGConv"), ("spatial", "SAGEConv"), ("attention", "GATConv"), ("models", "GIN")]
)
def test_the_classes_in_pickles_of_version_0_3_are_found(module, name):
    assert pickle.loads(f"cgraphadv.swap.{module}\n{name}\n.".encode()) is accelerated_class(getattr(pyg, name))
