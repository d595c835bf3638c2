"""The inner loop of Algorithm 1."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from graphadv.adversary.features import FeatureShift
from graphadv.batch import View
from graphadv.nn.base import Model
from graphadv.registry import PERTURBATIONS, part
from graphadv.settings import AdversarySettings
from graphadv.tasks.base import Loss
from graphadv.torch_private import frozen


class Perturbation(Protocol):
    """One thing that the adversary moves. It is built at its random start, from `(graph, settings, key)`."""

    def leaves(self) -> list[Tensor]:
        """The tensors whose gradients `ascend` takes."""

    def ascend(self, grads: Sequence[Tensor | None]) -> None:
        """One step, with its projection."""

    def apply(self, view: View) -> View: ...


def maximise(model: Model, view: View, loss: Loss, settings: AdversarySettings, key: int) -> list[Perturbation]:
    """A random start, then K projected steps up the gradient of `loss(output)`."""
    with frozen(model), torch.enable_grad():
        parts = _start(model, view, settings, key)
        for _ in range(settings.inner_steps):
            leaves = [leaf.requires_grad_() for each in parts for leaf in each.leaves()]
            value = loss(out := model.run(perturbed(view, parts)))
            if not value.requires_grad:  # an MLP, which no edge can change
                break
            if _in_fp16(out):  # a mean over many rows has gradients that fp16 rounds to zero
                value = value * len(out)
            del out  # the backward pass is the peak of a step's memory
            grads = iter(torch.autograd.grad(value, leaves, allow_unused=True))
            for each in parts:
                each.ascend([next(grads) for _ in each.leaves()])
    for leaf in (leaf for each in parts for leaf in each.leaves()):
        leaf.requires_grad_(False)
    return parts


def _in_fp16(out: Tensor) -> bool:
    device = out.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    return autocast or out.dtype == torch.float16


def perturbed(view: View, parts: Sequence[Perturbation]) -> View:
    for each in parts:
        view = each.apply(view)
    return view


def _start(model: Model, view: View, settings: AdversarySettings, key: int) -> list[Perturbation]:
    parts = []
    if settings.perturb != "features":
        make = settings.attack if callable(settings.attack) else part(PERTURBATIONS[settings.attack])
        parts.append(model.perturbation(make, view.graph, settings, key))
    if settings.perturb != "structure":
        parts.append(FeatureShift(model, view.graph, settings, key))
    return parts
