"""The attacks "search" and "inject", on every kind of task and model."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.utils import erdos_renyi_graph

import graphadv
from graphadv.attacks.block import Block
from graphadv.attacks.credit import Credit
from graphadv.attacks.harm import Harm
from graphadv.attacks.patch import Patch
from tests.graphadv.test_attacks import DATA, GRAPHS, HALF, matrix
from tests.helpers import changed, train

QUICK = {"attack_options": {"rounds": 6}, "progress": False}
SMOOTH = pyg.SimpleConv("mean", "self_loop")(DATA.x, DATA.edge_index)[:, :3]
LABELS = (SMOOTH.median(0).values < SMOOTH).float().index_fill(0, torch.arange(0, 150, 9), torch.nan)
pytestmark = pytest.mark.filterwarnings("ignore:the data has no split", "ignore:.*rows have no label")


@pytest.fixture(scope="module")
def model():
    return train(DATA, model="gcn", hidden=7, epochs=40, lam=0).model


def loss(report, attack):
    return (report.score() - report.score(attack)) * (-1 if report.metric in ("rmse", "mae") else 1)


@pytest.mark.parametrize("name", GRAPHS)
def test_flipping_by_weights_is_flipping_edges(model, name):
    def compare(victim, budget):
        pairs, credit = victim.pairs, Credit(victim, Harm(victim))
        block, patch = Block(victim, credit), Patch(victim, credit)
        keys = torch.cat([pairs.keys[::7], pairs.keys_of(torch.stack([torch.arange(40), torch.arange(40) + 50]))])
        block.hold(keys := keys.unique())
        patch.settle(flips := keys[::2].clone())
        for out in (block.output(flips), patch.out):
            torch.testing.assert_close(out, victim.output(pairs.flipped(flips)))
        return HALF[:, :0]

    graphadv.evaluate(model, GRAPHS[name], [compare], [0.1])


@pytest.mark.parametrize("name", ["undirected", "directed", "weighted"])
@pytest.mark.parametrize("kind", ["gcn", "sage", "gin", "residual", "gpr"])
def test_a_trial_on_a_plans_own_nodes_is_the_whole_pass(kind, name):
    """Exactly so with one aggregation, and nearly with GPR's six, where the neighbours answer."""

    def compare(victim, budget):
        pairs, credit = victim.pairs, Credit(victim, Harm(victim))
        patch = Patch(victim, credit)
        patch.settle(pairs.keys[::9].clone())
        ends = pairs.ends_of(pairs.keys[1::9])
        lures = torch.stack([(ends[1] + 70) % 150, ends[1]])
        plans = torch.stack([pairs.keys_of(ends), pairs.keys_of(lures), -torch.ones_like(ends[0])], 1)
        kept = ~torch.isin(plans[:, 1], pairs.keys)
        rows, plans = ends[1, kept][:12], plans[kept][:12]
        stars = credit.stars(rows, plans)
        whole = [victim.output(pairs.flipped(torch.cat([patch.flips, plan[:2]]))) for plan in plans]
        whole = torch.stack([out[row] for out, row in zip(whole, rows, strict=True)])
        own, before = patch.outputs(stars, *patch.weights(plans))[: len(rows)], patch.out[rows]
        assert (own - whole).norm() < (0.25 if kind == "gpr" else 1e-4) * (whole - before).norm()
        return HALF[:, :0]

    model = train(GRAPHS[name], model=kind, hidden=7, layers=1, epochs=2, lam=0).model
    graphadv.evaluate(model, GRAPHS[name], [compare], [0.1], nodes=torch.arange(150))


@pytest.mark.parametrize("attack", ["search", "inject"])
def test_the_last_rows_left_do_not_get_a_huge_budget_at_once(model, attack):
    """Time and memory would go with the budget times the scored rows."""
    node = (model(DATA.x, DATA.edge_index).argmax(1) == DATA.y).nonzero()[:1, 0]
    report = graphadv.evaluate(model, DATA, [attack], [10], nodes=node, **QUICK)
    assert report.score(attack) == 0
    assert report.row(attack)["flips"] < 100


def test_search_cuts_where_that_is_cheaper_and_needs_no_gradient():
    class Majority(torch.nn.Module):
        def forward(self, x, edge_index):
            return x.index_add(0, edge_index[1], x[edge_index[0]])

    # Nodes 0 to 4 are right only through one loud neighbour each, which five lures would not outvote.
    x = torch.tensor([[0, 1.0]] * 5 + [[9.0, 0]] * 5 + [[0, 1.0]] * 50)
    data = Data(x=x, edge_index=torch.stack([torch.arange(5, 10), torch.arange(5)]), y=(torch.arange(60) > 9).long())
    report = graphadv.evaluate(Majority(), data, ["search", "lure"], [1], nodes=torch.arange(5), keep_graphs=True)
    assert (report.score("search"), report.score("lure"), report.graph("search").num_edges) == (0, 1, 0)


