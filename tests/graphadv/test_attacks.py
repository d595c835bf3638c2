import copy

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_dense_adj

import graphadv
from graphadv.attacks.pairs import Edges, Pairs
from graphadv.data.synthetic import planted_graph
from graphadv.registry import ATTACKS
from tests.helpers import changed, train

DATA = changed(planted_graph(150, features=7, classes=3), edge_index=coalesce)
QUICK = {"rounds": 6, "epochs": 6, "block_size": 3000}
HALF = DATA.edge_index[:, DATA.edge_index[0] < DATA.edge_index[1]]
GRAPHS = {
    "undirected": DATA,
    "directed": changed(DATA, edge_index=HALF),
    "weighted": changed(DATA, edge_weight=0.5 + DATA.edge_index.sum(0) % 3),
    "repeats and loops": changed(DATA, edge_index=torch.cat([HALF, HALF[:, :50], HALF[:1, :9].expand(2, -1)], 1)),
}


@pytest.fixture(scope="module")
def model():
    return train(DATA, model="gcn", hidden=7, epochs=40, lam=0).model


def matrix(edge_index, weight=None, attr=None):
    return to_dense_adj(edge_index, edge_attr=weight, max_num_nodes=150)[0]


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("attack", [name for name in ATTACKS if name not in ("inject", "features")])
def test_attacks_flip_whole_edges_within_the_budget(model, name, attack):
    data = GRAPHS[name]
    report = graphadv.evaluate(model, data, [attack], [0.25], attack_options=QUICK, keep_graphs=True)
    before, after = (matrix(graph.edge_index, graph.edge_weight) for graph in (data, report.graph(attack)))
    differs, directions = before != after, 2 if name in ("undirected", "weighted") else 1
    assert differs.sum() == directions * report.rows[1]["flips"]
    assert report.rows[1]["flips"] <= HALF.shape[1] // 4
    assert report.rows[1]["flips"] >= 0.8 * (HALF.shape[1] // 4) or report.score(attack) == 0
    assert not (before * after)[differs].any()
    assert not differs.diagonal().any()
    assert torch.equal(after, after.t()) == (directions == 2)
    if attack == "dice":
        alike = DATA.y[:, None] == DATA.y
        assert torch.equal(alike[differs], before[differs] > 0)
    if attack != "random":
        assert report.score(attack) < report.score()


@pytest.mark.parametrize("name", GRAPHS)
def test_adding_absent_pairs_is_flipping_them(name):
    pairs = Pairs(Edges(GRAPHS[name].edge_index, GRAPHS[name].edge_weight), 150)
    absent = pairs.keys_of(torch.stack([torch.arange(40), torch.arange(40) + 50]))
    absent = absent[~pairs.has(absent)]
    assert torch.equal(matrix(*pairs.added(absent)), matrix(*pairs.flipped(absent)))
    flips = torch.cat([pairs.keys[:9], absent])
    ends = pairs.ends_of(torch.cat([pairs.keys[9:], absent]), both_ways=True)
    assert torch.equal(matrix(*pairs.relaxed(ends, torch.ones(ends.shape[1]))), matrix(*pairs.flipped(flips)))


def test_your_own_attack(model):
    def cut_first(victim, budget):
        return victim.edges.edge_index[:, :budget]

    report = graphadv.evaluate(model, GRAPHS["directed"], [cut_first], [0.5])
    right = model(DATA.x, HALF[:, HALF.shape[1] // 2 :]).argmax(1) == DATA.y
    assert report.score("cut_first") == pytest.approx(right[DATA.test_mask].double().mean().item())
    with pytest.raises(ValueError, match="with a budget of"):
        graphadv.evaluate(model, DATA, [lambda victim, budget: HALF], [0.1])


def test_gradients_hurt_more_than_chance_and_the_caller_is_untouched(model):
    stock, state = pyg.GraphSAGE(7, 7, 2, 3), None
    train(DATA, model=stock, epochs=40, lam=0)
    for victim in (model, stock.train()):
        weights, state = copy.deepcopy(victim.state_dict()), torch.get_rng_state()
        report = graphadv.evaluate(victim, DATA, list(ATTACKS), [0.2], attack_options=QUICK)
        assert max(report.score("prbcd"), report.score("lure")) < report.score("random")
        assert report.worst(0.2)["accuracy"] == report.score("search")
        assert report == graphadv.evaluate(victim, DATA, list(ATTACKS), [0.2], attack_options=QUICK)
        assert torch.equal(state, torch.get_rng_state())
        assert all(torch.equal(value, weights[name]) for name, value in victim.state_dict().items())
    assert stock.training


@pytest.mark.parametrize("attack", ["prbcd", "grbcd"])
def test_a_model_does_not_look_robust_by_being_very_sure_or_very_unsure(model, attack):
    def scaled(factor):
        other = copy.deepcopy(model)
        other.spread *= factor
        return graphadv.evaluate(other, DATA, [attack], [0.1], attack_options=QUICK).score(attack)

    sure, unsure = scaled(2**20), scaled(2**-20)
    assert (sure, unsure) == (scaled(2**6), scaled(2**-6))
    assert max(sure, unsure) < graphadv.evaluate(model, DATA, []).score() - 0.1


def test_supplied_graphs_in_any_form(model, tmp_path):
    edges = torch.cat([HALF[:, 40:], HALF[:, 40:].flip(0)], 1)
    scipy_matrix = sp.csr_array((np.ones(edges.shape[1]), edges.numpy()), shape=(150, 150))
    sp.save_npz(tmp_path / "attacked.npz", scipy_matrix)
    graphs = {
        "tensor": edges,
        "data": changed(DATA, edge_index=edges),
        "scipy": scipy_matrix,
        "$file": tmp_path / "attacked.npz",
    }
    report = graphadv.evaluate(model, DATA, [], graphs=graphs)
    right = (model(DATA.x, edges).argmax(1) == DATA.y)[DATA.test_mask].double().mean().item()
    assert [(row["flips"], row["accuracy"]) for row in report.rows[1:]] == [(40, pytest.approx(right))] * 4
    assert f"{right:.3f}" in str(report).splitlines()[5]
    assert len(report.plot(tmp_path / "plot.png").axes[0].lines) == 4
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_local_budget_counts_the_scored_nodes_edges(model):
    nodes = torch.arange(30)
    report = graphadv.evaluate(model, DATA, ["random"], [0.5], nodes=nodes, local_budget=True)
    assert report.rows[1]["flips"] == int((DATA.edge_index[1] < 30).sum()) // 4


def test_a_model_that_hides_its_gradient_does_not_look_robust():
    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.SAGEConv(7, 3, "max")

        def forward(self, x, edge_index):
            return self.conv(x, edge_index.clone())

    with pytest.raises(ValueError, match="no gradient reaches the edges"):
        graphadv.evaluate(Hidden(), DATA, ["prbcd"])
    report = graphadv.evaluate(train(DATA, model=Hidden(), epochs=60, lam=0).model, DATA, ["lure", "search"], [0.25])
    assert max(report.score("lure"), report.score("search")) < report.score() - 0.1
    report = graphadv.evaluate(train(DATA, model="mlp").model, DATA, ["prbcd", "lure", "search", "inject"])
    assert report.worst() == report.row("clean")


def test_lures_turn_the_cheapest_nodes_first():
    class Majority(torch.nn.Module):
        def forward(self, x, edge_index):
            return x.index_add(0, edge_index[1], x[edge_index[0]])

    # Nodes 0 to 4 lead by 4.5 down to 0.5 votes, so 6 edges turn the last three, and no more than that.
    x = torch.tensor([[4.5 - i, 0] for i in range(5)] + [[0, 1.0]] * 200)
    edges = torch.stack([torch.arange(5, 11), torch.arange(11, 17)])
    data = Data(x=x, edge_index=edges, y=x.argmax(1))
    report = graphadv.evaluate(Majority(), data, ["lure"], [1, 10], nodes=torch.arange(5))
    assert [(row["flips"], row["accuracy"]) for row in report.rows[1:]] == [(6, pytest.approx(0.4)), (15, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attacks": ["meta"]}, "attacks must be"),
        ({"budgets": [25]}, "budgets are shares"),
        ({"node_limit": 0.5}, "node_limit must be"),
        ({"node_limit": torch.ones(3).long()}, "node_limit must be"),
        ({"attack_options": {"rounds": 0}}, "'rounds'"),
        ({"nodes": "all"}, "nodes='all'"),
        ({"graphs": {"small": sp.eye_array(9)}}, "but the data has 150 nodes"),
    ],
)
def test_bad_input_is_named(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        graphadv.evaluate(model, DATA, **arguments)
