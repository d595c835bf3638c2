"""Every one of PyG's layers, and layers of one's own, against stock: accelerated, and under a hand-over."""

import copy
import inspect
import re
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric import utils
from torch_geometric.utils import add_self_loops, coalesce, degree, softmax

import graphadv
from bench.layers import EDGE_WIDTH, NOT_RUN, ON_KERNELS, RELATIONS, STOCK, Inputs, mlp
from graphadv.handover import Handover
from graphadv.swap import take_over
from graphadv.swap.base import NotAccelerated
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.graph.coalesce import merge_repeats
from tests.helpers import ROOT, assert_all_close, assert_close, random_edges
from tests.pretend_gpu import PretendGPU

N, WIDTH = 14, 8
# In no order, with two loops. The last node has no edges, and the one before it only sends.
EDGES = torch.cat([coalesce(random_edges(N - 2, 50)), torch.tensor([[3, 5, N - 2], [3, 5, 0]])], 1).flip(1)


class Tutorial(pyg.MessagePassing):
    """The GCN of PyG's guide."""

    def __init__(self, width):
        super().__init__("add")
        self.lin = nn.Linear(width, width)

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=x.size(0))
        row, col = edge_index
        scale = degree(col, x.size(0), dtype=x.dtype).pow(-0.5)
        return self.propagate(edge_index, x=self.lin(x), norm=scale[row] * scale[col])

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class Molecular(pyg.MessagePassing):
    """The GCN of OGB's molecule examples."""

    def __init__(self, width):
        super().__init__("add")
        self.bond = nn.Linear(EDGE_WIDTH, width)

    def forward(self, x, edge_index, edge_attr):
        scale = (degree(edge_index[0], x.size(0), dtype=x.dtype) + 1).pow(-0.5)
        norm = scale[edge_index[0]] * scale[edge_index[1]]
        return self.propagate(edge_index, x=x, edge_attr=self.bond(edge_attr), norm=norm)

    def message(self, x_j, edge_attr, norm):
        return norm.view(-1, 1) * torch.relu(x_j + edge_attr)

    def update(self, inputs, x):
        return inputs + x


class Attentive(pyg.MessagePassing):
    def __init__(self, width):
        super().__init__("add", flow="target_to_source")
        self.key = nn.Linear(width, width)

    def forward(self, x, edge_index):
        return self.propagate(utils.remove_self_loops(edge_index)[0], x=x)

    def message(self, x_i, x_j, index, size_i):
        return softmax((self.key(x_j) * x_i).sum(-1) / 3, index, num_nodes=size_i).unsqueeze(-1) * x_j.tanh()


class ByDegree(pyg.MessagePassing):
    """Its factors are infinite for nodes without edges."""

    def forward(self, x, edge_index):
        sent, received = (1 / degree(ids, len(x), x.dtype)[:, None] for ids in edge_index)
        return self.propagate(edge_index, x=x, sent=sent, received=received)

    def message(self, x_j, sent_j, received_i):
        return x_j * sent_j * received_i


class Doubled(pyg.GCNConv):
    def forward(self, x, edge_index):
        return 2 * super().forward(x, edge_index)

    def message(self, x_j, edge_weight):
        return super().message(x_j, edge_weight).neg()


class Empty(pyg.GATConv):
    pass


class Own(pyg.MessagePassing):
    """A layer with any message of x_i, x_j, the edge's features and a softmax by target."""

    def __init__(self, formula, width):
        super().__init__("mean", node_dim=0)
        self.formula, self.matrix = formula, nn.Parameter(torch.randn(width, width) / 4)
        self.pair, self.gate = nn.Linear(2 * width, width), nn.Linear(2 * width, 1)
        self.whole, self.bond = nn.Linear(2 * width + EDGE_WIDTH, width), nn.Linear(EDGE_WIDTH, width)

    def forward(self, x, edge_index, edge_attr=None):
        return self.propagate(edge_index, x=x, edge_attr=edge_attr)

    def message(self, x_i, x_j, edge_attr, index, size_i):
        return self.formula(self, x_i, x_j, edge_attr, lambda scores: softmax(scores, index, num_nodes=size_i))


