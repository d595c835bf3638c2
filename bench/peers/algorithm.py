"""Algorithm 1 in stock PyTorch, for any model that takes `(x, edge_index, edge_weight)`."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _encoded(model: Any, x: Tensor) -> Any:
    return model.encode(x) if hasattr(model, "encode") else x


class StockTrainer:
    """The recipe of `train_fast` on an undirected, unweighted graph without loops.

    Like ours, it reuses the validation pass as the next target and takes no parameter gradients in
    the inner loop. A model with `encode` has that part computed once for all passes of a mode.
    """

    def __init__(
        self,
        model: nn.Module,
        steps: int,
        eps: float,
        candidates: bool,
        lam: float = 1.0,
        temperature: float = 0.5,
        bf16: bool = False,
        lr: float = 0.01,
        weight_decay: float = 0.0,
        own_loss: float = 0.0,
        distil: float = 0.0,
        average: float = 0.0,
    ) -> None:
        self.model: Any = model
        self.steps, self.eps, self.candidates, self.lam = steps, eps, candidates, lam
        self.temperature, self.bf16 = temperature, bf16
        self.optimizer = torch.optim.Adam(model.parameters(), lr, weight_decay=weight_decay, fused=True)
        self.own_loss, self.distil, self.average = own_loss, distil, average
        self.teacher: Any = copy.deepcopy(model) if average else model
        self.clean: tuple[Any, Tensor] | None = None
        self.pairs: tuple[Tensor, Tensor, int] | None = None

    def mixed(self, x: Tensor) -> torch.autocast:
        return torch.autocast(x.device.type, torch.bfloat16, self.bf16)

    def predict(self, data: Any, *extra: Tensor) -> tuple[Any, Tensor]:
        self.teacher.eval()
        with torch.no_grad(), self.mixed(data.x):
            encoded = _encoded(self.teacher, data.x)
            return encoded, self.teacher(encoded, data.edge_index, None, *extra).float()

    def _pairs(self, edge_index: Tensor, nodes: int) -> tuple[Tensor, int]:
        """The undirected pair that each edge belongs to."""
        if self.pairs is None or self.pairs[0] is not edge_index:
            keys, pair = (edge_index.amin(0) * nodes + edge_index.amax(0)).unique(return_inverse=True)
            self.pairs = edge_index, pair, len(keys)
        return self.pairs[1:]

    def _draw(self, data: Any, count: int) -> Tensor:
        """Uniform pairs within each graph. The few that are edges already are not looked for."""
        first = torch.randint(len(data.x), (count,), device=data.x.device)
        if data.batch is None:
            return torch.stack([first, torch.randint_like(first, len(data.x))])
        start, size = data.ptr[data.batch[first]], data.ptr.diff()[data.batch[first]]
        return torch.stack([first, start + (torch.rand(count, device=first.device) * size).long()])

    def attack(self, data: Any, encoded: Any, target: Tensor, *extra: Tensor) -> tuple[Tensor, Tensor]:
        edge_index, (pair, count) = data.edge_index, self._pairs(data.edge_index, len(data.x))
        clean = data.x.new_ones(count, dtype=torch.float32)
        if self.candidates:
            drawn, ids = self._draw(data, count), torch.arange(count, 2 * count, device=pair.device)
            edge_index, pair = (torch.cat([edge_index, drawn, drawn.flip(0)], 1), torch.cat([pair, ids, ids]))
            clean = torch.cat([clean, torch.zeros_like(clean)])
        low, high = (clean - self.eps).clamp(min=0), (clean + self.eps).clamp(max=1)
        weight = (clean + torch.empty_like(clean).uniform_(-1, 1) * 0.1 * self.eps).clamp(low, high)
        self.teacher.eval().requires_grad_(False)
        for _ in range(self.steps):
            weight.requires_grad_()
            with self.mixed(data.x):
                out = self.teacher(encoded, edge_index, weight.index_select(0, pair), *extra)
            (grad,) = torch.autograd.grad(F.cross_entropy(out.float(), target), weight)
            weight = weight.detach().add_(grad.sign_(), alpha=self.eps * min(1.5 / self.steps, 1)).clamp_(low, high)
        self.teacher.requires_grad_(True)
        return edge_index, weight.index_select(0, pair)

    def update(self, data: Any, rows: Any, adversarial: bool, *extra: Tensor) -> None:
        if adversarial:
            encoded, logits = self.clean or self.predict(data, *extra)
            target = (logits / self.temperature).softmax(1)
            perturbed = self.attack(data, encoded, target, *extra)
        self.model.train()
        self.optimizer.zero_grad()
        with self.mixed(data.x):
            encoded = _encoded(self.model, data.x)
            loss = F.cross_entropy(self.model(encoded, data.edge_index, None, *extra)[rows].float(), data.y[rows])
            if self.own_loss:
                loss = loss.lerp(F.cross_entropy(encoded[1][rows], data.y[rows]), self.own_loss)
            if adversarial:
                distance = F.cross_entropy(self.model(encoded, *perturbed, *extra).float(), target)
                if self.distil:
                    distance = distance + self.distil * F.cross_entropy(encoded[1], target)
                loss = loss + self.lam * distance
        loss.backward()
        self.optimizer.step()
        if self.average:
            for kept, latest in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
                kept.data.lerp_(latest.data, 1 - self.average)

    def epoch(self, data: Any, adversarial: bool = True) -> float:
        """A full-batch update, then validation."""
        self.update(data, data.train_mask, adversarial and self.lam > 0)
        self.clean = self.predict(data)
        return float((self.clean[1].argmax(1) == data.y)[data.val_mask].float().mean())
