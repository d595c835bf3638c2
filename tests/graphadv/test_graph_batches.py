import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Batch, Data

from graphadv.settings import Settings
from graphadv.train import prepare
from tests.helpers import assert_close, random_edges


class Counting(torch.nn.Module):
    """It sees each repeat of an edge."""

    def __init__(self):
        super().__init__()
        self.conv = pyg.GINEConv(torch.nn.Linear(7, 2), edge_dim=3)

    def forward(self, x, edge_index, edge_attr, batch):
        return pyg.global_add_pool(self.conv(x, edge_index, edge_attr), batch)


def graphs(kind):
    for seed in range(12):
        nodes = 1 + seed % 6
        edges = random_edges(nodes, 2 * (nodes - 1), seed, loops=True)
        edges = edges if "repeats" in kind else edges.unique(dim=1).flip(1)
        yield Data(
            x=None if "featureless" in kind else torch.randn(nodes, 7),
            edge_index=edges,
            edge_weight=torch.rand(edges.shape[1]) if "weights" in kind else None,
            edge_attr=torch.randn(edges.shape[1], 3) if "attr" in kind else None,
            y=torch.tensor([seed % 2]),
            num_nodes=nodes,
        )


@pytest.mark.parametrize(
    "kind",
    ["plain", "weights attr", "repeats weights", "repeats attr", "repeats attr own", "featureless repeats undirected"],
)
def test_a_batch_cut_from_sorted_graphs_gives_what_the_callers_own_batch_does(kind):
    data, model = list(graphs(kind)), Counting() if "own" in kind else "gin"
    settings = Settings(model=model, hidden=7, batch_size=5, undirected="undirected" in kind, lam=0, device="cpu")
    run = prepare(data, {"train": range(10), "valid": [10, 11]}, settings)
    for step in run.loader.steps(torch.Generator()):
        given, graph = Batch.from_data_list([data[i] for i in step.ids]), step.graph.adjacency.graph
        named = {"edge_attr": given.edge_attr, "batch": given.batch}
        expected = run.model.eval()(given.x, given.edge_index, given.edge_weight, **named)
        assert_close(run.model.predict(step.graph).output, expected, torch.float32)
        assert torch.equal(torch.stack(graph.outgoing.ends()).flip(0), graph.edge_index())