FORMULAS = {
    "joined": lambda m, i, j, e, _: torch.cat([i, j * 2], dim=1),
    "joined product": lambda m, i, j, e, _: m.pair(torch.cat([i, j - i], -1)).relu(),
    "joined edges": lambda m, i, j, e, _: m.whole(torch.cat([e, i, j], -1)).tanh(),
    "joined gate": lambda m, i, j, e, _: m.gate(torch.cat((i, j), 1)).tanh() * j,
    "joined scores": lambda m, i, j, e, soft: soft((torch.cat([i, j], -1) * m.gate.weight).sum(-1).relu())[:, None] * j,
    "kept dimension": lambda m, i, j, e, soft: soft((i * j).sum(dim=-1, keepdim=True)) * (j @ m.matrix),
    "filter on edges": lambda m, i, j, e, _: j * m.bond(e),
}
PLAIN, ATTR, TYPE = (ON_KERNELS[name][1] for name in ("GCNConv", "GINEConv", "RGCNConv"))
VARIANTS = {
    "Tutorial": (Tutorial, PLAIN),
    "Molecular": (Molecular, ATTR),
    "Attentive": (Attentive, PLAIN),
    "ByDegree": (lambda w: ByDegree(), PLAIN),
    "Doubled": (lambda w: Doubled(w, 3), PLAIN),
    "Empty": (lambda w: Empty(w, 3), PLAIN),
    "GATConv edges": (lambda w: pyg.GATConv(w, 3, 2, edge_dim=EDGE_WIDTH), ATTR),
    "GATv2Conv edges": (lambda w: pyg.GATv2Conv(w, 3, 2, edge_dim=EDGE_WIDTH, share_weights=True), ATTR),
    "GATv2Conv dropout": (lambda w: pyg.GATv2Conv(w, 3, 2, dropout=0.3), PLAIN),
    "TransformerConv edges": (lambda w: pyg.TransformerConv(w, 3, 2, beta=True, edge_dim=EDGE_WIDTH), ATTR),
    "TransformerConv dropout": (lambda w: pyg.TransformerConv(w, 3, dropout=0.3), PLAIN),
    "SuperGATConv dot": (lambda w: pyg.SuperGATConv(w, 3, 2, attention_type="SD"), PLAIN),
    "GENConv edges": (lambda w: pyg.GENConv(w, w, "mean", edge_dim=EDGE_WIDTH), ATTR),
    "GeneralConv attention": (lambda w: pyg.GeneralConv(w, 3, heads=2, attention=True), PLAIN),
    "GeneralConv edges": (lambda w: pyg.GeneralConv(w, 3, EDGE_WIDTH, "mean", directed_msg=False), ATTR),
    "SAGEConv several": (lambda w: pyg.SAGEConv(w, 3, ["sum", "min", "var"]), PLAIN),
    "FiLMConv types": (lambda w: pyg.FiLMConv(w, 3, RELATIONS), TYPE),
    "RGCNConv bases": (lambda w: pyg.RGCNConv(w, 3, RELATIONS, num_bases=2, aggr="sum"), TYPE),
    "RGCNConv blocks": (lambda w: pyg.RGCNConv(w, 4, RELATIONS, num_blocks=2), TYPE),
    "FastRGCNConv bases": (lambda w: pyg.FastRGCNConv(w, 3, RELATIONS, num_bases=2), TYPE),
    "GINConv max": (lambda w: pyg.GINConv(mlp(w, 3), aggr="max"), PLAIN),
}
VARIANTS |= {name: (partial(Own, each), ATTR if "edges" in name else PLAIN) for name, each in FORMULAS.items()}
FUSED = ON_KERNELS | VARIANTS
EVERY = FUSED | STOCK
WIDE_EDGE_TERMS = {name for name, (_, call) in FUSED.items() if call is ATTR} - {"GINEConv"} | {"HEATConv"}


def prepared(name):
    make, call = EVERY[name]
    stock = make(WIDTH).double()
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return stock, call, Inputs.drawn(EDGES, N, WIDTH, torch.float64)


