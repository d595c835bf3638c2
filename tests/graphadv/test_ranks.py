import os
import subprocess
import sys
from unittest import mock

import torch

import graphadv
from graphadv.data.synthetic import planted_graph
from graphadv.registry import MODELS
from graphadv.settings import Settings
from graphadv.train import prepare
from tests.graphadv.test_graph_tasks import GRAPHS
from tests.helpers import ROOT, Halved, assert_all_close, changed, random_edges, train

NODES = changed(planted_graph(200, features=7, classes=3), x=torch.Tensor.double)
MOLECULES = [changed(graph, x=torch.Tensor.double) for graph in GRAPHS[:20]]
# Noise is drawn for each rank's own batch, so it is off where the updates must agree. Three rows
# in steps of two leave one rank with no share of the last step.
EXACT = {"hidden": 7, "dropout": 0.0, "batch_norm": False, "epochs": 2, "warmup": 0, "eps": 0.0}
CASES = {
    "graphs": (MOLECULES, EXACT | {"batch_size": 4, "split": {"train": range(11), "valid": range(11, 20)}}),
    "idle rank": (MOLECULES, EXACT | {"batch_size": 2, "split": {"train": range(3), "valid": range(11, 20)}}),
    "flag": (
        MOLECULES,
        EXACT | {"attack": "flag", "feature_eps": 0.0, "batch_size": 5, "split": {"train": range(11), "valid": [12]}},
    ),
    "nodes": (NODES, EXACT | {"model": "gcn", "lam": 0, "fanout": 200, "batch_size": 7}),
    # Its steps follow the gradient from a start without noise.
    "adversary": (MOLECULES, EXACT | {"attack": Halved, "batch_size": 4, "split": {"train": range(11), "valid": [12]}}),
    "defaults": (NODES, {"epochs": 100, "hidden": 7}),  # long enough for the race
}
DIRECTED = changed(NODES, edge_index=random_edges(200, 900, loops=True), edge_weight=torch.linspace(0.1, 2, 900))
EVALUATED = {name: (DIRECTED, {"model": name}) for name in MODELS} | {
    "sparse": (changed(DIRECTED, x=lambda x: (x > 2).double().to_sparse()), {"model": "gcn", "undirected": True}),
    "no features": (changed(NODES, x=None), {}),
    "inductive": (NODES, {"inductive": True, "batch_norm": True}),
}


def evaluates_exactly(data, settings):
    """Each rank computes a part of the rows, where the model allows that, and all get the model's own outputs."""
    run = prepare(data, None, Settings.of({"hidden": 7, "epochs": 1, "batch_size": 50, "progress": False} | settings))
    run.epoch(0)
    ids, model = torch.arange(199, 0, -3), run.model.eval()
    with mock.patch.object(type(model), "node_outputs", autospec=True, side_effect=type(model).node_outputs) as spy:
        actual = model.output(run.loader.outputs(model, ids, final=True))
    rows = sum(call.args[1].adjacency.graph.num_targets for call in spy.call_args_list)
    assert rows == 200 * (run.ranks.rank == 0) if model.rescales_edges else 70 < rows < 130
    assert_all_close([actual], [model(data.x, data.edge_index, data.edge_weight)[ids]], torch.float32)


def test_two_processes_make_the_update_of_one_on_the_joined_batch(tmp_path):
    environment = os.environ | {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [sys.executable, *launcher, __file__, tmp_path], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert sorted(path.name for path in tmp_path.glob("*.npz")) == sorted(f"{name} 0.npz" for name in CASES)
    for name, (data, settings) in CASES.items():
        first, second = (torch.load(tmp_path / f"{name} {rank}.pt") for rank in (0, 1))
        assert all(map(torch.equal, first.values(), second.values()))
        if name != "defaults":
            saved = graphadv.load(tmp_path / f"{name} 0.npz")
            assert_all_close(
                saved.model.state_dict().values(), train(data, **settings).model.state_dict().values(), torch.float32
            )


if __name__ == "__main__":
    for data, settings in EVALUATED.values():
        evaluates_exactly(data, settings)
    for name, (data, settings) in CASES.items():
        stem = f"{sys.argv[1]}/{name} {os.environ['RANK']}"
        result = train(data, checkpoint=f"{sys.argv[1]}/{name}.run", **settings)
        result.save(f"{stem}.npz")
        torch.save(result.model.state_dict(), f"{stem}.pt")
