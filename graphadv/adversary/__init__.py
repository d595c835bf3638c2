"""The inner maximisation of Algorithm 1, and the loss that it leads to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from graphadv.adversary.all_pairs import AllPairs
from graphadv.adversary.edges import EdgeWeights
from graphadv.adversary.features import FeatureShift
from graphadv.adversary.flips import Flips
from graphadv.adversary.losses import Distance
from graphadv.data.checks import check_eps, check_inputs
from graphadv.edges import same_values
from graphadv.models.hosted import Hosted
from graphadv.models.network import Network, Prediction, frozen, statistics_kept
from graphadv.scene import Scene
from graphadv.settings import AdversarySettings
from graphadv_kernels.runtime.noise import noise_key


class Perturbation(Protocol):
    """One thing that the adversary moves. It is built at its random start."""

    def leaves(self) -> list[Tensor]:
        """The tensors whose gradients `ascend` takes."""

    def ascend(self, grads: Sequence[Tensor | None]) -> None:
        """One step, with its projection."""

    def apply(self, scene: Scene) -> Scene: ...


class Attack(NamedTuple):
    """The worst perturbation found, and the loss that it was found for."""

    parts: list[Perturbation]
    distance: Callable[[Tensor], Tensor]


class Adversary:
    """Adds Algorithm 1 to a training loop:

        adversary = graphadv.Adversary(model)
        loss = F.cross_entropy(model(x, edge_index)[train], y[train]) + adversary(x, edge_index)

    The model's stock PyG layers are accelerated in place. The settings are those of
    `graphadv.settings.AdversarySettings`. `calls` counts the perturbations so far, and with the
    seed it fixes the next one: set it when you resume a run.
    """

    def __init__(self, model: nn.Module, **settings: Any) -> None:
        self.settings = AdversarySettings.of(settings)
        self.network = model if isinstance(model, Network) else Hosted(model, backend=self.settings.backend)
        self.calls = 0
        self.teacher: Callable[[], AbstractContextManager[Any]] = nullcontext  # the weights that `attack` sees
        self._last: tuple[list[Tensor | None], Scene] | None = None

    def __call__(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, **extra: Tensor) -> Tensor:
        """λ times the consistency loss on a fresh perturbation. `extra`: `batch`, `edge_attr`."""
        if self.settings.attack == "flag":
            raise ValueError("attack='flag' ascends the task's own loss: call Adversary.backward")
        scene = self._scene(x, edge_index, edge_weight, **extra)
        if self.settings.lam == 0:
            return torch.zeros((), device=scene.adjacency.graph.device)
        return self.settings.lam * self.consistency(self.attack(scene), self.network.encoded(scene))

    def backward(
        self,
        task_loss: Callable[[Tensor], Tensor],
        x: Tensor,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        **extra: Tensor,
    ) -> Tensor:
        """Accumulate the gradient of the whole objective, given `task_loss(output)`. Returns it."""
        total = torch.zeros(())
        scene = self._scene(x, edge_index, edge_weight, **extra)
        for loss in self.losses(scene, lambda out: task_loss(self.network.output(out))):
            loss.backward()
            total = total + loss.detach()
        return total

    def losses(
        self,
        scene: Scene,
        task_loss: Callable[[Tensor], Tensor],
        clean: Prediction | None = None,
        strength: float = 1.0,
    ) -> Iterator[Tensor]:
        """The objective with λ · `strength`, in parts. The caller runs each part's backward pass before the next."""
        if (lam := self.settings.lam * strength) == 0:
            yield self._supervised(scene, task_loss)
        elif self.settings.attack == "flag":
            yield from self._flag(scene, task_loss)
        else:
            attack = self.attack(scene, clean)
            scene = self.network.encoded(scene)
            out = self.network.run(scene)
            loss = self.network.supervised(task_loss, out, scene.encoded)
            yield loss + lam * self.consistency(attack, scene, out)

    def passes(self, strength: float = 1.0) -> int:
        """How many parts `losses` yields."""
        flag = self.settings.attack == "flag" and self.settings.lam and strength
        return self.settings.inner_steps if flag else 1

    def attack(self, scene: Scene, clean: Prediction | None = None) -> Attack:
        """Find the G′ that moves the prediction the most. `clean` saves a pass already made."""
        with self.teacher():
            clean, key = clean or self.network.predict(scene), self._next_key()
            distance = Distance(clean.output, self.settings, scene.clean.graph.backend, key)
            return Attack(self.maximise(clean.scene, distance, key), distance)

    def consistency(self, attack: Attack, scene: Scene, out: Tensor | None = None) -> Tensor:
        """ℓ(F(G), F(G′)) in training mode. `out` is F(G), if the caller has it."""
        (parts, distance), settings, backend = attack, self.settings, scene.clean.graph.backend
        key = noise_key(settings.seed, self.calls)
        with statistics_kept(self.network) as batch_norm:
            # Running statistics lag behind the batch's, and a target made with them would drift.
            attached = not settings.detach or settings.loss == "contrastive"
            if attached or batch_norm:
                with torch.set_grad_enabled(attached and torch.is_grad_enabled()):
                    out = self.network.run(scene) if out is None else out
                distance = Distance(out if attached else out.detach(), settings, backend, key)
            # Each contrastive view has its own dropout.
            scene = replace(scene, encoded=None) if settings.loss == "contrastive" else self.network.encoded(scene)
            return self.network.consistent(distance, self.network.run(perturbed(scene, parts)), scene.encoded)

    def maximise(self, scene: Scene, objective: Callable[[Tensor], Tensor], key: int) -> list[Perturbation]:
        """A random start, then K projected steps up the gradient of `objective(output)`."""
        with frozen(self.network), torch.enable_grad():
            parts = self._start(scene, key)
            for _ in range(self.settings.inner_steps):
                leaves = [leaf.requires_grad_() for part in parts for leaf in part.leaves()]
                value = objective(self.network.run(perturbed(scene, parts)))
                if not value.requires_grad:  # an MLP, which no edge can change
                    break
                grads = iter(torch.autograd.grad(value, leaves, allow_unused=True))
                for part in parts:
                    part.ascend([next(grads) for _ in part.leaves()])
        for part in parts:
            for leaf in part.leaves():
                leaf.requires_grad_(False)
        return parts

    def _supervised(self, scene: Scene, task_loss: Callable[[Tensor], Tensor]) -> Tensor:
        scene = self.network.encoded(scene)
        return self.network.supervised(task_loss, self.network.run(scene), scene.encoded)

    def _start(self, scene: Scene, key: int) -> list[Perturbation]:
        settings = self.settings
        parts: list[Perturbation] = []
        if settings.perturb == "features":
            pass
        elif settings.attack == "gumbel":
            parts.append(Flips(scene, settings, key))
        elif settings.candidates == "all":
            parts.append(AllPairs(scene, settings, key))
        else:
            parts.append(EdgeWeights(scene, settings, key, settings.candidates))
        if settings.perturb != "structure":
            parts.append(self._feature_shift(scene, key))
        return parts

    def _feature_shift(self, scene: Scene, key: int) -> FeatureShift:
        with torch.no_grad():
            x = self.network.embed(scene.x)
        return FeatureShift(x, self.settings, noise_key(key, 1), scene.adjacency.graph.backend)

    def _flag(self, scene: Scene, task_loss: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """FLAG (Kong et al., 2020): each pass gives the parameters and the features a gradient."""
        part, steps = self._feature_shift(scene, self._next_key()), self.settings.inner_steps
        for step in range(steps):
            if step:
                part.ascend([part.shift.grad])
            part.shift.requires_grad_(step < steps - 1).grad = None
            yield self._supervised(part.apply(scene), task_loss) / steps

    def _next_key(self) -> int:
        self.calls += 1
        return noise_key(self.settings.seed, self.calls)

    def _scene(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_weight: Tensor | None,
        batch: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> Scene:
        """Checks and sorts a graph once, for as long as the same one comes again."""
        given = [edge_index, edge_weight, edge_attr, batch]
        if self._last is not None and all(map(same_values, given, self._last[0])):
            x = self.network.read(x, edge_index, batch)
            if x.shape[0] == self._last[1].adjacency.graph.num_targets:
                return replace(self._last[1], x=x)
        check_inputs(x, edge_weight, edge_attr)
        kept = [None if tensor is None else tensor.detach().clone() for tensor in given]
        scene = self.network.scene(x, *kept).perturbable(self.network.dtype)
        check_eps(self.settings.eps, scene)
        self._last = kept, scene
        return scene


def perturbed(scene: Scene, parts: Sequence[Perturbation]) -> Scene:
    for part in parts:
        scene = part.apply(scene)
    return scene
