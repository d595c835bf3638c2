"""A trained model leaves the library as an exported, traced or ONNX file. PyG's explainers explain its edges."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Batch
from torch_geometric.explain import Explainer, GNNExplainer

from graphadv.data.synthetic import planted_graph
from tests.graphadv.test_graph_tasks import GRAPHS, fit
from tests.helpers import assert_close, changed, run_python, train

DATA, LATER = planted_graph(100, features=7, classes=3), planted_graph(70, features=7, classes=3, seed=1)
HALF = LATER.edge_index[:, : LATER.num_edges * 2 // 3]  # with repeats, and with some pairs in one direction only
RUNS = {
    "default": {},
    "undirected": {"undirected": True},
    **{name: {"model": name} for name in ("gated", "residual", "gcn", "sage", "gin", "gat")},
    "own": {"model": pyg.GraphSAGE(7, 7, 2, 3)},
}
pytestmark = pytest.mark.filterwarnings("ignore")


def exported(model, **inputs):
    shapes = {name: {int(name == "edge_index"): torch.export.Dim.DYNAMIC} for name in inputs}
    return torch.export.export(model, (), inputs, dynamic_shapes=shapes)


def test_a_recorded_model_runs_on_another_graph_without_the_library(tmp_path):
    for name, settings in RUNS.items():
        model = train(DATA, epochs=2, hidden=7, **settings).model
        torch.jit.trace(model, (DATA.x, DATA.edge_index)).save(tmp_path / f"{name}.pt")
        torch.export.save(exported(model, x=DATA.x, edge_index=DATA.edge_index), tmp_path / f"{name}.pt2")
        torch.save((LATER.x, HALF, model(LATER.x, HALF)), tmp_path / f"{name}.io")
    code = """
        import sys, torch
        sys.modules.update(graphadv=None, graphadv_kernels=None)
        for name in sys.argv[2:]:
            x, edges, expected = torch.load(f"{sys.argv[1]}/{name}.io")
            traced, program = torch.jit.load(f"{sys.argv[1]}/{name}.pt"), torch.export.load(f"{sys.argv[1]}/{name}.pt2")
            outputs = traced(x, edges), program.module()(x=x, edge_index=edges)
            print(all(torch.allclose(out, expected, atol=1e-4) for out in outputs))
        """
    assert dict(zip(RUNS, run_python(code, tmp_path, *RUNS).split(), strict=True)) == dict.fromkeys(RUNS, "True")


@pytest.fixture(params=["export", "trace"])
def recorded(request):
    if request.param == "trace":
        return lambda model, **inputs: torch.jit.trace(model, example_kwarg_inputs=inputs)
    return lambda model, **inputs: exported(model, **inputs).module()


def test_a_recorded_model_runs_on_a_far_larger_graph(recorded):
    model, x = train(DATA, epochs=2, hidden=7).model, torch.randn(200_000, 7)
    program = recorded(model, x=DATA.x, edge_index=DATA.edge_index)
    assert_close(program(x=x, edge_index=HALF), model(x, HALF), torch.float32)


def test_a_recorded_model_follows_the_weights(recorded):
    data = DATA.clone().update({"edge_weight": torch.rand(DATA.num_edges)})
    model = train(data, epochs=2, hidden=7).model
    program = recorded(model, x=data.x, edge_index=data.edge_index, edge_weight=data.edge_weight)
    other = {"x": LATER.x, "edge_index": HALF, "edge_weight": torch.rand(HALF.shape[1])}
    assert_close(program(**other), model(**other), torch.float32)


def test_a_model_of_graphs_is_recorded(recorded):
    model = fit(GRAPHS, epochs=1).model
    one, other = (
        {name: batch[name] for name in ("x", "edge_index", "edge_attr", "batch")}
        for batch in map(Batch.from_data_list, (GRAPHS[:3], GRAPHS[3:9]))
    )
    assert_close(recorded(model, **one)(**other), model(**other), torch.float32)


def test_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, size = train(DATA, epochs=2, hidden=7, undirected=True).model, torch.export.Dim.DYNAMIC
    torch.onnx.export(model, (DATA.x, DATA.edge_index), tmp_path / "m.onnx", dynamic_shapes=({0: size}, {1: size}))
    (out,) = runtime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": LATER.x.numpy(), "edge_index": HALF.numpy()})
    assert_close(torch.from_numpy(out), model(LATER.x, HALF), torch.float32)


@pytest.mark.parametrize("name", ["default", "undirected", "own"])
def test_an_explainer_finds_the_edges_that_matter(name):
    data = changed(
        DATA, edge_index=lambda edges: torch.cat([edges[:, (edges != 3).all(0)], torch.tensor([[5], [3]])], 1)
    )
    model = train(data, epochs=4, hidden=7, **RUNS[name]).model
    before, kind = model(data.x, data.edge_index), {"mode": "regression", "task_level": "node"}
    explainer = Explainer(model, GNNExplainer(epochs=3), "model", kind, edge_mask_type="object")
    assert explainer(data.x, data.edge_index, index=3).edge_mask[-1] > 0
    cut = explainer.get_masked_prediction(data.x, data.edge_index, edge_mask=(data.edge_index[1] != 3).float())
    if name != "own":  # a stock mean still counts a masked edge
        assert_close(cut, model(data.x, data.edge_index[:, :-1]), torch.float32)
    assert not torch.allclose(cut[3], before[3])
    assert torch.equal(model(data.x, data.edge_index), before)
