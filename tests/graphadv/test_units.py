"""The units of features and weights, and columns that were constant in training, change nothing."""

import pytest
import torch
from torch_geometric.data import Data

import graphadv
from graphadv.data.synthetic import planted_graph
from graphadv.nn.standardiser import column_ranges
from graphadv.registry import MODELS
from tests.helpers import assert_close, changed, train

DATA = changed(planted_graph(120, features=7, classes=3, signal=0.6), x=torch.Tensor.double)
DATA.edge_weight = DATA.edge_index.sum(0).double() % 5 + 1
UNITS = 2.0 ** torch.tensor([-30, -4, 0, 1, 2, 11, 40]).double()
LABELS = {"classes": DATA.y, "labels": (DATA.x[:, :2] > 0).double(), "numbers": DATA.x[:, 0]}
CASES = [(model, "classes", {}) for model in MODELS] + [("auto", task, {}) for task in ("labels", "numbers")]
CASES += [("sage", "classes", {"batch_size": 4}), ("gcn", "classes", {"perturb": "both", "undirected": True})]


def predicted(model, data):
    return model(data.x, data.edge_index, data.edge_weight, data.edge_attr, data.batch)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("model", "task", "settings"), CASES, ids=str)
def test_other_units_give_the_same_model(model, task, settings, sparse):
    data = changed(DATA, y=LABELS[task], x=lambda x: x * (x > 1.6) if sparse else x)
    other = changed(data, x=lambda x: x * UNITS, edge_weight=lambda weight: weight / 1024)
    outputs = [predicted(train(each, model=model, epochs=3, **settings).model, each) for each in (data, other)]
    assert_close(*outputs, torch.float32)


def graphs(factor=1.0):
    generator, ring = torch.Generator().manual_seed(0), torch.tensor([[0, 1, 2, 1], [1, 2, 0, 0]])
    draw = lambda *shape: torch.rand(shape, generator=generator).double() * factor  # noqa: E731
    return [
        Data(x=draw(3, 2), edge_index=ring, edge_weight=draw(4), edge_attr=draw(4, 2), y=torch.tensor([i % 2]))
        for i in range(12)
    ]


def test_other_units_give_the_same_model_of_graphs():
    split = {"train": range(8), "valid": range(8, 12)}
    outputs = [predicted(train(each, split=split, epochs=3).model, each[0]) for each in (graphs(), graphs(1024.0))]
    assert_close(*outputs, torch.float32)


@pytest.mark.parametrize("then", [0.0, 20260101.0])
@pytest.mark.parametrize("model", MODELS)
def test_a_column_that_was_constant_in_training_is_not_read(model, then, tmp_path):
    data = changed(DATA, x=lambda x: torch.cat([x, torch.full((120, 1), then)], 1))
    data.x[data.test_mask, -1] += 5  # hidden from training
    result = train(data, model=model, epochs=2, inductive=True)
    result.save(tmp_path / "model")
    later = changed(data, x=lambda x: x + 1e6 * (torch.arange(8) == 7))
    assert_close(predicted(graphadv.load(tmp_path / "model").model, later), predicted(result.model, data))


def test_a_column_of_ones_still_counts_neighbours():
    ends = [torch.tensor([[0] * n + list(range(1, n + 1)), list(range(1, n + 1)) + [0] * n]) for n in (1, 3)]
    data = [Data(x=torch.ones(4, 1), edge_index=ends[i % 2], y=torch.tensor([i % 2])) for i in range(12)]
    result = train(data, split={"train": range(8), "valid": range(8, 12)}, layers=1, epochs=30, lam=0)
    assert result.metrics["valid"] == 1


def test_the_ranges_of_sparse_columns_count_their_zeros():
    x, rows = torch.tensor([[0.0, 2, -1, 0], [3, 2, -4, 0], [9, 0, 9, 9]]), torch.tensor([True, True, False])
    for each in (x, x.to_sparse()):
        assert [bound.tolist() for bound in column_ranges(each, rows)] == [[0, 2, -4, 0], [3, 2, -1, 0]]


def test_evaluate_takes_weights_in_the_callers_units():
    def scores(unit):
        data = changed(DATA, edge_weight=lambda weight: weight * unit)
        options = {"graphs": {"same": data}, "new_edge_weight": 8.0 * unit}
        return [row["accuracy"] for row in graphadv.evaluate(train(data).model, data, ["dice"], [1], **options).rows]

    clean, same, attacked = scores(1 / 1024)
    assert [clean, same, attacked] == scores(1)
    assert clean == same > attacked
