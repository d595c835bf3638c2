import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.loader import RandomNodeLoader

from graphadv.data.synthetic import planted_graph
from graphadv.settings import Settings
from graphadv.train import prepare
from tests.helpers import assert_close, changed, train

DATA = planted_graph(600, features=7, classes=3, signal=0.6, skew=1.0)


@pytest.mark.parametrize("model", ["gcn", "sage", "gin", "gat"])
def test_a_block_with_every_neighbour_gives_the_exact_output(model):
    run = prepare(DATA, None, Settings(model=model, hidden=7, batch_size=5, fanout=600, device="cpu"))
    batch = next(run.loader.steps(torch.Generator()))
    exact = run.model.eval()(DATA.x, DATA.edge_index)[batch.ids]
    assert_close(run.model.predict(batch.graph).output[batch.rows], exact, torch.float32)


def test_sampled_sums_are_unbiased():
    loader = prepare(DATA, None, Settings(model="gcn", layers=1, batch_size=5, fanout=3, device="cpu")).loader
    hub, totals = DATA.edge_index[1].bincount().argmax()[None], torch.zeros(600)
    for _ in range(2000):
        nodes, (source, target), weight = loader._block(hub)
        assert (target == 0).sum() == 3
        totals.index_add_(0, nodes[source[target == 0]], weight[target == 0] / 2000)
    expected = DATA.edge_index[0, DATA.edge_index[1] == hub].bincount(minlength=600)
    assert torch.equal(totals > 0, expected > 0)
    assert (totals / expected)[expected > 0].sub(1).abs().mean() < 0.15


@pytest.mark.parametrize("model", ["auto", pyg.GraphSAGE(7, 7, 2, 3)], ids=lambda model: str(model)[:4])
@pytest.mark.parametrize("sparse", [False, True])
def test_learns_and_is_scored_exactly(model, sparse):
    data = changed(DATA, x=lambda x: torch.nn.functional.pad(x, (0, 60))) if sparse and model == "auto" else DATA
    result = train(data, model=model, batch_size=16, fanout=3, epochs=15)
    right = result.model(data.x, data.edge_index).argmax(1) == data.y
    assert result.metrics["test"] == pytest.approx(right[data.test_mask].double().mean().item())
    assert result.metrics["test"] > 0.75


def test_features_stay_memory_mapped(tmp_path):
    np.save(tmp_path / "x.npy", DATA.x.numpy())
    data = changed(DATA, x=np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert prepare(data, None, Settings(batch_size=16, device="cpu")).loader.x.data_ptr() == data.x.ctypes.data
    assert train(data, batch_size=16).history == train(DATA, batch_size=16).history


def test_users_own_loader_trains_on_training_labels_alone():
    def run(data):
        data = changed(data, n_id=torch.arange(600))
        return train(RandomNodeLoader(data, num_parts=2, shuffle=True), epochs=20)

    result = run(DATA)
    assert result.metrics["test"] > 0.75
    assert result.history == run(changed(DATA, y=lambda y: y.masked_fill(DATA.test_mask, 0))).history
    with pytest.raises(ValueError, match="n_id"):
        train(DATA, loader=RandomNodeLoader(DATA, num_parts=2))


def test_memory_decides_between_full_batch_mini_batches_and_refusal(monkeypatch):
    data = planted_graph(40_000, degree=4, features=7)

    def batch_size(mebibytes, **settings):
        monkeypatch.setattr("graphadv.training.footprint.available_bytes", lambda device: mebibytes << 20)
        return prepare(
            data, None, Settings(model="gcn", hidden=2048, layers=3, precision="full", device="cpu", **settings)
        ).settings.batch_size

    assert batch_size(8000) is None
    with pytest.warns(UserWarning, match=r"full batch needs about 2\.\d+ GiB.*mini-batches of \d+ nodes"):
        assert batch_size(1800) in (64, 256)
    with pytest.raises(ValueError, match="full batch needs about"):
        batch_size(1800, batch_size=None)
    with pytest.raises(ValueError, match=r"does not fit.*0\.29 GiB"):
        batch_size(300)
