"""The parts of the default recipe for the classes of nodes."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric.utils import degree, scatter, to_undirected

import graphadv
from graphadv import presets
from graphadv.data.synthetic import planted_graph
from graphadv.train import Trainer
from graphadv.training.average import Average
from tests.helpers import ROOT, assert_close, changed, train

DATA = changed(planted_graph(200, features=7, classes=3, signal=0.6), x=torch.Tensor.double)


def test_the_average_follows_its_formula_and_gives_the_weights_back():
    layer = torch.nn.Linear(1, 1, bias=False)
    average, expected = Average(layer, 0.8), None
    for step in range(40):
        torch.nn.init.constant_(layer.weight, step)
        average.update()
        expected = step if expected is None else expected + max(0.2, 5 / (5 + step)) * (step - expected)
    assert average.model(torch.ones(1)).item() == pytest.approx(expected)
    assert layer.weight.item() == 39


@pytest.mark.parametrize("batch_size", [None, 8])
def test_the_average_is_what_is_validated_and_returned(batch_size):
    module, settings = pyg.GCN(7, 7, 2, 3).double(), {"lam": 0, "epochs": 20, "batch_size": batch_size}
    last = train(DATA, model=copy.deepcopy(module), **settings)
    result = train(DATA, model=module, average=0.9, **settings)
    assert [record["loss"] for record in result.history] == [record["loss"] for record in last.history]
    assert result.history[-1]["valid_loss"] != last.history[-1]["valid_loss"]
    loss = F.cross_entropy(module(DATA.x, DATA.edge_index)[DATA.val_mask], DATA.y[DATA.val_mask])
    assert loss.item() == pytest.approx(result.history[result.best_epoch]["valid_loss"])


def test_the_units_and_the_origin_of_dense_features_do_not_matter():
    moved = changed(DATA, x=lambda x: 1000 * x + 500)
    one, other = (
        train(data, size_prior=False, weight_decay=0.0).model(data.x, data.edge_index) for data in (DATA, moved)
    )
    assert_close(one, other, torch.float32)


@pytest.mark.parametrize("where", [(5, slice(None)), (slice(None), 0), (slice(None), slice(0, 32, 2))], ids=str)
@pytest.mark.parametrize("factor", [1e4, 1e-4])
def test_an_outlier_or_columns_in_other_units_do_not_drown_the_rest(where, factor):
    data = planted_graph(1000)
    data.x[where] *= factor
    assert train(data, epochs=60).metrics["test"] > 0.93


@pytest.mark.parametrize(("factor", "offset", "expected"), [(1, 0, "bf16"), (0, 0.3, "bf16"), (1, 2020, "full")])
def test_bf16_is_not_picked_where_it_would_round_a_column_away(factor, offset, expected, monkeypatch):
    monkeypatch.setattr("graphadv.presets._BF16_FROM", 0)
    data = changed(DATA, x=torch.Tensor.float)
    data.x[:, 2] = factor * data.x[:, 2] + offset
    assert train(data, epochs=1).settings["precision"] == expected


def test_features_that_never_vary_still_train():
    assert train(changed(DATA, x=torch.ones_like)).history[-1]["valid_loss"] < 10


def by_degree(nodes=3000):
    """The class is whether a node has many edges. Its features and its neighbours' classes are noise."""
    data = planted_graph(nodes, features=64, classes=2, signal=0.0)
    chance = 1.0 + 4 * data.y
    return changed(data, edge_index=to_undirected(torch.multinomial(chance, 12 * nodes, True).view(2, -1)))


@pytest.mark.parametrize("batch_size", [None, 64])
def test_the_prior_is_a_linear_discriminant_on_the_sizes(batch_size):
    peer, data = pytest.importorskip("sklearn.discriminant_analysis"), by_degree()
    model = train(data, epochs=1, batch_size=batch_size, calibrate=False).model
    own = degree(data.edge_index[1, data.edge_index[0] != data.edge_index[1]], 3000).log1p()
    around = (scatter(own[data.edge_index[0]], data.edge_index[1], dim_size=3000) + own) / own.exp()
    sizes = torch.stack([own, around, (data.x.abs() @ model.feature_scale).log1p()], 1)
    expected = peer.LinearDiscriminantAnalysis().fit(sizes[data.train_mask], data.y[data.train_mask]).predict(sizes)
    model.hop_weights.data.zero_()
    assert (model(data.x, data.edge_index).argmax(1).numpy() == expected).mean() > 0.97


