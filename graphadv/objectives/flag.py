"""FLAG (Kong et al., 2020): steps on the features, up the task's own loss."""

import torch
from torch import Tensor

from graphadv.adversary.features import FeatureShift
from graphadv.adversary.inner import perturbed
from graphadv.batch import GraphBatch
from graphadv.nn.base import Prediction
from graphadv.objectives.base import Attack, Objective
from graphadv.tasks.base import Loss


class Flag(Objective):
    """The mean of the task's loss over K shifts. `attack` adds all but the last to the parameters' gradients."""

    def attack(self, graph: GraphBatch, task_loss: Loss, clean: Prediction | None = None) -> Attack:
        self.calls += 1
        shift, steps = FeatureShift(self.model, graph, self.settings, self.key), self.settings.inner_steps
        earlier = torch.zeros(())
        for _ in range(steps - 1):
            shift.shift.requires_grad_().grad = None
            loss = self.model.supervised(task_loss, shift.apply(graph.view())) / steps
            loss.backward()
            shift.ascend([shift.shift.grad])
            earlier = earlier + loss.detach()
        shift.shift.requires_grad_(False)
        return Attack([shift], lambda last: earlier + last / steps)

    def loss(self, attack: Attack, graph: GraphBatch, task_loss: Loss, lam: float) -> Tensor:
        return attack.loss(self.model.supervised(task_loss, perturbed(graph.view(), attack.parts)))
