"""A running average of a model's parameters: what is validated, attacked and returned."""

from torch.optim.swa_utils import get_ema_multi_avg_fn

from graphadv.nn.base import Model
from graphadv.torch_private import twin

_RAMP = 5  # at first the average spans the last fifth of the updates, so the untrained start fades fast


class Average:
    """With `decay` 0 the model is its own average. Torch's `AveragedModel` would wait for a GPU at each update."""

    def __init__(self, model: Model, decay: float) -> None:
        self.model = twin(model, own_parameters=True) if decay else model
        self.latest, self.values = (
            [p for p in m.parameters() if p.requires_grad and decay] for m in (model, self.model)
        )
        self.decay, self.updates = decay, 0

    def update(self) -> None:
        if self.decay:
            get_ema_multi_avg_fn(min(self.decay, self.updates / (_RAMP + self.updates)))(self.values, self.latest, None)
        self.updates += 1