def test_an_early_epoch_is_kept_only_if_it_is_far_better(monkeypatch):
    def kept(early, late):
        scores = iter([0.1, early, 0.1, late, late, late])
        validate = lambda *_: {"loss": 1.0, "valid": next(scores), "valid_loss": 1.0}  # noqa: E731
        monkeypatch.setattr("graphadv.training.scoring.Scorer.validate", validate)
        return train(data, warmup=2).best_epoch

    data = planted_graph(4000, features=7)  # 400 validation nodes, so the lead has to be a tenth
    assert kept(0.9, 0.83) == 3
    with pytest.warns(UserWarning, match="epoch 1 is kept.*little or no adversarial training"):
        assert kept(0.9, 0.79) == 1


def test_edges_that_mislead_at_the_training_nodes_do_not_spoil_the_model():
    data = planted_graph(1500, signal=0.5)
    labelled = data.train_mask.nonzero()[:, 0].repeat(8)
    wrong = torch.rand(len(labelled), 1500).masked_fill(data.y != (data.y[labelled, None] + 1) % 5, 0).argmax(1)
    data = changed(data, edge_index=lambda e: to_undirected(torch.cat([e, torch.stack([labelled, wrong])], 1)))
    ours, plain = (train(data, epochs=100, **s).metrics["test"] for s in ({}, {"model": "gcn", "lam": 0}))
    assert ours > max(plain + 0.1, 0.85)


def test_weak_features_with_many_classes():
    data = planted_graph(4000, 14, features=128, classes=20, signal=0.15, homophily=0.65)
    assert train(data, epochs=None).metrics["test"] > 0.95


def test_a_model_that_learns_slowly_does_not_collapse_when_the_adversary_starts():
    data = planted_graph(4000, 14, features=600, classes=20, signal=0.12, homophily=0.65)
    assert train(changed(data, x=lambda x: (x > 1.7).float()), epochs=None).metrics["test"] > 0.93


@pytest.mark.parametrize(
    ("ramp", "warmup", "expected", "kept"),
    [(True, 2, [1 / 9, 4 / 9], 7), (False, 2, [1, 1], 4), (False, 4, [1, 1], 7), (False, 0, [1, 1], 3)],
)
def test_the_kept_epoch_has_had_the_whole_of_lam_for_a_while(ramp, warmup, expected, kept, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "graphadv.training.scoring.Scorer.validate", lambda *_: {"loss": 1.0, "valid": 0.5, "valid_loss": 1.0}
    )
    gradients = Trainer.gradients
    monkeypatch.setattr(Trainer, "gradients", lambda *given: (seen.append(given[-1]), gradients(*given))[1])
    assert train(DATA, epochs=warmup + 9, warmup=warmup, ramp=ramp, lam=1).best_epoch == kept
    assert seen == pytest.approx([*[0] * warmup, *expected, *[1] * 7])


@pytest.mark.parametrize(
    ("sparse", "labels", "expected"),
    [
        (True, 100, [0.55, 1, True]),
        (True, 300, [0.35, 1, True]),
        (True, 25, [0.55, 0.5, True]),
        (False, 100, [0.35, 0, False]),
    ],
)
def test_the_recipe_follows_the_features_and_the_number_of_labels(sparse, labels, expected):
    data = changed(planted_graph(1000, classes=3), x=lambda x: x * (x > 1.5) if sparse else x)
    used = train(data, split={"train": range(labels), "valid": [999]}, epochs=1).settings
    assert [used[name] for name in ("dropout", "distil", "ramp")] == expected


def test_distilling_adds_the_mlps_distance_from_the_clean_prediction():
    plain = train(DATA, dropout=0.0, distil=0, calibrate=False).model
    distilled, inputs = copy.deepcopy(plain).requires_grad_(), (DATA.x, DATA.edge_index)
    distilled.config = replace(plain.config, distil=2.0)
    without, added = (graphadv.Adversary(model, lam=0.5, temperature=1)(*inputs) for model in (plain, distilled))
    own = plain.layers[1](plain.layers[0]((DATA.x - plain.standardiser.center) * plain.standardiser.scale).relu())
    assert_close(added - without, F.kl_div(own.log_softmax(1), plain(*inputs).softmax(1), reduction="batchmean"))


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (DATA, {"model": "gcn", "own_loss": 0.5}, "own_loss is for model='gpr'"),
        (changed(DATA, y=DATA.x[:, 0]), {"size_prior": True}, "size_prior is for .* one class for each node"),
        (DATA, {"model": pyg.GCN(7, 7, 2, 3), "calibrate": True}, "calibrate is for built-in models"),
        (DATA, {"model": "sage", "distil": 1}, "distil is for model='gpr'"),
        (DATA, {"average": 1}, "average must be"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(data, settings, message):
    with pytest.raises(ValueError, match=message):
        train(data, **settings)


def test_the_manual_prints_the_presets():
    assert presets.table() in (ROOT / "docs/api.md").read_text()