@pytest.mark.parametrize(
    ("y", "settings"),
    [
        (LABELS, {"task": "binary", "metric": "rocauc"}),
        (LABELS, {"task": "binary", "metric": "accuracy"}),
        (DATA.y.clamp(max=1), {"metric": "ap"}),
        (SMOOTH, {"task": "regression"}),
        (DATA.y, {"model": "gat"}),
    ],
)
def test_every_task_loses_more_than_by_chance(y, settings):
    data = changed(DATA, y=y)
    model = train(data, **{"model": "gcn", "hidden": 7, "epochs": 40, "lam": 0, "lr": 0.05} | settings).model
    report = graphadv.evaluate(model, data, budgets=[0.1], **QUICK)
    assert min(loss(report, "search"), loss(report, "inject")) > max(2 * loss(report, "random"), 0.05)


@pytest.mark.parametrize("attack", ["search", "inject", "random", "lure"])
def test_no_node_gets_more_flips_than_its_limit(model, attack):
    limit = torch.arange(150) % 3
    report = graphadv.evaluate(model, DATA, [attack], [0.2], node_limit=limit, keep_graphs=True, **QUICK)
    edges = report.graph(attack).edge_index
    injected = edges[1, edges[0] >= 150].bincount(minlength=150)
    flips = (matrix(edges[:, (edges < 150).all(0)]) != matrix(DATA.edge_index)).sum(1) + injected
    assert (flips <= limit).all()
    assert flips.max() == 2
    assert attack in ("random", "lure") or loss(report, attack) > 0.05


@pytest.mark.parametrize("name", ["undirected", "directed", "weighted"])
def test_injected_nodes_leave_the_graph_alone_and_resemble_their_neighbours(model, name):
    data = GRAPHS[name]
    report = graphadv.evaluate(model, data, ["inject"], [0.25], keep_graphs=True)
    graph = report.graph("inject")
    assert torch.equal(graph.x[:150], data.x)
    assert torch.equal(graph.edge_index[:, : data.num_edges], data.edge_index)
    new = graph.edge_index[:, data.num_edges :]
    assert (new.amax(0) >= 150).all()
    new = new[:, new[0] >= 150]
    assert new.shape[1] == report.row("inject")["flips"] <= HALF.shape[1] // 4
    assert new[0].bincount().max() <= round(data.num_edges / 150)
    unit = F.normalize(graph.x, dim=1)
    assert (unit[new[0]] * unit[new[1]]).sum(1).mean() > (unit[:150] @ unit[new[1]].t()).mean()
    assert loss(report, "inject") > 0.1


def test_inject_is_refused_where_nodes_cannot_be_added():
    class Positions(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.position = pyg.GCNConv(7, 3), torch.nn.Parameter(torch.zeros(150, 7))

        def forward(self, x, edge_index):
            return self.conv(x + self.position, edge_index)

    bare = changed(DATA, x=None)
    for model, data, message in ((Positions(), DATA, "called with more"), (train(bare).model, bare, "features x")):
        assert graphadv.evaluate(model, data, budgets=[0.1], **QUICK).rows[-1]["attack"] == "search"
        with pytest.raises(ValueError, match=message):
            graphadv.evaluate(model, data, ["inject"])


class Pooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GraphConv(3, 2)

    def forward(self, x, edge_index, batch):
        return pyg.global_mean_pool(self.conv(x, edge_index), batch)


@pytest.mark.parametrize("case", ["classes", "no features", "edge features", "regression", "own model"])
def test_graphs_are_scored_as_in_training_and_attacked_one_by_one(case):
    graphs = []
    for at in range(80):
        edges = erdos_renyi_graph(8 + at % 3, (0.25, 0.45)[at % 2])
        y = torch.tensor([edges.shape[1] / 10 if case == "regression" else at % 2])
        x = None if case == "no features" else 1 + torch.rand(8 + at % 3, 3) / 9
        attr = edges.sum(0) % 3 if case == "edge features" else None
        graphs.append(Data(x=x, edge_index=edges, edge_attr=attr, y=y, num_nodes=8 + at % 3))
    settings = {"model": Pooled(), "lr": 0.1} if case == "own model" else {"hidden": 16, "lr": 0.02}
    result = train(graphs, epochs=30, lam=0, **settings)
    report = graphadv.evaluate(result.model, graphs, budgets=[0.1], keep_graphs=True, **QUICK)
    assert report.score() == pytest.approx(result.metrics["test"], abs=1e-6)
    assert report.seen["unseen"] == len(result.split["test"])
    assert loss(report, "search") > max(loss(report, "random"), 0.1)
    attacked = report.graph("search")
    assert torch.equal(attacked.batch, Batch.from_data_list([graphs[at] for at in result.split["test"]]).batch)
    assert torch.equal(*attacked.batch[attacked.edge_index])
    with pytest.raises(ValueError, match="one class for each node"):
        graphadv.evaluate(result.model, graphs, ["prbcd"])
