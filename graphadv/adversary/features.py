"""A perturbation of the node features, moved by the same step kernel as the edges."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graphadv.adversary.edges import START, step_fraction
from graphadv.batch import GraphBatch, View
from graphadv.nn.base import Model
from graphadv.settings import AdversarySettings
from graphadv_kernels import sign_step_
from graphadv_kernels.runtime.backends import sum_dtype
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.noise import noise_key

_RELATIVE_EPS = 0.02  # of the features' root mean square


class FeatureShift:
    """Within ±ε of the features. For FLAG, ε is the start's size and the step, with no bound."""

    def __init__(self, model: Model, graph: GraphBatch, settings: AdversarySettings, key: int) -> None:
        with torch.no_grad():
            x, backend = model.embed(graph.x), graph.adjacency.graph.backend
        if not x.dtype.is_floating_point:
            raise ValueError(f"x is {x.dtype}, which cannot be perturbed; use perturb='structure' or a built-in model")
        x, flag, self.backend = (x.detach() if isinstance(x, Tensor) else x, settings.attack == "flag", backend)
        values = x if isinstance(x, Tensor) else x.values
        eps, self.units = settings.feature_eps, None
        if eps is None and (scale := model.feature_scale) is not None:
            eps, self.units = _RELATIVE_EPS, scale.reciprocal().nan_to_num(posinf=0)
        elif eps is None:
            norm = torch.linalg.vector_norm(values, dtype=sum_dtype(x.dtype))
            eps, self.units = _RELATIVE_EPS, norm / max(math.prod(x.shape), 1) ** 0.5
        self.step: float
        self.eps: float
        self.step, self.eps = (
            (eps, math.inf)
            if flag
            else (step_fraction(settings, graph.coalesced.eps if graph.coalesced else 0) * eps, eps)
        )
        generator = torch.Generator(values.device).manual_seed(noise_key(key, 1))
        self.shift = empty(x.shape, values, sum_dtype(x.dtype)).uniform_(-1, 1, generator=generator)
        if settings.attack == "noise":
            self.shift.sign_()
        self.shift *= eps if settings.attack in ("noise", "flag") else START * eps
        self.center = self.shift if flag else empty(x.shape, self.shift).zero_()

    def leaves(self) -> list[Tensor]:
        return [self.shift]

    def ascend(self, grads: Sequence[Tensor | None]) -> None:
        if grads[0] is not None:
            sign_step_(self.shift, grads[0], self.center, self.step, self.eps, -math.inf, backend=self.backend)

    def apply(self, view: View) -> View:
        return replace(view, shift=self.shift if self.units is None else self.shift * self.units, encoded=None)
