"""What `evaluate` reports beside the scores."""

import json

import pytest
import torch
from scipy.stats import binomtest

import graphadv
from graphadv.attacks.scores import described
from graphadv.attacks.victim import Change
from graphadv.tasks.regression import Regression
from tests.graphadv.test_attacks import DATA
from tests.helpers import changed, train


def test_intervals_classes_references_and_the_worst_case(tmp_path):
    model = train(DATA, model="gcn", hidden=7, epochs=30, lam=0).model
    report = graphadv.evaluate(model, DATA, ["dice", "random"], [0.1, 0.5])
    y, right = DATA.y[DATA.test_mask], (model(DATA.x, DATA.edge_index).argmax(1) == DATA.y)[DATA.test_mask]
    interval = binomtest(int(right.sum()), len(y)).proportion_ci(method="wilson")
    assert report.row()["interval"] == pytest.approx(tuple(interval), abs=1e-6)
    assert report.row()["classes"] == pytest.approx({c: float(right[y == c].double().mean()) for c in range(3)})
    assert report.score("constant") == int(y.bincount().max()) / len(y)
    alone = model(DATA.x, DATA.edge_index[:, :0]).argmax(1)[DATA.test_mask]
    assert report.score("no edges") == int((alone == y).sum()) / len(y)
    assert report.worst() == report.row("dice", 0.5)
    assert report.worst(0.1)["accuracy"] == min(report.score(), *(report.score(a, 0.1) for a in ("dice", "random")))
    assert "worst: dice" in str(report)
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert [row["accuracy"] for row in saved["rows"]] == [row["accuracy"] for row in report.rows]
    assert (saved["worst"][-1]["attack"], saved["seen"]) == ("dice", report.seen)
    with pytest.raises(ValueError, match="keep_graphs=True"):
        report.graph("dice")


def test_the_worst_error_is_the_largest_and_the_constant_is_the_mean():
    data = changed(DATA, y=DATA.x[:, 0])
    report = graphadv.evaluate(train(data, model="gcn").model, data, ["random"], [0.5, 5])
    assert report.worst()["rmse"] == max(row["rmse"] for row in report.rows)
    assert report.score("constant") == pytest.approx(float(data.y[data.test_mask].std(correction=0)))


def test_jackknife_intervals_cover_the_true_score():
    errors = torch.randn(100, 300, 1, generator=torch.Generator().manual_seed(0))
    intervals = [described(Regression(1, "rmse"), out, 0 * out, None)["interval"] for out in errors]
    assert 88 <= sum(low < 1 < high for low, high in intervals) < 100


@pytest.mark.parametrize("inductive", [False, True])
def test_it_says_what_training_saw(inductive):
    model, test = train(DATA, inductive=inductive).model, int(DATA.test_mask.sum())
    report = graphadv.evaluate(model, DATA, [], nodes=torch.arange(150))
    counts = [int(DATA.train_mask.sum()), int(DATA.val_mask.sum()), test * (not inductive), test * inductive]
    assert list(report.seen.values()) == counts
    assert ("not seen in training" in str(report)) == inductive
    assert graphadv.evaluate(model, changed(DATA, y=DATA.y.roll(1)), []).seen is None


def test_an_attack_may_change_features_and_add_nodes():
    def grow(victim, budget):
        ends = torch.stack([torch.full((budget,), 150), torch.arange(budget)])
        return Change(ends, torch.cat([-victim.x, victim.x[:1]]))

    model = train(DATA, epochs=30).model
    report = graphadv.evaluate(model, DATA, [grow], [0.1], keep_graphs=True)
    graph, row = report.graph("grow"), report.row("grow")
    assert graph.num_edges == DATA.num_edges + 2 * row["flips"]
    right = model(graph.x, graph.edge_index)[:150].argmax(1) == DATA.y
    assert row["accuracy"] == pytest.approx(float(right[DATA.test_mask].double().mean()))
    again = graphadv.evaluate(model, DATA, [], graphs={"grow": graph}).row("grow")
    assert (again["accuracy"], again["flips"]) == (row["accuracy"], row["flips"])
