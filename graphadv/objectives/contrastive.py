"""InfoNCE between the clean and the adversarial view. Labels only serve a linear probe, fitted afterwards."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from graphadv.adversary.inner import perturbed
from graphadv.batch import View
from graphadv.objectives.base import Attack
from graphadv.objectives.consistency import Consistency
from graphadv.tasks.base import Loss
from graphadv.torch_private import statistics_kept
from graphadv.training.scoring import Scorer
from graphadv_kernels.dense import dense
from graphadv_kernels.runtime.backends import widened
from graphadv_kernels.runtime.memory import moved

_NEGATIVES, _CHUNK, _TEMPERATURE = 1024, 512, 0.5
_PROBE_DECAY = (1e-1, 1e-2, 1e-3, 1e-4)  # the probe's penalty is chosen among these on validation


class Contrastive(Consistency):
    activations = 8

    def consistency(self, attack: Attack, view: View, out: Tensor | None = None) -> Tensor:
        with statistics_kept(self.model):  # each view has its own dropout, and both have gradients
            distance = self.distance(self.model.run(view) if out is None else out, view)
            return distance(self.model.run(perturbed(view.graph.view(), attack.parts)))

    def distance(self, clean: Tensor, view: View) -> Loss:
        drawn = torch.randperm(len(clean), generator=torch.Generator().manual_seed(self.key))[:_NEGATIVES]
        return partial(
            info_nce, F.normalize(widened(clean), dim=1), moved(drawn, clean.device), view.adjacency.graph.backend
        )

    def finish(self, scorer: Scorer) -> None:
        """Give the model a linear layer from its frozen embeddings to the labels."""
        if (task := scorer.task) is None:
            return
        with scorer.loader.autocast():
            embeddings = scorer.outputs(("train", "valid"), final=False)
        x, y, check = embeddings["train"], scorer.targets("train"), "valid" if "valid" in embeddings else "train"
        mean = x.mean(0)
        size = (x - mean).square().mean().sqrt().clamp(min=1e-12)
        x = (x - mean) / size

        def fitted(decay: float) -> nn.Linear:
            probe = nn.Linear(x.shape[1], task.outputs, device=x.device, dtype=x.dtype)
            optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe")

            def loss() -> Tensor:
                optimizer.zero_grad()
                value = task.loss(probe(x), y) + decay * probe.weight.square().sum()
                value.backward()
                return value

            optimizer.step(loss)
            probe.requires_grad_(False).zero_grad()
            probe.weight.div_(size)
            probe.bias.sub_(probe.weight @ mean)
            return probe

        def merit(probe: nn.Linear) -> list[float]:
            self.model.probe = probe
            return scorer.merit({"valid": scorer.score(embeddings[check], check), "valid_loss": 0})

        self.model.probe = max(map(fitted, _PROBE_DECAY), key=merit)


def info_nce(target: Tensor, drawn: Tensor, backend: str, out: Tensor) -> Tensor:
    """Against the `drawn` rows of the unit-length `target`, so that memory is linear in the rows."""
    view, negatives = F.normalize(widened(out), dim=1), target[drawn] / _TEMPERATURE
    agreement = (view * target).sum(1) / _TEMPERATURE

    def summed(rows: Tensor, negatives: Tensor) -> Tensor:  # cosines are bounded, so nothing overflows
        return widened(dense(rows, negatives, backend=backend)).exp().sum(1)

    # The scores of a chunk stay in the cache, and are made again for the backward pass.
    chunks = view.split(_CHUNK if view.is_cpu else 64 * _CHUNK)
    others = torch.cat([checkpoint(summed, rows, negatives, use_reentrant=False) for rows in chunks])
    own = agreement.exp().index_fill(0, drawn, 0)  # a drawn row is among the others already
    return ((own + others).log() - agreement).mean()
