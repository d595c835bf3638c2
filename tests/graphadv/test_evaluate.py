"""`evaluate` scores the model that was trained, on the nodes that its run scored, and really attacks it."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.contrib.nn import PRBCDAttack

import graphadv
from graphadv.attacks.pairs import Edges, Pairs
from tests.graphadv.test_inputs import COUNTS, DATA, KIN, NO_MASKS
from tests.helpers import changed, train

QUICK = {"epochs": 6, "block_size": 3000}
HALF = DATA.edge_index[:, DATA.edge_index[0] < DATA.edge_index[1]]
ATTR = torch.stack([KIN, ~KIN], 1).float()
pytestmark = pytest.mark.filterwarnings("ignore:the data has no split")


class Net(nn.Module):
    def __init__(self, first=None, second=None):
        super().__init__()
        self.first, self.second = first or pyg.GCNConv(7, 7), second or pyg.GCNConv(7, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def folds(mask):
    return torch.stack([mask, mask.roll(7)], 1)


RUNS = {
    "drawn split": (changed(DATA, **NO_MASKS), {"seed": 3}),
    "split over masks": (DATA, {"split": {"train": DATA.test_mask, "valid": DATA.val_mask, "test": DATA.train_mask}}),
    "fold": (changed(DATA, **dict.fromkeys(NO_MASKS, folds)), {"fold": 1}),
    "metric": (changed(DATA, y=DATA.y % 2), {"metric": "ap"}),
    "task": (DATA, {"task": "regression"}),
    "edge features": (changed(DATA, edge_attr=ATTR), {"model": pyg.GAT(7, 7, 2, 3, edge_dim=2)}),
    "one column": (changed(DATA, edge_attr=ATTR[:, :1]), {"model": pyg.GAT(7, 7, 2, 3, edge_dim=1)}),
    "weights handed over": (changed(DATA, edge_attr=COUNTS.float()), {"model": Net()}),
    "undirected": (changed(DATA, edge_index=HALF), {"model": Net(), "undirected": True}),
    "probe": (DATA, {"model": Net(), "loss": "contrastive"}),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_clean_row_is_the_test_score(name, tmp_path):
    data, settings = RUNS[name]
    fresh = copy.deepcopy(settings.get("model"))
    result = train(data, **settings)
    result.save(tmp_path / "model")
    own = [] if fresh is None or name == "probe" else [settings["model"]]
    for model in (result.model, graphadv.load(tmp_path / "model", fresh).model, *own):
        report = graphadv.evaluate(model, data, ["random"], [0, 0.1])
        assert (report.metric, report.score(), report.score("random", 0)) == (
            result.metric,
            *[result.metrics["test"]] * 2,
        )


def test_training_nodes_are_never_scored_by_accident():
    model = train(DATA).model
    with pytest.raises(ValueError, match=f"trained on {int(DATA.train_mask.sum())} of the data's test nodes"):
        graphadv.evaluate(model, changed(DATA, train_mask=None, test_mask=~DATA.val_mask), [])
    for scored in (model, Net()):
        with pytest.raises(ValueError, match="pass nodes= or split="):
            graphadv.evaluate(scored, changed(DATA, y=DATA.y.roll(1), **NO_MASKS), [])


@pytest.mark.parametrize("make", [Net, lambda: pyg.GraphSAGE(7, 7, 2, 3), lambda: pyg.GCN(7, 7, 2, 3)])
@pytest.mark.filterwarnings("ignore:the edges' weights are not used")
def test_a_module_from_the_users_loop_gets_what_its_code_reads(make):
    module = make()
    data, kinds = changed(DATA, edge_weight=torch.rand(DATA.num_edges) ** 4), list(map(type, module.modules()))
    out = module(data.x, data.edge_index, *[data.edge_weight] * (type(module) is not Net))
    data.y = out.argmax(1)
    assert graphadv.evaluate(module, data, []).score() == 1
    assert kinds == list(map(type, module.modules()))


class Stores(Net):
    def forward(self, x, edge_index):
        return super().forward(x, DATA.edge_index)


class StoresForOneLayer(Net):
    def forward(self, x, edge_index):
        return self.second(self.first(x, DATA.edge_index).relu(), edge_index)


class Precomputes(Net):
    kept = pyg.SimpleConv()(DATA.x, DATA.edge_index)

    def forward(self, x, edge_index):
        return self.second.lin(x + self.kept)


class AttendsToAllNodes(Net):
    def forward(self, x, edge_index):
        return super().forward(x + (x @ x.t() / 8).fill_diagonal_(0).softmax(1) @ x, edge_index)


def test_a_model_that_mixes_all_nodes_is_attacked():
    module = AttendsToAllNodes().eval()
    data = changed(DATA, y=module(DATA.x, DATA.edge_index).argmax(1))
    report = graphadv.evaluate(module, data, ["search"], [0.1])
    assert report.score("search") < report.score() == 1


@pytest.mark.parametrize("kind", [Stores, StoresForOneLayer, Precomputes])
def test_a_model_that_holds_its_graph_is_refused(kind):
    with pytest.raises(ValueError, match="holds a graph of its own"):
        graphadv.evaluate(kind(), DATA, ["dice"])


def test_norms_over_all_nodes_and_noise_are_no_stored_graph():
    class Normed(Net):
        def forward(self, x, edge_index):
            return super().forward(nn.functional.dropout(pyg.PairNorm()(x), 0.1), edge_index)

    assert len(graphadv.evaluate(Normed(), DATA, ["prbcd"], [0.1], attack_options=QUICK).rows) == 2


@pytest.mark.parametrize(
    "make", [lambda: pyg.SGConv(7, 3, 2, cached=True), lambda: pyg.SSGConv(7, 3, 0.1, 2, cached=True)]
)
def test_a_cached_layer_is_attacked_like_any_other(make):
    cached = make()
    data = changed(DATA, y=cached(DATA.x, DATA.edge_index).argmax(1))
    plain = copy.deepcopy(cached)
    plain.cached, plain._cached_x, plain._cached_h = False, None, None
    one, other = (graphadv.evaluate(m, data, ["dice", "lure"], [0.25]) for m in (cached, plain))
    assert one == other
    assert one.score("lure") < 0.8


@pytest.mark.parametrize(
    ("hide", "message"),
    [(lambda w: 1 * w.detach(), "only some layers"), (torch.ones_like, "ignores the edges' weights")],
)
def test_a_gradient_through_only_some_layers_is_refused(hide, message):
    class Partial(Net):
        def forward(self, x, edge_index, edge_weight):
            return self.second(self.first(x, edge_index, 1 * edge_weight), edge_index, hide(edge_weight))

    with pytest.raises(ValueError, match=message):
        graphadv.evaluate(Partial(), DATA, ["prbcd"])


def test_attack_options_do_not_outlive_their_call():
    before, model = dict(PRBCDAttack.coeffs), train(DATA).model
    graphadv.evaluate(model, DATA, ["prbcd", "grbcd"], [0.1], attack_options=QUICK | {"with_early_stopping": False})
    assert PRBCDAttack.coeffs == before


def test_new_edges_are_as_heavy_as_any_and_the_others_keep_their_data():
    edges = Edges(DATA.edge_index, COUNTS.float(), DATA.edge_index.t().float())
    for given, expected in ((None, 5), (0.5, 0.5)):
        pairs = Pairs(edges, 200, given)
        absent = next(key for key in torch.arange(1, 200)[:, None] if not pairs.has(key))
        edge_index, weight, attr = pairs.flipped(torch.cat([pairs.keys[:1], absent]))
        assert weight[-2:].tolist() == [expected] * 2
        assert torch.equal(attr[:-2].t().long(), edge_index[:, :-2])
        assert (len(weight), torch.equal(attr[-1], attr[-2])) == (DATA.num_edges, True)
