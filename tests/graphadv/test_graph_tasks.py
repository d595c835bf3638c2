import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

from tests.helpers import assert_close, changed, random_edges, train

SPLIT = {"train": torch.arange(90), "valid": torch.arange(90, 120), "test": torch.arange(120, 150)}


def molecule(index):
    """Its label says whether bonds of type 1 outnumber those of type 0. Atoms say nothing."""
    generator = torch.Generator().manual_seed(index)
    nodes, label = 5 + index % 7, index % 2
    half = random_edges(nodes, 2 * nodes, index)
    bonds = (torch.rand(half.shape[1], 1, generator=generator) < 0.1 + 0.8 * label).long()
    return Data(
        x=torch.randint(4, (nodes, 2), generator=generator),
        edge_index=torch.cat([half, half.flip(0)], 1),
        edge_attr=bonds.repeat(2, 1),
        y=torch.tensor([label]),
    )


GRAPHS = [molecule(index) for index in range(150)]


def fit(graphs, **settings):
    return train(
        graphs, **({"split": SPLIT, "hidden": 7, "layers": 2, "batch_size": 16, "lr": 0.02, "epochs": 10} | settings)
    )


def predict(result, graphs):
    batch = Batch.from_data_list(graphs)
    return result.model(batch.x, batch.edge_index, batch=batch.batch, edge_attr=batch.edge_attr)


@pytest.mark.parametrize(
    "settings",
    [{}, {"model": "gcn", "perturb": "both"}, {"attack": "flag"}, {"candidates": "all"}, {"attack": "gumbel"}],
    ids=str,
)
def test_bond_features_are_learned(settings):
    result = fit(GRAPHS, **settings)
    right = predict(result, GRAPHS[120:]).argmax(1) == torch.arange(30) % 2
    assert result.metrics["test"] == pytest.approx(right.double().mean().item())
    assert result.metrics["test"] > 0.85
    alone = result.model(GRAPHS[3].x, GRAPHS[3].edge_index, edge_attr=GRAPHS[3].edge_attr)
    assert_close(alone[0], predict(result, GRAPHS[:9])[3], torch.float32)


def test_loaders_give_the_same_run_as_a_data_set():
    loaders = {part: DataLoader([GRAPHS[i] for i in ids], 5, shuffle=True) for part, ids in SPLIT.items()}
    assert fit(loaders, split=None, epochs=2).history == fit(GRAPHS, epochs=2).history


def test_fast_and_reference_paths_agree(fused):
    graphs = [changed(graph, x=torch.Tensor.double) for graph in GRAPHS]
    runs = [fit(graphs, epochs=1, batch_size=45, backend=b, device=fused.device) for b in (fused.backend, "reference")]
    assert runs[0].history[0] == pytest.approx(runs[1].history[0], rel=1e-9)


def test_multi_task_labels_with_gaps():
    def labels(index):
        return torch.tensor([[index % 2, torch.nan if index % 3 else 1 - index % 2, torch.nan]])

    result = fit([changed(graph, y=labels(index)) for index, graph in enumerate(GRAPHS)])
    assert (result.metric, predict(result, GRAPHS).shape) == ("rocauc", (150, 3))
    assert result.metrics["test"] > 0.9


def test_regression_without_features():
    sizes = torch.tensor([graph.num_edges / 3 for graph in GRAPHS])
    graphs = [Data(edge_index=g.edge_index, num_nodes=g.num_nodes, y=y) for g, y in zip(GRAPHS, sizes, strict=True)]
    result = fit(graphs, epochs=25)
    assert result.metric == "rmse"
    assert result.metrics["test"] < 0.5 * sizes.std()


def test_own_model_with_one_logit():
    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.atoms, self.conv = torch.nn.Embedding(4, 7), pyg.GATConv(7, 1, edge_dim=1)

        def forward(self, x, edge_index, edge_attr, batch):
            out = self.conv(self.atoms(x).sum(1), edge_index, edge_attr.float())
            return pyg.global_mean_pool(out, batch)

    result = fit(GRAPHS, model=Pooled(), metric="rocauc", epochs=2)
    assert predict(result, GRAPHS).shape == (150, 1)
    logits = predict(result, GRAPHS[120:])[:, 0]
    wins = (logits[1::2, None] - logits[::2]).sign().add(1).mean() / 2
    assert result.metrics["test"] == pytest.approx(wins.item())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": lambda e: e + 1}, "edge_index of graph 7 has id 5"),
        ({"x": None, "num_nodes": 5}, "x is missing in graph 7"),
        ({"x": lambda x: x[:, :1]}, "x must have the same width"),
    ],
)
def test_a_bad_graph_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        fit([*GRAPHS[:7], changed(GRAPHS[7], **change), *GRAPHS[8:]])
