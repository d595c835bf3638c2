"""The adversary on a heterogeneous model: the classes of ACM's papers, from their authors and subjects.

Usage: heterogeneous.py [FOLDER [EPOCHS [SEEDS]]]. FOLDER has HeCo's ACM files; without it, a graph is generated.
"""

import sys
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

import graphadv
from graphadv.data.synthetic import planted_graph

folder, epochs, seeds = (*sys.argv[1:], *["", 100, 1][len(sys.argv) - 1 :])
if folder:
    x = torch.tensor(sp.load_npz(Path(folder, "p_feat.npz")).toarray(), dtype=torch.float32)
    y = torch.tensor(np.load(Path(folder, "labels.npy"))).long()
    train, valid, test = (np.load(Path(folder, f"{part}_60.npy")) for part in ("train", "val", "test"))
    links = {kind: torch.tensor(np.loadtxt(Path(folder, f"p{kind[0]}.txt"), int)).t() for kind in ("author", "subject")}
else:
    made = planted_graph(600, classes=3)
    x, y, train, valid, test = made.x, made.y, made.train_mask, made.val_mask, made.test_mask
    links = {"author": made.edge_index, "subject": torch.stack([torch.arange(600), torch.arange(600) % 20])}


def graph(extra):
    """With random links added, `extra` for each true one. Authors and subjects have the mean of their papers."""
    data = HeteroData(paper={"x": x})
    for kind, (paper, other) in links.items():
        count, new = int(other.max()) + 1, int(extra * len(paper))
        data[kind].x = x.new_zeros(count, x.shape[1]).index_reduce(0, other, x[paper], "mean", include_self=False)
        drawn = torch.stack([torch.randint(len(x), (new,)), torch.randint(count, (new,))])
        data["paper", "has", kind].edge_index = torch.cat([links[kind], drawn], 1)
    return ToUndirected()(data)


def run(lam, seed):
    torch.manual_seed(seed)
    clean, noisy = graph(0), graph(1)
    model = to_hetero(GraphSAGE((-1, -1), 32, num_layers=2, out_channels=3, dropout=0.5), clean.metadata())
    adversary = graphadv.Adversary(model, output=lambda out: out["paper"], lam=lam, seed=seed)
    optimizer, best = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4), (-1,)
    for epoch in range(int(epochs)):
        optimizer.zero_grad()
        loss = F.cross_entropy(model.train()(clean.x_dict, clean.edge_index_dict)["paper"][train], y[train])
        if lam and epoch >= int(epochs) // 4:
            loss = loss + adversary(clean.x_dict, clean.edge_index_dict)
        loss.backward()
        optimizer.step()
        if epoch >= int(epochs) // 2 and (epoch + 1) % 5 == 0:
            with torch.no_grad():
                right = [model.eval()(g.x_dict, g.edge_index_dict)["paper"].argmax(1) == y for g in (clean, noisy)]
            scores = right[0][valid], right[0][test], right[1][test]
            best = max(best, tuple(each.float().mean().item() for each in scores), key=lambda found: found[0])
    return best[1:]


for name, lam in (("plain", 0), ("adversarial", 1)):
    clean, noisy = np.mean([run(lam, seed) for seed in range(int(seeds))], 0)
    print(f"{name}: test accuracy {clean:.3f}, and {noisy:.3f} with as many random links as true ones")
