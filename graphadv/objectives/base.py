"""What the trainer needs from an objective."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from graphadv.adversary.inner import Perturbation
from graphadv.batch import GraphBatch
from graphadv.nn.base import Model, Prediction
from graphadv.settings import AdversarySettings
from graphadv.tasks.base import Loss
from graphadv_kernels.runtime.noise import noise_key

if TYPE_CHECKING:
    from graphadv.training.scoring import Scorer


class Attack(NamedTuple):
    """The worst perturbation found, and the loss that it was found for."""

    parts: list[Perturbation]
    loss: Loss


class Objective:
    """`teacher` is the model itself, or the running average of its weights."""

    activations = 0  # values that it holds for each node, in units of the model's width

    def __init__(self, model: Model, teacher: Model, settings: AdversarySettings) -> None:
        self.model, self.teacher, self.settings = model, teacher, settings
        self.calls = 0  # with the seed, it fixes the noise

    @property
    def key(self) -> int:
        return noise_key(self.settings.seed, self.calls)

    def attack(self, graph: GraphBatch, task_loss: Loss, clean: Prediction | None = None) -> Attack:
        """Find G′. `clean` is the teacher's prediction, if that has been made already."""
        raise NotImplementedError

    def loss(self, attack: Attack, graph: GraphBatch, task_loss: Loss, lam: float) -> Tensor:
        """What the optimiser minimises, given G′."""
        raise NotImplementedError

    def finish(self, scorer: "Scorer") -> None:
        """Whatever is left to fit after the last epoch."""
