import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import dropout_edge, scatter

import graphadv
from graphadv.data.synthetic import planted_graph
from graphadv.nn.builtin import BuiltIn
from graphadv.swap.base import NotAccelerated
from tests.helpers import assert_close, changed, train

DATA = planted_graph(200, features=7, classes=3, signal=0.6)


class TwoLayers(nn.Module):
    def __init__(self, first=None, second=None):
        super().__init__()
        self.first = first or pyg.GCNConv(7, 7, cached=True)
        self.second = second or pyg.GCNConv(7, 3, cached=True)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


class OgbStyle(TwoLayers):
    def forward(self, x, adj_t):
        assert adj_t.layout == torch.sparse_csr
        return super().forward(x, adj_t).log_softmax(-1)


class TakesData(TwoLayers):
    def forward(self, data):
        return super().forward(data.x, data.edge_index)


class PassesWeights(TwoLayers):
    def forward(self, x, edge_index, edge_weight):
        return self.second(self.first(x, edge_index, edge_weight).relu(), edge_index, edge_weight)


class ByHand(TwoLayers):
    """A GCN with no message-passing layer in use."""

    def forward(self, x, edge_index, edge_weight):
        (source, target), ones = edge_index, x.new_ones(len(x))
        scale = ones.index_add(0, target, edge_weight.to(x.dtype)).rsqrt()[:, None]

        def layer(conv, x):
            x = conv.lin(x) * scale
            return x.index_add(0, target, edge_weight[:, None] * x[source]) * scale + conv.bias

        return layer(self.second, layer(self.first, x).relu())


class ByMatrix(TwoLayers):
    def forward(self, x, adj_t):
        matrix = adj_t.to_dense() + torch.eye(len(x))
        matrix = matrix * (scale := matrix.sum(1).rsqrt()) * scale[:, None]
        return matrix @ self.second.lin((matrix @ self.first.lin(x) + self.first.bias).relu()) + self.second.bias


class Subclassed(PassesWeights):
    def __init__(self):
        layer = type("Mine", (pyg.GCNConv,), {})
        super().__init__(layer(7, 7), layer(7, 3))


def losses(result):
    return torch.tensor([record["loss"] for record in result.history])


@pytest.mark.parametrize("kind", [TwoLayers, OgbStyle, TakesData, PassesWeights, ByHand, Subclassed, ByMatrix])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_calling_style_trains_like_the_built_in_gcn(kind, weighted, monkeypatch):
    data = changed(DATA, x=torch.Tensor.double, edge_weight=torch.rand(DATA.num_edges) if weighted else None)
    module, built = kind().double(), BuiltIn.create.__func__

    def with_the_same_weights(*given):
        network = built(*given)
        for ours, theirs in zip(network.layers, (module.first, module.second), strict=True):
            ours.weight.data.copy_(theirs.lin.weight)
        return network

    monkeypatch.setattr(BuiltIn, "create", classmethod(with_the_same_weights))
    expected = train(data, model="gcn", hidden=7, dropout=0.0, standardise=False, calibrate=False, warmup=0, steps=2)
    result = train(data, model=module, warmup=0, steps=2)
    assert result.model.module is module
    assert_close(losses(result), losses(expected), torch.float32)
    inputs = data.x, data.edge_index.flip(1)[:, ::2], torch.rand(data.num_edges // 2).double()
    assert_close(*(r.model(*inputs).log_softmax(1) for r in (result, expected)), torch.float32)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GraphSAGE(-1, 7, 2, 3),
        lambda: pyg.GIN(7, 7, 2, 3, norm="batch_norm"),
        lambda: pyg.GAT(7, 7, 2, 3),
        lambda: TwoLayers(pyg.SGConv(7, 7, 2, cached=True), pyg.GraphConv(7, 3, "mean", flow="target_to_source")),
        lambda: pyg.Sequential(
            "x, edge_index", [(nn.Linear(7, 3), "x -> x"), (pyg.APPNP(2, 0.1, 0.2), "x, edge_index -> x")]
        ),
    ],
)
@pytest.mark.filterwarnings("error::graphadv.swap.base.NotAccelerated")
def test_the_perturbation_reaches_models_that_pass_no_weights(make):
    def run(eps):
        torch.manual_seed(0)
        return train(DATA, model=make(), warmup=0, eps=eps).history[0]["loss"]

    assert run(0.5) != run(0.0)


class Sorts(pyg.GraphConv):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index.unique(dim=1))


def test_unreached_layers_are_reported():
    with pytest.warns(NotAccelerated, match=r"second \(Sorts\): "):
        train(DATA, model=TwoLayers(second=Sorts(7, 3)))


class DropsEdges(TwoLayers):
    def forward(self, x, edge_index):
        return super().forward(x, dropout_edge(edge_index, training=self.training)[0])


@pytest.mark.parametrize("make", [lambda: TwoLayers(Sorts(7, 7), Sorts(7, 3)), DropsEdges])
def test_a_model_out_of_reach_is_an_error_and_never_a_plain_run(make):
    with pytest.raises(ValueError, match="reaches no layer"):
        train(DATA, model=make(), callback=pytest.fail)
    with pytest.raises(ValueError, match="reaches no layer"):
        graphadv.Adversary(make())(DATA.x, DATA.edge_index)
    assert len(train(DATA, model=make(), perturb="features").history) == 6


def test_too_few_outputs_are_named():
    with pytest.raises(ValueError, match="model must return 200 × 3"):
        train(DATA, model=pyg.GCN(7, 7, 2, 2))


def test_a_model_that_counts_its_edges_gets_no_candidates():
    class Mean(nn.Linear):
        def forward(self, x, edge_index, edge_weight):
            seen.append(edge_index.shape[1])
            return scatter(edge_weight[:, None] * super().forward(x)[edge_index[0]], edge_index[1], 0, len(x), "mean")

    def run(eps):
        torch.manual_seed(0)
        return train(DATA, model=Mean(7, 3), warmup=0, eps=eps).history[0]["loss"]

    seen = []
    assert run(0.5) != run(0.0)
    assert max(seen) == DATA.num_edges
