"""Our default models on PyG's layers, and Algorithm 1 on a dense matrix."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.utils import degree, scatter, to_dense_adj

from graphadv.nn.builtin import Config


class StockDefault(nn.Module):
    """GPR, with a copy of a built-in one's weights. Its prior is computed only once."""

    def __init__(self, ours: Any, x: Tensor, edge_index: Tensor) -> None:
        super().__init__()
        self.config, self.layers = ours.config, copy.deepcopy(ours.layers)
        self.hop_weights, self.hop = copy.deepcopy(ours.hop_weights), pyg.SimpleConv()
        self.x = ours.standardiser(x).to_dense()
        count = degree(edge_index[1], len(x))[:, None] + 1
        around = (self.hop(count.log(), edge_index) + count.log()) / count
        sizes = [count.log(), around, (x.abs() @ ours.feature_scale[:, None]).log1p(), torch.ones_like(count)]
        self.prior = torch.cat(sizes, 1) @ ours.prior.weight

    def encode(self, _: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        x = F.dropout(self.x, config.dropout, self.training and config.input_dropout)
        own = self.layers[1](F.dropout(self.layers[0](x).relu(), config.dropout, self.training))
        size = own.new_full((len(x), 1), config.vote_size * (2 + 2 * math.log(own.shape[1])))
        return own.softmax(1) * F.dropout(size, config.dropout * config.vote_dropout, self.training), own

    def forward(self, encoded: tuple[Tensor, Tensor], edge_index: Tensor, weight: Tensor | None = None) -> Tensor:
        h = encoded[0]
        weight = h.new_ones(edge_index.shape[1]) if weight is None else weight
        own = 1 / (scatter(weight, edge_index[1], dim_size=len(h)) + 1)
        weight, out = weight * own.index_select(0, edge_index[1]), self.prior + h * self.hop_weights[0]
        for share in self.hop_weights[1:]:
            h = self.hop(h, edge_index, weight) + own[:, None] * h
            out = out + share * h
        return out


class StockGIN(nn.Module):
    """PyG's GINConv takes no weights, so each layer is a weighted SimpleConv and then its MLP."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.hop = config.hidden, pyg.SimpleConv(combine_root="sum")
        self.mlps = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, hidden),
                nn.ReLU(True),
                nn.Linear(hidden, hidden),
                nn.BatchNorm1d(hidden),
                nn.ReLU(True),
            )
            for width in [config.features, *[hidden] * (config.layers - 1)]
        )
        self.head = nn.Sequential(nn.Linear(2 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, config.outputs))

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
