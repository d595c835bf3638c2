"""Our default models on PyG's layers, and Algorithm 1 on a dense matrix."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.utils import scatter, to_dense_adj

from graphadv.models import Blueprint


class StockDefault(nn.Module):
    """The gated GPR, with a copy of a built-in one's weights. Its sketch is computed only once."""

    def __init__(self, ours: Any) -> None:
        super().__init__()
        self.plan, self.layers, self.gate = (ours.plan, copy.deepcopy(ours.layers), copy.deepcopy(ours.gate))
        self.hop_weights, self.hop = copy.deepcopy(ours.hop_weights), pyg.SimpleConv()
        self.sketch: Tensor | None = None
        self.clean: Tensor | None = None

    def encode(self, x: Tensor) -> Tensor:
        if self.sketch is None:
            self.sketch = F.normalize(x @ self.gate.directions.t(), dim=1)
        x = F.dropout(x, self.plan.dropout, self.training and self.plan.input_dropout)
        h = self.layers[1](F.dropout(self.layers[0](x).relu(), self.plan.dropout, self.training))
        return h.softmax(1) * (2 + 2 * math.log(h.shape[1]))

    def forward(self, h: Tensor, edge_index: Tensor, weight: Tensor | None = None) -> Tensor:
        assert self.sketch is not None
        if self.clean is None:
            self.clean = torch.linalg.vecdot(*(self.sketch.index_select(0, end) for end in edge_index))
        gate = self.gate.strength(self.clean)
        if weight is not None:  # the candidates follow the edges
            gate = torch.cat([gate, self.gate.strength(0.8).expand(len(weight) - len(gate))]).detach() * weight
        own = 1 / (scatter(gate, edge_index[1], dim_size=len(h)) + 1)
        gate, out = gate * own.index_select(0, edge_index[1]), h * self.hop_weights[0]
        for share in self.hop_weights[1:]:
            h = self.hop(h, edge_index, gate) + own[:, None] * h
            out = out + share * h
        return out


class StockGIN(nn.Module):
    """PyG's GINConv takes no weights, so each layer is a weighted SimpleConv and then its MLP."""

    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        hidden, self.hop = plan.hidden, pyg.SimpleConv(combine_root="sum")
        self.mlps = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, hidden),
                nn.ReLU(True),
                nn.Linear(hidden, hidden),
                nn.BatchNorm1d(hidden),
                nn.ReLU(True),
            )
            for width in [plan.features, *[hidden] * (plan.layers - 1)]
        )
        self.head = nn.Sequential(nn.Linear(2 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, plan.outputs))

    def forward(self, x: Tensor, edge_index: Tensor, weight: Tensor | None, batch: Tensor) -> Tensor:
        for mlp in self.mlps:
            x = mlp(self.hop(x, edge_index, weight))
        total = pyg.global_add_pool(x, batch)
        return self.head(torch.cat([total / batch.bincount()[:, None], total / 32], dim=1))


class DenseTrainer:
    """A two-layer GCN with a weight on every pair. It never forms the normalised n × n matrix."""

    def __init__(self, data: Any, hidden: int, steps: int, eps: float) -> None:
        self.data, self.steps, nodes = data, steps, data.num_nodes
        self.first, self.second = (
            nn.Linear(a, b, device=data.x.device)
            for a, b in ((data.num_features, hidden), (hidden, int(data.y.max()) + 1))
        )
        self.optimizer = torch.optim.Adam([*self.first.parameters(), *self.second.parameters()], 0.01)
        self.clean = to_dense_adj(data.edge_index, max_num_nodes=nodes)[0]
        self.eps = torch.where(self.clean > 0, eps, eps * data.num_edges / nodes**2).fill_diagonal_(0)
        self.low, self.high = ((self.clean - self.eps).clamp(min=0), (self.clean + self.eps).clamp(max=1))

    def _model(self, h: Tensor, adjacency: Tensor, dropout: float) -> Tensor:
        scale = (adjacency.sum(1, keepdim=True) + 1).rsqrt()

        def hop(x: Tensor) -> Tensor:
            return scale * torch.addmm(scale * x, adjacency, scale * x)

        h = F.dropout((hop(h) + self.first.bias).relu(), dropout)
        return hop(F.linear(h, self.second.weight)) + self.second.bias

    def epoch(self) -> None:
        data = self.data
        with torch.no_grad():  # also the validation pass
            h = F.linear(data.x, self.first.weight)
            target = (2 * self._model(h, self.clean, 0)).softmax(1)
        noise = torch.empty_like(self.clean).uniform_(-0.1, 0.1).triu_()
        weight = torch.addcmul(self.clean, noise + noise.t(), self.eps).clamp_(self.low, self.high)
        for _ in range(self.steps):
            (grad,) = torch.autograd.grad(F.cross_entropy(self._model(h, weight.requires_grad_(), 0), target), weight)
            weight = weight.detach().addcmul_((grad + grad.t()).sign_(), self.eps, value=1.5 / self.steps)
            weight.clamp_(self.low, self.high)
        self.optimizer.zero_grad()
        h = F.linear(F.dropout(data.x, 0.5), self.first.weight)
        loss = F.cross_entropy(self._model(h, self.clean, 0.5)[data.train_mask], data.y[data.train_mask])
        (loss + F.cross_entropy(self._model(h, weight, 0.5), target)).backward()
        self.optimizer.step()