def outcome(layer, call, given):
    """The output, and the gradients of the inputs and of the parameters."""
    x, attr = (tensor.detach().requires_grad_() for tensor in (given.x, given.edge_attr))
    torch.manual_seed(1)
    out = call(layer, replace(given, x=x, edge_attr=attr))
    leaves = [x, attr, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    return [out, *torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)]


def test_the_list_is_pygs_whole_list_and_the_manuals():
    kinds = {getattr(pyg.conv, name) for name in pyg.conv.__all__} - {pyg.MessagePassing}
    names = {kind.__name__ for kind in kinds if inspect.isclass(kind) and issubclass(kind, pyg.MessagePassing)}
    fused = {name.split()[0] for name in ON_KERNELS}
    assert fused | set(STOCK) | set(NOT_RUN) == names
    assert len(fused) >= 35
    table = (ROOT / "docs/layers.md").read_text().split("## Which layers")[1].split("\n## ")[0]
    rows = [row for row in table.splitlines() if row.startswith("|") and "stock" not in row]
    assert set(re.findall(r"`(\w+)`", "".join(rows))) & names == fused


@pytest.mark.parametrize("name", EVERY)
def test_outputs_and_gradients_match_stock(name):
    stock, call, given = prepared(name)
    fast = graphadv.accelerate(copy.deepcopy(stock))
    if getattr(stock, "cached", False):  # a stock cache passes no gradient
        stock.cached = False
    with warnings.catch_warnings(record=True, action="always", category=NotAccelerated) as caught:
        for _ in range(2):  # the second call finds what the first has cached
            assert_all_close(outcome(fast, call, given), outcome(stock, call, given))
    reasons = [str(warning.message).split(": ", 1)[1] for warning in caught if warning.category is NotAccelerated]
    assert reasons == (["no kernel computes its message"] if name in STOCK else [])


@pytest.mark.parametrize("name", [name for name in FUSED if name not in WIDE_EDGE_TERMS])
def test_nothing_as_large_as_the_messages_is_kept(name):
    """With many edges, a tensor of edges × width would stand out among those saved for the backward pass."""
    make, call = EVERY[name]
    layer, edges, sizes = graphadv.accelerate(make(32)), random_edges(N, 3000), [0]
    given = Inputs.drawn(edges, N, 32)
    given.x.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
        call(layer, given)
    assert max(sizes) < 3000 * 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
@pytest.mark.parametrize(
    "name", ["GCNConv", "GATv2Conv", "SAGEConv max", "SGConv cached", "RGCNConv", "LEConv", "Tutorial"]
)
@pytest.mark.filterwarnings("error::graphadv.swap.base.NotAccelerated")
def test_a_gpu_is_not_waited_for_once_the_graph_is_known(name):
    pytest.importorskip("triton")
    make, call = FUSED[name]
    with PretendGPU() as gpu:
        layer, given = graphadv.accelerate(make(WIDTH).cuda()), Inputs.drawn(EDGES.cuda(), N, WIDTH)
        given.x.requires_grad_("cached" not in name)
        for _ in range(2):
            gpu.waits.clear()
            call(layer, given).sum().backward()
        assert not gpu.waits


CANDIDATES = torch.tensor([[N - 1, 1, 2, N - 2], [4, N - 1, N - 2, 7]])


def handed_over(layer, call, given, weight):
    """The edges come sorted, together with the candidates; `weight` is in the order before that."""
    edges, listed = torch.cat([EDGES, CANDIDATES], 1), EDGES.shape[1]
    order = (edges[1] * N + edges[0]).argsort()

    def on_edges(values, mean):
        return torch.cat([values, values.new_zeros(4, *values.shape[1:])]).double()[order]

    adjacency = Adjacency(Graph(edges[:, order], N), weight[order])
    handover = Handover(adjacency, EDGES, None, on_edges, listed, unweighted=True)
    out = call(layer, replace(given, edge_index=handover.alias()))
    assert layer in handover.reached, handover.missed
    return out


