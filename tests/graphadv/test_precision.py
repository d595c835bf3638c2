"""bf16 on a CPU that has no instructions for it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.data import Batch, Data

from tests.test_on_a_pretend_gpu import DATA, GRAPHS, RUNS, train

BUILT_IN = [name for name, (_, settings) in RUNS.items() if isinstance(settings.get("model", ""), str)]


class SlowProducts(TorchDispatchMode):
    """Notes the shapes of products in bf16."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
            self.found += [(operator, t.shape) for t in args[:3] if getattr(t, "dtype", None) == torch.bfloat16]
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_models_take_their_products_in_fp32(name, monkeypatch):
    monkeypatch.setattr("graphadv_kernels.runtime.matmul._NATIVE_BF16", False)
    data, settings = RUNS[name]
    with SlowProducts() as products:
        train(data, **settings | {"precision": "bf16", "device": "cpu"})
    assert products.found == []


def test_final_scores_of_graphs_are_taken_in_full_precision():
    graphs = [Data(graph.x, graph.edge_index, y=graph.x[:1, 0]) for graph in GRAPHS]
    result = train(graphs, precision="bf16", device="cpu")
    batch = Batch.from_data_list([graphs[at] for at in result.split["test"]])
    error = result.model(batch.x, batch.edge_index, batch=batch.batch)[:, 0] - batch.y
    assert result.metrics["test"] == pytest.approx(error.square().mean().sqrt().item(), rel=1e-5)


@pytest.mark.parametrize(("backend", "expected"), [("auto", "bf16"), ("reference", "full")])
def test_only_our_kernels_pick_bf16(backend, expected, monkeypatch):
    monkeypatch.setattr("graphadv.presets._BF16_FROM", 0)
    assert train(DATA, backend=backend, device="cpu").settings["precision"] == expected
