"""The library on a real GPU: the reference's results, the same bits for a seed, and no wait inside a step."""

import copy
import warnings

import pytest
import torch

import graphadv
from bench.layers import Inputs
from graphadv.registry import ATTACKS
from graphadv.swap.base import NotAccelerated
from graphadv.train import Trainer
from tests.graphadv.test_layers import EDGES, FUSED, WIDTH, N, outcome, prepared
from tests.helpers import assert_all_close
from tests.test_on_a_pretend_gpu import DATA, RUNS, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def losses(name, **more):
    data, settings = RUNS[name]
    result = train(data, **copy.deepcopy(settings) | more)
    assert all(parameter.is_cuda for parameter in result.model.parameters())
    return [record["loss"] for record in result.history]


@pytest.mark.parametrize("name", RUNS)
def test_training(name, monkeypatch):
    first = losses(name)
    assert first == pytest.approx(losses(name, backend="reference"), rel=0.05)
    gradients = Trainer.gradients

    def watched(trainer, *arguments):
        torch.cuda.set_sync_debug_mode("error" if trainer.history else "default")
        try:
            return gradients(trainer, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "gradients", watched)
    assert losses(name) == first


@pytest.mark.parametrize("model", ["gpr", "gat"])
def test_attacks_hurt(model):
    result = train(DATA, model=model, epochs=30)
    options = {"epochs": 5, "block_size": 500}
    report = graphadv.evaluate(result.model, DATA, list(ATTACKS), [0.25], attack_options=options)
    assert report.score() == result.metrics["test"]
    assert report.score("search") < report.score()


def test_a_stored_model_predicts_the_same(tmp_path):
    (result := train(DATA)).save(tmp_path / "model.npz")
    models = result.model, graphadv.load(tmp_path / "model.npz").model
    torch.testing.assert_close(*(model(DATA.x, DATA.edge_index) for model in models))


@pytest.mark.parametrize("name", [name for name in FUSED if "dropout" not in name])
def test_layers_match_stock(name):
    stock, call, _ = prepared(name)
    fast, given = graphadv.accelerate(copy.deepcopy(stock.cuda())), Inputs.drawn(EDGES.cuda(), N, WIDTH, torch.float64)
    if getattr(stock, "cached", False):
        stock.cached = False
    with warnings.catch_warnings(action="error", category=NotAccelerated):
        for _ in range(2):
            assert_all_close(outcome(fast, call, given), outcome(stock, call, given))