@pytest.mark.parametrize("name", [name for name in EVERY if "dropout" not in name])
def test_a_handover_reaches_the_layer(name):
    stock, call, given = prepared(name)
    fast = copy.deepcopy(stock)
    assert take_over(fast, "auto") == {}
    stock.cached = False
    kept = (torch.rand(EDGES.shape[1]) < 0.7) | (EDGES[0] == EDGES[1]) | (EDGES[1] == N - 3)
    clean, edited = (torch.cat([mask, torch.zeros(4)]).double() for mask in (torch.ones_like(kept), kept))
    expected = outcome(stock, call, given)
    assert_all_close(outcome(fast, lambda layer, given: handed_over(layer, call, given, clean), given), expected)

    edited[-4] = 1  # weights of 0 and 1 remove and add edges
    attr, kind = (torch.cat([t[kept], torch.zeros_like(t[:1])]) for t in (given.edge_attr, given.edge_type))
    edges = torch.cat([EDGES[:, kept], CANDIDATES[:, :1]], 1)
    other = replace(given, edge_index=edges, edge_attr=attr, edge_type=kind)
    assert_close(handed_over(fast, call, given, edited), call(stock, other))
    assert_close(call(fast, given), expected[0])

    weight = (torch.rand_like(clean) * 0.3 + 0.6).requires_grad_()
    step = 1e-3 if name == "ClusterGCNConv" else 1e-6  # its degrees are fp32
    perturbed = partial(handed_over, fast, call, given)
    assert torch.autograd.gradcheck(perturbed, weight, eps=step, atol=10 * step, fast_mode=True)
    gradient = torch.autograd.grad(handed_over(fast, call, given, clean.requires_grad_()).sin().sum(), clean)[0]
    assert gradient.isfinite().all()
    assert gradient.any()


@pytest.mark.parametrize("name", ["RGCNConv", "GINEConv", "GATConv edges", "Molecular", "GraphConv", "GCNConv"])
@pytest.mark.parametrize("weighted", [False, True])
def test_repeated_edges_keep_their_own_types_features_and_weights(name, weighted):
    layer, call = prepared(name)[:2]
    given = Inputs.drawn(torch.cat([EDGES, EDGES[:, 3:20]], 1), N, WIDTH, torch.float64)
    weight = torch.rand(len(given.edge_type)).double() + 0.5 if weighted else None
    if name == "GraphConv":
        layer.aggr_module = pyg.MeanAggregation()
    take_over(layer, "auto")
    graph, merge = merge_repeats(Graph(given.edge_index, N))
    ones = torch.ones(len(given.edge_type)).double()

    def on_edges(values, mean):
        assert not mean
        return merge(values.double())

    adjacency = Adjacency(graph, merge(ones if weight is None else weight))
    handover = Handover(adjacency, given.edge_index, weight, on_edges, len(ones), unweighted=not weighted)
    weighing = partial(layer, edge_weight=weight)
    assert_close(call(weighing, replace(given, edge_index=handover.alias())), call(weighing, given))
    assert handover.reached == [layer]


def test_a_cache_of_the_layers_own_neither_answers_for_a_handover_nor_keeps_it():
    class Remembers(pyg.SimpleConv):
        def forward(self, x, edge_index):
            if self.cache is None:
                self.cache = super().forward(x, edge_index)
            return self.cache

    layer, given = graphadv.accelerate(Remembers()), Inputs.drawn(EDGES, N, WIDTH, torch.float64)
    layer.cache, expected = None, pyg.SimpleConv()(given.x, EDGES)
    for _ in range(2):
        assert not handed_over(layer, PLAIN, given, torch.zeros(EDGES.shape[1] + 4).double()).any()
        assert_close(layer(given.x, EDGES), expected)


def test_a_layer_that_loses_the_weights_is_not_counted_as_reached():
    class Dense(pyg.SimpleConv):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index) + utils.to_dense_adj(edge_index.unique(dim=1), max_num_nodes=N)[0] @ x

    layer, x = graphadv.accelerate(Dense()), torch.randn(N, WIDTH)
    handover = Handover(Adjacency(Graph(EDGES, N), torch.rand(EDGES.shape[1])), EDGES)
    assert_close(layer(x, handover.alias()), Dense()(x, EDGES), torch.float32)
    assert not handover.reached
    assert "unique" in handover.missed[layer]
