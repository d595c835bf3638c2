"""The attack "features" of `evaluate`."""

import pytest
import torch
from torch_geometric.nn import GraphSAGE

import graphadv
from graphadv.data.synthetic import planted_graph
from tests.helpers import changed, train

DATA = changed(planted_graph(300, features=40, signal=0.8), x=lambda x: (x > 1.5).float())


class Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(40, 5)

    def forward(self, x, edge_index):
        return self.linear(x)


def test_each_scored_node_gets_its_worst_edit_within_the_columns_values():
    model, clean = Linear(), DATA.x.clone()
    report = graphadv.evaluate(model, DATA, ["features"], edits=[1], keep_graphs=True)
    assert torch.equal(DATA.x, clean)
    moved = (edited := report.graph("features").x) != clean
    assert torch.equal(moved.sum(1), DATA.test_mask.long())
    assert set(edited.unique().tolist()) == {0, 1}
    rival = model.linear(clean).scatter(1, DATA.y[:, None], -1e9).argmax(1)
    harm = (model.linear.weight[rival] - model.linear.weight[DATA.y]) * (1 - 2 * clean)
    assert torch.equal(moved.long().argmax(1)[DATA.test_mask], harm.argmax(1)[DATA.test_mask])


@pytest.mark.parametrize("model", ["auto", "residual", GraphSAGE(40, 8, 2, 5)], ids=["auto", "residual", "own"])
@pytest.mark.parametrize("y", [DATA.y, torch.nn.functional.one_hot(DATA.y).roll(1, 1) + (DATA.y[:, None] == 0) > 0])
def test_more_edits_do_more_harm(model, y):
    data = changed(DATA, y=y)
    report = graphadv.evaluate(train(data, model=model, epochs=20).model, data, ["features", "random"], edits=[0, 1, 5])
    assert report.score() == pytest.approx(report.score("features", 0))
    assert report.score() > report.score("features", 1) > report.score("features", 5)
    assert report.worst(10)["attack"] != "features"
    assert str(report).splitlines()[4].split()[:2] == ["features", "5"]
    assert [axes.get_xlabel() for axes in report.plot().axes] == ["flipped edges", "edited features of each node"]


def test_what_cannot_be_edited_is_refused():
    bare = changed(DATA, x=None, num_nodes=300)
    with pytest.raises(ValueError, match="needs one graph whose features"):
        graphadv.evaluate(train(bare).model, bare, ["features"])
    with pytest.raises(ValueError, match="edits are numbers of entries"):
        graphadv.evaluate(train(DATA).model, DATA, ["features"], edits=[0.05])
