"""The library where `torch.cuda.is_available()`: no device mix anywhere, and no wait inside a step."""

import re
from collections import Counter
from unittest import mock

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.loader import RandomNodeLoader
from torch_geometric.nn import GAT, GCN, GraphSAGE

import graphadv
from graphadv.data.synthetic import planted_graph
from graphadv.loaders.shards import Shard
from graphadv.registry import ATTACKS, MODELS, part
from graphadv.settings import Settings
from graphadv.train import Trainer, prepare
from graphadv_kernels import Graph, aggregate
from graphadv_kernels.candidates import with_candidates
from graphadv_kernels.graph.coalesce import coalesce
from tests.helpers import HARD_GRAPHS, ROOT, changed, random_edges
from tests.pretend_gpu import PretendGPU

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")

DATA = planted_graph(nodes=80, features=16, classes=4)
EDGES = DATA.num_edges
GRAPHS = [Data(torch.randn(6, 16), random_edges(6, 14, seed), y=torch.tensor([seed % 2])) for seed in range(20)]
RUNS = {name: (DATA, {"model": name}) for name in MODELS} | {
    "weights": (changed(DATA, edge_weight=torch.rand(EDGES)), {"eps": torch.rand(EDGES), "undirected": False}),
    "sparse features": (changed(DATA, x=lambda x: (x > 2).float().to_sparse()), {}),
    "degree bounds": (DATA, {"bounds": "degree", "undirected": True, "inductive": True}),
    "features too": (DATA, {"perturb": "both", "steps": 2, "precision": "bf16"}),
    "every pair": (DATA, {"model": "gcn", "candidates": "all"}),
    "noise": (DATA, {"attack": "noise"}),
    "gumbel": (DATA, {"attack": "gumbel"}),
    "flag": (DATA, {"attack": "flag"}),
    "contrastive": (DATA, {"loss": "contrastive"}),
    "regression": (changed(DATA, y=lambda y: y + 0.5), {}),
    "sampled": (DATA, {"batch_size": 16}),
    "trimmed": (DATA, {"model": "sage", "batch_size": 16}),
    "sampled sparse features": (changed(DATA, x=lambda x: (x > 2).float()), {"model": "gcn", "batch_size": 16}),
    "molecules": ([changed(graph, x=lambda x: (x > 0).long()) for graph in GRAPHS], {"batch_size": 8}),
    "own loader": (DATA, {"loader": RandomNodeLoader(changed(DATA, n_id=torch.arange(80)), 2)}),
    "graphs": (GRAPHS, {"batch_size": 8}),
    "own GCN": (DATA, {"model": GCN(16, 16, 2, 4)}),
    "own GraphSAGE": (DATA, {"model": GraphSAGE(16, 16, 2, 4)}),
    "own GAT": (DATA, {"model": GAT(16, 16, 2, 4, heads=2)}),
}


def train(data, **settings):
    return graphadv.train_fast(data, **({"epochs": 2, "warmup": 0, "progress": False} | settings))


def test_the_pretence_catches_what_cuda_would():
    with PretendGPU() as gpu:
        there, here = torch.ones(3, device="cuda", requires_grad=True), torch.ones(3)
        (there * here.cuda()).sum().backward()
        assert there.grad.is_cuda and here.is_cpu and list(gpu.waits) == [("the caller", "copy")]
        there.sum().item(), there[there > 0]
        assert gpu.waits.total() == 3
        for mistake in (lambda: there + here, there.detach().numpy, lambda: here[there.long()]):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                mistake()


@pytest.mark.parametrize("name", RUNS)
def test_training(name, monkeypatch):
    (data, settings), waits = RUNS[name], Counter()
    epoch, validate = Trainer.epoch, Trainer._validate

    def started(trainer, *arguments):
        gpu.waits.clear()
        return epoch(trainer, *arguments)

    def stepped(trainer, *arguments):
        if trainer.history:  # the first epoch may fill caches
            waits.update(gpu.waits)
        gpu.waits.clear()
        record = validate(trainer, *arguments)
        assert len(trainer.history) == 1 or gpu.waits.total() == 1, gpu.waits
        return record

    monkeypatch.setattr(Trainer, "epoch", started)
    monkeypatch.setattr(Trainer, "_validate", stepped)
    with PretendGPU() as gpu:
        assert all(parameter.is_cuda for parameter in train(data, **settings).model.parameters())
    assert not waits


