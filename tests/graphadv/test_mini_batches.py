from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.loader import RandomNodeLoader

from graphadv.adversary.inner import maximise, perturbed
from graphadv.batch import View
from graphadv.data.synthetic import planted_graph
from graphadv.settings import Settings
from graphadv.train import prepare
from graphadv.training import memory
from graphadv_kernels import Adjacency
from tests.helpers import assert_close, changed, train

DATA = planted_graph(600, features=7, classes=3, signal=0.6, skew=1.0)


@pytest.mark.parametrize("model", ["gcn", "sage", "gin", "gat"])
def test_a_block_with_every_neighbour_gives_the_exact_output(model):
    run = prepare(DATA, None, Settings(model=model, hidden=7, batch_size=5, fanout=600, device="cpu"))
    batch = next(run.loader.steps(torch.Generator()))
    exact = run.model.eval()(DATA.x, DATA.edge_index)[batch.ids]
    assert_close(run.model.predict(batch.graph).output[batch.rows], exact, torch.float32)


@pytest.mark.parametrize("model", ["gcn", "sage", "gin", "gat", "mlp", "residual"])
@pytest.mark.parametrize("attack", ["sign", "gumbel"])
def test_trimming_changes_neither_the_seeds_outputs_nor_any_gradient(model, attack):
    run = prepare(DATA, None, Settings(model=model, hidden=7, layers=3, batch_size=5, fanout=3, device="cpu"))
    graph = next(run.loader.steps(torch.Generator())).graph
    settings = replace(run.settings, attack=attack, candidates=2.0)
    edges = perturbed(graph.view(), maximise(run.model, graph.view(), torch.sum, settings, 1)).adjacency
    assert edges.graph.num_edges > graph.adjacency.graph.num_edges

    def results(graph):
        weight = edges.weight.detach().requires_grad_()
        out = run.model.eval().run(View(graph, Adjacency(edges.graph, weight)))[:10]
        return out, *torch.autograd.grad(out.square().sum(), [weight, *run.model.parameters()], materialize_grads=True)

    assert len(run.model.predict(graph).output) == graph.hops.nodes[0] < len(graph.x)
    for trimmed, whole in zip(results(graph), results(replace(graph, hops=None)), strict=True):
        assert_close(trimmed, whole, torch.float32)


@pytest.mark.parametrize("inductive", [False, True])
def test_unlabelled_seeds_join_only_for_the_consistency_loss(inductive):
    data = changed(DATA, x=torch.arange(600.0)[:, None] + 1, train_mask=DATA.train_mask & (torch.arange(600) < 200))
    loader = prepare(data, None, Settings(model="gcn", batch_size=8, inductive=inductive, device="cpu")).loader

    def extra(unlabelled):
        steps = loader.steps(torch.Generator(), unlabelled)
        return torch.cat([s.graph.x[len(s.ids) : s.graph.hops.nodes[0], 0] for s in steps]).long() - 1

    seeds = extra(True)
    assert len(seeds.unique()) == len(seeds)
    assert (0.7 if inductive else 0.9) < len(seeds) / data.train_mask.sum() < 1
    assert not data.train_mask[seeds].any()
    assert data.test_mask[seeds].any() != inductive
    assert len(extra(False)) == 0


class WithEdgeFeatures(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GINEConv(torch.nn.Linear(7, 3), edge_dim=2)

    def forward(self, x, edge_index, edge_attr):
        return self.conv(x, edge_index, edge_attr)


@pytest.mark.parametrize(("repeats", "batch_size"), [(0, 50), (500, 50), (500, None)])
def test_a_users_model_gets_each_edges_own_edge_attr(repeats, batch_size):
    edge_index = torch.cat([DATA.edge_index.unique(dim=1), DATA.edge_index[:, :repeats]], 1)
    data = changed(DATA, edge_index=edge_index, edge_attr=torch.randn(edge_index.shape[1], 2))
    model = WithEdgeFeatures()
    run = prepare(data, None, Settings(model=model, layers=1, batch_size=batch_size, fanout=600, device="cpu"))
    batch = next(run.loader.steps(torch.Generator()))
    exact = model(data.x, data.edge_index, data.edge_attr)[batch.ids]
    assert_close(run.model.predict(batch.graph).output[batch.rows], exact, torch.float32)


def test_packing_ahead_in_a_thread_changes_nothing(monkeypatch):
    def history(cores):
        monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
        return train(DATA, model="sage", batch_size=16, fanout=3).history

    assert history(1) == history(4096)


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
        monkeypatch.setattr("graphadv.training.ranks.available_bytes", lambda *_: mebibytes << 20)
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


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/slurm/job/task", "slurm/job/memory.max"), ("4:memory:/a/b", "memory/a/memory.limit_in_bytes")],
)
def test_the_limit_of_an_enclosing_cgroup_is_shared_by_the_ranks(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"{8 << 20}\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=1 << 20, vms=0))
    assert [memory.available_bytes("cpu", processes) >> 20 for processes in (1, 4)] == [7, 1]


@pytest.mark.parametrize("settings", [{"batch_size": 16}, {"inductive": True}])
def test_features_that_are_gathered_into_bf16_train_as_those_that_are_cast(settings):
    data, settings = planted_graph(200, features=7, classes=3), settings | {"model": "sage", "precision": "bf16"}
    by_columns = changed(data, x=data.x.t().contiguous().t())
    assert train(data, **settings).history == train(by_columns, **settings).history
