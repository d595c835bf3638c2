"""`Adversary` on models with arguments of their own: heterogeneous ones, link predictors and others."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Batch, HeteroData
from torch_geometric.transforms import ToUndirected
from torch_geometric.utils import coalesce, to_dense_adj

import graphadv
from graphadv.adversary.inner import perturbed
from graphadv.data.synthetic import planted_graph
from tests.helpers import assert_all_close, assert_close

DATA = planted_graph(40, features=7, classes=3).coalesce()
pytestmark = pytest.mark.filterwarnings("error::graphadv.swap.base.NotAccelerated")


def shop(users=30, items=12, seed=0):
    generator, data = torch.Generator().manual_seed(seed), HeteroData()
    data["user"].x, data["item"].x = (torch.randn(n, 7, generator=generator) for n in (users, items))
    data["user", "buys", "item"].edge_index = (torch.rand(users, items, generator=generator) < 0.2).nonzero().t()
    data["user", "knows", "user"].edge_index = coalesce(planted_graph(users, seed=seed).edge_index)
    return ToUndirected()(data)


SHOP = shop()


class TakesData(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.HeteroConv({kind: pyg.GraphConv(7, 3) for kind in SHOP.edge_types})

    def forward(self, data):
        return self.conv(data.x_dict, data.edge_index_dict)


def handed(adversary, *args):
    """Each edge type's perturbed matrix, sources by targets, by the id of its tensor."""
    objective, call, clean = adversary._prepare(args, {})
    view = perturbed(call.view(), objective.attack(call, None, clean).parts)
    handovers = [h for relation, v in zip(call.relations, view.perturbed, strict=True) for h in relation.handovers(v)]
    return {id(h.edge_index): h.adjacency.aggregate(torch.eye(h.adjacency.graph.num_sources)).t() for h in handovers}


@pytest.mark.parametrize("attack", ["sign", "noise", "gumbel"])
def test_candidates_stay_within_an_edge_type_and_a_graph(attack):
    batch = Batch.from_data_list([SHOP, shop(20, 9, seed=1)])
    found = handed(graphadv.Adversary(TakesData(), eps=0.3, attack=attack), batch)
    matrices = {kind[1]: found[id(batch[kind].edge_index)] for kind in batch.edge_types}
    for source, name, target in batch.edge_types:
        shape = batch[source].num_nodes, batch[target].num_nodes
        clean = to_dense_adj(batch[source, name, target].edge_index, max_num_nodes=50)[0, : shape[0], : shape[1]]
        change = matrices[name] - clean
        assert change.abs().max() == pytest.approx(1 if attack == "gumbel" else 0.3)
        assert change[clean == 0].any() and matrices[name].max() <= 1
        assert not change[batch[source].batch[:, None] != batch[target].batch].any()
    assert torch.equal(matrices["buys"], matrices["rev_buys"].t())


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.to_hetero(pyg.GraphSAGE((-1, -1), 7, 2, 3), SHOP.metadata()),
        lambda: pyg.to_hetero(pyg.GAT((-1, -1), 7, 2, 3, add_self_loops=False), SHOP.metadata()),
        lambda: pyg.HeteroConv({kind: pyg.SAGEConv(7, 3) for kind in SHOP.edge_types}),
    ],
)
def test_heterogeneous_models(make):
    model, inputs = make(), (SHOP.x_dict, SHOP.edge_index_dict)

    def loss(**settings):
        return graphadv.Adversary(model, temperature=1, **settings)(*inputs)

    assert loss(eps=0).abs() < 1e-6
    assert loss(steps=3) > loss(attack="noise") > 1e-4
    assert loss(eps=0, perturb="both") > 1e-6
    expected = F.cross_entropy(model(*inputs)["user"], torch.arange(30) % 3) + loss()
    found = graphadv.Adversary(model, temperature=1).backward(
        lambda out: F.cross_entropy(out["user"], torch.arange(30) % 3), *inputs
    )
    assert_close(found, expected, torch.float32)


class Links(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GCNConv(7, 4)

    def forward(self, x, edge_index, pairs, strength=None):
        z = self.conv(x, edge_index, strength)
        return (z[pairs[0]] * z[pairs[1]]).sum(1), z


def test_a_link_predictor_equals_the_same_model_with_its_pairs_built_in():
    class Fixed(nn.Module):
        def forward(self, x, edge_index, edge_weight=None):
            return self.links(x, edge_index, pairs, edge_weight)[0]

    pairs, fixed, weight = torch.randint(40, (2, 25)), Fixed(), torch.rand(DATA.num_edges) + 0.5
    fixed.links, settings = Links(), {"candidates": 0, "steps": 6, "step_size": 0.5, "eps": 0.2}
    general = graphadv.Adversary(fixed.links, output=lambda out: out[0], **settings)
    assert list(handed(general, DATA.x, DATA.edge_index, pairs)) == [id(DATA.edge_index)]
    losses = (
        general(DATA.x, DATA.edge_index, pairs, weight),
        graphadv.Adversary(fixed, **settings)(DATA.x, DATA.edge_index, weight),
    )
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.02)  # the random starts differ
    with pytest.raises(ValueError, match=r"widths \[1, 4\].*output="):
        graphadv.Adversary(Links())(DATA.x, DATA.edge_index, pairs)


def test_arguments_are_known_by_the_models_own_names():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.GCNConv(7, 3)

        def forward(self, x, edge_index, batch):
            return pyg.global_mean_pool(self.conv(x, edge_index), batch)

    model, batch = Pooled(), Batch.from_data_list([DATA, DATA])
    by_place = graphadv.Adversary(model)(batch.x, batch.edge_index, batch.batch)
    assert_all_close([by_place], [graphadv.Adversary(model)(batch.x, batch.edge_index, batch=batch.batch)])


def test_a_model_without_features():
    model = pyg.LightGCN(40, 4, 2)
    adversary = graphadv.Adversary(model, temperature=1)
    adversary(DATA.edge_index, torch.randint(40, (2, 25))).backward()
    assert model.embedding.weight.grad.any()