@pytest.mark.parametrize("model", ["gpr", "gated", "sage"])
def test_a_graph_that_the_gpu_cannot_hold_is_evaluated_on_the_host(model, monkeypatch):
    monkeypatch.setattr("graphadv.loaders.sampled.evaluation_fits", lambda *_: False)
    with PretendGPU():
        assert 0 <= train(DATA, model=model, batch_size=16).metrics["test"] <= 1


@pytest.mark.parametrize("attack", ATTACKS)
def test_attacks(attack):
    with PretendGPU():
        result = train(DATA, model="gcn")
        options = {"epochs": 5, "block_size": 500}
        report = graphadv.evaluate(result.model, DATA, [attack], [0.05], attack_options=options)
    assert 0 <= report.score(attack) <= 1


def test_checkpoints_and_results(tmp_path):
    def interrupt(record):
        raise KeyboardInterrupt

    with PretendGPU():
        with pytest.warns(UserWarning, match="interrupted"):
            train(DATA, checkpoint=tmp_path / "run.npz", epochs=3, callback=interrupt)
        result = train(DATA, checkpoint=tmp_path / "run.npz", epochs=3)
        result.save(tmp_path / "model.npz")
        outputs = [
            model(DATA.x, DATA.edge_index) for model in (result.model, graphadv.load(tmp_path / "model.npz").model)
        ]
        assert len(result.history) == 3 and all(output.is_cpu for output in outputs)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_snippets(page, tmp_path, monkeypatch):
    def export(model, inputs, dynamic_shapes):
        """`torch.export` cannot run under our dispatch mode. A dual level leads down the same path."""
        with torch.autograd.forward_ad.dual_level():
            model(*inputs)
        return mock.Mock()

    monkeypatch.setattr(torch.export, "export", export)
    monkeypatch.setattr(torch.export, "save", mock.Mock())
    monkeypatch.chdir(tmp_path)
    train_fast, scope = graphadv.train_fast, {}
    monkeypatch.setattr(graphadv, "train_fast", lambda *a, **settings: train_fast(*a, **settings | {"epochs": 3}))
    with PretendGPU() as gpu:
        exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)), scope)
    assert "test" in scope["result"].metrics and gpu.launches


@pytest.mark.parametrize(("name", "joins"), [("directed path", 0), ("hub", 1)])
def test_triton_bodies_never_wait_and_join_only_split_rows(name, joins):
    edge_index, nodes, _ = HARD_GRAPHS[name]
    host = Graph(edge_index, nodes)
    base = coalesce(host, torch.ones(host.num_edges))[0]
    with PretendGPU(interpret=True) as gpu:
        on_gpu, x = edge_index.cuda(), torch.ones(nodes, 8, device="cuda", requires_grad=True)
        gpu.waits.clear()
        batch = torch.zeros(nodes, dtype=torch.long, device="cuda")
        merged = with_candidates(base.to(torch.device("cuda")), 1.0, 1, batch)
        aggregate(merged.graph, x, merged.weight.clamp(min=0).requires_grad_(), "sym", True).sum().backward()
        aggregate(Graph(on_gpu, nodes, check=False), x)
        graph = host.to("cuda")
        gpu.launches = 0
        aggregate(graph, x)
    assert not gpu.waits
    assert gpu.launches == 1 + joins


@pytest.mark.parametrize(("data", "most"), [(planted_graph(nodes=80), 150), (GRAPHS, 400)], ids=["nodes", "graphs"])
def test_an_epoch_is_few_launches(data, most):
    """On small data a GPU's time goes with their number."""
    counts = []
    with PretendGPU(interpret=True) as gpu:
        train(data, callback=lambda _: counts.append(gpu.launches))
    assert counts[1] - counts[0] <= most


@pytest.mark.parametrize("name", [name for name in MODELS if not part(MODELS[name]).rescales_edges])
def test_a_rank_evaluates_its_shard_on_its_gpu(name):
    other_sends_zeros = mock.Mock(rank=1, size=2, send=lambda rows, rank: rows if rank else rows.zero_())
    with PretendGPU():
        run = prepare(DATA, None, Settings.of({"model": name, "batch_size": 16}))
        shard = Shard(run.loader.sorted, other_sends_zeros, run.loader.device, "auto")
        out = run.model.predict(shard.batch(run.model, run.loader.x)).output
        assert out.is_cuda and 30 < len(out) < 50
