"""What validation decides: the model, the edges' directions, the metric and the probabilities."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg

import graphadv
from graphadv.data.synthetic import planted_graph
from graphadv.tasks.binary import Binary
from graphadv.tasks.multiclass import Multiclass
from tests.helpers import assert_close, changed, train

SMALL = {"hidden": 16, "epochs": 100}
HALVES = {"train": range(300), "valid": range(300, 500), "test": range(500, 600)}


def by_neighbours(one_way=False):
    """The class is whether a node's first feature has the sign of its neighbours' second. No vote can say that."""
    data = planted_graph(600, 4, features=2, classes=2, signal=0.0)
    if one_way:
        data.edge_index = data.edge_index[:, data.edge_index[0] > data.edge_index[1]]
    return changed(data, y=(data.x[:, 0] * pyg.SimpleConv("mean")(data.x, data.edge_index)[:, 1] > 0).long())


def test_the_residual_model_follows_its_formula():
    data = changed(planted_graph(60, features=7), x=torch.Tensor.double)
    model = train(data, model="residual", standardise=False, calibrate=False).model
    x = model.first(data.x)
    for layer in model.layers:
        h = F.layer_norm(x, (64,))
        x = x + layer(torch.cat([h, pyg.SimpleConv("mean")(h, data.edge_index)], 1)).relu()
    assert_close(model(data.x, data.edge_index), model.last(x))


def test_a_clear_lead_picks_the_residual_model_and_a_checkpoint_keeps_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("graphadv.storage.checkpoint._WRITING_SHARE", 1.0)
    data, settings = by_neighbours(), SMALL | {"split": HALVES}

    def stop(record):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="interrupted"):
        train(data, checkpoint=tmp_path / "run", callback=stop, progress=True, **settings)
    assert "model='residual' is chosen: accuracy" in capsys.readouterr().err
    monkeypatch.setattr("graphadv.train.Trainer.trial", None)
    resumed = train(data, checkpoint=tmp_path / "run", **settings)
    assert resumed.history == train(data, model="residual", **settings).history
    assert resumed.metrics["test"] > 0.75


def test_the_race_works_with_sampling():
    result = train(by_neighbours(), split=HALVES, hidden=16, batch_size=60, epochs=20)
    assert result.settings["model"] == "residual"


def test_the_vote_model_stays_without_a_clear_lead_and_one_way_edges_are_tried_both_ways():
    data = planted_graph(1000, signal=0.2)
    data.edge_index = data.edge_index[:, data.edge_index[0] > data.edge_index[1]]
    result = train(data, **SMALL)
    assert (result.settings["model"], result.model.undirected) == ("gpr", True)


def test_each_model_gets_the_directions_that_suit_it(capsys):
    data = by_neighbours(one_way=True)
    result = train(data, split=HALVES, progress=True, **SMALL)
    assert "undirected=True is not chosen for 'residual'" in capsys.readouterr().err
    assert (result.settings["model"], result.model.undirected) == ("residual", False)


@pytest.mark.parametrize("settings", [{"own_loss": 0.5}, {"model": "gpr"}, {"epochs": 99}], ids=str)
def test_no_trial_goes_against_a_setting_or_outlasts_a_short_run(settings, monkeypatch):
    monkeypatch.setattr("graphadv.train.Trainer.trial", None)
    assert train(by_neighbours(), **SMALL | {"lam": 0} | settings).settings["model"] == "gpr"


@pytest.mark.parametrize(("kept", "metric"), [(1, "rocauc"), (2, "balanced_accuracy"), (5, "accuracy")])
def test_a_constant_answer_does_badly_by_the_default_metric(kept, metric):
    data = planted_graph(400, classes=10)
    result = train(changed(data, y=lambda y: y.clamp(max=kept)))
    assert result.metric == metric
    y = data.y.clamp(max=kept)
    assert Multiclass(kept + 1, metric).score(F.one_hot(torch.full_like(y, kept)).float(), y) <= 0.5


def test_balanced_accuracy_is_the_mean_recall():
    peer, out, y = pytest.importorskip("sklearn.metrics"), torch.randn(50, 4), torch.arange(50) // 9 % 3 - 1
    with pytest.warns(UserWarning, match="not in y_true"):
        expected = peer.balanced_accuracy_score(y[y >= 0], out.argmax(1)[y >= 0])
    assert Multiclass(4, "balanced_accuracy").score(out, y) == pytest.approx(expected)


def test_calibration_recovers_the_true_logits():
    logits = 2 * torch.randn(20_000, 2, generator=torch.Generator().manual_seed(0))
    luck = torch.rand(20_000, 2, generator=torch.Generator().manual_seed(1))
    offset, factor = Binary(2, "rocauc").calibration(
        logits * torch.tensor([4, 0.5]) - 1, 1.0 * (luck < logits.sigmoid())
    )
    assert torch.cat([offset, factor]).tolist() == pytest.approx([0.25, 2, 0.25, 2], abs=0.1)


def test_a_rare_class_is_predicted_at_its_rate(tmp_path):
    data = planted_graph(3000, classes=10, signal=0.3)
    data.y = (data.y == 0).long()
    train(data, epochs=40).save(tmp_path / "model")
    chance = graphadv.load(tmp_path / "model").model(data.x, data.edge_index).softmax(1)[:, 1]
    assert chance[data.val_mask].mean().item() == pytest.approx(data.y[data.val_mask].float().mean().item(), abs=0.01)
    assert (chance[data.y == 1] > 0.5).float().mean() > 0.6


def test_input_dropout_does_not_depend_on_where_a_column_has_its_zero():
    data = changed(planted_graph(100, features=300), x=torch.Tensor.double)
    near, far = (train(changed(data, x=data.x + shift), model="residual") for shift in (0, 1000))
    assert near.model.config.input_dropout
    assert_close(far.model(data.x + 1000, data.edge_index), near.model(data.x, data.edge_index))


def test_regression_with_few_labels_does_not_run_away():
    data = planted_graph(400, features=100)
    y = pyg.SimpleConv("mean")(data.x[:, :3], data.edge_index)
    history = train(changed(data, y=y / y.std()), model="sage", epochs=200).history
    assert history[-1]["valid"] < 1.1 * history[49]["valid"]


def test_regression_in_ones_own_loop_does_not_run_away():
    data, model = planted_graph(400, features=100), pyg.GraphSAGE(100, 64, 2, 3)
    y = pyg.SimpleConv("mean")(data.x[:, :3], data.edge_index)
    adversary, optimizer = graphadv.Adversary(model, task="regression"), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        errors = (model(data.x, data.edge_index) - y / y.std()).square()
        (errors[data.train_mask].mean() + adversary(data.x, data.edge_index)).backward()
        optimizer.step()
    assert errors[data.val_mask].mean().sqrt() < 1.1  # a constant has 1


def test_the_votes_keep_their_own_loss_and_still_name_a_rare_class():
    data = planted_graph(1500, features=64, classes=8, signal=0.15)
    data.y = (data.y == 0).long()
    result = train(data, model="gpr", epochs=20, hidden=8, weight_decay=0.05)
    with torch.no_grad():
        votes = result.model.encoded(result.model.graph(data.x, data.edge_index).view()).encoded.passed
    assert result.settings["own_loss"] > 0
    assert (votes.argmax(1)[data.y == 1] == 1).float().mean() > 0.4


@pytest.mark.parametrize(("columns", "dropped"), [(8, False), (300, True)])
def test_sparse_features_get_dropout_only_if_there_are_many(columns, dropped):
    data = changed(planted_graph(100), x=F.one_hot(torch.arange(100) % 8, columns).float())
    assert train(data, model="sage", epochs=1).model.config.input_dropout == dropped
