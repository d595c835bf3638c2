"""One line moves a stock PyG model onto the kernels. Its outputs and checkpoints stay the same."""

import torch
from torch_geometric.nn import GraphSAGE

import graphadv
from graphadv.data.synthetic import planted_graph

data = planted_graph()
model = GraphSAGE(data.num_features, 64, num_layers=2, out_channels=5)
before = model(data.x, data.edge_index)

model = graphadv.accelerate(model)

torch.testing.assert_close(model(data.x, data.edge_index), before)
print("same output on the kernels")
