"""Algorithm 1 in a hand-written training loop. The three new lines are marked."""

import torch
import torch.nn.functional as F
from torch_geometric.nn import GCN

import graphadv  # 1
from graphadv.data.synthetic import planted_graph

data = planted_graph()
model = GCN(data.num_features, 64, num_layers=2, out_channels=5, dropout=0.5)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
adversary = graphadv.Adversary(model, eps=0.5)  # 2

for epoch in range(100):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)
    loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
    if epoch >= 25:
        loss = loss + adversary(data.x, data.edge_index)  # 3
    loss.backward()
    optimizer.step()

print(graphadv.evaluate(model, data, attacks=["dice"]))
