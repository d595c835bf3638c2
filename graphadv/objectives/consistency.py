"""The objective of Algorithm 1: predict the same on the clean and the perturbed graph."""

import torch
from torch import Tensor

from graphadv.adversary.inner import maximise, perturbed
from graphadv.batch import GraphBatch, View
from graphadv.nn.base import Prediction
from graphadv.objectives.base import Attack, Objective
from graphadv.registry import TASKS, part
from graphadv.tasks.base import Loss
from graphadv.torch_private import statistics_kept


class Consistency(Objective):
    def attack(self, graph: GraphBatch, task_loss: Loss, clean: Prediction | None = None) -> Attack:
        """G′ = argmax ℓ(F(G), F(G′))."""
        self.calls += 1
        view, out = clean or self.teacher.predict(graph)
        distance = self.distance(out, view)
        del clean, out  # the inner loop is the peak of a step's memory
        return Attack(maximise(self.teacher, view, distance, self.settings, self.key), distance)

    def loss(self, attack: Attack, graph: GraphBatch, task_loss: Loss, lam: float) -> Tensor:
        """ℓ(F(G), y) + λ · ℓ(F(G), F(G′))."""
        view = self.model.encoded(graph.view())
        out = self.model.run(view)
        return self.model.task_loss(task_loss, out, view).add(self.consistency(attack, view, out), alpha=lam)

    def consistency(self, attack: Attack, view: View, out: Tensor | None = None) -> Tensor:
        """ℓ(F(G), F(G′)) in training mode. `out` is F(G), if the caller has it."""
        (parts, distance), attached = attack, self.settings.attached
        with statistics_kept(self.model) as batch_norm:
            # Running statistics lag behind the batch's, and a target made with them would drift.
            if attached or batch_norm:
                with torch.set_grad_enabled(attached and torch.is_grad_enabled()):
                    out = self.model.run(view) if out is None else out
                distance = self.distance(out if attached else out.detach(), view)
            return self.model.consistency_loss(distance, self.model.run(perturbed(view, parts)), view)

    def distance(self, clean: Tensor, view: View) -> Loss:
        task = part(TASKS[self.settings.task or "multiclass"])
        return task.distance(clean, self.settings, view.adjacency.graph.backend)
