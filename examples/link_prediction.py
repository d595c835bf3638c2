"""The adversary on a link predictor. It moves the edges that pass messages, and not the pairs that are scored.

Usage: link_prediction.py [ROOT [EPOCHS [SEEDS]]]. ROOT has Planetoid's Cora; without it, a graph is generated.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric import seed_everything
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GCN
from torch_geometric.transforms import RandomLinkSplit

import graphadv
from graphadv.data.synthetic import planted_graph

root, epochs, seeds = (*sys.argv[1:], *["", 100, 1][len(sys.argv) - 1 :])
data = Planetoid(root, "Cora")[0] if root else planted_graph(600, homophily=0.95).coalesce()


class Predictor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = GCN(data.num_features, 64, num_layers=2)

    def forward(self, x, edge_index, pairs):
        z = self.encoder(x, edge_index)
        return (z[pairs[0]] * z[pairs[1]]).sum(1)


@torch.no_grad()
def auc(model, part, extra):
    scores = model(part.x, torch.cat([part.edge_index, extra, extra.flip(0)], 1), part.edge_label_index)
    return (scores[part.edge_label == 1, None] > scores[part.edge_label == 0]).float().mean().item()


def run(lam, seed):
    seed_everything(seed)
    train, valid, test = RandomLinkSplit(0.05, 0.1, is_undirected=True, add_negative_train_samples=False)(data)
    extra, true = torch.randint(data.num_nodes, (2, data.num_edges // 2)), train.edge_label_index
    model, best = Predictor(), (-1,)
    adversary, optimizer = graphadv.Adversary(model, lam=lam, seed=seed), torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(int(epochs)):
        optimizer.zero_grad()
        pairs = torch.cat([true, torch.randint_like(true, data.num_nodes)], 1)
        labels = (torch.arange(pairs.shape[1]) < true.shape[1]).float()
        loss = F.binary_cross_entropy_with_logits(model(train.x, train.edge_index, pairs), labels)
        if lam and epoch >= int(epochs) // 4:
            loss = loss + adversary(train.x, train.edge_index, pairs)
        loss.backward()
        optimizer.step()
        if epoch >= int(epochs) // 2 and (epoch + 1) % 5 == 0:
            scores = auc(model, valid, extra[:, :0]), auc(model, test, extra[:, :0]), auc(model, test, extra)
            best = max(best, scores, key=lambda found: found[0])
    return best[1:]


for name, lam in (("plain", 0), ("adversarial", 1)):
    clean, noisy = np.mean([run(lam, seed) for seed in range(int(seeds))], 0)
    print(f"{name}: test ROC-AUC {clean:.3f}, and {noisy:.3f} with as many random edges as true ones")
